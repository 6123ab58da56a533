/** Follows the text that a run's models are writing, from the run's stream of server-sent events. */
import { useEffect, useRef, useState } from "preact/hooks";
import { path, request } from "./api";
import { useWindowEvent } from "./hooks";

const DEFAULT_RETRY_MS = 1000;

export type LiveMessage = { id: string; author: string; text: string; isComplete: boolean };
type StreamEvent = {
  type: string;
  messageId?: string;
  name?: string;
  delta?: string;
  value?: { messageId?: string };
};

async function* readLines(response: Response) {
  const reader = response.body!.pipeThrough(new TextDecoderStream()).getReader();
  let remainder = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = (remainder + chunk.value).split("\n");
    remainder = lines.pop()!;
    yield* lines;
  }
}

/** Calls `onEvent` for each event from now on, until the run ends or `signal` aborts. */
async function followRun(run: string, signal: AbortSignal, onEvent: (event: StreamEvent) => void) {
  let [cursor, retryMs] = ["now", DEFAULT_RETRY_MS];
  while (!signal.aborted) {
    try {
      const options = { query: { after: cursor }, signal };
      const response = await request("GET", path`/runs/${run}/stream`, undefined, options);
      if (response.status === 204) return;
      let [id, data] = [cursor, ""];
      for await (const line of readLines(response)) {
        if (line.startsWith("id: ")) id = line.slice(4);
        else if (line.startsWith("data: ")) data += line.slice(6);
        else if (line.startsWith("retry: ")) retryMs = Number(line.slice(7));
        else if (!line) {
          if (data) onEvent(JSON.parse(data));
          [cursor, data] = [id, ""];
        }
      }
    } catch {
      retryMs = DEFAULT_RETRY_MS; // the page's own polling reports a server that cannot be reached
    }
    await new Promise((resolve) => setTimeout(resolve, retryMs));
  }
}

function applyEvent(messages: LiveMessage[], { type, messageId: id, name, delta, value }: StreamEvent) {
  const update = (change: (message: LiveMessage) => Partial<LiveMessage>) =>
    messages.map((message) => (message.id === id ? { ...message, ...change(message) } : message));
  const omit = (omittedId?: string) => messages.filter((message) => message.id !== omittedId);
  if (type === "TEXT_MESSAGE_START")
    return [...omit(id), { id: id!, author: name ?? "", text: "", isComplete: false }];
  if (type === "TEXT_MESSAGE_CONTENT") return update(({ text }) => ({ text: text + delta }));
  if (type === "TEXT_MESSAGE_END") return update(() => ({ isComplete: true }));
  if (type === "CUSTOM" && name === "handrail.message_discarded") return omit(value?.messageId);
  return messages;
}

/** Returns the messages that began or were in progress while `isRunning`. Calls `onComplete` after each. */
export function useLiveMessages(run: string, isRunning: boolean, onComplete?: () => void) {
  const [messages, setMessages] = useState<LiveMessage[]>([]);
  const [isHidden, setHidden] = useState(document.hidden);
  const latestOnComplete = useRef(onComplete);
  latestOnComplete.current = onComplete;
  // A browser opens only six connections to a server, so hidden tabs must not hold any.
  useWindowEvent("visibilitychange", () => setHidden(document.hidden));
  useEffect(() => {
    if (!isRunning || isHidden) return;
    const controller = new AbortController();
    followRun(run, controller.signal, (event) => {
      setMessages((previous) => applyEvent(previous, event));
      if (event.type === "TEXT_MESSAGE_END") latestOnComplete.current?.();
    });
    return () => {
      controller.abort();
      setMessages([]);
    };
  }, [run, isRunning, isHidden]);
  return messages;
}
