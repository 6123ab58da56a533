import { pluralize } from "../../lib/format";
import { useLiveMessages } from "../../lib/live-text";
import { StepName } from "../../components/common";
import type { RunViewProps } from "./types";

const MAX_SHOWN_REPLIES = 3;

/** The replies that models are writing now, in any lane. */
export function LiveReplies({ run }: RunViewProps) {
  const messages = useLiveMessages(run.id, run.status === "running");
  const inProgress = messages.filter(({ isComplete }) => !isComplete);
  if (!inProgress.length) return null;
  return (
    <section class="live-replies parts" aria-label="Replies in progress">
      {inProgress.slice(0, MAX_SHOWN_REPLIES).map(({ id, author, text }) => (
        <div key={id} class="part model">
          <small>
            <StepName path={author} /> is writing
          </small>
          <bdi class="text streaming">{text}</bdi>
        </div>
      ))}
      {inProgress.length > MAX_SHOWN_REPLIES && (
        <small>and {pluralize(inProgress.length - MAX_SHOWN_REPLIES, "other reply", "other replies")}</small>
      )}
    </section>
  );
}
