/** The budgets, rate limits and concurrency limits that hold across runs, with their use. */
import { get } from "../lib/api";
import { formatCount, formatDuration, formatRelativeTime, shortenHash } from "../lib/format";
import { useQuery } from "../lib/hooks";
import { buildLinkWithQuery, navigate, type Route } from "../lib/route";
import { Card, EmptyState, Page, QueryBoundary } from "../components/common";
import { UsageMeter } from "../components/usage-meter";

const MAX_ENTRIES = 200;
const POLL_SECONDS = 5;
const KIND_TITLES = { budget: "Budgets", rate: "Rate limits", concurrency: "Concurrency limits" };

type LimitStatus = {
  name: string;
  kind: keyof typeof KIND_TITLES;
  key: string | null;
  measure: string;
  limit: number;
  used: number;
  waiting: number;
  reserved: number;
  per: string | number | null;
  resets_at: string | null;
};
type LimitPage = { items: LimitStatus[]; more: boolean };

function describePeriod({ per, resets_at }: LimitStatus) {
  if (typeof per === "number") return `per ${formatDuration(per * 1000)}`;
  return per && resets_at ? `per ${per}, resets ${formatRelativeTime(resets_at)}` : "at a time";
}

export function Limits({ query: { name, key } }: Route) {
  const limits = useQuery(
    () => get<LimitPage>("/limits", { name, key, limit: MAX_ENTRIES }),
    [name, key],
    () => POLL_SECONDS,
  );
  function applyFilters(event: SubmitEvent) {
    event.preventDefault();
    const fields = new FormData(event.currentTarget as HTMLFormElement);
    const readField = (field: string) => String(fields.get(field)).trim() || null;
    navigate(buildLinkWithQuery({ name: readField("name"), key: readField("key") }));
  }
  return (
    <Page title="Limits" subtitle="Budgets and limits that hold across runs">
      <form key={`${name}\n${key}`} class="row" role="search" onSubmit={applyFilters}>
        <input type="search" name="name" aria-label="Name" placeholder="Exact name" defaultValue={name} />
        <input
          type="search"
          name="key"
          aria-label="Key"
          placeholder="Key, such as a tenant"
          defaultValue={key}
        />
        <button>Filter</button>
      </form>
      <QueryBoundary query={limits}>
        {({ items, more }) => (
          <>
            {!items.length && (
              <EmptyState title={name || key ? "No limit matches" : "No limit is in use"}>
                A budget with a window, a rate limit or a concurrency limit is listed once a run has used it.
              </EmptyState>
            )}
            {Object.entries(KIND_TITLES).map(([kind, title]) => {
              const statuses = items.filter((status) => status.kind === kind);
              return (
                statuses.length > 0 && (
                  <Card key={kind} title={title}>
                    {statuses.map((status) => (
                      <LimitRow status={status} keyValue={key} />
                    ))}
                  </Card>
                )
              );
            })}
            {more && <p class="notice">Only the first {MAX_ENTRIES} are shown. Filter by name or key.</p>}
          </>
        )}
      </QueryBoundary>
    </Page>
  );
}

function LimitRow({ status, keyValue }: { status: LimitStatus; keyValue?: string }) {
  const { name, key, waiting } = status;
  return (
    <div class="limit">
      <div>
        <strong>{name}</strong>{" "}
        {key && (
          <span class="badge" title="Keys are stored as digests. Filter by a key to find its entry.">
            key {keyValue ?? shortenHash(key)}
          </span>
        )}{" "}
        {waiting > 0 && <span class="badge waiting">{formatCount(waiting)} waiting</span>}
        <small>{describePeriod(status)}</small>
      </div>
      <UsageMeter {...status} />
    </div>
  );
}
