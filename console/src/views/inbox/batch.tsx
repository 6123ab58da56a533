/** Answers several tasks, after a confirmation that lists them. */
import { useState } from "preact/hooks";
import { path, post, toProblem } from "../../lib/api";
import { capitalize, formatCount, pluralize } from "../../lib/format";
import type { TaskSummary } from "../../lib/types";
import { Checkbox } from "../../components/common";
import { Dialog, Form, showToast, TextAreaField } from "../../components/dialogs";
import { CONFIRMATION_MESSAGES, getTaskTitle } from "../task";
import { discardTaskDrafts } from "../task-forms";
import { summarizeTask } from "./task-row";

const ANSWERS_BY_KIND: Record<string, string[]> = {
  approval: ["approve", "reject"],
  needs_human: ["retry", "fail"],
};

type Batch = { answer: string; tasks: TaskSummary[] };
type Props = {
  items: TaskSummary[];
  selectedIds: string[];
  setSelectedIds: (taskIds: string[]) => void;
  onAnswered: (taskIds: string[]) => void;
};

export function BatchActions({ items, selectedIds, setSelectedIds, onAnswered }: Props) {
  const [batch, setBatch] = useState<Batch>(); // a snapshot, so that a poll cannot change what is confirmed
  const tasks = items.filter(({ id }) => selectedIds.includes(id));
  const kinds = [...new Set(tasks.map(({ kind }) => kind))];
  const toolbar = (
    <div class="row batch-actions">
      <Checkbox
        label={tasks.length ? `${formatCount(tasks.length)} selected` : "Select all"}
        checked={tasks.length === items.length}
        onToggle={(isChecked) => setSelectedIds(isChecked ? items.map(({ id }) => id) : [])}
      />
      {kinds.includes("reply") ? (
        <small>Replies are written one at a time.</small>
      ) : kinds.length > 1 ? (
        <small>Approvals and escalated steps are answered separately.</small>
      ) : (
        ANSWERS_BY_KIND[kinds[0]]?.map((answer) => (
          <button class="small" onClick={() => setBatch({ answer, tasks })}>
            {capitalize(answer)} {formatCount(tasks.length)}
          </button>
        ))
      )}
    </div>
  );
  // The dialog outlives the last task of the list, since it may still have to show refusals.
  return (
    <>
      {items.length > 0 && toolbar}
      {batch && <BatchDialog {...batch} onAnswered={onAnswered} close={() => setBatch(undefined)} />}
    </>
  );
}

function BatchDialog(props: Batch & Pick<Props, "onAnswered"> & { close: () => void }) {
  const { answer, onAnswered, close } = props;
  const [tasks, setTasks] = useState(props.tasks);
  const [refusals, setRefusals] = useState(new Map<string, string>());
  const isNegative = answer === "reject" || answer === "fail";
  const label = `${capitalize(answer)} ${pluralize(tasks.length, "task")}`;

  async function submit({ comment, reason }: Record<string, string>) {
    const errors = new Map<string, string>();
    for (const { id } of tasks) {
      await post(path`/tasks/${id}/${answer}`, { comment: comment || undefined, reason }).catch((error) =>
        errors.set(id, toProblem(error).detail),
      );
    }
    const answeredIds = tasks.map(({ id }) => id).filter((id) => !errors.has(id));
    if (answeredIds.length)
      showToast(`${CONFIRMATION_MESSAGES[answer]}: ${pluralize(answeredIds.length, "task")}`);
    answeredIds.forEach(discardTaskDrafts);
    onAnswered(answeredIds);
    if (!errors.size) return close();
    setTasks(tasks.filter(({ id }) => errors.has(id)));
    setRefusals(errors);
  }
  return (
    <Dialog title={`${label}?`} close={close}>
      <Form submitLabel={label} danger={isNegative} submit={submit} cancel={close}>
        {refusals.size > 0 && (
          <p class="notice danger" role="alert">
            {pluralize(refusals.size, "task was", "tasks were")} not answered.
          </p>
        )}
        <ul class="batch-tasks">
          {tasks.map((task) => (
            <li key={task.id}>
              <strong>{getTaskTitle(task)}</strong> <small>{task.run_id}</small>
              <div>{summarizeTask(task)}</div>
              {task.kind !== "approval" && <div class="muted">{capitalize(task.why)}</div>}
              {refusals.has(task.id) && <div class="field-error">{capitalize(refusals.get(task.id)!)}</div>}
            </li>
          ))}
        </ul>
        {answer === "approve" && <TextAreaField name="comment" label="Comment" />}
        {isNegative && <TextAreaField name="reason" label="Reason" required />}
      </Form>
    </Dialog>
  );
}
