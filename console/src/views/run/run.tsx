import { useRef, useState } from "preact/hooks";
import { get, path } from "../../lib/api";
import {
  formatDateTime,
  formatCount,
  formatEntriesCost,
  formatCost,
  formatDuration,
  capitalize,
} from "../../lib/format";
import { useQuery } from "../../lib/hooks";
import { buildLinkWithQuery, buildLink, type Route } from "../../lib/route";
import { useCurrentUser } from "../../lib/session";
import {
  type Definition,
  hasEnded,
  type Items,
  type Run,
  type Task,
  type Timeline as TimelineResponse,
} from "../../lib/types";
import {
  Card,
  Checkbox,
  MetricList,
  QueryBoundary,
  Page,
  Status,
  type Tab,
  Tabs,
  ErrorAlert,
} from "../../components/common";
import { FileWorkflowContext, ValueSection } from "../../components/data-view";
import { Audit } from "./audit";
import { Budgets } from "./budgets";
import { Chat } from "./chat";
import { Controls } from "./controls";
import type { RunViewProps } from "./types";
import { EndingNotices } from "./ending";
import { Events } from "./events";
import { History } from "./history";
import { RunGraph } from "./graph";
import { BackfillNotices, DefinitionNotice } from "./notices";
import { findLoops, Rounds } from "./rounds";
import { attachBackfills, fetchEntryData, buildTrace, fetchTimeline } from "./trace";
import { Timeline } from "./timeline";

const IDLE_REFRESH_MS = 30_000;
const MAX_LISTED_TASKS = 3;

type RunCache = { fingerprint?: string; records?: TimelineResponse };

/** Adds the private output and error. Each reveal is an audit record, so it is repeated only if they change. */
function useRevealedRun(run: Run | undefined, reveal: boolean) {
  const isNeeded = reveal && !!run && (run.output !== null || run.error !== null);
  const { data, problem } = useQuery(
    async () => (isNeeded ? get<Run>(path`/runs/${run.id}`, { reveal }) : undefined),
    isNeeded ? [run.status, run.output, run.error] : [],
  );
  return { problem, fields: data && { output: data.output, error: data.error } };
}

async function fetchRunPageData(id: string, cache: RunCache) {
  // Fetch the run before the timeline, so that a finished run's timeline is complete.
  const run = await get<Run>(path`/runs/${id}`);
  const live = !hasEnded(run.status);
  const tasks = live ? (await get<Items<Task>>("/tasks", { run_id: id, mine: false })).items : [];
  // A timeline reads every record of every branch, so an idle run's is refetched only every IDLE_REFRESH_MS.
  const timeBucket = live && Math.floor(Date.now() / IDLE_REFRESH_MS);
  const fingerprint = JSON.stringify([
    run.status,
    run.updated,
    run.erased,
    tasks.map(({ id }) => id),
    timeBucket,
  ]);
  if (run.status === "running" || fingerprint !== cache.fingerprint)
    Object.assign(cache, { records: await fetchTimeline(id), fingerprint });
  const { items, totals, count } = cache.records!;
  await attachBackfills(id, items);
  const trace = buildTrace(items, live ? Date.now() : undefined);
  return { run, trace, totals, tasks, omittedCount: count - items.length };
}

export function RunPage({ id, query }: { id: string; query: Route["query"] }) {
  const user = useCurrentUser();
  const [reveal, setReveal] = useState(false);
  const cache = useRef<RunCache>({}).current;
  const runQuery = useQuery(
    () => fetchRunPageData(id, cache),
    [],
    ({ run }) => (run.status === "running" ? 1 : run.status === "completed" ? 15 : 3),
  );
  const revealed = useRevealedRun(runQuery.data?.run, reveal);
  const definition = useQuery(() => get<Definition>(path`/runs/${id}/definition`), []);
  if (runQuery.problem?.cause === "damaged")
    return (
      <Page title={id} subtitle="A record of this run is damaged, so only its audit trail can be shown.">
        <Audit id={id} />
      </Page>
    );
  if (!runQuery.data || !(definition.data ?? definition.problem))
    return (
      <Page title={id}>
        <QueryBoundary query={{ ...runQuery, data: undefined }}>{() => null}</QueryBoundary>
      </Page>
    );

  const { trace, totals, tasks, omittedCount } = runQuery.data;
  const run = { ...runQuery.data.run, ...revealed.fields };
  const viewProps: RunViewProps = {
    run,
    trace,
    reveal,
    definition: definition.data,
    reload: runQuery.reload,
  };
  const titles = {
    chat: definition.data?.is_conversation && "Conversation",
    history: run.state && "History",
    timeline: "Timeline",
    rounds: findLoops(trace).length > 0 && "Rounds",
    data: "Input and output",
    audit: "Audit trail",
  };
  const tabs = Object.entries(titles).flatMap(([tab, title]): Tab[] =>
    title ? [[tab, title, buildLinkWithQuery({ tab, step: null })]] : [],
  );
  const tab = query.tab ?? (query.step ? "timeline" : tabs[0][0]);
  const acceptsEvents = !!run.state || Object.keys(definition.data?.events ?? {}).length > 0;
  const origin = run.forked_from ?? run.backfill_of;
  return (
    <Page
      title={id}
      subtitle={
        <>
          <Status of={run.interrupted ? "interrupted" : run.status} />
          {run.state && (
            <a class="badge" href={buildLink("machines", run.workflow, { state: run.state })}>
              State: {run.state}
            </a>
          )}
          {run.compensated && <span class="badge">Compensated</span>}
          {run.erased && <span class="badge">Data erased</span>}
          <a href={buildLink("runs", undefined, { workflow: run.workflow })}>{run.workflow}</a>
          <span>started {formatDateTime(run.created)}</span>
          {origin && (
            <a href={buildLink("runs", origin)}>
              {run.forked_from ? "fork" : "backfill"} of {origin}
            </a>
          )}
        </>
      }
      actions={
        <>
          {user.hasPermission("reveal", run.workflow) && (
            <Checkbox label="Show private fields" checked={reveal} onToggle={setReveal} />
          )}
          {user.hasPermission("operate", run.workflow) && <Controls {...viewProps} />}
        </>
      }
    >
      <ErrorAlert problem={runQuery.problem ?? revealed.problem} retry={runQuery.reload} />
      <MetricList
        of={{
          [hasEnded(run.status) ? "Duration" : "Elapsed"]: formatDuration(trace.end - trace.start),
          Steps: formatCount(totals.steps),
          Tokens: formatCount(totals.tokens),
          Cost:
            totals.cost === null
              ? formatEntriesCost(trace.lanes.flatMap(({ entries }) => entries))
              : formatCost(totals.cost),
        }}
      />
      <EndingNotices {...viewProps} />
      <BackfillNotices {...viewProps} />
      <OpenTasks tasks={tasks} />
      {omittedCount > 0 && (
        <p class="notice warning">
          The last {formatCount(omittedCount)} records are not shown. The audit export has them all.
        </p>
      )}
      {acceptsEvents && <Events {...viewProps} />}
      <Tabs tabs={tabs} current={tab} />
      {tab === "timeline" && <DefinitionNotice {...viewProps} />}
      {/* The key drops the payloads that were fetched before an erasure. */}
      <FileWorkflowContext.Provider key={run.erased} value={run.workflow}>
        {tab === "timeline" && (
          <div class={`run ${query.wide ? "enlarged" : ""}`}>
            <div class="card graph">
              <QueryBoundary query={definition}>
                {({ graph }) => (
                  <RunGraph {...viewProps} graph={graph} selected={query.step} wide={!!query.wide} />
                )}
              </QueryBoundary>
            </div>
            <div class="card">
              <Timeline {...viewProps} selected={query.step} />
            </div>
          </div>
        )}
        {tab === "chat" && <Chat {...viewProps} />}
        {tab === "history" && <History {...viewProps} />}
        {tab === "rounds" && <Rounds {...viewProps} />}
        {tab === "data" && <InputAndOutput {...viewProps} />}
        {tab === "audit" && <Audit {...run} />}
      </FileWorkflowContext.Provider>
      {!!definition.data?.budgets?.length && <Budgets {...viewProps} />}
    </Page>
  );
}

function OpenTasks({ tasks }: { tasks: Task[] }) {
  return (
    <>
      {tasks.slice(0, MAX_LISTED_TASKS).map((task) => (
        <p class="notice warning row space-between">
          {capitalize(task.why)} <a href={buildLink("inbox", task.id)}>Open the task</a>
        </p>
      ))}
      {tasks.length > MAX_LISTED_TASKS && (
        <a href={buildLink("inbox", undefined, { run: tasks[0].run_id, all: true })}>All tasks of this run</a>
      )}
    </>
  );
}

function InputAndOutput({ run, trace, reveal }: RunViewProps) {
  const first = useQuery(() => fetchEntryData(run.id, trace.root.entries[0], reveal), [reveal]);
  return (
    <Card title="Input and output">
      <div class="two-columns">
        <QueryBoundary query={first}>
          {({ output }) => <ValueSection title="Input" value={output} />}
        </QueryBoundary>
        {run.status === "completed" ? (
          <ValueSection title="Output" value={run.output} />
        ) : (
          <p class="muted">A run has an output once it completes.</p>
        )}
      </div>
    </Card>
  );
}
