/** Divides a run's time: along the timeline's axis, and among its steps. */
import type { Span } from "./spans";
import type { Trace } from "./trace";

/** Clips sorted `spans`, so that each starts where all earlier ones have ended. */
function removeOverlaps(spans: Span[]) {
  let coveredUntil = -Infinity;
  return spans.flatMap((span) => {
    const start = Math.max(span.start, coveredUntil);
    coveredUntil = Math.max(coveredUntil, span.end);
    return span.end > start ? [{ ...span, start }] : [];
  });
}

/** Returns a function from timestamp to position (0 to 1). Long waits are compressed to keep steps visible. */
export function createTimeScale({ root, start, end }: Trace) {
  const waits = removeOverlaps(root.spans.filter((span) => span.variant === "wait"));
  const activeMs = end - start - waits.reduce((sum, wait) => sum + wait.end - wait.start, 0);
  const maxWaitMs = Math.max(activeMs / 3, 0.001);
  const toScaledMs = (timestamp: number) =>
    waits.reduce((sum, wait) => {
      const elapsedMs = Math.min(Math.max(timestamp - wait.start, 0), wait.end - wait.start);
      return sum - elapsedMs * Math.max(1 - maxWaitMs / (wait.end - wait.start), 0);
    }, timestamp - start);
  const total = toScaledMs(end) || 1;
  return (timestamp: number) => Math.min(toScaledMs(timestamp) / total, 1);
}

function describeActivity({ entry, variant, phase }: Span) {
  if (phase === "backoff") return "in back-off at";
  if (phase === "queue") return "queued for";
  if (entry.kind === "recovered") return "interrupted at";
  if (entry.kind === "paused") return "paused at";
  if (entry.kind === "resumed") return "failed at";
  return variant === "wait" ? "waiting at" : "in";
}

/** Returns the time of each step and activity in the root lane, longest first. No moment counts twice. */
export function computeTimeByStep({ root }: Trace) {
  const isPause = ({ entry }: Span) => entry.kind === "paused";
  const pauses = root.spans.filter(isPause);
  const sumPausedMs = ({ start, end }: Span) =>
    pauses.reduce(
      (sum, pause) => sum + Math.max(Math.min(end, pause.end) - Math.max(start, pause.start), 0),
      0,
    );
  const totals = new Map<string, { step: string; variant: string; activity: string; ms: number }>();
  for (const span of [...pauses, ...removeOverlaps(root.spans.filter((span) => !isPause(span)))]) {
    const [step, activity] = [span.entry.step ?? span.entry.kind, describeActivity(span)];
    const ms = span.end - span.start - (isPause(span) ? 0 : sumPausedMs(span));
    const key = `${activity} ${step}`;
    totals.set(key, { step, activity, variant: span.variant, ms: (totals.get(key)?.ms ?? 0) + ms });
  }
  return [...totals.values()].sort((a, b) => b.ms - a.ms);
}
