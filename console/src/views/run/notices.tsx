/** Notices about a run's history: its backfills, and the definition that it ran on. */
import { formatCount } from "../../lib/format";
import { buildLink } from "../../lib/route";
import { Status } from "../../components/common";
import type { RunViewProps } from "./types";

export function BackfillNotices({ trace }: RunViewProps) {
  const joins = trace.lanes.flatMap(({ entries }) => entries.filter(({ backfills }) => backfills?.length));
  return joins.map(({ info, backfills }) => {
    const { run_id, status, missing } = backfills!.at(-1)!;
    return (
      <p class={`notice ${missing === 0 ? "success" : "warning"}`}>
        This run's result lacks {formatCount(Number(info.missing))} of the results of {String(info.swarm)}.{" "}
        <a href={buildLink("runs", run_id)}>Its backfill</a>{" "}
        {missing === null ? (
          <>
            has no result yet: <Status of={status} />
          </>
        ) : missing ? (
          `still lacks ${formatCount(missing)}.`
        ) : (
          "has all of them."
        )}
      </p>
    );
  });
}

export function DefinitionNotice({ trace, definition }: RunViewProps) {
  const plans = new Set(trace.root.entries.flatMap(({ version }) => version?.plan || []));
  if (!definition || [...plans].every((plan) => plan === definition.plan)) return null;
  return (
    <p class="notice warning">
      {plans.has(definition.plan) ? "Part of this run" : "This run"} used an earlier version of the workflow.
      The graph shows the current version, so its steps may differ from those in the timeline.
    </p>
  );
}
