/** What a run has used of its own budgets. */
import { get, path } from "../../lib/api";
import { formatCount } from "../../lib/format";
import type { Items } from "../../lib/types";
import { Card, QueryBoundary, StepName } from "../../components/common";
import { UsageMeter } from "../../components/usage-meter";
import { useRecordQuery } from "./queries";
import { getBranchName, type Trace } from "./trace";
import type { RunViewProps } from "./types";

type BudgetUsage = {
  path: string;
  is_default: boolean;
  is_per_turn: boolean;
  instance_count: number;
  measures: { measure: string; limit: number; used: number; lane: string }[];
};

export function Budgets({ run, trace }: RunViewProps) {
  const query = useRecordQuery(() => get<Items<BudgetUsage>>(path`/runs/${run.id}/budgets`), [], trace.lanes);
  const budgets = query.data?.items.filter(({ path, instance_count }) => !path || instance_count) ?? [];
  if (!budgets.length && !query.problem) return null;
  return (
    <Card title="Budgets">
      <QueryBoundary query={query}>
        {() =>
          budgets.map((budget) => (
            <BudgetRow key={`${budget.path} ${budget.is_default}`} budget={budget} trace={trace} />
          ))
        }
      </QueryBoundary>
    </Card>
  );
}

function describeScope({ is_default, is_per_turn, instance_count }: BudgetUsage) {
  const origin = is_default ? "The default budget. " : "";
  if (instance_count <= 1) return origin + (is_per_turn ? "Applies to each turn." : "");
  const instances = `${formatCount(instance_count)} ${is_per_turn ? "turns" : "executions"}`;
  return `${origin}Applies to each of ${instances}. The highest use is shown.`;
}

function BudgetRow({ budget, trace }: { budget: BudgetUsage; trace: Trace }) {
  const { path, instance_count: instanceCount, measures } = budget;
  return (
    <div class="limit">
      <div>
        <strong>{path ? <StepName path={path} /> : "The whole run"}</strong>
        <small>{describeScope(budget)}</small>
      </div>
      <div class="two-columns">
        {measures.map((usage) => {
          const branch = instanceCount > 1 && trace.lanes.find(({ name }) => name && name === usage.lane);
          return (
            <div>
              <UsageMeter {...usage} />
              {branch && <small>in the branch {getBranchName(branch)}</small>}
            </div>
          );
        })}
      </div>
    </div>
  );
}
