"""Routes that start, read and control runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import Field

from handrail.api import responses
from handrail.api.calls import Call
from handrail.api.idempotency import create_once, derive_id, get_idempotency_key
from handrail.api.paging import Cursor, SearchText, format_cursor
from handrail.api.routing import (
    Comment,
    HttpResponse,
    Limit,
    Name,
    RequestModel,
    Reveal,
    RouteGroup,
    Wait,
    build_attachment,
)
from handrail.engines import audit, timeline, verification
from handrail.engines.run_details import load_details
from handrail.engines.search import merge_scans
from handrail.engines.views import serialize_record
from handrail.errors import ConflictError, RefusedError
from handrail.journal.records import ROOT, Status
from handrail.runtime import authorization
from handrail.runtime.lane import Lane
from handrail.runtime.reveals import record_reveal

Position = Annotated[int, Field(ge=0, le=10**12)]

routes = RouteGroup("runs")


class Resumption(RequestModel):
    upgrade: bool = False


class Reason(RequestModel):
    reason: Comment | None = None


class Fork(RequestModel):
    step: Name
    value: Any = Field(None, description="The step's input, instead of the recorded one")
    id: Name | None = None


class Backfill(RequestModel):
    swarm: Name | None = None


class Event(RequestModel):
    event: Name
    payload: Any = None
    at: Name | None = Field(None, description="The partition value or path of the branch to send to")


@routes.add("POST /workflows/<workflow>/runs", "start_run", status=202, idempotent=True)
def start_run(call: Call, workflow: str, body: Any, id: Name | None = None, wait: Wait = 0) -> responses.Run:
    """Start a run. The body is the workflow's input."""
    call.caller.require(workflow, "start")
    derived_id = derive_id(call, workflow, explicit_id=id)
    if id and (existing := Lane.find(call.engine.store, id)):
        # Otherwise a caller with only "start" could confirm a guess at another user's input.
        may_read = "read" in call.caller.get_permissions(existing.workflow)
        if not may_read and call.actor.id not in authorization.get_requesters(existing.first):
            raise ConflictError(f'the id "{id}" is taken')
    try:
        run = call.engine.submit_run(workflow, body, derived_id or id, call.actor)
    except ConflictError as conflict:
        if derived_id:
            raise ConflictError("this Idempotency-Key was used with another input") from conflict
        raise
    call.response_headers["Location"] = f"/runs/{quote(run.id)}"
    return call.build_operation_result(run, wait, is_requester=True)


@routes.add("GET /runs", "list_runs")
def list_runs(
    call: Call,
    workflow: Name | None = None,
    status: Status | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    search: SearchText | None = None,
    details: Annotated[bool, Field(description="Add each run's input summary, cost and error")] = False,
    limit: Limit = 50,
    cursor: Cursor | None = None,
) -> responses.RunPage:
    """List the runs that the caller may read, newest first."""
    if workflow:
        call.caller.require(workflow, "read")
    readable = {workflow} if workflow else call.caller.find_workflows("read")
    end = (assume_utc(until).timestamp(), "") if until else None
    before = min(filter(None, [cursor, end]), default=None)
    start = since and assume_utc(since)
    listings = [
        call.engine.runs(
            workflow=name, status=status, since=start, before=before, limit=limit + 1, search=search
        )
        for name in ([None] if readable is None else readable)
    ]
    runs = sorted(chain(*listings), key=lambda run: run.page_key, reverse=True)
    page = runs[:limit]
    if details:
        page_details = load_details(call.engine.store, [run.id for run in page])
        page = [replace(run, details=each) for run, each in zip(page, page_details, strict=True)]
    return responses.RunPage(
        items=[copy_attributes(run, responses.RunSummary) for run in page],
        next=format_cursor(page[-1].page_key) if len(runs) > limit else None,
        scan=merge_scans([listing.scan for listing in listings if listing.scan]),
    )


@routes.add("GET /runs/<run_id>", "get_run")
def get_run(call: Call, run_id: str, wait: Wait = 0, reveal: Reveal = False) -> responses.Run:
    """Get a run."""
    root = call.load_run(run_id, "read")
    call.authorize_reveal(root.workflow, reveal)
    return call.render_after_wait(
        call.engine.build_run_view(root), wait, lambda run: responses.Run(**run.as_json(reveal=reveal))
    )


@routes.add("GET /runs/<run_id>/definition", "get_definition")
def get_definition(call: Call, run_id: str) -> responses.WorkflowDescription:
    """Get the run's workflow, as defined in the run's release."""
    root = call.load_run(run_id, "read")
    return responses.WorkflowDescription(**call.engine.describe(root.workflow, root))


@routes.add("GET /runs/<run_id>/lanes", "list_lanes")
def list_lanes(call: Call, run_id: str) -> responses.Items[responses.LaneSummary]:
    """List the run's root lane and its branches."""
    call.load_run(run_id, "read")
    rows = call.engine.store.list_lanes(run_id)
    return responses.Items(items=[copy_attributes(row, responses.LaneSummary) for row in rows])


@routes.add("GET /runs/<run_id>/journal", "read_journal")
def read_journal(
    call: Call,
    run_id: str,
    lane: Annotated[str, Field(max_length=1000)] = ROOT,
    cursor: Position = 0,
    limit: Limit = 200,
    data: bool = False,
    reveal: Reveal = False,
) -> responses.Journal:
    """Read one lane's records from a cursor, to follow a run's progress."""
    root, store = call.load_run(run_id, "read"), call.engine.store
    if call.authorize_reveal(root.workflow, reveal) and data:
        record_reveal(store, run_id, "journal")
    status = call.engine.build_run_view(
        root
    ).status  # read first, so that a final status implies a complete feed
    records = islice(store.read(run_id, lane, cursor, page=limit), limit)
    items = [
        responses.Record(**serialize_record(store, record, data=data, reveal=reveal)) for record in records
    ]
    next_cursor = items[-1].seq + 1 if items else cursor
    return responses.Journal(items=items, next=next_cursor, status=status)


@routes.add("GET /runs/<run_id>/timeline", "read_timeline")
def read_timeline(
    call: Call, run_id: str, offset: Position = 0, limit: Annotated[int, Field(ge=1, le=5000)] = 2000
) -> responses.Timeline:
    """Read the records of all lanes in time order, with tokens and cost."""
    call.load_run(run_id, "read")
    events = timeline.build_timeline(call.engine, run_id)
    items = [responses.TimelineEvent(**event) for event in events[offset : offset + limit]]
    totals = responses.Totals(**timeline.compute_totals(events))
    return responses.Timeline(items=items, totals=totals, count=len(events))


@routes.add("POST /runs/<run_id>/pause", "pause_run")
def pause_run(call: Call, run_id: str, wait: Wait = 0) -> responses.Run:
    """Pause a run before its next step."""
    call.load_run(run_id, "operate")
    return call.build_operation_result(call.engine.pause(run_id, actor=call.actor), wait)


@routes.add("POST /runs/<run_id>/resume", "resume_run")
def resume_run(call: Call, run_id: str, body: Resumption, wait: Wait = 0) -> responses.Run:
    """Resume a paused, failed or interrupted run."""
    call.load_run(run_id, "operate")
    return call.build_operation_result(
        call.engine.resume(run_id, upgrade=body.upgrade, actor=call.actor), wait
    )


@routes.add("POST /runs/<run_id>/cancel", "cancel_run")
def cancel_run(call: Call, run_id: str, body: Reason, wait: Wait = 0) -> responses.Run:
    """Cancel a run permanently."""
    call.load_run(run_id, "operate")
    return call.build_operation_result(call.engine.cancel(run_id, reason=body.reason, actor=call.actor), wait)


@routes.add("POST /runs/<run_id>/fork", "fork_run", status=202, idempotent=True)
def fork_run(call: Call, run_id: str, body: Fork, wait: Wait = 0) -> responses.Run:
    """Start a new run from a step of this one."""
    call.caller.require(call.load_run(run_id, "operate").workflow, "start")
    value = body.value if "value" in body.model_fields_set else ...
    derived_id = derive_id(call, "fork", run_id, explicit_id=body.id)
    try:
        with prefix_error_paths("value"):
            run = call.engine.fork(
                run_id, body.step, value=value, new_id=derived_id or body.id, actor=call.actor
            )
    except ConflictError as conflict:
        if derived_id and conflict.details.get("cause") == "id_taken":
            raise ConflictError("this Idempotency-Key was used with another request") from conflict
        raise
    return call.build_operation_result(run, wait)


@routes.add("POST /runs/<run_id>/backfill", "backfill_run", status=202, idempotent=True)
def backfill_run(call: Call, run_id: str, body: Backfill, wait: Wait = 0) -> responses.Run:
    """Rerun the missing partitions of a swarm's partial result, in a linked run."""
    call.load_run(run_id, "operate")
    linked_id = create_once(
        call,
        ("backfill", run_id),
        ascii(body.swarm).encode(),
        lambda: call.engine.backfill(run_id, swarm=body.swarm, actor=call.actor).id,
    )
    return call.build_operation_result(call.engine.get(linked_id), wait)


@routes.add("GET /runs/<run_id>/backfills", "list_backfills")
def list_backfills(call: Call, run_id: str) -> responses.Items[responses.BackfillRound]:
    """List the backfills of the run's partial results, each in the order of its rounds."""
    from handrail.patterns.swarm.backfills import iter_backfill_rounds

    call.load_run(run_id, "read")
    rounds = iter_backfill_rounds(call.engine.store, run_id)
    return responses.Items(
        items=[
            responses.BackfillRound(**each._asdict(), status=call.engine.get(each.run_id).status)
            for each in rounds
        ]
    )


@routes.add("GET /runs/<run_id>/events", "list_events")
def list_events(call: Call, run_id: str, at: Name | None = None) -> responses.Items[str]:
    """List the events that the caller may send now."""
    may_send = "send" in call.caller.get_permissions(call.load_run(run_id, "read", "send").workflow)
    return responses.Items(
        items=call.engine.legal_events(run_id, actor=call.actor, at=at) if may_send else []
    )


@routes.add("POST /runs/<run_id>/events", "send_event", idempotent=True)
def send_event(call: Call, run_id: str, body: Event, wait: Wait = 0) -> responses.Run:
    """Send an event to a state machine or a WaitFor."""
    call.load_run(run_id, "send")
    key = get_idempotency_key(call)
    with prefix_error_paths("payload"):
        run = call.engine.send(run_id, body.event, body.payload, key=key, at=body.at, actor=call.actor)
    return call.build_operation_result(run, wait)


@routes.add("GET /runs/<run_id>/audit", "export_audit")
def export_audit(
    call: Call,
    run_id: str,
    format: Literal["json", "jsonl", "csv"] = "json",
    data: Annotated[bool, Field(description='Include every payload. Needs the permission "reveal"')] = False,
) -> responses.Items[responses.JsonObject] | HttpResponse:
    """Export the audit trail, in a format that `handrail audit verify` can check."""
    call.authorize_reveal(call.authorize_audit(run_id), data)
    rows = audit.export(call.engine.store, run_id, data=data)
    if format == "json":
        return responses.Items(items=list(rows))  # not a model: verification depends on the order of the keys
    media_type = "text/csv; charset=utf-8" if format == "csv" else "application/jsonl"
    return build_attachment("".join(audit.lines(rows, format)).encode(), f"{run_id}.{format}", media_type)


@routes.add("GET /runs/<run_id>/audit/verification", "verify_audit")
def verify_audit(call: Call, run_id: str, hash: Name | None = None) -> responses.Verification:
    """Check that no record was changed, removed or reordered. `hash` is a previously published hash."""
    call.authorize_audit(run_id)
    result = verification.verify_run(call.engine.store, run_id, [hash] if hash else [])
    return responses.Verification(**result.as_json())


@contextmanager
def prefix_error_paths(field: str) -> Iterator[None]:
    """Prefix the paths of validation errors with `field`, the body's field that the engine validated."""
    try:
        yield
    except RefusedError as error:
        error.details["under"] = [field]
        raise


def copy_attributes[Model: responses.ResponseModel](source: object, model: type[Model]) -> Model:
    return model(**{name: getattr(source, name) for name in model.model_fields})


def assume_utc(timestamp: datetime) -> datetime:
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
