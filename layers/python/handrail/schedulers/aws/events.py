"""Publishes run and task events to EventBridge and SNS: at least once, and without business data."""

import json
import time
from collections.abc import Sequence
from itertools import chain
from typing import Any

from handrail import clock
from handrail.aws_clients import get_client, map_in_parallel
from handrail.errors import StoreError
from handrail.journal.info import NodeInfo, StateChangeInfo
from handrail.journal.records import ENDED, ROOT
from handrail.retry_delays import compute_backoff
from handrail.runtime.lane import Lane
from handrail.schedulers.aws.settings import Settings

_MAX_EVENTS_PER_CALL = 10
_MAX_ATTEMPTS = 4

Event = tuple[str, dict[str, Any]]  # detail type, detail


def publish_events(settings: Settings, events: Sequence[Event]) -> None:
    """Publish `events`, retrying rejected entries. Each must be under 25 KB: ten share a 256 KB call."""
    entries = [
        {
            "EventBusName": settings.bus,
            "Source": settings.source,
            "DetailType": kind,
            "Detail": json.dumps(detail),
        }
        for kind, detail in events
    ]
    for attempt in range(_MAX_ATTEMPTS):
        batches = (
            entries[start : start + _MAX_EVENTS_PER_CALL]
            for start in range(0, len(entries), _MAX_EVENTS_PER_CALL)
        )
        if not (entries := list(chain(*map_in_parallel(_put_events, batches)))):
            return
        time.sleep(compute_backoff(0.05, attempt))
    raise StoreError(f"EventBridge refused {len(entries)} events {_MAX_ATTEMPTS} times")


def _put_events(batch: list[dict[str, str]]) -> list[dict[str, str]]:
    """Return the entries that failed, which EventBridge reports with HTTP 200."""
    results = get_client("events").put_events(Entries=batch)["Entries"]
    return [entry for entry, result in zip(batch, results, strict=True) if result.get("ErrorCode")]


def publish_lane_events(
    settings: Settings, lane: Lane, *, started: bool = False, is_idle: bool = False
) -> None:
    """Publish the events of the lane's current state. `run_id`, `lane` and `seq` identify a duplicate.

    A conversation that `is_idle` has no event, since it is idle after every reply.
    """
    assert lane.head
    cursor = lane.cursor
    common_fields = {"run_id": lane.run_id, "workflow": lane.workflow, "lane": lane.name, "seq": lane.seq}
    events: list[Event] = (
        [("Run started", common_fields | {"seq": 0, "status": "running"})] if started else []
    )
    detail = common_fields | {"status": cursor.status, "step": cursor.node}
    if cursor.state in ENDED and lane.name == ROOT:
        # The final hash, kept outside the table, reveals a truncated or rewritten journal.
        final_fields = {"hash": lane.head.hash.hex(), "error": NodeInfo.read(lane.head).error_type}
        events.append((f"Run {cursor.status}", detail | final_fields))
    elif (cursor.status in ("waiting", "needs_human") and not is_idle) or (
        cursor.paused and lane.name == ROOT
    ):
        events.append((f"Run {cursor.status}", detail))
    if lane.task_id and cursor.wait and not cursor.paused:
        parameters = cursor.wait.parameters
        deadline = parameters.get(
            "expires", cursor.wait.deadline
        )  # the wait's deadline is the next escalation
        task = detail | {
            "task_id": lane.task_id,
            "kind": cursor.wait.kind,
            "deadline": clock.to_datetime(deadline).isoformat() if deadline else None,
            "roles": parameters.get("roles", []),
            "assignees": parameters.get("assignees", []),
        }
        events.append(("Task opened", task))
    notices, lane.notices = lane.notices, []
    for record in notices:
        if not record.fields.is_copy:
            change = StateChangeInfo.read(record).announcement
            events.append(("State changed", common_fields | {"seq": record.seq, **change}))
    for kind, message in events if settings.task_topic else []:
        if kind in ("Task opened", "State changed"):
            subject = f"{kind} in workflow {lane.workflow}"
            get_client("sns").publish(
                TopicArn=settings.task_topic, Subject=subject, Message=json.dumps(message)
            )
    publish_events(settings, events)
