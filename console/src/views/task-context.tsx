/** A task's context: the rules that routed the run to it, and the changes that loops made before it. */
import { get, path } from "../lib/api";
import { useQuery } from "../lib/hooks";
import { toText } from "../lib/json";
import type { Items, Task } from "../lib/types";
import { QueryBoundary } from "../components/common";
import { DiffView } from "../components/data-view";
import { fetchDraft, findLoops } from "./run/rounds";
import { buildTrace, fetchTimeline } from "./run/trace";

const MAX_ITEMS = 5;

async function fetchTaskContext({ id, run_id }: Task, reveal: boolean) {
  const [{ items }, lanes] = await Promise.all([
    fetchTimeline(run_id),
    get<Items<{ lane: string; task: string | null }>>(path`/runs/${run_id}/lanes`),
  ]);
  const taskLane = lanes.items.find(({ task }) => task === id)?.lane ?? "";
  const isAncestorLane = ({ lane }: { lane: string }) => `${taskLane}/`.startsWith(`${lane}/`);
  const fixes = findLoops(buildTrace(items))
    .filter(isAncestorLane)
    .slice(-MAX_ITEMS)
    .map(({ rounds }) =>
      Promise.all([rounds[0], rounds.at(-1)!].map((round) => fetchDraft(run_id, round, reveal))),
    );
  const routes = items.filter((entry) => entry.info.rule && isAncestorLane(entry)).slice(-MAX_ITEMS);
  return { routes, fixes: await Promise.all(fixes) };
}

export function TaskContext({ task, reveal }: { task: Task; reveal: boolean }) {
  return (
    <QueryBoundary query={useQuery(() => fetchTaskContext(task, reveal), [task.id, reveal])}>
      {({ routes, fixes }) => (
        <>
          {routes.map(({ label, info }) => (
            <p class="muted">
              The rule <code>{toText(info.rule)}</code> sent it to <code>{label}</code>.
            </p>
          ))}
          {fixes.map(([first, last]) => (
            <section class="value" aria-label="Changed from the original">
              <h3>Changed from the original</h3>
              <DiffView before={first.draft} after={last.draft} />
            </section>
          ))}
        </>
      )}
    </QueryBoundary>
  );
}
