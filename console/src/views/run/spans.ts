/** Converts a record to the timeline's rows. The rows of one step leave no gap, so they add up to its time. */
import type { Entry } from "../../lib/types";
import type { Lane } from "./trace";

const MIN_QUEUE_MS = 500; // a shorter gap between two steps gets no row
const FAILURE_KINDS = ["failed", "caught", "retry"];
const WAIT_KINDS = ["waiting", "needs_human", "paused", "deferred"];

export type Span = {
  key: string;
  entry: Entry;
  start: number;
  end: number;
  variant: "work" | "model" | "wait" | "fork" | "failed" | "mark";
  /** Set for a period that has no record of its own. `attempt` is work before a wait. */
  phase?: "attempt" | "backoff" | "throttling" | "queue";
  open?: boolean;
  branches?: Lane[];
};

export const getEntryKey = ({ lane, seq }: Entry) => `${lane}@${seq}`;
export const isFailure = (entry: Entry) =>
  FAILURE_KINDS.includes(entry.kind) || (entry.kind === "needs_human" && "error" in entry.info);

const getCallStart = ({ at, info }: Entry) => Date.parse(at) - Number(info.ms ?? 0);

/** Returns `entry` with only `notes`, and their usage. */
const selectNotes = (entry: Entry, notes: Entry[] = []): Entry => ({
  ...entry,
  notes,
  tokens: notes.reduce((sum, { tokens }) => sum + tokens, 0),
  cost: notes.some(({ cost }) => cost === null) ? null : notes.reduce((sum, { cost }) => sum + cost!, 0),
});

function getVariant(entry: Entry): Span["variant"] {
  if (entry.copied) return "mark";
  if (WAIT_KINDS.includes(entry.kind)) return "wait";
  if (isFailure(entry)) return "failed";
  if (entry.kind === "forked") return "fork";
  return entry.tokens ? "model" : entry.ms === undefined ? "mark" : "work";
}

/** `entry` is the last of `lane`. */
export function createSpan(entry: Entry, lane: Lane, now?: number): Span {
  const [key, timestamp, variant] = [getEntryKey(entry), Date.parse(entry.at), getVariant(entry)];
  if ((entry.kind === "resumed" || entry.kind === "recovered") && !entry.copied) {
    const stop =
      entry.kind === "recovered"
        ? lane.entries.at(-2)
        : lane.entries.findLast(({ kind }) => kind === "failed" || kind === "cancelled");
    return { key, entry, variant: "wait", start: stop ? Date.parse(stop.at) : timestamp, end: timestamp };
  }
  const open = variant === "wait" || variant === "fork";
  const workStart = entry.kind === "note" ? getCallStart(entry) : timestamp - (entry.ms ?? 0);
  const start = open || entry.copied ? timestamp : Math.max(workStart, lane.start);
  return { key, entry, variant, open, start, end: open ? Math.max(now ?? 0, timestamp) : timestamp };
}

/** Returns the wait after the failed model call `notes[index]`, unless no retry of it follows. */
function findRetryDelay(span: Span, notes: Entry[], index: number) {
  const { info, at } = notes[index];
  const phase = info.fault === "throttled" ? ("throttling" as const) : ("backoff" as const);
  const next = notes.slice(index + 1).find(({ info }) => info.usage || "gave_up" in info);
  const isRetried = next ? next.info.usage?.model === info.usage?.model : span.entry.kind === "deferred";
  return isRetried
    ? { phase, start: Date.parse(at), end: next ? getCallStart(next) : span.start }
    : undefined;
}

/** Splits off each failed model call and its delay, and the work that precedes the wait of `span`. */
function splitSpan(span: Span): Span[] {
  const { key, entry } = span;
  const notes = entry.notes ?? [];
  if (entry.copied || (entry.ms === undefined && !notes.length)) return [span];
  const spans: Span[] = [];
  let start = entry.ms === undefined ? getCallStart(notes[0]) : Date.parse(entry.at) - entry.ms;
  let firstIndex = 0;
  for (const [index, note] of notes.entries()) {
    const delay = note.info.fault ? findRetryDelay(span, notes, index) : undefined;
    if (!delay) continue;
    const [callKey, calls] = [getEntryKey(note), selectNotes(note, notes.slice(firstIndex, index + 1))];
    spans.push({ key: callKey, entry: calls, variant: "failed", phase: "attempt", start, end: delay.start });
    spans.push({ key: `${callKey}-delay`, entry: selectNotes(note), variant: "wait", ...delay });
    [start, firstIndex] = [delay.end, index + 1];
  }
  const rest = spans.length ? selectNotes(entry, notes.slice(firstIndex)) : entry;
  if (span.variant !== "wait")
    return [...spans, { ...span, entry: rest, start: spans.length ? start : span.start }];
  const wait = { ...span, entry: selectNotes(entry) };
  if (spans.at(-1)?.end === span.start) {
    // A deferral for a throttled call continues that call's delay.
    if (spans.at(-1)!.phase === "throttling") wait.start = spans.pop()!.start;
    return [...spans, wait];
  }
  const variant = isFailure(entry) ? "failed" : rest.tokens ? "model" : "work";
  return [
    ...spans,
    { key: `${key}-attempt`, entry: rest, variant, phase: "attempt", start, end: span.start },
    wait,
  ];
}

/** Assigns the time between the last row of `lane` and `span` to one of them, or to a row of its own. */
function closeGap(lane: Lane, span: Span) {
  const previous = lane.spans.findLast(({ variant }) => variant !== "mark");
  const since = Math.max(lane.start, ...lane.spans.slice(-2).map(({ end }) => end));
  if (span.variant === "mark" || span.start <= since || previous?.open || lane.name.startsWith("!")) return;
  const addWait = (phase: Span["phase"], entry: Entry) =>
    lane.spans.push({
      key: `${span.key}-${phase}`,
      entry: selectNotes(entry),
      variant: "wait",
      phase,
      start: since,
      end: span.start,
    });
  if (previous?.entry.kind === "retry" && span.phase !== "backoff") addWait("backoff", previous.entry);
  else if (span.start - since >= MIN_QUEUE_MS && span.entry.step) addWait("queue", span.entry);
  else if (previous?.entry.step === span.entry.step || previous?.entry.step?.endsWith("/tools"))
    span.start = since;
}

/** Appends the rows of `span` to `lane`. */
export function appendSpan(lane: Lane, span: Span) {
  const parts = span.variant === "fork" ? [span] : splitSpan(span);
  const [first, last] = [parts[0], parts.at(-1)!];
  if (last.entry.kind === "deferred" && last.entry.info.reason === "retry back-off") last.phase = "backoff";
  // As in a transcript, a deferral lasts until the model call that follows it.
  const [previous, call] = [lane.spans.at(-1), first.entry.notes?.[0]];
  if (previous?.entry.kind === "deferred" && previous.variant === "wait" && call?.info.usage && !first.open)
    previous.end = first.start = Math.max(first.start, getCallStart(call));
  closeGap(lane, first);
  lane.spans.push(...parts);
  if (last.open) lane.openSpans.push(last);
}
