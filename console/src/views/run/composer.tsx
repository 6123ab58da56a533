/** Writes to a conversation: as its user, or as a person who takes it over from its agent. */
import { useRef } from "preact/hooks";
import { createIdempotencyKey, path, post } from "../../lib/api";
import { useDraft } from "../../lib/drafts";
import { useAction } from "../../lib/hooks";
import { useCurrentUser } from "../../lib/session";
import { ErrorAlert } from "../../components/common";
import type { Conversation, Message } from "./conversation";
import type { RunViewProps } from "./types";

const TAKE_OVER_WAIT_SECONDS = 3;

type Draft = { text: string; isReply: boolean };
type Props = RunViewProps & {
  conversation: Conversation;
  onSent: (text: string, role: Message["role"]) => void;
};

function describeStatus({ is_closed, is_human, agent, status, pending_tools = [] }: Conversation) {
  if (is_closed) return "This conversation is closed.";
  if (status === "paused") return "This run is paused, so messages wait until it is resumed.";
  if (is_human) return `${agent} has this conversation. The agent stays silent until it is handed back.`;
  if (pending_tools.length) return `${agent} is waiting for the result of ${pending_tools.join(", ")}.`;
  if (!agent) return "No agent has been chosen yet.";
  return status === "running" ? `${agent} is answering.` : `${agent} has this conversation.`;
}

export function Composer({ run, trace, conversation, reload, onSent }: Props) {
  const user = useCurrentUser();
  const action = useAction();
  const [draft, setDraft] = useDraft(`chat ${run.id}`, null);
  const lastRequest = useRef({ signature: "", key: "" });
  const { is_human: isHuman, is_closed: isClosed } = conversation;
  // A draft keeps its recipient, even if the conversation changes hands meanwhile.
  const { text, isReply } = (draft as Draft | null) ?? { text: "", isReply: isHuman };
  const maySend =
    !isClosed && (user.hasPermission("send", run.workflow) || user.hasPermission("operate", run.workflow));
  const hasField = maySend && (isReply || trace.root.entries[0].actor?.id === user.id);

  async function changeHands() {
    const query = isHuman ? {} : { wait: TAKE_OVER_WAIT_SECONDS };
    await post(path`/conversations/${run.id}/${isHuman ? "release" : "take-over"}`, {}, { query });
    reload();
  }
  async function postText(release: boolean) {
    const [operation, body] = isReply ? ["reply", { text, release }] : ["messages", { text }];
    // A repeat of a request whose response was lost has the same key, so its message counts once.
    const signature = JSON.stringify([operation, body]);
    if (lastRequest.current.signature !== signature)
      lastRequest.current = { signature, key: createIdempotencyKey() };
    const headers = { "Idempotency-Key": lastRequest.current.key };
    await post(path`/conversations/${run.id}/${operation}`, body, { headers });
    lastRequest.current.signature = "";
    setDraft(null);
    onSent(text, isReply ? "assistant" : "user");
    reload();
  }
  const sendText = (release = false) => text.trim() && action.run(() => postText(release));
  const label = isReply ? "Your reply to the user" : "Your message to the agent";
  return (
    <footer class="stack">
      <div class="row space-between">
        <span class="muted" role="status">
          {describeStatus(conversation)}
        </span>
        {maySend && (
          <button onClick={() => action.run(changeHands)}>{isHuman ? "Hand back" : "Take over"}</button>
        )}
      </div>
      <ErrorAlert problem={action.problem} />
      {(hasField || text) && (
        <textarea
          aria-label={label}
          placeholder={label}
          value={text}
          readOnly={action.busy}
          onInput={({ currentTarget: { value } }) => setDraft(value ? { text: value, isReply } : null)}
          onKeyDown={(event) =>
            hasField && event.key === "Enter" && (event.ctrlKey || event.metaKey) && sendText()
          }
        />
      )}
      {hasField && (
        <div class="row buttons">
          <button class="primary" aria-busy={action.busy} disabled={!text.trim()} onClick={() => sendText()}>
            {isReply === isHuman ? "Send" : isReply ? "Take over and send" : "Send as the user"}
          </button>
          {isReply && (
            <button disabled={!text.trim()} onClick={() => sendText(true)}>
              Send and hand back
            </button>
          )}
        </div>
      )}
    </footer>
  );
}
