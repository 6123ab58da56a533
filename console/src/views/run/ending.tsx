/** Why a run failed or was cancelled, and which of its steps were undone. */
import { parseStepPath, pluralize } from "../../lib/format";
import { useQuery } from "../../lib/hooks";
import { isJsonObject, toText } from "../../lib/json";
import { buildLinkWithQuery } from "../../lib/route";
import { type Entry, type Failure, hasEnded } from "../../lib/types";
import { useShowMore } from "../../components/common";
import { FailureNotice } from "./step";
import { getEntryKey } from "./spans";
import { fetchEntryData } from "./trace";
import type { RunViewProps } from "./types";

const MAX_LISTED_STEPS = 10;

export function EndingNotices(props: RunViewProps) {
  const { run, trace } = props;
  if (!run.compensated && run.status !== "failed" && run.status !== "cancelled") return null;
  const cause = trace.root.entries.findLast(
    ({ kind, step }) => (kind === "failed" || kind === "cancelled") && !step?.startsWith("!undo"),
  );
  return (
    <>
      {run.status === "failed" && run.error ? (
        <RunFailure failure={run.error} />
      ) : (
        cause && <CauseNotice {...props} cause={cause} />
      )}
      {run.compensated && <CompensationNotice {...props} />}
    </>
  );
}

const RunFailure = ({ failure }: { failure: Failure }) => (
  <FailureNotice failure={failure}>{failure.step && `in ${failure.step}:`}</FailureNotice>
);

/** Reads the cause from its record, for a run that has no `error`: it is cancelled, erased or compensating. */
function CauseNotice({ run, reveal, cause }: RunViewProps & { cause: Entry }) {
  const query = useQuery(() => fetchEntryData(run.id, cause, reveal), [cause.seq, reveal, run.erased]);
  const payload = isJsonObject(query.data?.output) ? query.data.output : {};
  if (cause.kind === "failed") {
    const step = parseStepPath(cause.step ?? "").name;
    const message = run.erased ? "its message was erased" : "";
    return <RunFailure failure={{ type: toText(cause.info.error), message, step, ...payload }} />;
  }
  return (
    <p class="notice text">
      Cancelled{cause.actor && ` by ${cause.actor.id}`}
      {payload.reason ? `: ${toText(payload.reason)}` : "."}
    </p>
  );
}

function describeCompensation({ kind, signal, actor }: Entry) {
  if (kind === "step") return "was undone";
  if (kind === "needs_human") return "could not be undone, and waits for a person";
  if (kind === "answer" && signal === "supply") return `was undone by hand, says ${actor?.id}`;
  if (kind === "caught" || kind === "failed" || signal === "fail") return "was left in effect";
  return "is being undone";
}

function CompensationNotice({ run, trace }: RunViewProps) {
  // The dispatcher's record begins each compensation, and the last record of its undo function ends it.
  const latestEntries: (Entry | undefined)[] = [];
  for (const entry of trace.root.entries) {
    if (entry.info.undoes) latestEntries.push(undefined);
    else if (latestEntries.length && entry.step?.startsWith("!undo/") && !entry.step.startsWith("!undo/!"))
      latestEntries[latestEntries.length - 1] = entry;
  }
  const compensations = latestEntries.filter((entry) => !!entry);
  const [visible, showMoreButton] = useShowMore(compensations, MAX_LISTED_STEPS);
  return (
    <section class="notice warning" aria-label="Compensation">
      <p>
        {hasEnded(run.status)
          ? `Before it ended, this run compensated ${pluralize(compensations.length, "finished step")}, so it cannot be resumed. To try again, start a new run or fork from the earliest step that was undone.`
          : "This run is ending, and is undoing its finished steps, latest first."}
      </p>
      <ul>
        {visible.map((entry) => (
          <li>
            <a href={buildLinkWithQuery({ tab: "timeline", step: getEntryKey(entry) })}>
              {parseStepPath(entry.step!.slice("!undo/".length)).name}
            </a>{" "}
            {describeCompensation(entry)}.
          </li>
        ))}
      </ul>
      {showMoreButton}
    </section>
  );
}
