"""Selects, orders and pages open tasks."""

from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from handrail.engines.search import Search, SearchScan
from handrail.journal.records import ROOT, LaneRow
from handrail.runtime.damage import map_intact
from handrail.runtime.lane import Lane
from handrail.stores.base import Store

TaskOrder = Literal["deadline", "oldest", "newest"]
TaskPageKey = tuple[float, str]  # the sort value and the id of a task

_NO_DEADLINE = 1e18

TASK_OMITTED = "a task is not listed"


class TaskQuery(NamedTuple):
    """Criteria for open tasks. A field that is None matches all of them."""

    run_id: str | None = None
    workflows: Collection[str] | None = None
    search: str | None = None
    order: TaskOrder = "deadline"
    after: TaskPageKey | None = None  # of the previous page's last task

    def matches(self, row: LaneRow) -> bool:
        is_in_run = not self.run_id or row.run_id == self.run_id
        return bool(row.task) and is_in_run and (self.workflows is None or row.workflow in self.workflows)


class OpenTask(NamedTuple):
    lane: Lane
    page_key: TaskPageKey


def select_tasks(store: Store, query: TaskQuery) -> tuple[Iterator[OpenTask], SearchScan | None]:
    """Return the matching tasks, which are loaded on demand, and how far a search has scanned."""
    candidates = _list_run_rows(store, query.run_id) if query.run_id else store.iter_tasks()
    rows: Iterable[LaneRow] = filter(query.matches, candidates)
    scan = None
    if query.search is not None:
        matches = Search(store, query.search).find_tasks(rows)
        rows, scan = filter(query.matches, matches), matches.scan
    if scan or query.order != "deadline":
        rows = sorted(rows, key=lambda row: _get_page_key(row, query.order))
    if query.after:
        rows = _skip_rows(rows, query.order, query.after)
    return _load_tasks(store, rows, query.order), scan


def _list_run_rows(store: Store, run_id: str) -> list[LaneRow]:
    """Build the root's row from its journal, since a run is waiting before the index shows it."""
    if not (root := Lane.find(store, run_id)):
        return []
    return [root.build_index_row(), *(row for row in store.list_lanes(run_id) if row.lane != ROOT)]


def _load_tasks(store: Store, rows: Iterable[LaneRow], order: TaskOrder) -> Iterator[OpenTask]:
    def load_task(row: LaneRow) -> OpenTask | None:
        lane = Lane.load(store, row.run_id, row.lane)
        is_open = lane.task_id and lane.workflow  # the index may lag; `workflow` checks the first record
        return OpenTask(lane, _get_page_key(row, order)) if is_open else None

    return filter(None, map_intact(load_task, rows, TASK_OMITTED))


def _get_page_key(row: LaneRow, order: TaskOrder) -> TaskPageKey:
    values = {"deadline": row.deadline or _NO_DEADLINE, "oldest": row.since, "newest": -row.since}
    return values[order], row.task or ""


def _skip_rows(rows: Iterable[LaneRow], order: TaskOrder, after: TaskPageKey) -> Iterator[LaneRow]:
    """Skip to the row after `after`.

    DynamoDB returns equal deadlines in a stable order that is not that of their ids. So if that task has
    closed, its ties are listed again, which repeats tasks but loses none.
    """
    for value, ties in groupby(rows, lambda row: _get_page_key(row, order)[0]):
        skipped: list[LaneRow] = []
        for row in ties if value == after[0] else ():
            if row.task == after[1]:
                skipped.clear()
                break
            skipped.append(row)
        if value >= after[0]:
            yield from skipped
            yield from ties
