"""Reports the use and the queue length of every limit."""

from typing import NamedTuple

from handrail.runtime.limits.holders import is_abandoned
from handrail.runtime.limits.specs import KeyedLimit, LimitKind, list_keyed_limits
from handrail.stores.base import Store

_MAX_CHECKED_WAITERS = 100  # each check reads a lane, so later entries are assumed to be waiting


class LimitUsage(NamedTuple):
    """The state of one limit and key. `used` counts the current window, or the permits that are held."""

    name: str
    kind: LimitKind
    key: str
    limit: int
    per: float | None
    used: int
    waiting: int


def list_limit_usage(store: Store) -> list[LimitUsage]:
    """Return the state of every limit and key that a step has used, sorted by name."""
    return [
        _measure_usage(store, limit)
        for limit in sorted(list_keyed_limits(store), key=lambda limit: limit[:3])
    ]


def _measure_usage(store: Store, limit: KeyedLimit) -> LimitUsage:
    if limit.per:
        used = limit.get_window(store).get_usage()
    else:
        holders = limit.get_semaphore(store).get_holders()
        used = sum(not is_abandoned(store, holder, acquired_at) for holder, acquired_at in holders.items())
    waiters = limit.get_queue(store).peek(None)
    abandoned_count = sum(
        is_abandoned(store, waiter.holder, waiter.due) for waiter in waiters[:_MAX_CHECKED_WAITERS]
    )
    return LimitUsage(*limit, used, len(waiters) - abandoned_count)
