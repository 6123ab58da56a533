import { useState } from "preact/hooks";
import { get, createIdempotencyKey, path, post } from "../lib/api";
import { formatDateTime, humanize, pluralize } from "../lib/format";
import { useQuery } from "../lib/hooks";
import { useListPosition } from "../lib/list-position";
import { DAYS, getPeriodBounds, PERIODS } from "../lib/periods";
import { navigate, buildLinkWithQuery, buildLink, type Route } from "../lib/route";
import { createEmptyValue } from "../lib/schema";
import { fetchDefinition, useCurrentUser } from "../lib/session";
import { type Definition, type ListPage, type Run, type SearchScan, STATUSES } from "../lib/types";
import { Dialog, Form } from "../components/dialogs";
import { EmptyState, QueryBoundary, Page, Select } from "../components/common";
import { SchemaEditor } from "../components/schema-editor";
import { applyFilters, Pager, SearchBox } from "../components/lists";
import { type RunRow, RunTable } from "./run-table";

const toIsoTimestamp = (local?: string) => local && new Date(local).toISOString();

export function Runs({ query }: Route) {
  const user = useCurrentUser();
  const { workflow, status, period, from, to, search, until, cursor } = query;
  const runs = useQuery(
    () =>
      get<ListPage<RunRow>>("/runs", {
        workflow,
        status,
        search,
        cursor,
        details: true,
        since: getPeriodBounds(period).since ?? toIsoTimestamp(from),
        until: until ?? getPeriodBounds(period).until ?? toIsoTimestamp(to),
        limit: 50,
      }),
    [workflow, status, period, from, to, search, until, cursor],
    () => (cursor || search ? 30 : 5),
  );
  const createFilterHandler = (name: string) => (value: string) =>
    applyFilters({ [name]: value, ...(name === "period" && { from: null, to: null }) });
  useListPosition(!!runs.data && !query.start);
  const filtered = workflow || status || period || search || cursor;
  const startable = user.listWorkflows("start");
  return (
    <Page
      title="Runs"
      actions={
        startable.length > 0 && (
          <button
            class="primary"
            onClick={() =>
              navigate(
                buildLinkWithQuery({ start: startable.find((name) => name === workflow) ?? startable[0] }),
              )
            }
          >
            Start a run
          </button>
        )
      }
    >
      <div class="row filters">
        <SearchBox value={search} placeholder="Search by id, customer, order…" />
        <Select
          label="Workflow"
          value={workflow}
          options={[["", "All"], ...user.listWorkflows("read").map((name) => [name])]}
          onSelect={createFilterHandler("workflow")}
        />
        <Select
          label="Status"
          value={status}
          options={[
            ["", "All"],
            ...STATUSES.map((s) => [s, s === "needs_human" ? "Needs human" : humanize(s)]),
          ]}
          onSelect={createFilterHandler("status")}
        />
        <Select
          label="Started"
          value={period}
          options={[["", "Any time"], ...DAYS, ...PERIODS, ["between", "Between…"]]}
          onSelect={createFilterHandler("period")}
        />
        {period === "between" &&
          ["from", "to"].map((name) => (
            <label class="inline">
              {humanize(name)}
              <input
                type="datetime-local"
                value={query[name]}
                onChange={(event) => createFilterHandler(name)(event.currentTarget.value)}
              />
            </label>
          ))}
      </div>
      <QueryBoundary query={runs}>
        {({ items, next, scan }) => (
          <>
            {scan && (!scan.is_complete || until) && <ScanNotice {...scan} until={until} />}
            <div class="card scrollable">
              {items.length ? (
                <RunTable runs={items} />
              ) : filtered ? (
                <EmptyState title="No runs match">
                  <a href={buildLink("runs")}>Clear the filters</a>
                </EmptyState>
              ) : (
                <EmptyState title="No runs yet">Runs appear here as soon as they start.</EmptyState>
              )}
            </div>
            <Pager cursor={cursor} next={next} firstLabel="Newest" nextLabel="Older" />
          </>
        )}
      </QueryBoundary>
      {query.start && <StartDialog workflow={query.start} choices={startable} />}
    </Page>
  );
}

function ScanNotice({ count, since, is_complete, until }: SearchScan & { until?: string }) {
  // Rounded up to the next millisecond: a timestamp with fewer digits than the store's must skip no run.
  const nextUntil = since && new Date(Date.parse(since) + 1).toISOString();
  return (
    <p class="notice">
      Searched the inputs of {pluralize(count, "run")}
      {until && ` before ${formatDateTime(until)}`}
      {since && `, back to ${formatDateTime(since)}`}.{" "}
      {!is_complete && (
        <>
          Older runs match only by their id and search fields.{" "}
          <a href={buildLinkWithQuery({ until: nextUntil, cursor: null })}>Search older runs</a>
        </>
      )}
    </p>
  );
}

const closeStartDialog = () => navigate(buildLinkWithQuery({ start: null }));

function StartDialog({ workflow, choices }: { workflow: string; choices: string[] }) {
  const definition = useQuery(() => fetchDefinition(workflow), [workflow]);
  return (
    <Dialog title="Start a run" close={closeStartDialog}>
      <Select
        label="Workflow"
        value={workflow}
        options={choices.map((name) => [name])}
        onSelect={(start) => location.replace(buildLinkWithQuery({ start: start }))}
      />
      <QueryBoundary query={definition}>{(loaded) => <StartForm key={workflow} {...loaded} />}</QueryBoundary>
    </Dialog>
  );
}

function StartForm({ name, input_schema: schema }: Definition) {
  const [input, setInput] = useState(createEmptyValue(schema, schema));
  const [key, setKey] = useState(createIdempotencyKey); // a retry after a lost response starts no duplicate run
  async function start() {
    const run = await post<Run>(path`/workflows/${name}/runs`, input ?? null, {
      headers: { "Idempotency-Key": key },
    });
    location.replace(buildLink("runs", run.id));
  }
  return (
    <Form submitLabel="Start" submit={start} cancel={closeStartDialog}>
      <SchemaEditor
        schema={schema}
        workflow={name}
        value={input}
        onChange={(value) => (setInput(value), setKey(createIdempotencyKey()))}
      />
    </Form>
  );
}
