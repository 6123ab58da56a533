"""Routes for workflows, their statistics and their uploaded files."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Annotated

from pydantic import Field

from handrail.api import responses
from handrail.api.access import STAFF_PERMISSIONS, Permission
from handrail.api.calls import Call
from handrail.api.idempotency import create_once
from handrail.api.paging import Cursor, format_cursor
from handrail.api.routes.runs import assume_utc
from handrail.api.routing import BINARY, HttpResponse, Limit, Name, RouteGroup, build_attachment
from handrail.definition.documents import File
from handrail.engines.views import StateCount, StateOccupancy
from handrail.errors import NotFoundError
from handrail.runtime import uploads
from handrail.runtime.reveals import record_reveal

_STATS_TIMEOUT_SECONDS = 8  # API Gateway times out after 30 s; the next request continues the work

Interval = Annotated[
    int, Field(ge=60, le=10**9, description="Add `volume`, in intervals of this many seconds")
]

routes = RouteGroup("workflows")


@routes.add("GET /me", "get_caller")
def get_caller(call: Call) -> responses.Identity:
    """Get the caller's identity and permissions."""
    return responses.Identity(
        id=call.actor.id, roles=list(call.actor.roles), permissions=list_visible_workflows(call)
    )


@routes.add("GET /workflows", "list_workflows")
def list_workflows(call: Call) -> responses.Items[responses.WorkflowSummary]:
    """List the workflows on which the caller has any permission."""
    visible = list_visible_workflows(call)
    return responses.Items(
        items=[responses.WorkflowSummary(name=name, permissions=visible[name]) for name in visible]
    )


@routes.add("GET /workflows/<workflow>", "get_workflow")
def get_workflow(call: Call, workflow: str) -> responses.WorkflowDescription:
    """Get a workflow's schemas, graph, decision tables and state machines."""
    call.caller.require(workflow, *STAFF_PERMISSIONS)
    return responses.WorkflowDescription(**call.engine.describe(workflow))


@routes.add("GET /stats", "list_stats")
def list_stats(
    call: Call, since: datetime | None = None, interval: Interval | None = None
) -> responses.Statistics:
    """Get the statistics of every workflow that the caller may read."""
    return _compute_stats(call, call.caller.find_workflows("read"), since, None, interval)


@routes.add("GET /workflows/<workflow>/stats", "get_stats")
def get_stats(
    call: Call,
    workflow: str,
    since: datetime | None = None,
    runs: Annotated[Limit | None, Field(description="Only this many of the newest runs")] = None,
    interval: Interval | None = None,
) -> responses.Statistics:
    """Get volume, failures, latency, cost and route shares over all runs `since` a time."""
    call.caller.require(workflow, "read")
    return _compute_stats(call, workflow, since, runs, interval)


def _compute_stats(
    call: Call,
    workflow: str | set[str] | None,
    since: datetime | None,
    runs: int | None,
    interval: int | None,
) -> responses.Statistics:
    from handrail.engines.stats import stats

    statistics = stats(
        call.engine.store,
        workflow=workflow,
        since=since and assume_utc(since),
        runs=runs,
        seconds=_STATS_TIMEOUT_SECONDS,
        interval=interval,
    )
    return responses.Statistics(**statistics)


@routes.add("GET /workflows/<workflow>/states", "count_states")
def count_states(call: Call, workflow: str) -> responses.Items[StateCount]:
    """Count the entities in each state."""
    call.caller.require(workflow, "read")
    return responses.Items(items=call.engine.states(workflow))


@routes.add("GET /workflows/<workflow>/stays", "list_stays")
def list_occupancies(
    call: Call, workflow: str, state: Name, limit: Limit = 50, cursor: Cursor | None = None
) -> responses.Page[StateOccupancy]:
    """List the entities in a state, oldest first."""
    call.caller.require(workflow, "read")
    items = call.engine.in_state(workflow, state, limit=limit + 1, after=cursor)
    next_cursor = format_cursor(items[limit - 1].page_key) if len(items) > limit else None
    return responses.Page(items=items[:limit], next=next_cursor)


@routes.add("POST /workflows/<workflow>/files", "upload_file", status=201, idempotent=True)
def upload_file(call: Call, workflow: str, name: Name, upload: bytes) -> File:
    """Store a photo or document, which an input or event can then reference by id."""
    call.caller.require(workflow, "start", "send", "approve", "chat")
    call.engine.describe(workflow)  # raises NotFoundError for an unknown workflow
    request = ascii(name).encode() + upload
    file_id = create_once(
        call, ("upload", workflow), request, lambda: call.engine.upload(workflow, upload, name).id
    )
    return load_file(call, workflow, file_id)


@routes.add("GET /workflows/<workflow>/files/<file_id>", "download_file", media_type=BINARY)
def download_file(call: Call, workflow: str, file_id: str) -> HttpResponse:
    """Download a file. Its content is private data."""
    call.caller.require(workflow, "read")
    call.caller.require(workflow, "reveal")
    file = load_file(call, workflow, file_id)
    for run_id in uploads.list_holders(call.engine.store, file_id):
        with suppress(NotFoundError):  # a refused start leaves a reference from a run that does not exist
            record_reveal(call.engine.store, run_id, "file")
    return build_attachment(file.read(call.engine.store), file.name)


def load_file(call: Call, workflow: str, file_id: str) -> File:
    metadata = re.fullmatch(uploads.ID, file_id) and uploads.find_file(call.engine.store, workflow, file_id)
    if not metadata:
        raise NotFoundError(f'workflow "{workflow}" has no file "{file_id}"; it may have been erased')
    return File(**metadata)


def list_visible_workflows(call: Call) -> dict[str, list[Permission]]:
    return {
        name: permissions
        for name in call.engine.list_workflow_names()
        if (permissions := call.caller.get_permissions(name))
    }
