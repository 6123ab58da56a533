"""Operations that deliver events and external results to a run."""

from typing import Any

from handrail.engines.core import EngineCore
from handrail.engines.operations import Operation, register_run_operation
from handrail.engines.views import Run
from handrail.errors import InvalidInputError
from handrail.journal.kinds import WaitKind
from handrail.journal.records import ROOT, Actor
from handrail.runtime import events
from handrail.runtime.fan_out import external_tasks
from handrail.runtime.lane import Lane
from handrail.runtime.plan import Signal


class RunMessages(EngineCore):
    def send(
        self,
        run_id: str,
        event: str,
        payload: Any = None,
        *,
        key: str | None = None,
        at: str | None = None,
        actor: Actor | None = None,
    ) -> Run:
        """Send an event to a run's state machine, `WaitFor` or `Conversation`.

        Args:
            run_id: The id of the run.
            event: The name of the event.
            payload: The event's data, validated against the receiver's payload type.
            key: An idempotency key. Events with the same key are applied once.
            at: The address of the receiver, if several could accept the event.
            actor: Who is recorded in the journal. Defaults to `caller()`.

        Returns:
            The run.

        Raises:
            RefusedError: The event is rejected: it is illegal, ambiguous, invalid or not allowed.
        """
        if not isinstance(key, str | None):
            raise InvalidInputError(f"key must be a string, got {type(key).__name__}; use str(key)")
        data = {"payload": payload, "key": key and events.hash_key(key), "at": at}
        return self._send_signal(run_id, Signal(event, self._resolve_actor(actor), data))

    @register_run_operation(Operation.LIST_LEGAL_EVENTS)
    def legal_events(self, run_id: str, *, actor: Actor | None = None, at: str | None = None) -> list[str]:
        """List the events that a run currently accepts.

        Args:
            run_id: The id of the run.
            actor: Only events that the guards allow this actor to send.
            at: Only events of the receiver at this address.

        Returns:
            The names of the events.

        Raises:
            NotFoundError: The run does not exist.
        """
        from handrail.engines import sending

        root = Lane.load(self.store, run_id)
        names = sending.list_legal_events(self, root, actor, at)
        if at is None and self.get_plan(root).is_polled:
            from handrail.engines import conversations

            names = conversations.list_legal_events(root.refresh()) + names
        return names

    @register_run_operation(Operation.SUBMIT_EXTERNAL_RESULT)
    def submit_external_result(self, run_id: str, agent: str, result: external_tasks.Result) -> Run:
        """Record an external agent's result. `agent` is the authenticated sender."""
        lane = external_tasks.find_branch(self.store, result, agent)
        external_tasks.accept_result(self.get_pinned_plan(lane), lane, result)
        self._schedule_lane(lane)
        return self.get(run_id)

    @register_run_operation(Operation.SEND_EVENT)
    def _send_signal(self, run_id: str, signal: Signal) -> Run:
        root = self._load_root(run_id)
        if signal.data["at"] is None and self.get_plan(root).is_polled:
            from handrail.engines import conversations

            if run := conversations.try_send_event(self, root, signal):
                return run
        from handrail.engines import sending

        changed_lanes: list[Lane] = []
        try:
            sending.send_event(self, root, signal, changed_lanes)
        finally:
            for lane in changed_lanes:
                self._schedule_lane(lane)
        if (
            changed_lanes
            and changed_lanes[0].name == ROOT
            and changed_lanes[0].cursor.wait_kind == WaitKind.STATE
        ):
            return self._build_run_view(changed_lanes[0])
        return self.get(run_id)
