"""The interface through which the AWS scheduler uses its engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from handrail.journal.records import LaneRow
from handrail.runtime.fan_out.external_tasks import Result
from handrail.runtime.lane import Lane
from handrail.runtime.plan import Plan
from handrail.schedulers.aws.executions import Executions
from handrail.schedulers.aws.settings import Settings
from handrail.stores.dynamodb.store import DynamoStore


class FlushOutbox(Protocol):
    """Send the events and messages of a lane's latest records, then clear its due time."""

    def __call__(
        self,
        lane: Lane,
        *,
        started: bool = False,
        repairing: LaneRow | None = None,
        is_published: bool = False,
    ) -> None: ...


@dataclass(frozen=True, slots=True)
class Services:
    """The resources and callbacks of one invocation."""

    settings: Settings
    store: DynamoStore
    executions: Executions
    get_plan: Callable[[Lane], Plan]
    get_pinned_plan: Callable[[Lane], Plan]
    flush_outbox: FlushOutbox
    schedule_lane: Callable[[Lane], None]
    handle_stopped_lane: Callable[[Lane], None]
    # These take a run id, and execute in the release to which that run is pinned.
    repair_lane: Callable[[str, LaneRow], None]
    fire_timer: Callable[[str, str, int], None]  # of a lane's name and the seq that set the timer
    fail_branch: Callable[[str, dict[str, Any]], None]
    submit_external_result: Callable[[str, str, Result], object]
