/** The parts that the lists of runs, tasks and entities share. Their state is in the URL. */
import type { Query } from "../lib/api";
import { humanize } from "../lib/format";
import { buildLinkWithQuery, navigate } from "../lib/route";

/** Changes filters, which returns a list to its first page. */
export const applyFilters = (changes: Query) =>
  navigate(buildLinkWithQuery({ ...changes, cursor: null, until: null }));

export function SearchBox({ value = "", placeholder }: { value?: string; placeholder: string }) {
  function onSubmit(event: Event & { currentTarget: HTMLFormElement }) {
    event.preventDefault();
    applyFilters({ search: String(new FormData(event.currentTarget).get("search")).trim() });
  }
  return (
    <form role="search" class="search" onSubmit={onSubmit}>
      <input
        key={value}
        type="search"
        name="search"
        aria-label="Search"
        placeholder={placeholder}
        maxLength={200}
        defaultValue={value}
        onInput={({ currentTarget }) => value && !currentTarget.value && applyFilters({ search: null })}
      />
    </form>
  );
}

type PagerProps = {
  cursor?: string;
  next: string | null;
  firstLabel?: string;
  nextLabel?: string;
  /** Pins the defaults that the cursor depends on. */ query?: Query;
};

export function Pager({
  cursor,
  next,
  firstLabel = "First page",
  nextLabel = "Next page",
  query,
}: PagerProps) {
  if (!cursor && !next) return null;
  return (
    <nav class="row pager" aria-label="Pages">
      {cursor && (
        <a class="button" href={buildLinkWithQuery({ cursor: null })}>
          {firstLabel}
        </a>
      )}
      {next && (
        <a
          class="button"
          href={buildLinkWithQuery({ ...query, cursor: next })}
          onClick={({ currentTarget }) => currentTarget.parentElement!.parentElement!.scrollIntoView()}
        >
          {nextLabel}
        </a>
      )}
    </nav>
  );
}

/** Formats values by the path of their field. A scalar's path is empty. */
export const formatFields = (fields: Record<string, string>) =>
  Object.entries(fields)
    .map(([name, value]) => (name ? `${humanize(name.replaceAll(".", " "))}: ${value}` : value))
    .join(" · ");
