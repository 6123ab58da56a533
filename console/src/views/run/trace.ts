/** Converts a run's flat timeline into a trace: spans grouped by lane. */
import { get, path } from "../../lib/api";
import type { BackfillRound, Entry, EntryData, Items, Timeline } from "../../lib/types";
import { appendSpan, createSpan, isFailure, type Span } from "./spans";

const PAGE_SIZE = 5000;
const MAX_ENTRIES = 50_000;
const CALL_ID_SUFFIX = /\.[0-9a-f]{16}\.\d+$/; // follows the callee's name in a durable function's branch key
const PAUSE_END_KINDS = ["unpaused", "cancelled", "failed"];
// Records that leave a lane's wait or fork open.
const CONCURRENT_KINDS = ["paused", "unpaused", "upgraded", "recovered", "woken", "fork_updated", "note"];

export type Lane = {
  name: string;
  entries: Entry[];
  spans: Span[];
  openSpans: Span[];
  start: number;
  end: number;
  fork?: Span;
};
export type Trace = { root: Lane; lanes: Lane[]; start: number; end: number };

export const getBranchName = ({ name, entries }: Lane) =>
  entries[0]?.partition ?? name.slice(name.lastIndexOf(":") + 1).replace(CALL_ID_SUFFIX, "");
export const isCall = ({ name }: Lane) => CALL_ID_SUFFIX.test(name);

export async function fetchTimeline(run: string) {
  const fetchPage = (offset: number) =>
    get<Timeline>(path`/runs/${run}/timeline`, { offset, limit: PAGE_SIZE });
  const total = await fetchPage(0);
  for (let offset = PAGE_SIZE; offset < Math.min(total.count, MAX_ENTRIES); offset += PAGE_SIZE) {
    total.items.push(...(await fetchPage(offset)).items);
  }
  return total;
}

/** Sets `backfills` on each partial join among `entries`. */
export async function attachBackfills(run: string, entries: Entry[]) {
  const joins = entries.filter(({ info }) => info.swarm && info.missing);
  if (!joins.length) return;
  const { items } = await get<Items<BackfillRound>>(path`/runs/${run}/backfills`);
  for (const join of joins)
    join.backfills = items.filter(({ lane, seq }) => lane === join.lane && seq === join.seq);
}

export async function fetchEntryData(run: string, { lane, seq }: Entry, reveal: boolean) {
  const query = { lane, cursor: seq, limit: 1, data: true, reveal };
  return (await get<Items<EntryData>>(path`/runs/${run}/journal`, query)).items[0];
}

function isBookkeeping({ kind, lane, info, label, step }: Entry) {
  if (kind === "started") return lane !== "";
  const isDecision = (label || info.decision || info.to) && Object.keys(info).length;
  return (
    ["intent", "woken", "continued"].includes(kind) ||
    step === "!undo" ||
    (kind === "moved" && (!isDecision || !!step?.startsWith("!")))
  );
}

/** Returns whether `entry` ends the open `span`. A pause overlaps the step or wait that it interrupts. */
function endsSpan(entry: Entry, span: Span) {
  if (span.entry.kind === "paused") return PAUSE_END_KINDS.includes(entry.kind);
  return !CONCURRENT_KINDS.includes(entry.kind);
}

/** Pass `now` for a run that has not ended, to extend its open spans. */
export function buildTrace(entries: Entry[], now?: number): Trace {
  const lanes = new Map<string, Lane>();
  const latestFork = new Map<unknown, Span>();
  for (const entry of entries) {
    const timestamp = Date.parse(entry.at);
    let lane = lanes.get(entry.lane);
    if (!lane) {
      const fork = latestFork.get(entry.info.parent);
      lane = {
        name: entry.lane,
        entries: [],
        spans: [],
        openSpans: [],
        start: timestamp,
        end: timestamp,
        fork,
      };
      lanes.set(entry.lane, lane);
      fork?.branches!.push(lane);
    }
    lane.entries.push(entry);
    lane.end = timestamp;
    const fork = latestFork.get(entry.lane);
    const isFailedJoin = fork?.open && isFailure(entry) && entry.step === fork.entry.step;
    for (const span of lane.openSpans)
      Object.assign(
        span,
        endsSpan(entry, span) ? { end: timestamp, open: false } : { end: now ?? timestamp },
      );
    lane.openSpans = lane.openSpans.filter(({ open }) => open);
    if (entry.kind === "joined" && fork?.entry.kind === "forked")
      Object.assign(fork, { entry, end: timestamp });
    else if (isFailedJoin && entry.kind !== "needs_human") Object.assign(fork, { entry, variant: "failed" });
    else if (!isBookkeeping(entry)) {
      const span = createSpan(entry, lane, now);
      if (span.variant === "fork") latestFork.set(entry.lane, Object.assign(span, { branches: [] }));
      appendSpan(lane, span);
    }
  }
  const allLanes = [...lanes.values()];
  if (now === undefined)
    for (const lane of allLanes) for (const span of lane.openSpans.splice(0)) span.open = false;
  const root = lanes.get("")!;
  for (const lane of allLanes)
    if (lane !== root && lane.openSpans.length) lane.end = Math.max(lane.end, now ?? 0);
  return { root, lanes: allLanes, start: root.start, end: Math.max(now ?? 0, root.end) };
}
