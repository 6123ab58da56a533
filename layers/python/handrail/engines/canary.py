"""Compares the runs routed by a canary table with those routed by the stable table."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from handrail.engines.percentiles import compute_percentile
from handrail.journal.info import CanaryInfo
from handrail.journal.records import ENDED, LaneRow, Record
from handrail.rules.canary import CANARY, STABLE
from handrail.runtime.damage import iter_verified_records, suppress_damage_error, verify_header
from handrail.stores.base import RunFilter, Store


@dataclass(frozen=True)
class Arm:
    runs: int
    statuses: dict[str, int]
    labels: dict[str, int]
    completion_rate: float | None  # of the runs that have ended or need a human
    median_seconds: float | None  # from start to completion
    p95_seconds: float | None


class _Member(NamedTuple):
    """A run that a canary assigned to an arm."""

    arm: str
    status: str
    label: str | None
    seconds: float | None  # None unless it has completed


def compare_arms(
    store: Store, workflow: str, node: str, canary: str, since: float | None = None, limit: int = 1000
) -> dict[str, Arm]:
    """Summarize each arm of `canary` at `node`, over the latest `limit` runs."""

    def load_member(row: LaneRow) -> _Member | None:
        with suppress_damage_error("a run is not in the comparison"):
            for record in iter_node_records(store, row.run_id, node):
                if (info := CanaryInfo.read(record)).name == canary:
                    head = store.get_head(row.run_id, row.lane) if row.status == "completed" else None
                    seconds = verify_header(head).at - row.created if head else None
                    return _Member(info.arm, row.status, record.fields.label, seconds)
        return None

    members = store.map_reads(load_member, store.list_runs(RunFilter(workflow, since=since), limit))
    return {
        arm: _summarize_arm([member for member in members if member and member.arm == arm])
        for arm in (STABLE, CANARY)
    }


def iter_node_records(store: Store, run_id: str, node: str) -> Iterator[Record]:
    """Yield the run's records at `node`, from all its lanes."""
    for lane in store.list_lanes(run_id):
        yield from (
            record for record in iter_verified_records(store, run_id, lane.lane) if record.node == node
        )


def _summarize_arm(members: list[_Member]) -> Arm:
    statuses = Counter(member.status for member in members)
    finished_count = sum(
        count for status, count in statuses.items() if status in ENDED or status == "needs_human"
    )
    seconds = sorted(member.seconds for member in members if member.seconds is not None)
    return Arm(
        len(members),
        dict(statuses),
        dict(Counter(member.label for member in members if member.label is not None)),
        statuses["completed"] / finished_count if finished_count else None,
        median(seconds) if seconds else None,
        compute_percentile(seconds, 95) if seconds else None,
    )
