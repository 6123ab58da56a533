"""The context of one request: its caller, its engine and its permission checks."""

import time
from base64 import b64decode
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, cast

from handrail.api import responses
from handrail.api.access import Authenticator, Caller, Event, Permission
from handrail.api.backend import Backend
from handrail.engines.views import Run
from handrail.errors import NotFoundError, StoreError
from handrail.journal.records import DAMAGED, Actor, is_damage_error
from handrail.runtime import authorization
from handrail.runtime.lane import Lane


class DeferredWait(NamedTuple):
    """A wait that the server performs after the route has returned. `render` builds the response body."""

    run_id: str
    deadline: float  # a value of time.monotonic
    render: Callable[[Run], responses.ResponseModel]


class Call:
    def __init__(
        self, engine: Backend, authenticator: Authenticator, event: Event, *, defer_waits: bool = False
    ) -> None:
        self._defer_waits = defer_waits
        self.deferred_wait: DeferredWait | None = None
        self.engine, self.authenticator, self.event = engine, authenticator, event
        self.headers: dict[str, str] = event.get("headers") or {}
        self.ip: str | None = event["requestContext"]["http"].get("sourceIp")
        self.route: str | None = None  # set when a route matches
        self.response_headers: dict[str, str] = {}  # added to a successful response
        self._start_time = time.monotonic()

    @cached_property
    def caller(self) -> Caller:
        return self.authenticator.authenticate(self.event)

    @cached_property
    def actor(self) -> Actor:
        actor = replace(self.caller.actor, role=self.headers.get("handrail-role") or None, ip=self.ip)
        authorization.get_chosen_role(actor)
        return actor

    @cached_property
    def content(self) -> bytes:
        body: str = self.event.get("body") or ""
        return b64decode(body) if self.event.get("isBase64Encoded") else body.encode(errors="surrogatepass")

    def load_run(self, run_id: str, *permissions: Permission) -> Lane:
        """Load the run and require one of `permissions`. It is not found unless the caller is staff."""
        try:
            root = Lane.find(self.engine.store, run_id)
            workflow = root.workflow if root else None
        except (StoreError, NotFoundError) as error:
            if isinstance(error, StoreError) and not is_damage_error(error):
                raise
            self._require_run_permission(run_id, self._find_indexed_workflow(run_id), permissions)
            raise StoreError(str(error), cause=DAMAGED) from error  # also if the first record is missing
        self._require_run_permission(run_id, workflow, permissions)
        assert root
        return root

    def authorize_audit(self, run_id: str) -> str:
        """Require "read" on a run whose journal may be damaged, and return its workflow."""
        if workflow := self._find_indexed_workflow(run_id):
            self._require_run_permission(run_id, workflow, ["read"])
        return workflow or self.load_run(run_id, "read").workflow

    def _find_indexed_workflow(self, run_id: str) -> str | None:
        return next((row.workflow for row in self.engine.store.list_lanes(run_id)), None)

    def _require_run_permission(
        self, run_id: str, workflow: str | None, permissions: Sequence[Permission]
    ) -> None:
        if not workflow or not self.caller.is_staff(workflow):
            raise NotFoundError(f'there is no run "{run_id}"')
        self.caller.require(workflow, *permissions)

    def authorize_reveal(self, workflow: str, reveal: bool) -> bool:
        if reveal:
            self.caller.require(workflow, "reveal")
        return reveal

    def render_after_wait[Body: responses.ResponseModel](
        self, run: Run, wait: float, render: Callable[[Run], Body]
    ) -> Body:
        """Wait up to `wait` seconds while the run is running, then return `render` of it.

        The timeout counts from the start of the request, so a cold start does not extend it.
        """
        if not wait:
            return render(run)
        if self._defer_waits:
            self.deferred_wait = DeferredWait(run.id, self._start_time + wait, render)
            return cast("Body", responses.ResponseModel())  # the server replaces this empty body
        return render(self.engine.wait(run.id, max(self._start_time + wait - time.monotonic(), 0)))

    def build_operation_result(self, run: Run, wait: float, *, is_requester: bool = False) -> responses.Run:
        """Return the run after an operation. Its output, error and data need "read" or `is_requester`."""
        may_read = is_requester or "read" in self.caller.get_permissions(run.workflow)
        hidden_fields: dict[str, Any] = {} if may_read else {"output": None, "error": None, "data": None}
        return self.render_after_wait(
            run, wait, lambda latest: responses.Run(**latest.as_json() | hidden_fields)
        )
