"""A run's journal in time order, with each step's duration, tokens and cost."""

from collections.abc import Iterable, Iterator
from typing import Any

from handrail.engines.base import Engine
from handrail.engines.views import serialize_record
from handrail.journal.header import RecordedUsage
from handrail.journal.info import NodeInfo
from handrail.journal.kinds import RecordKind
from handrail.journal.records import Record
from handrail.patterns.swarm.tasks import find_partition
from handrail.runtime.reveals import record_reveal
from handrail.stores.base import Store

Event = dict[str, Any]


def build_timeline(engine: Engine, run_id: str, *, data: bool = False, reveal: bool = False) -> list[Event]:
    """Return the serialized records of all lanes, each with its `tokens` and `cost`.

    A step's checkpoints, such as model calls, are in the `notes` of the record that ends or defers
    its attempt.
    """
    store = engine.store
    if data and reveal:
        record_reveal(store, run_id, "journal", get_default_actor=engine.caller)
    events = [
        event
        for lane in engine.list_lane_names(run_id)
        for event in _iter_lane_events(store, store.read(run_id, lane), data, reveal)
    ]
    return [event for _, event in sorted(events, key=lambda timed: timed[0])]


def compute_totals(events: list[Event]) -> dict[str, Any]:
    """Sum the run's steps, tokens and cost, excluding records copied from a fork's original."""
    events = [event for event in events if not event["copied"]]
    usages = [
        usage
        for event in events
        for record in (event, *event.get("notes", ()))
        if (usage := RecordedUsage.from_info(record["info"]))
    ]
    return {
        "steps": sum(event["kind"] == RecordKind.STEP for event in events),
        **_sum_usage(events),
        "cache_read_tokens": sum(usage.cache_read_tokens for usage in usages),
        "cache_write_tokens": sum(usage.cache_write_tokens for usage in usages),
    }


def _iter_lane_events(
    store: Store, records: Iterable[Record], data: bool, reveal: bool
) -> Iterator[tuple[float, Event]]:
    checkpoints: list[tuple[float, Event]] = []
    timestamp, seen = 0.0, dict[int, Any]()
    for record in records:
        timestamp = max(timestamp, record.at)  # workers' clocks may disagree, but a lane's order is certain
        event = serialize_record(store, record, data=data, reveal=reveal, seen=seen)
        event["copied"] = record.fields.is_copy
        if record.seq == 0 and (partition := find_partition(store, record)) is not None:
            event["partition"] = partition
        usage = record.usage
        event["tokens"] = usage.total_tokens if usage else 0
        # A call that used no tokens is free, even if its model has no known price.
        event["cost"] = usage.cost if usage and (event["tokens"] or usage.cost) else 0
        if record.kind == RecordKind.CHECKPOINT:
            checkpoints.append((timestamp, event))
            continue
        # The records of a fork and its join remain, since they enclose the branches.
        if NodeInfo.read(record).is_internal and record.kind in (RecordKind.MOVED, RecordKind.FORK_UPDATED):
            continue
        if "ms" in event:
            event.setdefault("attempt", 1)
        if checkpoints and ("ms" in event or record.kind == RecordKind.DEFERRED):
            event["notes"] = [checkpoint for _, checkpoint in checkpoints]
            event.update(_sum_usage([event, *event["notes"]]))
            checkpoints = []
        yield timestamp, event
    yield from checkpoints  # of a step that is still in progress


def _sum_usage(events: list[Event]) -> dict[str, Any]:
    """Sum tokens and cost. The cost is None if any call's price is unknown."""
    costs = [event["cost"] for event in events]
    return {
        "tokens": sum(event["tokens"] for event in events),
        "cost": None if None in costs else round(sum(map(float, costs)), 10),
    }
