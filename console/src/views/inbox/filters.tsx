import { humanize } from "../../lib/format";
import { useQuery } from "../../lib/hooks";
import type { Route } from "../../lib/route";
import { fetchDefinition, useCurrentUser } from "../../lib/session";
import { Select } from "../../components/common";
import { applyFilters, SearchBox } from "../../components/lists";

// No approval has these names.
const KINDS: Record<string, string> = { "!escalated": "needs_human", "!replies": "reply" };

export const ORDERS = [
  ["deadline", "Soonest deadline first"],
  ["oldest", "Oldest first"],
  ["newest", "Newest first"],
];

/** Converts the route's query to that of GET /tasks. */
export const buildFilterQuery = ({
  all,
  run,
  workflow,
  approval,
  search,
  order,
  cursor,
}: Route["query"]) => ({
  mine: !all,
  run_id: run,
  ...{ workflow, search, order, cursor },
  ...(Object.hasOwn(KINDS, approval ?? "") ? { kind: KINDS[approval!] } : { approval }),
});

export function InboxFilters({ query, isTaskOpen }: { query: Route["query"]; isTaskOpen: boolean }) {
  const workflows = Object.keys(useCurrentUser().permissions).sort();
  const definitions = useQuery(() => Promise.all(workflows.map(fetchDefinition)), workflows).data ?? [];
  const approvals = definitions
    .filter(({ name }) => !query.workflow || name === query.workflow)
    .flatMap(({ approvals = [] }) => approvals);
  if (query.approval && !Object.hasOwn(KINDS, query.approval)) approvals.push(query.approval);
  return (
    <div class={`row filters ${isTaskOpen ? "wide-only" : ""}`}>
      {query.run && (
        <button title="Remove this filter" onClick={() => applyFilters({ run: null })}>
          Run {query.run} ×
        </button>
      )}
      <SearchBox value={query.search} placeholder="Search tasks" />
      <Select
        label="Workflow"
        value={query.workflow}
        options={[["", "All"], ...workflows.map((name) => [name])]}
        onSelect={(workflow) => applyFilters({ workflow, approval: null })}
      />
      <Select
        label="Approval"
        value={query.approval}
        options={[
          ["", "All"],
          ...[...new Set(approvals)].sort().map((name) => [name, humanize(name)]),
          ["!escalated", "Escalated steps"],
          ...(definitions.some(({ is_conversation }) => is_conversation)
            ? [["!replies", "Replies to users"]]
            : []),
        ]}
        onSelect={(approval) => applyFilters({ approval })}
      />
      <Select
        label="Sort"
        value={query.order ?? ORDERS[0][0]}
        options={ORDERS}
        onSelect={(order) => applyFilters({ order })}
      />
    </div>
  );
}
