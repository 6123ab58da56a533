import { useEffect, useRef } from "preact/hooks";
import { toText, isJsonObject, MASK } from "../../lib/json";
import type { TaskSummary } from "../../lib/types";
import { RelativeTime } from "../../components/common";
import { formatFields } from "../../components/lists";
import { Deadline, getTaskTitle, listTaskMessages } from "../task";

const MAX_DATA_FIELDS = 3;
const MAX_SUMMARY_LENGTH = 200;

/** Returns the run's search fields, then the first values of the data to decide on. */
export function summarizeTask(task: TaskSummary) {
  const { fields, kind } = task;
  const message =
    kind === "reply" ? listTaskMessages(task).findLast(({ role }) => role === "user") : undefined;
  const data = message ? { [message.author ?? "user"]: message.text } : task.data;
  const scalars = Object.entries(isJsonObject(data) ? data : { "": toText(data) })
    .filter(([, value]) => ["string", "number"].includes(typeof value) && value !== MASK)
    .slice(0, MAX_DATA_FIELDS)
    .map(([name, value]) => [name, String(value)]);
  const extra = scalars.filter(([name, value]) => name in fields || !Object.values(fields).includes(value));
  return formatFields({ ...fields, ...Object.fromEntries(extra) }).slice(0, MAX_SUMMARY_LENGTH);
}

type Props = {
  task: TaskSummary;
  href: string;
  isCurrent: boolean;
  isSelected: boolean;
  onSelect: (isSelected: boolean) => void;
};

export function TaskRow({ task, href, isCurrent, isSelected, onSelect }: Props) {
  const link = useRef<HTMLAnchorElement>(null);
  const wasCurrent = useRef(false);
  useEffect(() => {
    // Keeps the open task's row in view. On a phone, the list is visible only after that task is closed.
    const isClosed = wasCurrent.current && !document.querySelector("[data-row][aria-current]");
    if (isCurrent || isClosed) link.current!.scrollIntoView({ block: "nearest" });
    wasCurrent.current = isCurrent;
  }, [isCurrent]);
  return (
    <div class="task-row">
      <label>
        <input
          type="checkbox"
          aria-label={`Select task ${task.id}`}
          checked={isSelected}
          onChange={() => onSelect(!isSelected)}
        />
      </label>
      <a ref={link} data-row href={href} aria-current={isCurrent || undefined}>
        <span class="row space-between">
          <strong>{getTaskTitle(task)}</strong>
          <Deadline at={task.deadline} />
        </span>
        <span class="truncate">{summarizeTask(task)}</span>
        <small class="truncate">
          {task.workflow} · {task.run_id} · <RelativeTime at={task.created} />
        </small>
      </a>
    </div>
  );
}
