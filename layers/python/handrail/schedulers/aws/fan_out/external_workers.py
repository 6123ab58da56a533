"""Exchanges tasks and results with external workers over the event bus."""

import json
import logging
from typing import Any

from handrail.errors import RefusedError
from handrail.journal.records import VALUE
from handrail.runtime.fan_out import external_tasks, semaphore
from handrail.runtime.lane import Lane
from handrail.schedulers.aws import events
from handrail.schedulers.aws.services import Services
from handrail.serialization import codec

TASK_EVENT = "Agent task"
RESULT_EVENT = "Agent result"
_MAX_TASK_BYTES = 200_000  # of the 256 KB that an event may have

logger = logging.getLogger("handrail")


def get_source_prefix(stack_source: str) -> str:
    """Return the event source, less the assignee's name. IAM ties a role to a source, authenticating it."""
    return f"{stack_source}.agent."


def send_task(services: Services, lane: Lane) -> None:
    message = external_tasks.build_task_message(lane)
    detail = message.model_dump(mode="json")
    # Any rule or archive on the bus can read the event, and erasure cannot reach its copies.
    masked_task = codec.to_masked_json(lane.get_payload(lane.cursor.slots[VALUE]).data)
    if masked_task != message.payload["task"] or len(json.dumps(detail)) > _MAX_TASK_BYTES:
        del detail["payload"]["task"]  # the worker fetches it through the engine
    message.log("Published")
    events.publish_events(services.settings, [(TASK_EVENT, detail)])


def receive_result(services: Services, event: dict[str, Any]) -> None:
    assignee = event["source"].removeprefix(get_source_prefix(services.settings.source))
    try:
        result = external_tasks.Result.parse(event["detail"])
        services.submit_external_result(semaphore.parse_holder(result.correlation_id)[0], assignee, result)
    except RefusedError as error:  # delivering it again would not help
        log_fields = {"agent": assignee, "correlation_id": str(event["detail"].get("correlation_id"))[:500]}
        logger.warning("Refused: %s", error, extra=log_fields)
