import { useRef, useState } from "preact/hooks";
import { get } from "../../lib/api";
import { formatCount, pluralize } from "../../lib/format";
import { useQuery } from "../../lib/hooks";
import { useListPosition } from "../../lib/list-position";
import { buildLink, getCurrentRoute, type Route } from "../../lib/route";
import type { ListPage, TaskSummary } from "../../lib/types";
import { Checkbox, EmptyState, QueryBoundary, Page } from "../../components/common";
import { applyFilters, Pager } from "../../components/lists";
import { BatchActions } from "./batch";
import { buildFilterQuery, InboxFilters, ORDERS } from "./filters";
import { OpenTask } from "./open-task";
import { TaskRow } from "./task-row";

const PAGE_SIZE = 100;

export function Inbox({ id, query }: Route) {
  const filters = buildFilterQuery(query);
  const tasks = useQuery(
    () => get<ListPage<TaskSummary>>("/tasks", { ...filters, limit: PAGE_SIZE }),
    [filters],
    () => 5,
  );
  useListPosition(!!tasks.data && !id);
  const [selectedIds, setSelectedIds] = useState<string[]>([]);
  const items = tasks.data?.items ?? [];
  // Holds the tasks answered since the list was fetched, so that none of them opens as the next one.
  const answeredIds = useRef(new WeakMap<TaskSummary[], string[]>()).current;

  function onAnswered(taskIds: string[]) {
    const excludedIds = [...(answeredIds.get(items) ?? []), ...taskIds];
    answeredIds.set(items, excludedIds);
    setSelectedIds((previous) => previous.filter((selectedId) => !taskIds.includes(selectedId)));
    const route = getCurrentRoute(); // a slow answer must not close what the user has opened since
    if (route.section === "inbox" && route.id && taskIds.includes(route.id))
      location.replace(buildLink("inbox", findNextTask(items, route.id, excludedIds)?.id, route.query));
    tasks.reload();
  }
  const isFiltered = query.search || query.run || query.workflow || query.approval || query.cursor;
  const order = ORDERS.find(([value]) => value === query.order) ?? ORDERS[0];
  return (
    <Page
      title="Inbox"
      subtitle={
        items.length > 0 &&
        `${pluralize(items.length, "task")}${tasks.data!.next || query.cursor ? " on this page" : ""}, ${order[1].toLowerCase()}`
      }
      actions={
        <Checkbox
          label="Include other people's tasks"
          checked={!!query.all}
          onToggle={(all) => applyFilters({ all: all || null })}
        />
      }
    >
      <InboxFilters query={query} isTaskOpen={!!id} />
      <div class={`inbox ${id ? "expanded" : ""}`}>
        <div class="card list">
          <QueryBoundary query={tasks}>
            {({ next, scan }) => (
              <>
                <BatchActions {...{ items, selectedIds, setSelectedIds, onAnswered }} />
                {items.length > 0 ? null : isFiltered ? (
                  <EmptyState title="No tasks match">
                    <a href={buildLink("inbox", id, { all: query.all })}>Clear the filters</a>
                  </EmptyState>
                ) : (
                  <EmptyState title="No open tasks">New tasks appear here automatically.</EmptyState>
                )}
                {items.map((task) => (
                  <TaskRow
                    key={task.id}
                    task={task}
                    href={buildLink("inbox", task.id, query)}
                    isCurrent={task.id === id}
                    isSelected={selectedIds.includes(task.id)}
                    onSelect={(isSelected) =>
                      setSelectedIds((ids) =>
                        isSelected ? [...ids, task.id] : ids.filter((other) => other !== task.id),
                      )
                    }
                  />
                ))}
                {scan && !scan.is_complete && (
                  <p class="card-body muted">
                    Searched the inputs of the first {formatCount(scan.count)} tasks. The others match only by
                    their search fields.
                  </p>
                )}
                <Pager cursor={query.cursor} next={next} />
              </>
            )}
          </QueryBoundary>
        </div>
        {id ? (
          <div class="stack">
            <a class="back" href={buildLink("inbox", undefined, query)}>
              ← All tasks
            </a>
            <OpenTask key={id} id={id} onAnswered={() => onAnswered([id])} />
          </div>
        ) : (
          items.length > 0 && (
            <EmptyState title="Choose a task">
              <kbd>j</kbd> and <kbd>k</kbd> move through the list, and <kbd>Enter</kbd> opens. <kbd>a</kbd>{" "}
              approves and <kbd>r</kbd> rejects.
            </EmptyState>
          )
        )}
      </div>
    </Page>
  );
}

/** Returns the nearest task after `currentId` or, at the end of the list, before it. */
function findNextTask(tasks: TaskSummary[], currentId: string, excludedIds: string[]) {
  const index = tasks.findIndex(({ id }) => id === currentId);
  const candidates = [...tasks.slice(index + 1), ...tasks.slice(0, index + 1).reverse()];
  return candidates.find(({ id }) => !excludedIds.includes(id));
}
