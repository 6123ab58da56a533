import { useEffect, useRef, useState } from "preact/hooks";
import { get, path, toProblem } from "../../lib/api";
import { capitalize } from "../../lib/format";
import { useQuery } from "../../lib/hooks";
import type { JsonObject } from "../../lib/json";
import { buildLink, getCurrentRoute } from "../../lib/route";
import { useCurrentUser } from "../../lib/session";
import type { TaskForm } from "../../lib/types";
import { showToast } from "../../components/dialogs";
import { Checkbox, QueryBoundary } from "../../components/common";
import { FileWorkflowContext } from "../../components/data-view";
import { TaskContext } from "../task-context";
import { getTaskTitle, TaskCard } from "../task";
import { discardTaskDrafts } from "../task-forms";
import { sendAnswer } from "./answers";

const POLL_SECONDS = 3;

type RevealCache = { masked?: TaskForm; maskedJson?: string; revealed?: TaskForm };

/** Each reveal is an audit record, so a poll repeats it only when the task has changed. */
async function fetchTask(id: string, reveal: boolean, cache: RevealCache) {
  const masked = await get<TaskForm>(path`/tasks/${id}`);
  cache.masked = masked;
  const maskedJson = reveal ? JSON.stringify(masked) : undefined;
  if (maskedJson !== cache.maskedJson)
    Object.assign(cache, {
      revealed: reveal ? await get(path`/tasks/${id}`, { reveal }) : undefined,
      maskedJson,
    });
  return cache.revealed ?? masked;
}

export function OpenTask({ id, onAnswered }: { id: string; onAnswered: () => void }) {
  const user = useCurrentUser();
  const [reveal, setReveal] = useState(false);
  const [isAnswering, setIsAnswering] = useState(false);
  const cache = useRef<RevealCache>({}).current;
  const form = useQuery(
    () => fetchTask(id, reveal, cache),
    [reveal],
    () => POLL_SECONDS,
  );
  // The previous data stays while `reveal` changes, so that an open form is not unmounted.
  const lastTask = useRef<TaskForm>(undefined);
  lastTask.current = form.data ?? (reveal ? lastTask.current : cache.masked);
  const isClosed = form.problem?.status === 409 && !!lastTask.current;
  useEffect(() => () => void (isClosed && discardTaskDrafts(id)), [isClosed]); // it stays visible until then

  async function answer(task: TaskForm, name: string, body: JsonObject) {
    const isStillOpen = () => getCurrentRoute().id === id;
    const subject = `${getTaskTitle(task)} of ${task.run_id}`;
    setIsAnswering(true);
    try {
      const { message, reopenedId } = await sendAnswer(task, name, body);
      showToast(message, subject);
      if (reopenedId && isStillOpen())
        location.replace(buildLink("inbox", reopenedId, getCurrentRoute().query));
      onAnswered();
    } catch (error) {
      setIsAnswering(false);
      if (!isStillOpen()) showToast(`Not answered: ${toProblem(error).detail}`, subject);
      throw error;
    }
  }
  return (
    <QueryBoundary query={{ ...form, data: lastTask.current, problem: isClosed ? undefined : form.problem }}>
      {(task) => (
        <FileWorkflowContext.Provider value={task.workflow}>
          <TaskCard
            task={task}
            hasShortcuts
            closedReason={isClosed && !isAnswering ? capitalize(form.problem!.detail) : undefined}
            toolbar={
              <>
                {user.hasPermission("reveal", task.workflow) && (
                  <Checkbox label="Show private fields" checked={reveal} onToggle={setReveal} />
                )}
                {user.hasPermission("read", task.workflow) && (
                  <a class="button" href={buildLink("runs", task.run_id)}>
                    Open the run
                  </a>
                )}
              </>
            }
            answer={(name, body) => answer(task, name, body)}
          >
            {user.hasPermission("read", task.workflow) && <TaskContext task={task} reveal={reveal} />}
          </TaskCard>
        </FileWorkflowContext.Provider>
      )}
    </QueryBoundary>
  );
}
