"""Reads the use of windowed budgets across runs, and deletes the windows that have ended."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator

from pydantic_core import from_json

from handrail import clock
from handrail.aws_clients import map_in_parallel
from handrail.journal.header import Metric
from handrail.runtime.budgets.ledger import Amount
from handrail.runtime.budgets.shared_accounts import QueueEntry
from handrail.runtime.budgets.shared_ledger import Allocation, SharedLedger, iter_allocations
from handrail.stores.base import Store

_RETENTION_SECONDS = 3600  # after a window's end, for calls in flight and for workers whose clocks lag
_MAX_CLEANUP_SECONDS = 10


def list_current_allocations(store: Store) -> list[Allocation]:
    """Return the allocations of the windows that have not ended, sorted by name and key."""
    now = clock.now()
    current = (allocation for allocation in iter_allocations(store) if allocation.id.window_end > now)
    return sorted(current, key=lambda allocation: allocation.id)


def count_waiting_lanes(store: Store, allocation: Allocation) -> int:
    """Count the lanes that still wait for the next window. A cancelled lane leaves its entry behind."""
    if not allocation.ticket_count:
        return 0

    def is_waiting(entry: QueueEntry) -> bool:
        head = store.get_head(entry.run_id, entry.lane)
        return bool(head and head.cursor.wait and head.cursor.wait.deadline == entry.due_at)

    documents = store.list_documents(SharedLedger(store, allocation.id).queue_namespace)
    return sum(map_in_parallel(is_waiting, (QueueEntry(*from_json(document.data)) for document in documents)))


def compute_budget_gauges(store: Store) -> Iterator[list[Metric]]:
    """Yield, for each budget, the percentage spent by its highest key and the number of waiting lanes."""
    by_name: dict[str, list[Allocation]] = defaultdict(list)
    for allocation in list_current_allocations(store):
        by_name[allocation.id.name].append(allocation)
    for name, allocations in by_name.items():
        highest = 0.0
        for allocation in sorted(allocations, key=_compute_max_percent, reverse=True):
            if _compute_max_percent(allocation) <= highest:
                break
            spent = SharedLedger(store, allocation.id).load_balance().spent
            highest = max(highest, _compute_percent(spent, allocation.limit))
        waiting_count = sum(count_waiting_lanes(store, allocation) for allocation in allocations)
        yield [Metric("BudgetUsed", highest, (name,)), Metric("BudgetWaiting", waiting_count, (name,))]


def delete_expired_windows(store: Store) -> None:
    """Delete the ledgers of old windows. What does not fit the time limit is left for the next call."""
    cutoff, deadline = clock.now() - _RETENTION_SECONDS, time.monotonic() + _MAX_CLEANUP_SECONDS

    def delete_ledger(allocation: Allocation) -> None:
        if time.monotonic() < deadline:
            SharedLedger(store, allocation.id).delete()

    map_in_parallel(delete_ledger, (a for a in iter_allocations(store) if a.id.window_end < cutoff))


def _compute_max_percent(allocation: Allocation) -> float:
    return _compute_percent(allocation.total, allocation.limit)


def _compute_percent(amount: Amount, limit: Amount) -> float:
    """Return the highest percentage of `limit` that any measure of `amount` has reached."""
    pairs = (pair for pair in zip(amount, limit, strict=True) if pair[1] != math.inf)
    return max((round(100 * used / maximum, 2) if maximum else 100 for used, maximum in pairs), default=0)
