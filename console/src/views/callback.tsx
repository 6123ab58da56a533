/** The one-task page behind a callback link. The link is the credential, so there is no sign-in. */
import { useState } from "preact/hooks";
import { get, post } from "../lib/api";
import { capitalize } from "../lib/format";
import { useQuery } from "../lib/hooks";
import type { TaskForm } from "../lib/types";
import { EmptyState, QueryBoundary } from "../components/common";
import { CallbackPathContext } from "../components/data-view";
import { StandaloneLayout } from "../components/brand";
import { describeAnswer, TaskCard } from "./task";

export function Callback() {
  const [submitted, setSubmitted] = useState<string>();
  const task = useQuery(
    () => get<TaskForm>(location.pathname),
    [submitted],
    () => (submitted ? 0 : 15),
  );
  const status = task.problem?.status ?? 500;
  return (
    <StandaloneLayout>
      {submitted ? (
        <div class="card" role="status">
          <EmptyState title={submitted}>Your answer is recorded. You can close this page.</EmptyState>
        </div>
      ) : status < 429 ? (
        <div class="card">
          <EmptyState title="This link no longer works">{capitalize(task.problem!.detail)}</EmptyState>
        </div>
      ) : (
        <QueryBoundary query={task}>
          {(openTask) => (
            <CallbackPathContext.Provider value={location.pathname}>
              <TaskCard
                task={openTask}
                answer={async (decision, { reason, comment = reason, edits }) => {
                  await post(location.pathname, { decision, comment, edits });
                  setSubmitted(describeAnswer(openTask, decision, { edits }));
                }}
              >
                <p class="muted">
                  You are answering as <strong>{openTask.acting_user}</strong>
                  {openTask.acting_role && `, in the role ${openTask.acting_role}`}.
                </p>
              </TaskCard>
            </CallbackPathContext.Provider>
          )}
        </QueryBoundary>
      )}
    </StandaloneLayout>
  );
}
