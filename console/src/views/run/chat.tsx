/** A conversation's messages. A person can take it over from its agent, reply, and hand it back. */
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { parseStepPath } from "../../lib/format";
import { useQuery } from "../../lib/hooks";
import { useLiveMessages } from "../../lib/live-text";
import { buildLinkWithQuery } from "../../lib/route";
import { useCurrentUser } from "../../lib/session";
import { QueryBoundary, RelativeTime, useShowMore } from "../../components/common";
import { DataView } from "../../components/data-view";
import { Composer } from "./composer";
import { type Conversation, fetchConversation, type Message } from "./conversation";
import { getEntryKey } from "./spans";
import type { Trace } from "./trace";
import type { RunViewProps } from "./types";

const MESSAGES_PER_PAGE = 100;
const SCROLL_TOLERANCE_PX = 40;

/** A message joins the history only when its turn starts. `ownIndex` is its index among its author's. */
type SentMessage = { text: string; role: Message["role"]; ownIndex: number };

/** Maps the id of each streamed reply to the timeline row of the step that wrote it. */
const indexReplySteps = ({ lanes }: Trace) =>
  new Map(
    lanes
      .flatMap(({ entries }) => entries)
      .flatMap((entry) => (entry.notes ?? []).map(({ info }) => [info.message, getEntryKey(entry)] as const)),
  );

export function Chat(props: RunViewProps) {
  const { run, reveal } = props;
  const cache = useRef(new Map<string, Conversation>()).current;
  const cacheKey = JSON.stringify([reveal, run.erased]);
  const query = useQuery(
    async () => {
      const conversation = await fetchConversation(run.id, reveal, cache.get(cacheKey));
      cache.set(cacheKey, conversation);
      return conversation;
    },
    [cacheKey],
    ({ is_closed, status }) => (is_closed ? 0 : status === "running" ? 1 : 2),
  );
  const userId = useCurrentUser().id;
  const [sent, setSent] = useState<SentMessage[]>([]);
  const ownCount = query.data?.messages.filter(({ author }) => author === userId).length ?? 0;
  const queued = sent.filter(({ ownIndex }) => ownIndex >= ownCount);
  const onSent = (text: string, role: Message["role"]) =>
    setSent([...queued, { text, role, ownIndex: ownCount + queued.length }]);
  function reload() {
    query.reload();
    props.reload();
  }
  return (
    <section class="card chat" aria-label="Conversation">
      <QueryBoundary query={query}>
        {(conversation) => (
          <>
            <Messages {...props} {...{ conversation, reload, queued }} />
            <Composer {...props} {...{ conversation, reload, onSent }} />
          </>
        )}
      </QueryBoundary>
    </section>
  );
}

type MessagesProps = RunViewProps & { conversation: Conversation; queued: SentMessage[] };

function Messages({ run, trace, conversation, reload, queued }: MessagesProps) {
  const { messages, status, agent } = conversation;
  const [latest, showMoreButton] = useShowMore(messages.toReversed(), MESSAGES_PER_PAGE);
  const knownIds = new Set(latest.map(({ id }) => id));
  // The stream also has the text of agents that run as tools, which the user does not see.
  const liveMessages = useLiveMessages(run.id, status === "running", reload).filter(
    ({ id, author }) => !knownIds.has(id) && parseStepPath(author).name === agent,
  );
  const replySteps = indexReplySteps(trace);
  const list = useRef<HTMLDivElement>(null);
  const isAtEnd = useRef(true);
  useLayoutEffect(() => void (isAtEnd.current && list.current!.scrollTo(0, list.current!.scrollHeight)));
  function trackScroll() {
    const { scrollTop, scrollHeight, clientHeight } = list.current!;
    isAtEnd.current = scrollHeight - scrollTop - clientHeight < SCROLL_TOLERANCE_PX;
  }
  return (
    <div ref={list} class="messages" role="log" aria-label="Messages" tabIndex={0} onScroll={trackScroll}>
      {showMoreButton}
      {!messages.length && (
        <p class="muted">{run.erased ? "The messages were erased." : "No messages yet."}</p>
      )}
      {latest.toReversed().map((message) => (
        <MessageView key={message.id} message={message} step={replySteps.get(message.id)} />
      ))}
      {liveMessages.map(({ id, text }) => (
        <article key={id} class="message assistant" aria-busy="true">
          <small>{agent}</small>
          <div class="bubble">
            <bdi class="text streaming">{text}</bdi>
          </div>
        </article>
      ))}
      {queued.map(({ text, role, ownIndex }) => (
        <article key={ownIndex} class={`message queued ${role}`}>
          <small>{conversation.is_closed ? "Not delivered" : "Queued"}</small>
          <div class="bubble">
            <DataView value={text} />
          </div>
        </article>
      ))}
    </div>
  );
}

function MessageView({ message, step }: { message: Message; step?: string }) {
  const { role, text, files, at, author, error, is_human: isHuman } = message;
  return (
    <article class={`message ${role} ${isHuman ? "human" : ""}`}>
      <small>
        {author ?? "User"} {isHuman && "(a person) "}· <RelativeTime at={at} />
        {step && (
          <>
            {" · "}
            <a href={buildLinkWithQuery({ tab: "timeline", step })}>Transcript</a>
          </>
        )}
      </small>
      <div class="bubble">
        {text && <DataView value={text} />}
        {files.map((file) => (
          <DataView value={file} />
        ))}
      </div>
      {error && (
        <small class="text text-error">
          {error.type}: {error.message}
        </small>
      )}
    </article>
  );
}
