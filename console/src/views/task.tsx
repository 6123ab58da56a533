import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import {
  formatDateTime,
  formatRelativeTime,
  capitalize,
  parseStepPath,
  humanize,
  pluralize,
} from "../lib/format";
import { useWindowEvent } from "../lib/hooks";
import { isShortcut } from "../lib/keys";
import { toText, type JsonObject } from "../lib/json";
import type { Task } from "../lib/types";
import { type Children, RelativeTime } from "../components/common";
import { DataView, DiffView, ValueSection } from "../components/data-view";
import {
  ACTION_LABELS,
  AnswerForm,
  type AnswerProps,
  discardTaskDrafts,
  findDraftAction,
} from "./task-forms";

export const CONFIRMATION_MESSAGES: Record<string, string> = {
  approve: "Approved",
  reject: "Rejected",
  supply: "Result supplied",
  retry: "Retrying",
  fail: "Marked as failed",
};
const SHORTCUTS: Record<string, string> = { a: "approve", r: "reject" };

type ReplyData = { messages: { role: string; author: string | null; text: string }[] };

export const listTaskMessages = ({ data }: Task) => (data as ReplyData | null)?.messages ?? [];

export const getTaskTitle = (task: Task) =>
  humanize(task.terms.name ?? (parseStepPath(task.step ?? "").parentName || task.step || "task"));

/** Describes an accepted answer. An edit voids the earlier approvals. */
export function describeAnswer({ terms, kind }: Task, name: string, { edits }: JsonObject) {
  if (kind === "reply") return "Reply sent";
  const remaining = (terms.needed ?? 1) - 1 - (edits ? 0 : (terms.approved_by?.length ?? 0));
  return name === "approve" && remaining > 0
    ? `Your approval is recorded. It still needs ${pluralize(remaining, "more approval")}.`
    : CONFIRMATION_MESSAGES[name];
}

export function Deadline({ at }: { at: string | null }) {
  if (!at) return null;
  const remainingMs = Date.parse(at) - Date.now();
  return (
    <span
      class={`badge ${remainingMs < 0 ? "failed" : remainingMs < 86_400_000 ? "needs_human" : ""}`}
      title={formatDateTime(at)}
    >
      Due {formatRelativeTime(at)}
    </span>
  );
}

export function TaskCard(
  props: AnswerProps &
    Children & { toolbar?: ComponentChildren; hasShortcuts?: boolean; closedReason?: string },
) {
  const { task } = props;
  const isReply = task.kind === "reply";
  const [selected, setSelected] = useState(() => findDraftAction(task));
  const scope = task.step?.split("/").slice(0, -2).join(" / "); // for a tool's approval, it names the tool
  const { approvals = [], edited_by, before_edit, details = {} } = task.evidence ?? {};
  const { draft: _, ...errorDetails } = details;
  const editable = task.answers.includes("approve") && task.schema && task.editable?.length !== 0;
  const actions = Object.keys(ACTION_LABELS).filter((name) =>
    name === "edit" ? editable : task.answers.includes(name),
  );
  useWindowEvent<KeyboardEvent>("keydown", (event) => {
    const name = SHORTCUTS[event.key];
    const isAvailable =
      props.hasShortcuts && task.may_answer && !props.closedReason && !selected && actions.includes(name);
    if (!isAvailable || !isShortcut(event) || event.repeat) return;
    event.preventDefault(); // otherwise the key is typed into the form
    setSelected(name);
  });
  return (
    <article class="card task">
      <div class="card-body stack">
        <header class="page-header">
          <div>
            <h2>{getTaskTitle(task)}</h2>
            <div class="subtitle">
              <span>
                {task.workflow}
                {task.kind === "approval" && scope && ` / ${scope}`} · requested{" "}
                <RelativeTime at={task.created} />
                {!!task.terms.requesters?.length && ` by ${task.terms.requesters.join(", ")}`}
              </span>
              <Deadline at={task.deadline} />
            </div>
          </div>
          <div class="row">{props.toolbar}</div>
        </header>
        <p class={`notice ${task.kind === "needs_human" ? "warning" : ""}`}>{capitalize(task.why)}</p>
        {!!edited_by && (
          <section class="notice warning" aria-label="Earlier edit">
            <p>This was edited by {toText(edited_by)}.</p>
            {before_edit !== undefined && <DiffView before={before_edit} after={task.data} />}
          </section>
        )}
        {props.children}
        {isReply ? (
          <RecentMessages task={task} />
        ) : (
          selected !== "edit" && <ValueSection title="Data" value={task.data} />
        )}
        {Object.keys(errorDetails).length > 0 && <ValueSection title="Error details" value={errorDetails} />}
        {approvals.length > 0 && <ValueSection title="Approvals so far" value={approvals} />}
      </div>
      <footer class={selected ? "card-body" : "card-body row buttons task-actions"}>
        {props.closedReason && (
          <p class="notice warning" role="alert">
            {props.closedReason}
          </p>
        )}
        {task.may_answer === false ? (
          <p class="muted">This task is for someone else to answer.</p>
        ) : selected ? (
          <AnswerForm
            {...props}
            name={selected}
            answer={(name, body) => props.answer(name, body).then(() => discardTaskDrafts(task.id))}
            cancel={() => (discardTaskDrafts(task.id), setSelected(undefined))}
          />
        ) : props.closedReason ? null : (
          actions.map((name, index) => (
            <button class={index ? "" : "primary"} onClick={() => setSelected(name)}>
              {isReply ? "Reply" : ACTION_LABELS[name]}
              {props.hasShortcuts && Object.values(SHORTCUTS).includes(name) && (
                <kbd aria-hidden="true">{name[0]}</kbd>
              )}
            </button>
          ))
        )}
      </footer>
    </article>
  );
}

const RecentMessages = ({ task }: { task: Task }) => (
  <section class="messages" aria-label="Recent messages">
    {listTaskMessages(task).map(({ role, author, text }) => (
      <article class={`message ${role}`}>
        <small>{author ?? "User"}</small>
        <div class="bubble">
          <DataView value={text} />
        </div>
      </article>
    ))}
  </section>
);
