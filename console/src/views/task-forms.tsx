/** The form of each answer to a task. Unsent input is kept as a draft. */
import { useContext } from "preact/hooks";
import { discardDraft, hasDraft, useDraft } from "../lib/drafts";
import { buildEdits, type JsonObject, isJsonEqual } from "../lib/json";
import { createEmptyValue } from "../lib/schema";
import type { TaskForm } from "../lib/types";
import { Form, TextAreaField } from "../components/dialogs";
import { DiffView, FileWorkflowContext } from "../components/data-view";
import { SchemaEditor } from "../components/schema-editor";

export const ACTION_LABELS: Record<string, string> = {
  approve: "Approve",
  edit: "Edit",
  reject: "Reject",
  supply: "Supply the result",
  retry: "Retry",
  fail: "Fail the step",
};

export type AnswerProps = { task: TaskForm; answer: (name: string, body: JsonObject) => Promise<unknown> };
type FormProps = AnswerProps & { name: string; cancel: () => void };

const getTextKey = (taskId: string, action: string) => `${taskId} ${action}`;

/** Returns the action whose form has unsent input. */
export function findDraftAction({ id, answers }: TaskForm) {
  if (hasDraft(id)) return answers.includes("supply") ? "supply" : "edit";
  return Object.keys(ACTION_LABELS).find((action) => hasDraft(getTextKey(id, action)));
}

export function discardTaskDrafts(taskId: string) {
  discardDraft(taskId);
  for (const action of Object.keys(ACTION_LABELS)) discardDraft(getTextKey(taskId, action));
}

function DraftField(props: FormProps & { field: string; label: string; required?: boolean }) {
  const { task, name, field, label, required } = props;
  const [text, setText] = useDraft(getTextKey(task.id, name), "");
  return <TextAreaField name={field} {...{ label, required }} value={text as string} onInput={setText} />;
}

const focusFirstControl = (element: HTMLElement | null) =>
  void element?.querySelector<HTMLElement>("input, textarea, select, button")?.focus();
/** An approval needs no comment, so Enter confirms it. */
const focusSubmitButton = (element: HTMLElement | null) => void element?.querySelector("button")?.focus();

export function AnswerForm(props: FormProps) {
  const { answer, name, cancel } = props;
  const negative = name === "reject" || name === "fail";
  return (
    <div ref={name === "approve" ? focusSubmitButton : focusFirstControl}>
      {props.task.kind === "reply" ? (
        <ReplyForm {...props} />
      ) : name === "edit" ? (
        <EditForm {...props} />
      ) : name === "supply" ? (
        <SupplyForm {...props} />
      ) : (
        <Form
          submitLabel={
            { approve: "Confirm approval", reject: "Confirm rejection" }[name] ?? ACTION_LABELS[name]
          }
          danger={negative}
          cancel={cancel}
          submit={({ comment, reason }) => answer(name, { comment: comment || undefined, reason })}
        >
          {name === "approve" && <DraftField {...props} field="comment" label="Comment" />}
          {name === "retry" && <p>The step will run once more.</p>}
          {negative && <DraftField {...props} field="reason" label="Reason" required />}
        </Form>
      )}
    </div>
  );
}

function EditForm(props: FormProps) {
  const { task, answer, cancel } = props;
  const [value, setValue] = useDraft(task.id, task.data);
  const changed = !isJsonEqual(task.data, value);
  return (
    <Form
      submitLabel={changed ? "Approve with these edits" : "Approve unchanged"}
      cancel={cancel}
      submit={({ comment }) =>
        answer("approve", {
          comment: comment || undefined,
          edits: changed ? buildEdits(task.data, value) : undefined,
        })
      }
    >
      <SchemaEditor
        schema={task.schema}
        workflow={useContext(FileWorkflowContext)}
        value={value}
        onChange={setValue}
        bodyKey="edits"
        isMergePatch
        editable={task.editable}
      />
      {changed && (
        <section class="value" aria-label="Your edits">
          <h3>Your edits</h3>
          <DiffView before={task.data} after={value} />
        </section>
      )}
      <DraftField {...props} field="comment" label="Comment" />
    </Form>
  );
}

function SupplyForm({ task, answer, cancel }: FormProps) {
  const { draft, labels } = task.evidence?.details ?? {};
  const schema = Array.isArray(labels) ? { enum: labels } : (task.schema ?? {});
  const [value, setValue] = useDraft(task.id, draft ?? createEmptyValue(schema, schema));
  return (
    <Form
      submitLabel="Continue with this result"
      cancel={cancel}
      submit={() => answer("supply", { value: value })}
    >
      <SchemaEditor
        schema={schema}
        workflow={useContext(FileWorkflowContext)}
        value={value}
        onChange={setValue}
        bodyKey="value"
      />
    </Form>
  );
}

function ReplyForm(props: FormProps) {
  const { answer, cancel } = props;
  return (
    <Form
      submitLabel="Send"
      cancel={cancel}
      submit={({ text, release }) => answer("supply", { value: { text, release: !!release } })}
    >
      <DraftField {...props} field="text" label="Your reply to the user" required />
      <label class="inline">
        <input type="checkbox" name="release" />
        Hand the conversation back to the agent
      </label>
    </Form>
  );
}
