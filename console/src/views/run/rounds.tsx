/** How a loop's draft changed from round to round. */

import { pluralize, humanize } from "../../lib/format";
import { useQuery } from "../../lib/hooks";
import { type JsonObject, isJsonObject } from "../../lib/json";
import type { Entry } from "../../lib/types";
import { Card, QueryBoundary, useShowMore } from "../../components/common";
import { DiffView, DataView, ValueSection } from "../../components/data-view";
import type { RunViewProps } from "./types";
import { fetchEntryData, type Trace } from "./trace";

/** `evaluation` is a Loop's evaluation or a Refine's comparison. `check` is the Loop's checker step. */
type Round = { evaluation: Entry; check?: Entry };
type Loop = { name: string; lane: string; rounds: Round[] };

export function findLoops(trace: Trace): Loop[] {
  const loops: Loop[] = [];
  for (const lane of trace.lanes) {
    const latest = new Map<string, Loop>();
    const checks = new Map<string, Entry | null>();
    for (const entry of lane.entries) {
      const [, name, part] = entry.step?.match(/^(.*)\/([^/]*)$/) ?? [];
      const isEvaluation = part === "judge" && entry.kind === "moved";
      if (entry.ms !== undefined) for (const [loop, check] of checks) checks.set(loop, check ?? entry);
      if (part === "start") latest.delete(name);
      if (["start", "confine", "exhausted"].includes(part)) checks.set(name, null);
      if (!isEvaluation && !(part === "compare" && entry.info.round)) continue;
      if (!latest.has(name)) latest.set(name, loops[loops.push({ name, lane: lane.name, rounds: [] }) - 1]);
      latest.get(name)!.rounds.push({
        evaluation: entry,
        check: isEvaluation ? (checks.get(name) ?? undefined) : undefined,
      });
    }
  }
  return loops.filter(({ rounds }) => rounds.length > 1);
}

export async function fetchDraft(run: string, { evaluation, check }: Round, reveal: boolean) {
  const { output } = await fetchEntryData(run, evaluation, reveal);
  const payload = isJsonObject(output) ? output : {};
  const draft =
    payload.current ?? payload.draft ?? (check && (await fetchEntryData(run, check, reveal)).input);
  const problems = ((payload.violations ?? []) as JsonObject[]).map(
    ({ error_code, field_path, expected }) => ({
      problem: error_code,
      field: field_path,
      expected,
    }),
  );
  return { draft, problems };
}

export function Rounds(props: RunViewProps) {
  const [loops, showMoreButton] = useShowMore(findLoops(props.trace), 5);
  return (
    <>
      {loops.map((loop) => (
        <LoopCard {...props} loop={loop} />
      ))}
      {showMoreButton}
    </>
  );
}

function LoopCard({ run, reveal, loop }: RunViewProps & { loop: Loop }) {
  const [rounds, showMoreButton] = useShowMore(loop.rounds, 10);
  const drafts = useQuery(
    () => Promise.all(rounds.map((round) => fetchDraft(run.id, round, reveal))),
    [rounds.length, reveal],
  );
  return (
    <Card
      title={`${loop.name} ${loop.lane}`.trim()}
      actions={<small>{pluralize(loop.rounds.length, "round")}</small>}
    >
      <QueryBoundary query={drafts}>
        {(loaded) =>
          loaded.map(({ draft, problems }, index) => (
            <div class="round">
              <div>
                <strong>Round {index + 1}</strong>
                <div class="muted">
                  {problems.length
                    ? pluralize(problems.length, "problem")
                    : humanize(rounds[index].evaluation.label ?? "")}
                </div>
              </div>
              <div class="stack">
                {index ? (
                  <DiffView before={loaded[index - 1].draft} after={draft} />
                ) : (
                  <ValueSection title="First draft" value={draft} />
                )}
                {problems.length > 0 && (
                  <div class="notice warning">
                    <DataView value={problems} />
                  </div>
                )}
              </div>
            </div>
          ))
        }
      </QueryBoundary>
      {showMoreButton}
    </Card>
  );
}
