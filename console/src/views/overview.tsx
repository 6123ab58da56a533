import { get } from "../lib/api";
import {
  formatCount,
  formatDuration,
  formatPercent,
  formatShare,
  formatTotalCost,
  pluralize,
} from "../lib/format";
import { useQuery } from "../lib/hooks";
import { getPeriodBounds, PERIODS } from "../lib/periods";
import { navigate, buildLinkWithQuery, buildLink, type Route } from "../lib/route";
import { buildVolumeBars, getIntervalSeconds, type Volume } from "../lib/volume";
import {
  Card,
  EmptyState,
  MetricList,
  QueryBoundary,
  Page,
  Select,
  StepName,
  Table,
} from "../components/common";
import { VolumeChart } from "../components/chart";

const DEFAULT_PERIOD = "168";
const POLL_SECONDS = 30;

type Percentiles = { p50: number; p95: number } | null;
type Usage = { tokens: number; cost: number; is_cost_partial: boolean };
type Step = Usage & {
  step: string;
  attempts: number;
  failure_rate: number | null;
  ms: Percentiles;
  routes?: Record<string, number>;
};
type Stats = Usage & {
  workflow: string;
  runs: number;
  statuses: Record<string, number>;
  failure_rate: number | null;
  seconds: Percentiles;
  open_tasks: number;
  steps: Step[];
  unmeasured_runs: number;
  damaged_runs: number;
  unpriced_calls: number;
  volume: Volume;
};

type StatsResponse = { workflows: Stats[]; more: boolean };

const countUnmeasuredRuns = ({ workflows }: StatsResponse) =>
  workflows.reduce((sum, { unmeasured_runs }) => sum + unmeasured_runs, 0);
const formatMs = (ms?: number) => (ms === undefined ? "–" : formatDuration(ms));
const formatP95 = ({ seconds }: Stats) => formatMs(seconds ? seconds.p95 * 1000 : undefined);
/** While some runs are unread, the tokens and cost are lower bounds. */
const formatTokens = ({ tokens, unmeasured_runs }: Stats) =>
  unmeasured_runs ? (tokens ? `${formatCount(tokens)} (partial)` : "–") : formatCount(tokens);
const formatUsageCost = ({ tokens, cost, is_cost_partial }: Usage) =>
  tokens ? formatTotalCost(cost, is_cost_partial) : "–";
const RateCell = ({ of }: { of: number | null }) => (
  <td class={`number ${of ? "text-error" : "muted"}`} data-title="Failed">
    {formatShare(of)}
  </td>
);

export function Overview({ id, query }: Route) {
  const period = PERIODS.find(([hours]) => hours === query.period)?.[0] ?? DEFAULT_PERIOD;
  const stats = useQuery(
    () =>
      get<StatsResponse>("/stats", {
        since: getPeriodBounds(period).since,
        interval: getIntervalSeconds(Number(period)),
      }),
    [period],
    (response) => (response.more || countUnmeasuredRuns(response) ? 1 : POLL_SECONDS), // each request continues the work
  );
  return (
    <Page
      title="Overview"
      subtitle="Every run that started in the period"
      actions={
        <Select
          label="Period"
          value={period}
          options={PERIODS}
          onSelect={(period) => navigate(buildLinkWithQuery({ period }))}
        />
      }
    >
      <QueryBoundary query={stats}>
        {(response) => {
          if (response.more)
            return (
              <EmptyState title="Counting runs…">
                The first view of a long period takes a while. Later ones are quick.
              </EmptyState>
            );
          const workflowStats = response.workflows.filter(({ runs }) => runs).sort((a, b) => b.runs - a.runs);
          if (!workflowStats.length)
            return (
              <EmptyState title="No runs in this period">Choose a longer one, or start a run.</EmptyState>
            );
          const selected = workflowStats.find(({ workflow }) => workflow === id) ?? workflowStats[0];
          return (
            <>
              <ProgressNotice {...response} />
              <div class="card scrollable workflow-table">
                <Table
                  headers={[
                    "Workflow",
                    "#Runs",
                    "#Failed, of finished",
                    "#P95",
                    "#Open tasks",
                    "#Tokens",
                    "#Cost",
                  ]}
                >
                  {workflowStats.map((item) => (
                    <tr class="clickable" aria-current={item === selected || undefined}>
                      <td>
                        <a data-row href={buildLink("overview", item.workflow, { period })}>
                          {item.workflow}
                        </a>
                      </td>
                      <td class="number">{formatCount(item.runs)}</td>
                      <RateCell of={item.failure_rate} />
                      <td class="number">{formatP95(item)}</td>
                      <td class="number">{formatCount(item.open_tasks)}</td>
                      <td class="number">{formatTokens(item)}</td>
                      <td class="number">{formatUsageCost(item)}</td>
                    </tr>
                  ))}
                </Table>
              </div>
              <WorkflowStats key={selected.workflow} stats={selected} period={period} />
            </>
          );
        }}
      </QueryBoundary>
    </Page>
  );
}

const MeterCell = ({ share }: { share: number }) => (
  <td class="meter">
    <span class="track">
      <i class="swatch work" style={{ width: formatPercent(share) }} />
    </span>
  </td>
);

function ProgressNotice(response: StatsResponse) {
  const count = countUnmeasuredRuns(response);
  return (
    count > 0 && (
      <p class="notice" role="status">
        Still reading {pluralize(count, "run")}. The counts are complete; times, steps, routes, tokens and
        costs are not yet.
      </p>
    )
  );
}

function WorkflowStats({ stats, period }: { stats: Stats; period: string }) {
  const { workflow } = stats;
  const routers = stats.steps.filter(({ routes }) => routes);
  const failed = (
    <a href={buildLink("runs", undefined, { workflow, status: "failed", period })}>
      {formatCount(stats.statuses.failed ?? 0)}
    </a>
  );
  return (
    <>
      <h2 class="section">{workflow}</h2>
      <MetricList
        of={{
          Runs: formatCount(stats.runs),
          Failed: failed,
          "P95 of a run": formatP95(stats),
          "Open tasks": formatCount(stats.open_tasks),
          Tokens: formatTokens(stats),
          Cost: formatUsageCost(stats),
        }}
      />
      {stats.unpriced_calls > 0 && (
        <p class="notice warning">
          The cost omits {pluralize(stats.unpriced_calls, "call")} of a model without a price.
        </p>
      )}
      {stats.damaged_runs > 0 && (
        <p class="notice danger">
          The figures omit the damaged records of {pluralize(stats.damaged_runs, "run")}.
        </p>
      )}
      <div class="two-columns">
        <Card title="Volume">
          <VolumeChart bars={buildVolumeBars(stats.volume, Number(period))} />
        </Card>
        {routers.length > 0 && (
          <Card title="Route shares" flush>
            {routers.map(({ step, routes }) => (
              <Table headers={[step, "", "#Share"]}>
                {Object.entries(routes!).map(([label, share]) => (
                  <tr>
                    <td>{label}</td>
                    <MeterCell share={share} />
                    <td class="number">{formatShare(share)}</td>
                  </tr>
                ))}
              </Table>
            ))}
          </Card>
        )}
      </div>
      <Card title="Steps, slowest first" flush>
        <StepTable steps={stats.steps} />
      </Card>
    </>
  );
}

function StepTable(props: { steps: Step[] }) {
  const steps = props.steps
    .filter(({ attempts, tokens }) => attempts || tokens)
    .sort((a, b) => (b.ms?.p95 ?? -1) - (a.ms?.p95 ?? -1));
  return (
    <div class="step-table">
      <Table headers={["Step", "", "#P95", "#Median", "#Attempts", "#Failure rate", "#Cost"]}>
        {steps.map((step) => (
          <tr>
            <td>
              <StepName path={step.step} />
            </td>
            {step.ms ? <MeterCell share={step.ms.p95 / (steps[0].ms!.p95 || 1)} /> : <td />}
            <td class="number" data-title="P95">
              {formatMs(step.ms?.p95)}
            </td>
            <td class="number" data-title="Median">
              {formatMs(step.ms?.p50)}
            </td>
            <td class="number" data-title="Attempts">
              {formatCount(step.attempts)}
            </td>
            <RateCell of={step.failure_rate} />
            <td class="number" data-title="Cost">
              {formatUsageCost(step)}
            </td>
          </tr>
        ))}
      </Table>
    </div>
  );
}
