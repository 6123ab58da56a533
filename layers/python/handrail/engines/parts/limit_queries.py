"""Lists the use of the budgets and limits that hold across runs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Literal

from handrail import clock
from handrail.aws_clients import map_in_parallel
from handrail.engines.core import EngineCore
from handrail.errors import InvalidInputError
from handrail.journal.header import Metric
from handrail.runtime.budgets.ledger import Amount
from handrail.runtime.limits.keys import compute_key_digest
from handrail.runtime.limits.usage import LimitUsage, list_limit_usage
from handrail.stores.base import Store

if TYPE_CHECKING:  # windowed budgets are imported on first use
    from handrail.runtime.budgets.shared_ledger import Allocation


@dataclass(frozen=True)
class LimitStatus:
    """The use of one measure of a budget or limit, for one key.

    Attributes:
        name: The name of the budget or limit.
        kind: Whether it is a windowed `Budget`, a `RateLimit` or a `ConcurrencyLimit`.
        key: The digest of the key, or None if it has no key.
        measure: "dollars", "tokens", "calls", "requests" or "permits".
        limit: The limit, as the runs last declared it.
        used: What is spent in the current window, or the permits that are held.
        waiting: The number of steps in its queue.
        reserved: What a budget holds for calls in flight.
        per: A budget's window, or a rate limit's period in seconds.
        resets_at: When a budget's window ends.
    """

    name: str
    kind: Literal["budget", "rate", "concurrency"]
    key: str | None
    measure: str
    limit: float
    used: float
    waiting: int
    reserved: float = 0
    per: str | float | None = None
    resets_at: datetime | None = None


class LimitQueries(EngineCore):
    def limits(self, *, name: str | None = None, key: object = None, limit: int = 100) -> list[LimitStatus]:
        """List the budgets and limits that hold across runs, by name. A budget is listed once it is used.

        Args:
            name: Only the budget or limit with this name.
            key: Only the entries for this value of a `key=` function.
            limit: The maximum number of entries.

        Returns:
            One entry for each name, key and measure.

        Raises:
            InvalidInputError: `key` has a type that a key cannot have.
        """
        from handrail.runtime.budgets.maintenance import list_current_allocations

        try:
            digest = None if key is None else compute_key_digest(self.store, key)
        except TypeError as error:
            raise InvalidInputError(str(error)) from None
        allocations = [
            allocation
            for allocation in list_current_allocations(self.store)
            if name in (None, allocation.id.name) and digest in (None, allocation.id.key_digest)
        ]
        budgets = map_in_parallel(lambda each: list(self._iter_budget_statuses(each)), allocations[:limit])
        statuses = [status for budget_statuses in budgets for status in budget_statuses] + [
            _build_limit_status(usage)
            for usage in list_limit_usage(self.store)
            if name in (None, usage.name) and digest in (None, usage.key)
        ]
        return sorted(statuses, key=lambda status: status.name)[:limit]

    def _iter_budget_statuses(self, allocation: Allocation) -> Iterator[LimitStatus]:
        from handrail.runtime.budgets.maintenance import count_waiting_lanes
        from handrail.runtime.budgets.shared_ledger import SharedLedger

        name, window, key_digest, window_end = allocation.id
        spent, committed, _ = SharedLedger(self.store, allocation.id).load_balance()
        waiting_count, resets_at = count_waiting_lanes(self.store, allocation), clock.to_datetime(window_end)
        for measure, limit, used, reserved in zip(
            Amount._fields, allocation.limit, spent, committed.subtract(spent), strict=True
        ):
            if limit != math.inf:
                yield LimitStatus(
                    name, "budget", key_digest or None, measure, limit, used, waiting_count,
                    reserved, window, resets_at,
                )  # fmt: skip


def compute_limit_gauges(store: Store) -> Iterator[list[Metric]]:
    """Yield, for each budget and limit, the percentage used by its highest key and its queues' length."""
    from handrail.runtime.budgets.maintenance import compute_budget_gauges

    yield from compute_budget_gauges(store)
    for name, group in groupby(list_limit_usage(store), attrgetter("name")):
        usages = list(group)
        yield [
            Metric("LimitUsed", max(round(100 * usage.used / usage.limit, 2) for usage in usages), (name,)),
            Metric("LimitWaiting", sum(usage.waiting for usage in usages), (name,)),
        ]


def _build_limit_status(usage: LimitUsage) -> LimitStatus:
    name, key, amounts = usage.name, usage.key or None, (usage.limit, usage.used, usage.waiting)
    if usage.per is None:
        return LimitStatus(name, "concurrency", key, "permits", *amounts)
    return LimitStatus(name, "rate", key, usage.kind, *amounts, per=usage.per)
