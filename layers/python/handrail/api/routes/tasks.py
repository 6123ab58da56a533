"""Routes for human tasks and callback links."""

from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import Field

from handrail.api import pages, responses
from handrail.api.access import Permission
from handrail.api.calls import Call
from handrail.api.paging import SearchText, TaskCursor, format_cursor
from handrail.api.routes.runs import Reason, assume_utc, prefix_error_paths
from handrail.api.routes.workflows import load_file
from handrail.api.routing import (
    BINARY,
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
from handrail.definition.documents import File
from handrail.engines import inbox
from handrail.engines.parts.bulk_tasks import TaskFilter, answer_tasks
from handrail.engines.run_details import describe_input
from handrail.engines.task_lists import TASK_OMITTED, OpenTask, TaskOrder, TaskQuery, select_tasks
from handrail.engines.views import Task
from handrail.errors import InvalidInputError, NotAllowedError, NotFoundError
from handrail.journal.kinds import WaitKind
from handrail.runtime import authorization, callback_tokens, waits
from handrail.runtime.damage import map_intact
from handrail.runtime.lane import Lane
from handrail.runtime.plan import Signal
from handrail.runtime.reveals import record_reveal
from handrail.runtime.search_index import has_search_fields

_MAX_TOKEN_LENGTH = 1200

routes = RouteGroup("tasks")


class Approval(RequestModel):
    comment: Comment | None = None
    edits: Any = Field(None, description="The fields to change")


class Decision(Approval):
    decision: Literal["approve", "reject"]


class Supply(RequestModel):
    value: Any


class TaskSelection(RequestModel):
    workflow: Name | None = None
    run_id: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    step: Name | None = Field(None, description="The step's name or path")
    error: Name | None = Field(None, description="The name of the error's class, a base class or its cause")
    since: datetime | None = Field(None, description="Only tasks opened at or after this time")
    before: datetime | None = Field(None, description="Only tasks opened before this time")
    all: bool = Field(False, description="Required if there is no filter")
    limit: Limit = 100
    dry_run: bool = False


class FailureSelection(TaskSelection, Reason):
    pass


@routes.add("GET /tasks", "list_tasks")
def list_tasks(
    call: Call,
    run_id: Annotated[str, Field(max_length=200)] | None = None,
    workflow: Name | None = None,
    approval: Annotated[Name | None, Field(description="The name of an Approval")] = None,
    kind: Literal["approval", "needs_human", "reply"] | None = None,
    search: SearchText | None = None,
    mine: Annotated[bool, Field(description="Only those that the caller may answer")] = True,
    order: TaskOrder = "deadline",
    limit: Limit = 100,
    cursor: TaskCursor | None = None,
) -> responses.Inbox:
    """List open tasks, by default earliest deadline first."""

    def is_listed(task: OpenTask) -> bool:
        lane, wait = task.lane, task.lane.cursor.require_wait()
        may_read = not mine and "read" in call.caller.get_permissions(lane.workflow)
        is_selected = kind in (None, wait.kind) and approval in (None, wait.parameters.get("name"))
        return is_selected and (may_read or _can_answer(call, lane))

    workflows = call.caller.find_workflows("read", "approve", "operate")
    if workflow:
        workflows = {workflow} if workflows is None else workflows & {workflow}
    tasks, scan = select_tasks(call.engine.store, TaskQuery(run_id, workflows, search, order, cursor))
    page = list(islice(filter(is_listed, tasks), limit + 1))
    return responses.Inbox(
        items=list(map_intact(_build_task_summary, (task.lane for task in page[:limit]), TASK_OMITTED)),
        more=len(page) > limit,
        next=format_cursor(page[limit - 1].page_key) if len(page) > limit else None,
        scan=scan,
    )


def _build_task_summary(lane: Lane) -> responses.TaskSummary:
    first = lane.root.first
    fields = describe_input(lane.store, first) if has_search_fields(first) else {}
    return responses.TaskSummary(**Task.from_lane(lane).as_json(), fields=fields)


@routes.add("GET /tasks/<task_id>", "get_task")
def get_task(call: Call, task_id: str, reveal: Reveal = False) -> responses.TaskForm:
    """Get a task, with its allowed answers and the schema of the value to edit or supply."""
    workflow = _load_task_run(call, task_id, "read", "approve", "operate").workflow
    lane = inbox.load_open_task(call.engine.store, task_id)
    if not (may_answer := _can_answer(call, lane)):
        call.caller.require(workflow, "read")
    if call.authorize_reveal(workflow, reveal):
        record_reveal(lane.store, lane.run_id, "task")
    task = Task.from_lane(lane, reveal=reveal)
    return responses.TaskForm(**task.as_json(), **call.engine.task_form(task_id), may_answer=may_answer)


@routes.add("POST /tasks/<task_id>/approve", "approve_task")
def approve_task(call: Call, task_id: str, body: Approval, wait: Wait = 0) -> responses.Run:
    """Approve a task, optionally with edits."""
    _load_task_run(call, task_id, "approve")
    with prefix_error_paths("edits"):
        run = call.engine.approve(task_id, comment=body.comment, edits=body.edits, actor=call.actor)
    return call.build_operation_result(run, wait)


@routes.add("POST /tasks/<task_id>/reject", "reject_task")
def reject_task(call: Call, task_id: str, body: Reason, wait: Wait = 0) -> responses.Run:
    """Reject a task."""
    _load_task_run(call, task_id, "approve")
    return call.build_operation_result(call.engine.reject(task_id, body.reason, actor=call.actor), wait)


@routes.add("POST /tasks/<task_id>/supply", "supply_task")
def supply_task(call: Call, task_id: str, body: Supply, wait: Wait = 0) -> responses.Run:
    """Supply the result of a step that was escalated to a human, or the reply to a conversation."""
    workflow = _load_task_run(call, task_id, "operate", "approve").workflow
    opening = waits.get_task_record(waits.find_task_lane(call.engine.store, task_id), task_id)
    call.caller.require(workflow, "approve" if opening.cursor.wait_kind == WaitKind.REPLY else "operate")
    with prefix_error_paths("value"):
        run = call.engine.supply(task_id, body.value, actor=call.actor)
    return call.build_operation_result(run, wait)


@routes.add("POST /tasks/<task_id>/retry", "retry_task")
def retry_task(call: Call, task_id: str, wait: Wait = 0) -> responses.Run:
    """Retry a step that was escalated to a human."""
    _load_task_run(call, task_id, "operate")
    return call.build_operation_result(call.engine.retry(task_id, actor=call.actor), wait)


@routes.add("POST /tasks/<task_id>/fail", "fail_task")
def fail_task(call: Call, task_id: str, body: Reason, wait: Wait = 0) -> responses.Run:
    """Fail a step that was escalated to a human, with its original error."""
    _load_task_run(call, task_id, "operate")
    return call.build_operation_result(call.engine.fail(task_id, body.reason, actor=call.actor), wait)


@routes.add("POST /tasks/retry", "retry_tasks")
def retry_tasks(call: Call, body: TaskSelection) -> responses.BulkResult:
    """Retry the escalated steps that match every filter. An interrupted step needs its error as a filter."""
    return _answer_in_bulk(call, Signal("retry", call.actor), body)


@routes.add("POST /tasks/fail", "fail_tasks")
def fail_tasks(call: Call, body: FailureSelection) -> responses.BulkResult:
    """Fail the escalated steps that match every filter, each with its original error."""
    return _answer_in_bulk(call, Signal("fail", call.actor, {"reason": body.reason}), body)


@routes.add("GET /callbacks/<token>", "get_callback", public=True)
def get_callback(call: Call, token: str) -> responses.TaskForm | HttpResponse:
    """Get the task of a callback link, or its page for a browser. This does not answer the task."""
    if "text/html" in call.headers.get("accept", ""):
        return pages.serve_index(call)
    lane, actor = inbox.resolve_token(call.engine.store, _validate_token(token), call.ip)
    task = Task.from_lane(lane)
    return responses.TaskForm(
        **task.as_json(), **call.engine.task_form(task.id), acting_user=actor.id, acting_role=actor.role
    )


@routes.add(
    "GET /callbacks/<token>/files/<file_id>", "download_callback_file", public=True, media_type=BINARY
)
def download_callback_file(call: Call, token: str, file_id: str) -> HttpResponse:
    """Download a file that the link's task shows. A masked file is not available."""
    store = call.engine.store
    lane, actor = inbox.resolve_token(store, _validate_token(token), call.ip)
    if file_id not in _iter_file_ids(Task.from_lane(lane).data):
        raise NotFoundError(f'the task of this link has no file "{file_id:.100}"')
    file = load_file(call, lane.workflow, file_id)
    record_reveal(store, lane.run_id, "file", actor)
    return build_attachment(file.read(store), file.name)


@routes.add("POST /callbacks/<token>", "answer_callback", public=True)
def answer_callback(call: Call, token: str, body: Decision) -> responses.CallbackResult:
    """Decide as the recipient of the link. The response discloses nothing about the run."""
    with prefix_error_paths("edits"):
        call.engine.callback(
            _validate_token(token), body.decision, comment=body.comment, edits=body.edits, ip=call.ip
        )
    return responses.CallbackResult(decision=body.decision)


def _answer_in_bulk(call: Call, signal: Signal, body: TaskSelection) -> responses.BulkResult:
    allowed_workflows = call.caller.find_workflows("operate")
    if body.workflow:
        call.caller.require(body.workflow, "operate")
    elif allowed_workflows == set():
        raise NotAllowedError(f'{call.actor.id} needs the permission "operate"', cause="no_permission")
    since, before = (timestamp and assume_utc(timestamp) for timestamp in (body.since, body.before))
    where = TaskFilter(body.workflow, body.run_id, body.step, body.error, since, before)
    if not (body.all or any(where)):
        raise InvalidInputError('give a filter, or "all": true to select every escalated step')
    where = where._replace(allowed_workflows=allowed_workflows)
    return responses.BulkResult(
        **vars(answer_tasks(call.engine, signal, where, body.limit, dry_run=body.dry_run))
    )


def _iter_file_ids(data: Any) -> Iterator[str]:
    if isinstance(data, dict) and data.keys() == File.model_fields.keys():
        yield data["id"]
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _iter_file_ids(item)


def _validate_token(token: str) -> str:
    if len(token) > _MAX_TOKEN_LENGTH:
        raise callback_tokens.make_unknown_link_error()
    return token


def _load_task_run(call: Call, task_id: str, *permissions: Permission) -> Lane:
    try:
        return call.load_run(task_id.partition("~")[0], *permissions)
    except NotFoundError:
        raise NotFoundError(f'there is no task "{task_id}"') from None


def _can_answer(call: Call, lane: Lane) -> bool:
    wait, permissions = lane.cursor.require_wait(), call.caller.get_permissions(lane.workflow)
    if wait.kind == WaitKind.NEEDS_HUMAN:
        return "operate" in permissions
    return "approve" in permissions and authorization.can_approve(wait.parameters, call.actor)
