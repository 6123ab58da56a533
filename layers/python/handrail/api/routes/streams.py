"""Routes that stream AG-UI events. They import its package on first use, which keeps cold starts short."""

from typing import Annotated, Any

from pydantic import Field

from handrail.api.calls import Call
from handrail.api.event_streams import MEDIA_TYPE, EventStream
from handrail.api.routes.conversations import authorize_conversation, require_conversation
from handrail.api.routing import MAX_WAIT_SECONDS, HttpResponse, RouteGroup
from handrail.runtime.lane import Lane

routes = RouteGroup("runs")

After = Annotated[
    str | None,
    Field(
        description='The id of the last event received, or "now". The header Last-Event-ID overrides it',
    ),
]
IdleWait = Annotated[
    float | None,
    Field(
        ge=0,
        le=MAX_WAIT_SECONDS,
        description="Seconds to wait for a stopped run to continue. By default 25 locally and 0 on AWS",
    ),
]


@routes.add("GET /runs/<run_id>/stream", "stream_run", media_type=MEDIA_TYPE)
def stream_run(call: Call, run_id: str, after: After = None, wait: IdleWait = None) -> HttpResponse:
    """Follow a run as AG-UI events. Reconnect with the last event's id until the status is 204."""
    from handrail.engines.streaming.conversations import ChatView
    from handrail.engines.streaming.run_reader import RunReader
    from handrail.engines.streaming.source import View

    root = Lane.find(call.engine.store, run_id)
    is_chat_user = root and "read" not in call.caller.get_permissions(root.workflow)
    root = authorize_conversation(call, run_id, "read") if is_chat_user else call.load_run(run_id, "read")
    view = ChatView() if is_chat_user else View()
    reader = RunReader(call.engine, root, call.headers.get("last-event-id") or after, view)
    if wait is None:  # a waiting Lambda function is billed
        wait = MAX_WAIT_SECONDS if call.engine.store.has_process_locks else 0
    return EventStream(reader, wait)


@routes.add("POST /workflows/<workflow>/ag-ui", "run_agent", media_type=MEDIA_TYPE)
def run_agent(call: Call, workflow: str, body: Any) -> HttpResponse:
    """Continue the caller's conversation `threadId` and stream the turn. The body is a RunAgentInput."""
    from handrail.api import ag_ui_runs

    call.caller.require(workflow, "chat", "start")
    call.caller.require(workflow, "chat", "send")
    require_conversation(call, workflow)
    return ag_ui_runs.start_turn(call, workflow, body)
