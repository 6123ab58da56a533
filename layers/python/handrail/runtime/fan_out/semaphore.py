"""The permits of branches, for `max_concurrent`. A branch holds its permit until it ends."""

from collections.abc import Callable, Collection

from handrail import clock
from handrail.journal.info import StateChangeInfo
from handrail.journal.kinds import RecordKind
from handrail.journal.records import ENDED
from handrail.runtime.fan_out import joins
from handrail.runtime.lane import Lane
from handrail.runtime.limits.semaphore import MAX_PERMITS as MAX_PERMITS
from handrail.runtime.limits.semaphore import Semaphore
from handrail.runtime.plan import DEFAULT_STEP_TIMEOUT
from handrail.stores.base import Store


def format_holder(run_id: str, lane: str) -> str:
    """Return a branch's holder id. Run ids contain no slash, and child lane names start with one."""
    return run_id + lane


def parse_holder(holder: str) -> tuple[str, str]:
    run_id, slash, rest = holder.partition("/")
    return run_id, slash + rest


def get_holders(store: Store, assignee: str) -> dict[str, float]:
    """Return the time at which each holder acquired its permit."""
    return Semaphore(store, assignee).get_holders()


def acquire_permits(store: Store, assignee: str, limit: int, requested: Collection[str]) -> list[str]:
    """Acquire permits for `requested`, up to `limit` in total, and return those that now hold one."""
    return Semaphore(store, assignee).acquire(limit, requested)


def release_permits(store: Store, assignee: str, *names: str) -> None:
    Semaphore(store, assignee).release(*names)


def reclaim_permits(
    store: Store, assignee: str, is_driven: Callable[[str], bool] = lambda run_id: True
) -> None:
    """Release the permits of branches whose worker died, or that were abandoned while suspended."""
    Semaphore(store, assignee).reclaim(
        lambda name, acquired_at: _is_stale_holder(store, name, acquired_at, is_driven)
    )


def _is_stale_holder(store: Store, name: str, acquired_at: float, is_driven: Callable[[str], bool]) -> bool:
    run_id, lane_name = parse_holder(name)
    lane = Lane.find(store, run_id, lane_name)
    if (not lane or lane.cursor.runnable) and not is_driven(run_id):
        return True  # it acquires a permit again when its run is resumed
    if lane and lane.parent and lane.cursor.state not in ENDED:
        return not lane.cursor.runnable and not joins.is_awaited(lane.parent.cursor, lane)
    head = lane and lane.head
    if head and not (head.kind == RecordKind.CANCELLED and StateChangeInfo.read(head).source == "running"):
        return True
    # Its worker is about to open the lane, or is still inside a step that cannot be killed.
    return clock.now() > (head.at if head else acquired_at) + DEFAULT_STEP_TIMEOUT
