"""Queues the requests of branches that need a permit, and publishes each when one is released.

Nothing polls: every enqueue and every release then admits as many requests as there are free permits.
"""

import math
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import batched
from typing import NamedTuple

from pydantic import BaseModel

from handrail import clock
from handrail.aws_clients import map_in_parallel
from handrail.runtime.fan_out import semaphore
from handrail.runtime.fan_out.external_tasks import Message
from handrail.runtime.limits.semaphore import Semaphore
from handrail.runtime.limits.wait_queue import Waiter
from handrail.schedulers.aws import events
from handrail.schedulers.aws.services import Services

BRANCH_EVENT = "Branch requested"
BATCH_EVENT = "Branch batch requested"
MAX_BATCH_SIZE = 16  # as many as `map_in_parallel` runs at once


class Limit(NamedTuple):
    """An assignee's `max_concurrent`, or a fork's `concurrency`."""

    name: str
    permit_count: int


class Request(Message):
    """A request to run one branch. It only identifies the branch: the input is in the journal."""

    worker: str  # the permission profile whose queue gets it
    forked: float
    expires: float | None = None
    limits: tuple[Limit, ...] = ()

    @property
    def expired(self) -> bool:
        """Whether the TTL has passed. An expired branch needs no permit: it is only recorded as dropped."""
        return self.expires is not None and clock.now() >= self.expires


class RequestBatch(BaseModel):
    """Requests for branches of one fork that differ only in their index and key."""

    template: Request  # its `correlation_id` lacks the key
    keys: dict[int, str]  # by branch index

    def list_requests(self) -> list[Request]:
        template = self.template
        return [
            template.model_copy(
                update={
                    "correlation_id": template.correlation_id + key,
                    "payload": template.payload | {"index": index},
                }
            )
            for index, key in self.keys.items()
        ]


def format_fork_limit_name(run_id: str, group: str) -> str:
    """Return the semaphore name of a fork. It starts with "!", which no assignee's name does."""
    return "!" + sha256(f"{run_id}{group}".encode()).hexdigest()[:32]


def publish_requests(services: Services, requests: Sequence[Request]) -> None:
    for request in requests:
        request.log("Published")
    events.publish_events(
        services.settings, [(BRANCH_EVENT, request.model_dump(mode="json")) for request in requests]
    )


def publish_batches(services: Services, requests: Sequence[Request], id_prefix: str) -> None:
    """Publish `requests` in equal batches. They differ only in index and in their id after `id_prefix`."""
    batch_count = math.ceil(len(requests) / MAX_BATCH_SIZE)
    template = requests[0].model_copy(update={"correlation_id": id_prefix})
    keys = [
        (request.payload["index"], request.correlation_id.removeprefix(id_prefix)) for request in requests
    ]
    for request in requests:
        request.log("Published")
    batches = (
        RequestBatch(template=template, keys=dict(chunk))
        for chunk in batched(keys, math.ceil(len(keys) / batch_count), strict=False)
    )
    events.publish_events(
        services.settings, [(BATCH_EVENT, batch.model_dump(mode="json")) for batch in batches]
    )


def enqueue_requests(services: Services, limit: Limit, requests: Sequence[Request]) -> None:
    """Queue `requests` for a permit, behind the branches of earlier forks."""
    queue = _get_semaphore(services, limit.name).queue

    def store_request(request: Request) -> None:
        request.log("Held")
        ticket = f"{request.forked:.3f}/{request.payload['index']:05}"
        queue.try_put(
            Waiter(ticket, request.correlation_id, limit.permit_count, message=request.model_dump_json())
        )

    map_in_parallel(store_request, requests)
    admit_queued_requests(services, limit.name)


def admit_queued_requests(services: Services, name: str, shards: Iterable[int] | None = None) -> None:
    def publish_waiters(waiters: Sequence[Waiter]) -> None:
        publish_requests(services, [Request.model_validate_json(waiter.message) for waiter in waiters])

    _get_semaphore(services, name).admit(publish_waiters, shards)


def acquire_permits(services: Services, request: Request) -> bool:
    """Return whether the branch holds all its permits. If not, queue it for the first missing one."""
    for limit in request.limits:
        if not semaphore.acquire_permits(
            services.store, limit.name, limit.permit_count, [request.correlation_id]
        ):
            enqueue_requests(services, limit, [request])
            return False
    return True


def release_permit(services: Services, name: str, holder: str) -> None:
    admit_queued_requests(services, name, _get_semaphore(services, name).release(holder))


def reclaim_permits(services: Services, name: str) -> None:
    semaphore.reclaim_permits(services.store, name)
    admit_queued_requests(services, name)


def _get_semaphore(services: Services, name: str) -> Semaphore:
    return Semaphore(services.store, name, map_in_parallel)
