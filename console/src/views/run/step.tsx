/** An expanded step. Its payloads are fetched on demand, which keeps large runs fast to load. */
import { useState } from "preact/hooks";
import { createIdempotencyKey, path, post } from "../../lib/api";
import { formatDateTime } from "../../lib/format";
import { useQuery } from "../../lib/hooks";
import { toText, isJsonObject, type Json } from "../../lib/json";
import { navigate, buildLink } from "../../lib/route";
import { useCurrentUser } from "../../lib/session";
import type { Entry, Failure, Run } from "../../lib/types";
import { DialogButton } from "../../components/dialogs";
import { type Children, QueryBoundary, useShowMore } from "../../components/common";
import { DataView, ValueSection } from "../../components/data-view";
import { Attempts } from "./attempts";
import { ForkButton } from "./fork";
import type { RunViewProps } from "./types";
import { isFailure, type Span } from "./spans";
import { fetchEntryData } from "./trace";
import { TranscriptView, useTranscript } from "./transcript";

type Props = RunViewProps & { span: Span };
const INTERNAL_INFO_KEYS = [
  "run",
  "lane",
  "created",
  "file",
  "usage",
  "hold",
  "table",
  "router",
  "prompt",
  "definition",
  "seconds",
  "task",
  "internal",
  "entries",
  "tool_ms",
];
// A transcript says the same in context.
const TRANSCRIPT_INFO_KEYS = [
  "tools",
  "tool",
  "failed",
  "iterations",
  "stopped",
  "stop",
  "fault",
  "ms",
  "message",
  "reason",
  "until",
];

export function StepDetail(props: Props) {
  const { run, span, reveal } = props;
  const { entry } = span;
  const data = useQuery(() => fetchEntryData(run.id, entry, reveal), [entry.seq, reveal]);
  const [checkpoints, showMoreButton] = useShowMore(entry.notes ?? (entry.kind === "note" ? [entry] : []), 5);
  const transcriptQuery = useTranscript(props, entry);
  const transcript = transcriptQuery.data?.turn_count ? transcriptQuery.data : undefined;
  const hiddenKeys = transcript ? [...INTERNAL_INFO_KEYS, ...TRANSCRIPT_INFO_KEYS] : INTERNAL_INFO_KEYS;
  const visibleInfo = Object.entries(entry.info).filter(([name]) => !hiddenKeys.includes(name));
  // These payloads are a pattern's own state, and not values of the workflow.
  const isInputInternal =
    transcript?.kind === "conversation" || !!entry.info.internal || "entries" in entry.info;
  const isOutputInternal =
    isInputInternal ||
    entry.kind === "note" ||
    (transcript?.kind === "agent" && entry.info.stopped !== "answered");
  const isLoading = !transcriptQuery.data && !transcriptQuery.problem;
  const version = !!entry.info.table && {
    router: entry.step,
    version: toText(entry.info.table),
    rule: toText(entry.info.rule),
  };
  return (
    <div class="detail stack">
      <QueryBoundary query={data}>
        {({ input, output }) =>
          !isLoading && (
            <>
              <div class="row space-between">
                <small>{formatDateTime(span.start)}</small>
                <div class="row">
                  {version && (
                    <a class="button small" href={buildLink("rules", run.workflow, version)}>
                      See the rule
                    </a>
                  )}
                  <ForkButton {...props} input={input} />
                </div>
              </div>
              {entry.kind === "joined" && <MissingMembers {...props} joinOutput={output} />}
              {visibleInfo.length > 0 && <DataView value={Object.fromEntries(visibleInfo)} />}

              {isFailure(entry) && isJsonObject(output) && <FailureNotice failure={output as Failure} />}
              <div class="two-columns">
                {input !== undefined && !isInputInternal && <ValueSection title="Input" value={input} />}
                {output !== undefined &&
                  !isOutputInternal &&
                  !isFailure(entry) &&
                  span.variant !== "wait" &&
                  entry.kind !== "forked" && (
                    <ValueSection title={entry.kind === "started" ? "Input" : "Output"} value={output} />
                  )}
              </div>
            </>
          )
        }
      </QueryBoundary>
      <Attempts {...props} />
      <QueryBoundary query={transcriptQuery}>
        {() =>
          transcript ? (
            <TranscriptView
              transcript={transcript}
              selectedSeq={entry.seq}
              setOffset={transcriptQuery.setOffset}
            />
          ) : (
            <>
              {checkpoints.map((checkpoint) => (
                <CheckpointDetail key={checkpoint.seq} {...props} checkpoint={checkpoint} />
              ))}
              {showMoreButton}
            </>
          )
        }
      </QueryBoundary>
    </div>
  );
}

export const FailureNotice = ({ failure, children }: Children & { failure: Failure }) => (
  <div class="notice danger">
    <p class="text">
      <strong>{failure.type}</strong> {children} {failure.message}
    </p>
    {failure.traceback && (
      <details>
        <summary>Traceback</summary>
        <pre>{failure.traceback}</pre>
      </details>
    )}
  </div>
);

/** A checkpoint of a step that called no model. */
function CheckpointDetail({ run, reveal, checkpoint }: Props & { checkpoint: Entry }) {
  const data = useQuery(() => fetchEntryData(run.id, checkpoint, reveal), [checkpoint.seq, reveal]);
  return (
    <QueryBoundary query={data}>
      {({ output }) => <ValueSection title="Checkpoint" value={output} />}
    </QueryBoundary>
  );
}

function MissingMembers({ run, span, joinOutput }: Props & { joinOutput: Json }) {
  const user = useCurrentUser();
  const [key] = useState(createIdempotencyKey);
  const headers = { "Idempotency-Key": key };
  const missing =
    isJsonObject(joinOutput) && Array.isArray(joinOutput.missing)
      ? joinOutput.missing.filter(isJsonObject)
      : [];
  if (!missing.length) return null;
  const backfill = span.entry.backfills?.at(-1);
  const startBackfill = async () =>
    navigate(
      buildLink(
        "runs",
        (await post<Run>(path`/runs/${run.id}/backfill`, { swarm: span.entry.info.swarm }, { headers })).id,
      ),
    );
  return (
    <section class="notice warning" aria-label="Missing members">
      <h3>{backfill?.missing === 0 ? "Backfilled members" : "Missing members"}</h3>
      <DataView
        value={missing.map(({ partition, agent, reason, detail }) => ({ partition, agent, reason, detail }))}
      />
      {backfill && (
        <p>
          <a href={buildLink("runs", backfill.run_id)}>Open the backfill</a>
        </p>
      )}
      {user.hasPermission("operate", run.workflow) && backfill?.missing !== 0 && (
        <DialogButton
          label="Backfill"
          variant="small"
          title="Run the missing members again?"
          submitLabel="Start the backfill"
          submit={startBackfill}
        >
          <p>A linked run does only the missing work, and merges it with the results so far.</p>
        </DialogButton>
      )}
    </section>
  );
}
