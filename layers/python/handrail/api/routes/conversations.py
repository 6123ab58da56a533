"""Routes for conversations: a user's own, with the permission "chat", and any for an operator."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import Field

from handrail.api.access import Permission
from handrail.api.calls import Call
from handrail.api.idempotency import derive_id, get_idempotency_key
from handrail.api.paging import Cursor, format_cursor
from handrail.api.responses import Page, ResponseModel
from handrail.api.routing import Limit, Name, RequestModel, Reveal, RouteGroup, Wait
from handrail.definition.documents import File
from handrail.engines.search import get_page_key
from handrail.engines.views import Run
from handrail.errors import ConflictError, Failure, NotFoundError
from handrail.journal.records import ENDED, ROOT, Status
from handrail.patterns.conversation import history
from handrail.patterns.conversation.models import MAX_FILES_PER_MESSAGE, ChatMessage
from handrail.patterns.conversation.queue import EventName, find_sent_event
from handrail.runtime.lane import Lane
from handrail.runtime.reveals import record_reveal
from handrail.runtime.search_index import find_owned_runs
from handrail.stores.base import RunFilter, SearchEntry

_DEFAULT_PAGE_SIZE = 200
_MAX_TITLE_LENGTH = 100
_MAX_PAGE_CHARACTERS = 500_000  # with one more record, within Lambda's limit on a response

routes = RouteGroup("conversations")


class MessageContent(RequestModel):
    text: str = Field("", description="At most 1 MB")
    files: list[Name] = Field([], max_length=MAX_FILES_PER_MESSAGE, description="The ids of uploaded files")


class NewConversation(MessageContent):
    workflow: Name


class NewMessage(MessageContent):
    interrupt: bool = Field(False, description="Stop the turn in progress, rather than wait for its reply")


class OperatorReply(RequestModel):
    text: str
    release: bool = Field(False, description="Also return the conversation to its agent")


class ConversationMessage(ResponseModel):
    id: str
    role: Literal["user", "assistant"]
    text: str
    files: list[File]
    turn: int
    at: datetime
    is_human: bool = Field(description="Whether a person wrote this reply")
    is_error: bool = Field(description="Whether this reply reports a failed turn")
    author: str | None = Field(None, description='Needs the permission "read"')
    error: Failure | None = Field(None, description='Needs the permission "read"')


class Conversation(ResponseModel):
    id: str
    workflow: str
    status: Status
    is_closed: bool
    is_human: bool = Field(description="Whether a person has the conversation")
    is_pending: bool = Field(description="Whether a tool is unfinished, as while it waits for approval")
    messages: list[ConversationMessage]
    cursor: int = Field(description="Pass as `after` to get the messages that follow")
    more: bool = Field(description="Whether more messages follow already")
    agent: str | None = Field(
        default=None, description='Who has the conversation. Needs the permission "read"'
    )
    pending_tools: list[str] | None = Field(default=None, description='Needs the permission "read"')


class ConversationSummary(ResponseModel):
    id: str
    workflow: str
    status: Status
    is_closed: bool
    title: str = Field(description="The first 100 characters of its first message, masked")
    created: datetime
    updated: datetime


class ConversationPage(Page[ConversationSummary]):
    pass


@dataclass(frozen=True)
class _Page:
    """Which messages a response has, and how much of them the caller may see."""

    start_seq: int
    limit: int = _DEFAULT_PAGE_SIZE
    reveal: bool = False


@routes.add("POST /conversations", "start_conversation", status=202, idempotent=True)
def start_conversation(call: Call, body: NewConversation, wait: Wait = 0) -> Conversation:
    """Start a conversation that belongs to the caller, with or without a first message."""
    call.caller.require(body.workflow, "chat", "start")
    require_conversation(call, body.workflow)
    message = body.model_dump(exclude={"workflow"}) if body.files else body.text or None
    try:
        run = call.engine.submit_run(body.workflow, message, derive_id(call, body.workflow), call.actor)
    except ConflictError as conflict:
        if get_idempotency_key(call):
            raise ConflictError("this Idempotency-Key was used with another message") from conflict
        raise
    call.response_headers["Location"] = f"/conversations/{quote(run.id)}"
    return call.render_after_wait(run, wait, partial(_render, call, _Page(0)))


@routes.add("GET /conversations", "list_conversations")
def list_conversations(
    call: Call, workflow: Name | None = None, limit: Limit = 50, cursor: Cursor | None = None
) -> ConversationPage:
    """List the conversations that the caller started and may read, newest first."""
    if workflow:
        call.caller.require(workflow, "chat", "read")
    store, readable = call.engine.store, call.caller.find_workflows("chat", "read")
    owned = find_owned_runs(store, call.actor.id, RunFilter(workflow, before=cursor))
    entries = [entry for entry in owned if readable is None or entry.workflow in readable]
    return ConversationPage(
        items=list(filter(None, store.map_reads(partial(_load_summary, call), entries[:limit]))),
        next=format_cursor(get_page_key(entries[limit - 1])) if len(entries) > limit else None,
    )


@routes.add("GET /conversations/<run_id>", "get_conversation")
def get_conversation(
    call: Call,
    run_id: str,
    after: Annotated[int, Field(ge=0, le=10**12, description="The `cursor` of an earlier response")] = 0,
    limit: Limit = _DEFAULT_PAGE_SIZE,
    wait: Wait = 0,
    reveal: Reveal = False,
) -> Conversation:
    """Get a conversation's status and messages, oldest first."""
    root = authorize_conversation(call, run_id, "read")
    if call.authorize_reveal(root.workflow, reveal):
        record_reveal(call.engine.store, run_id, "run")
    render = partial(_render, call, _Page(after, limit, reveal))
    return call.render_after_wait(call.engine.build_run_view(root), wait, render)


@routes.add("POST /conversations/<run_id>/messages", "send_message", idempotent=True)
def send_message(call: Call, run_id: str, body: NewMessage, wait: Wait = 0) -> Conversation:
    """Send a message. The response has the messages since this request began."""
    root = authorize_conversation(call, run_id, "send")
    return _send_event(call, root, EventName.MESSAGE, body.model_dump(), wait)


@routes.add("POST /conversations/<run_id>/close", "close_conversation")
def close_conversation(call: Call, run_id: str, wait: Wait = 0) -> Conversation:
    """End a conversation after its queued messages, and cancel its pending approvals."""
    return _send_event(call, authorize_conversation(call, run_id, "send"), EventName.CLOSE, None, wait)


@routes.add("POST /conversations/<run_id>/take-over", "take_over_conversation")
def take_over_conversation(call: Call, run_id: str, wait: Wait = 0) -> Conversation:
    """Interrupt the agent, which then stays silent until the conversation is released."""
    return _send_event(call, _load_as_operator(call, run_id, "send"), EventName.TAKE_OVER, None, wait)


@routes.add("POST /conversations/<run_id>/reply", "reply_to_conversation", idempotent=True)
def reply_to_conversation(call: Call, run_id: str, body: OperatorReply, wait: Wait = 0) -> Conversation:
    """Reply as a person, which takes the conversation over."""
    return _send_event(
        call, _load_as_operator(call, run_id, "send"), EventName.REPLY, body.model_dump(), wait
    )


@routes.add("POST /conversations/<run_id>/release", "release_conversation")
def release_conversation(call: Call, run_id: str, wait: Wait = 0) -> Conversation:
    """Return a conversation to its agent, which answers the last message if nobody has."""
    return _send_event(call, _load_as_operator(call, run_id, "send"), EventName.RELEASE, None, wait)


def authorize_conversation(call: Call, run_id: str, permission: Permission) -> Lane:
    """Return the root lane of a conversation that is the caller's own, or on which they have `permission`.

    Raises:
        NotFoundError: There is no such conversation, or the caller has only "chat" and it is another user's.
        NotAllowedError: The caller has other permissions on the workflow, but not `permission`.
    """
    root = Lane.find(call.engine.store, run_id)
    if root and is_own_run(call, root) and "chat" in call.caller.get_permissions(root.workflow):
        require_conversation(call, root.workflow, root)
        return root
    return _load_as_operator(call, run_id, permission)


def _load_as_operator(call: Call, run_id: str, permission: Permission) -> Lane:
    root = call.load_run(run_id, permission)
    require_conversation(call, root.workflow, root)
    return root


def is_own_run(call: Call, root: Lane) -> bool:
    owner = root.first.fields.actor
    return owner is not None and owner.id == call.actor.id


def require_conversation(call: Call, workflow: str, root: Lane | None = None) -> None:
    has_begun = root is not None and history.has_conversation(root)
    if not has_begun and not call.engine.describe(workflow, root).get("is_conversation"):
        raise NotFoundError(f'workflow "{workflow:.60}" has no conversation')


def _send_event(call: Call, root: Lane, event: EventName, payload: Any, wait: float) -> Conversation:
    key, start_seq = get_idempotency_key(call) if payload else None, root.seq + 1
    # A client retries because it has no response, so it still lacks the messages since its first request.
    if key and (earlier := find_sent_event(root, key)):
        start_seq = earlier.seq if earlier.lane == ROOT else earlier.fields.subject[1] + 1
    run = call.engine.send(root.run_id, event.value, payload, key=key, actor=call.actor)
    return call.render_after_wait(run, wait, partial(_render, call, _Page(start_seq)))


def _load_summary(call: Call, entry: SearchEntry) -> ConversationSummary | None:
    """Return None for a run that is being erased or pruned."""
    root = Lane.find(call.engine.store, entry.run_id)
    if not root or not is_own_run(call, root) or (run := call.engine.build_run_view(root)).erased:
        return None
    status, message = run.conversation, history.read_first_message(root)
    return ConversationSummary(
        id=run.id,
        workflow=run.workflow,
        status=run.status,
        is_closed=status.is_closed if status else run.status in ENDED,
        title=message.text[:_MAX_TITLE_LENGTH] if message else "",
        created=run.created,
        updated=run.updated,
    )


def _render(call: Call, page: _Page, run: Run) -> Conversation:
    root, status = Lane.load(call.engine.store, run.id), run.conversation
    may_read = "read" in call.caller.get_permissions(run.workflow)
    messages, cursor, character_count = list[ChatMessage](), max(root.seq + 1, page.start_seq), 0
    is_visible = (may_read or is_own_run(call, root)) and not run.erased
    for seq, added in history.iter_messages(root, page.start_seq, reveal=page.reveal) if is_visible else ():
        if added and (len(messages) >= page.limit or character_count >= _MAX_PAGE_CHARACTERS):
            cursor = seq
            break
        messages += added
        character_count += sum(len(message.text) for message in added)
    conversation = Conversation(
        id=run.id,
        workflow=run.workflow,
        status=run.status,
        is_closed=status.is_closed if status else run.status in ENDED,
        is_human=bool(status and status.is_human),
        is_pending=bool(status and status.pending_tools),
        messages=[_render_message(message, may_read=may_read) for message in messages],
        cursor=cursor,
        more=cursor <= root.seq,
    )
    if may_read and status:
        conversation.agent, conversation.pending_tools = status.agent, list(status.pending_tools)
    return conversation


def _render_message(message: ChatMessage, *, may_read: bool) -> ConversationMessage:
    fields = {**vars(message), "files": list(message.files), "is_error": message.error is not None}
    if not may_read:
        del fields["author"], fields["error"]
    return ConversationMessage(**fields)
