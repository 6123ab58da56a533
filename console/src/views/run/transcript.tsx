/** What a step sent to models, what they replied, the tools that it called, and where its time went. */
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { get, path } from "../../lib/api";
import { formatCount, formatDuration, formatTotalCost, humanize, pluralize } from "../../lib/format";
import { isJsonObject } from "../../lib/json";
import type { Entry } from "../../lib/types";
import type { Children } from "../../components/common";
import { DataView } from "../../components/data-view";
import { useRecordQuery } from "./queries";
import type {
  Activity,
  ModelCall,
  Part,
  ToolCall,
  Transcript,
  TranscriptUsage,
  Turn,
} from "./transcript-types";
import type { RunViewProps } from "./types";

const TURNS_PER_PAGE = 20;
const MAX_EXPANDED_TURNS = 4;
const OTHER_TIME_HINT = "Journal writes, the step's own code, and short waits for a limit";
const ACTIVITY_TITLES: Record<Activity, string> = {
  model: "Model",
  tools: "Tools",
  throttling: "Throttling",
  backoff: "Back-off",
  limit: "Queued for a limit",
  paused: "Paused",
  person: "Waiting for a person",
  failed: "Failed until resumed",
  interrupted: "Interrupted",
  other: "Other",
};
const STOP_TITLES: Record<string, string> = {
  cut_off: "Cut off",
  context: "Context too long",
  filtered: "Filtered",
  refused: "Refused",
  malformed: "Malformed",
};
const TOOL_STATUS_VARIANTS = { pending: "waiting", failed: "failed", skipped: "", unfinished: "failed" };

/** Fetches the transcript of the step of `entry`, and again when its lane has a new record. */
export function useTranscript({ run, trace, reveal }: RunViewProps, { lane, seq }: Entry) {
  const [offset, setOffset] = useState<number>();
  const query = useRecordQuery(
    () =>
      get<Transcript>(path`/runs/${run.id}/transcript`, { lane, seq, offset, limit: TURNS_PER_PAGE, reveal }),
    [lane, seq, offset, reveal],
    trace.lanes.filter(({ name }) => name === lane),
  );
  return { ...query, setOffset };
}

function describeUsage(usage: TranscriptUsage) {
  if (!usage.input_tokens && !usage.output_tokens) return "";
  const cacheParts = [
    usage.cache_read_tokens && `${formatCount(usage.cache_read_tokens)} cached`,
    usage.cache_write_tokens && `${formatCount(usage.cache_write_tokens)} written to the cache`,
  ].filter(Boolean);
  const cache = cacheParts.length ? ` (${cacheParts.join(", ")})` : "";
  const cost = formatTotalCost(usage.cost, usage.is_cost_partial);
  return `${formatCount(usage.input_tokens)} tokens in${cache}, ${formatCount(usage.output_tokens)} out · ${cost}`;
}

type Props = { transcript: Transcript; selectedSeq: number; setOffset: (offset: number) => void };

export function TranscriptView({ transcript, selectedSeq, setOffset }: Props) {
  const { turns, turn_count: turnCount } = transcript;
  const [isExpanded, setExpanded] = useState(turnCount <= MAX_EXPANDED_TURNS);
  const [firstIndex, endIndex] = [turns[0]?.index ?? 0, (turns.at(-1)?.index ?? 0) + 1];
  return (
    <section class="transcript" aria-label="Transcript">
      <header>
        <h3>
          Transcript{" "}
          <small>
            {turnCount > 1 && `${formatCount(turnCount)} turns · `}
            {formatDuration(transcript.ms)}
          </small>
        </h3>
        <small>{describeUsage(transcript.usage)}</small>
      </header>
      <TimeBreakdown time={transcript.time} />
      {transcript.is_erased && <p class="muted">The run's data was erased. Only times and usage remain.</p>}
      {turnCount > MAX_EXPANDED_TURNS && (
        <button class="small" onClick={() => setExpanded(!isExpanded)}>
          {isExpanded ? "Collapse the other turns" : "Expand all turns"}
        </button>
      )}
      {firstIndex > 0 && (
        <button class="show-more" onClick={() => setOffset(firstIndex - TURNS_PER_PAGE)}>
          Earlier turns
        </button>
      )}
      {turns.map((turn) => {
        const isSelected = turn.first_seq <= selectedSeq && selectedSeq <= turn.last_seq;
        return turnCount === 1 ? (
          <Parts {...turn} />
        ) : (
          <details
            key={turn.index}
            class={`turn ${isSelected ? "selected" : ""}`}
            open={isExpanded || isSelected}
          >
            <summary>
              <strong>Turn {turn.index + 1}</strong> {summarizeTurn(turn)}
              <span class="duration">{formatDuration(turn.ms)}</span>
            </summary>
            <Parts {...turn} />
          </details>
        );
      })}
      {endIndex < turnCount && (
        <button class="show-more" onClick={() => setOffset(endIndex)}>
          Later turns
        </button>
      )}
    </section>
  );
}

const summarizeTurn = ({ parts }: Turn) =>
  [
    ...new Set(parts.flatMap((part) => (part.kind === "tools" ? part.calls.map(({ name }) => name) : []))),
  ].join(", ");

function TimeBreakdown({ time }: Pick<Transcript, "time">) {
  const shares = (Object.keys(ACTIVITY_TITLES) as Activity[]).filter((activity) => time[activity]);
  return (
    <>
      <div class="time-bar" aria-hidden="true">
        {shares.map((activity) => (
          <i class={`activity ${activity}`} style={{ flexGrow: String(time[activity]! * 100) }} />
        ))}
      </div>
      <ul class="time-legend" aria-label="Time by activity">
        {shares.map((activity) => (
          <li>
            <i class={`activity ${activity}`} />
            {ACTIVITY_TITLES[activity]} <strong>{formatDuration(time[activity]!, 2)}</strong>
          </li>
        ))}
      </ul>
    </>
  );
}

const Parts = ({ parts, other_ms: otherMs }: Turn) => (
  <ol class="parts">
    {parts.map((part) => (
      <PartView part={part} />
    ))}
    {otherMs >= 1 && (
      <PartItem
        variant="muted"
        title={<span title={OTHER_TIME_HINT}>Other</span>}
        duration={formatDuration(otherMs)}
      />
    )}
  </ol>
);

function PartItem(props: Children & { variant: string; title: ComponentChildren; duration?: string }) {
  return (
    <li class={`part ${props.variant}`}>
      <header>
        <span>{props.title}</span>
        {props.duration && <span class="duration">{props.duration}</span>}
      </header>
      {props.children}
    </li>
  );
}

function PartView({ part }: { part: Part }) {
  switch (part.kind) {
    case "message":
      return part.role === "system" ? (
        <li class="part">
          <details>
            <summary>Instructions</summary>
            <DataView value={part.text} />
          </details>
        </li>
      ) : (
        <PartItem variant="prompt" title={<strong>Prompt</strong>}>
          <DataView value={part.text} />
        </PartItem>
      );
    case "model_call":
      return <ModelCallView {...part} />;
    case "tools":
      return part.calls.length === 1 ? (
        <ToolCallView {...part.calls[0]} />
      ) : (
        <PartItem
          variant="tools"
          title={part.calls.length ? `${pluralize(part.calls.length, "tool call")} at once` : "Tools"}
          duration={formatDuration(part.ms)}
        >
          <ol class="parts">
            {part.calls.map((call) => (
              <ToolCallView {...call} />
            ))}
          </ol>
        </PartItem>
      );
    case "wait":
      return (
        <PartItem
          variant="wait"
          title={part.detail ? `Queued for ${part.detail}` : ACTIVITY_TITLES[part.reason]}
          duration={formatDuration(part.ms)}
        />
      );
    case "error":
      return (
        <PartItem variant="failed" title={<strong>{part.type}</strong>}>
          {part.message && <DataView value={part.message} />}
        </PartItem>
      );
    case "checkpoint":
      return (
        <PartItem variant="" title={`Checkpoint ${part.name}`}>
          <DataView value={part.value} />
        </PartItem>
      );
  }
}

function ModelCallView({ ms, model, attempt, text, stop, fault, error, is_rejected, usage }: ModelCall) {
  const problem = fault ? humanize(fault) : (STOP_TITLES[stop ?? ""] ?? (is_rejected && "Not accepted"));
  const title = (
    <>
      <strong>{model ?? "Model"}</strong> {attempt > 1 && <small>attempt {attempt}</small>}{" "}
      {problem && <span class="badge failed">{problem}</span>}
    </>
  );
  return (
    <PartItem variant={fault || error ? "failed" : "model"} title={title} duration={formatDuration(ms)}>
      {(text || error) && <DataView value={text || error} />}
      {describeUsage(usage) && <small>{describeUsage(usage)}</small>}
    </PartItem>
  );
}

function ToolCallView({ name, arguments: toolArguments, status, result, ms, is_estimate }: ToolCall) {
  const title = (
    <>
      <small>Tool</small> <strong>{name}</strong>{" "}
      {status !== "succeeded" && (
        <span class={`badge ${TOOL_STATUS_VARIANTS[status]}`}>
          {status === "skipped" ? "Not run" : humanize(status)}
        </span>
      )}
    </>
  );
  const duration = ms === null ? undefined : `${is_estimate ? "about " : ""}${formatDuration(ms)}`;
  const hasArguments = isJsonObject(toolArguments) ? Object.keys(toolArguments).length > 0 : !!toolArguments;
  return (
    <PartItem variant="tool" title={title} duration={duration}>
      <dl class="tool-call">
        {hasArguments && (
          <>
            <dt>Arguments</dt>
            <dd class="value">
              <DataView value={toolArguments} />
            </dd>
          </>
        )}
        {result !== null && (
          <>
            <dt>Result</dt>
            <dd class="value">
              <DataView value={result} />
            </dd>
          </>
        )}
      </dl>
    </PartItem>
  );
}
