import { useEffect, useRef, useState } from "preact/hooks";
import {
  formatCount,
  pluralize,
  formatEntriesCost,
  formatDuration,
  formatPercent,
  humanize,
} from "../../lib/format";
import { navigate, buildLinkWithQuery } from "../../lib/route";
import type { Definition, Entry } from "../../lib/types";
import { StepName, useShowMore } from "../../components/common";
import { LiveReplies } from "./live-replies";
import type { RunViewProps } from "./types";
import { StepDetail } from "./step";
import { computeTimeByStep, createTimeScale } from "./time-shares";
import { isFailure, type Span } from "./spans";
import { getBranchName, isCall, type Lane } from "./trace";

const BRANCHES_PER_PAGE = 10;

type RowProps = RunViewProps & { selected?: string; scale: (timestamp: number) => number };

export function Timeline(props: RunViewProps & { selected?: string }) {
  const { run, trace } = props;
  const rowProps = { ...props, scale: createTimeScale(trace) };
  const totalMs = trace.end - trace.start;
  const slowest = computeTimeByStep(trace).filter(({ ms }) => ms >= Math.max(totalMs / 50, 1));
  const auxiliaryLanes = trace.lanes.filter(({ name }) => name.startsWith("!"));
  const hasUsage = trace.lanes.some(({ entries }) => entries.some(({ tokens }) => tokens));
  // A step is recorded when it ends, so the running step has no span yet.
  const runningStep =
    run.status === "running" && !run.interrupted && !trace.root.openSpans.length && run.step;
  return (
    <div class={`timeline ${hasUsage ? "" : "no-usage"}`}>
      {slowest.length > 0 && (
        <ul class="time-breakdown" aria-label="Time by step">
          {slowest.slice(0, 3).map(({ step, variant, activity, ms }) => (
            <li>
              <i class={`swatch ${variant}`} />
              <strong>{formatPercent(ms / totalMs)}</strong> {activity} <StepName path={step} />
            </li>
          ))}
        </ul>
      )}
      <div class="span column-headers" aria-hidden="true">
        <span>Step</span>
        <span />
        <span>Duration</span>
        <span>Tokens</span>
        <span>Cost</span>
      </div>
      <Spans {...rowProps} spans={trace.root.spans} />
      {runningStep && (
        <div class="span in-progress">
          <span>
            <StepName path={runningStep} />{" "}
            <small>{trace.root.entries.at(-1)!.kind === "retry" ? "retrying" : "running"}</small>
          </span>
          <Bar variant="work" start={trace.root.end} end={trace.end} scale={rowProps.scale} />
          <span>{formatDuration(trace.end - trace.root.end)}</span>
        </div>
      )}
      <LiveReplies {...props} />
      {auxiliaryLanes.length > 0 && <h3>Received events, rejected requests and late results</h3>}
      {auxiliaryLanes.map((lane) => (
        <Spans {...rowProps} spans={lane.spans} />
      ))}
    </div>
  );
}

function Spans({ spans, ...rowProps }: RowProps & { spans: Span[] }) {
  const [visible, showMoreButton] = useShowMore(spans, 200);
  const offscreen = spans.slice(visible.length).filter(({ key }) => key === rowProps.selected);
  return (
    <>
      {[...visible, ...offscreen].map((span) => (
        <Row key={span.key} {...rowProps} span={span} />
      ))}
      {showMoreButton}
    </>
  );
}

function describeKind({ kind, info }: Entry) {
  if (kind === "deferred") return String(info.reason);
  if (kind === "note") return info.usage ? "model call" : info.tool ? `tool ${info.tool}` : "checkpoint";
  return !["step", "moved", "answer", "joined"].includes(kind) && humanize(kind).toLowerCase();
}

/** Names the edge that `entry` took, in the graph's words if the label is internal to a pattern. */
function describeLabel({ step, label, info }: Entry, definition?: Definition) {
  if (Array.isArray(info.tools)) return `calls ${[...new Set(info.tools)].join(", ")}`;
  if (definition?.graph.nodes.some(({ id, aliases }) => aliases && [id, ...aliases].includes(step!)))
    return "";
  const edge = definition?.graph.edges.find((edge) => edge.from === step && edge.label === label);
  return edge?.title ?? `→ ${label}`;
}

function describeSpan({ entry, phase, open }: Span, definition?: Definition) {
  const { kind, step, label, signal, actor, attempt = 1, info, copied, backfills } = entry;
  if (phase === "backoff") return "retry back-off";
  if (phase === "throttling") return "throttled";
  if (phase === "queue") return "queued for a worker";
  if (phase === "attempt") return info.fault ? `model call · ${info.fault}` : String(info.error ?? "");
  if (kind === "forked" && !copied) return open ? "in progress" : "unfinished";
  if (kind === "recovered") return "interrupted until recovered";
  if (kind === "resumed") return `${info.from} until resumed${actor ? ` by ${actor.id}` : ""}`;
  const stillMissing = backfills?.findLast(({ missing }) => missing !== null)?.missing;
  const details = [
    step && describeKind(entry),
    info.to && info.from
      ? `${signal ?? info.event ?? ""} → ${info.to}`
      : label
        ? describeLabel(entry, definition)
        : (signal ?? info.event),
    info.rule && `by rule ${info.rule}`,
    info.tier && `by ${info.tier}`,
    info.error,
    info.missing &&
      (stillMissing === 0 ? `${info.missing} backfilled` : `${stillMissing ?? info.missing} missing`),
    info.round && `round ${info.round}`,
    attempt > 1 && `attempt ${attempt}`,
    actor && `by ${actor.id}`,
    copied && "from the original run",
  ];
  return details.filter(Boolean).join(" · ");
}

function Bar({
  variant,
  start,
  end,
  scale,
}: {
  variant: string;
  start: number;
  end: number;
  scale: RowProps["scale"];
}) {
  const [left, right] = [scale(start), scale(end)];
  return (
    <span class="track">
      <i
        class={`swatch ${variant}`}
        style={{ left: formatPercent(left), width: formatPercent(right - left) }}
      />
    </span>
  );
}

function UsageCells({ entries }: { entries: Entry[] }) {
  const tokens = entries.reduce((sum, entry) => sum + entry.tokens, 0);
  return (
    <>
      <span>{tokens > 0 && formatCount(tokens)}</span>
      <span>{tokens > 0 && formatEntriesCost(entries)}</span>
    </>
  );
}

function Row({ span, ...rowProps }: RowProps & { span: Span }) {
  const { key, entry, start, end, variant, branches } = span;
  const open = key === rowProps.selected;
  const row = useRef<HTMLDivElement>(null);
  useEffect(() => void (open && row.current!.scrollIntoView({ block: "nearest" })), [open]);
  return (
    <div ref={row} class={open ? "expanded" : ""}>
      <button
        data-row
        class={`span ${variant} ${entry.info.missing && entry.backfills?.at(-1)?.missing !== 0 ? "partial" : ""}`}
        aria-expanded={open}
        onClick={() => navigate(buildLinkWithQuery({ step: open ? null : key }))}
      >
        <span>
          {entry.step ? <StepName path={entry.step} /> : humanize(entry.kind)}{" "}
          <small>{describeSpan(span, rowProps.definition)}</small>
        </span>
        <Bar {...span} scale={rowProps.scale} />
        <span>{variant !== "mark" && formatDuration(end - start)}</span>
        <UsageCells entries={[entry, ...(branches ?? []).flatMap((lane) => lane.entries)]} />
      </button>
      {open && <StepDetail {...rowProps} span={span} />}
      {!!branches?.length && <Branches {...rowProps} lanes={branches} />}
    </div>
  );
}

const isSingleStepCall = (lane: Lane) => isCall(lane) && lane.spans.length === 1;
const hasFailed = (lane: Lane) => isFailure(lane.entries.at(-1)!);
const containsSpan = (lane: Lane, key = "") =>
  key.startsWith(`${lane.name}@`) || key.startsWith(`${lane.name}/`);

function Branches({ lanes, ...rowProps }: RowProps & { lanes: Lane[] }) {
  const [searchText, setSearchText] = useState("");
  const ranked = lanes
    .filter((lane) => getBranchName(lane).toLowerCase().includes(searchText.toLowerCase()))
    .sort(
      (a, b) =>
        +hasFailed(b) - +hasFailed(a) ||
        (lanes.length > BRANCHES_PER_PAGE ? b.end - b.start - (a.end - a.start) : a.start - b.start),
    );
  const [visible, showMoreButton] = useShowMore(ranked, BRANCHES_PER_PAGE);
  const linked = ranked.slice(visible.length).filter((lane) => containsSpan(lane, rowProps.selected));
  return (
    <div class="branches">
      {lanes.length > BRANCHES_PER_PAGE && (
        <div class="row space-between">
          <small>
            {pluralize(lanes.length, "branch", "branches")}, {formatCount(lanes.filter(hasFailed).length)}{" "}
            failed. Failed and slowest first.
          </small>
          <input
            type="search"
            aria-label="Find a branch"
            placeholder="Find a branch"
            onInput={(event) => setSearchText(event.currentTarget.value)}
          />
        </div>
      )}
      {[...visible, ...linked].map((lane) =>
        isSingleStepCall(lane) ? (
          <Row key={lane.name} {...rowProps} span={lane.spans[0]} />
        ) : (
          <Branch key={lane.name} {...rowProps} lane={lane} />
        ),
      )}
      {showMoreButton}
    </div>
  );
}

function Branch({ lane, ...rowProps }: RowProps & { lane: Lane }) {
  const linked = containsSpan(lane, rowProps.selected);
  const [open, setOpen] = useState(linked);
  useEffect(() => void (linked && setOpen(true)), [linked]);
  const last = lane.openSpans.at(-1) ?? lane.spans.at(-1);
  const variant = hasFailed(lane) ? "failed" : last?.open ? last.variant : "fork";
  return (
    <>
      <button data-row class={`span branch ${variant}`} aria-expanded={open} onClick={() => setOpen(!open)}>
        <span>
          {getBranchName(lane)}{" "}
          {variant !== "fork" && last && (
            <small>
              {last.entry.step && <StepName path={last.entry.step} />}{" "}
              {describeSpan(last, rowProps.definition)}
            </small>
          )}
        </span>
        <Bar
          {...lane}
          variant={variant === "fork" && lane.entries.some(({ tokens }) => tokens) ? "model" : variant}
          scale={rowProps.scale}
        />
        <span>{formatDuration(lane.end - lane.start)}</span>
        <UsageCells entries={lane.entries} />
      </button>
      {open && (
        <div class="branches">
          <Spans {...rowProps} spans={lane.spans} />
        </div>
      )}
    </>
  );
}
