"""Run-time actions of a state machine: wait in a state, select a transition, and call its actions."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from handrail import clock
from handrail.definition import user_calls
from handrail.definition.flow import Step
from handrail.definition.user_calls import TooSlowError
from handrail.errors import ConflictError, ContractError, NeedsHumanError, NotAllowedError, RefusedError
from handrail.journal.header import Metric
from handrail.journal.info import EventInfo, StateChangeInfo
from handrail.journal.kinds import WaitKind
from handrail.journal.records import Actor, Cursor
from handrail.patterns.state_machine.guards import Guard
from handrail.patterns.state_machine.lifecycle import Lifecycle, StateEntry
from handrail.runtime import authorization, context, transitions, waits
from handrail.runtime.frame import Frame
from handrail.runtime.plan import DEADLINE, Outcome, Signal, StepNode, WaitRequest
from handrail.runtime.playback import get_playback
from handrail.serialization import codec
from handrail.serialization.contracts import Contract, Payload
from handrail.serialization.markers import SensitiveValue
from handrail.serialization.type_compatibility import get_fields
from handrail.suggestions import suggest_name

ACTION_RETRIES = 2

logger = logging.getLogger("handrail")


@dataclass(frozen=True)
class Transition:
    """A transition from one source state."""

    label: str
    event: str
    target: str
    guard: Guard | None


@dataclass(frozen=True)
class Machine:
    """The settings that all states of one machine share."""

    lifecycle: Lifecycle
    path: str
    data: Contract[Any]
    payloads: Mapping[str, Contract[Any]]
    guard_timeout: float
    impure_guards: frozenset[str]  # the names of the guard functions that an evaluation must not call


class _GuardFrame(Frame):
    """A frame that exposes the event under evaluation, which is not yet journalled; see `get_event`."""

    __slots__ = ("event",)
    event: context.Event


class StateWait(waits.DecisionWait):
    stable_name = "State"

    def __init__(
        self, machine: Machine, entry: StateEntry, outgoing: Sequence[Transition], source: str
    ) -> None:
        guards = [transition.guard for transition in outgoing if transition.guard]
        grants = {grant for guard in guards for used in guard.used.values() for grant in used.grants}
        super().__init__(
            name=entry.name, source=source, open=self._open, answer=self._answer, grants=tuple(sorted(grants))
        )
        self.machine, self.timer, self.payloads = machine, entry.timeout, machine.payloads
        self.rest = self._build_wait_request if outgoing else None
        if outgoing:
            self.max_seconds = self.timer.after if self.timer else math.inf
        self.transitions_by_event: dict[str, list[Transition]] = {}
        for transition in outgoing:
            self.transitions_by_event.setdefault(transition.event, []).append(transition)
        self.events = [
            event for event in self.transitions_by_event if event not in machine.lifecycle.timer_events
        ]

    def has_pure_guards(self, event: str) -> bool:
        """Return whether the guards of `event` call only functions that are known to have no effect."""
        guards = (transition.guard for transition in self.transitions_by_event.get(event, ()))
        return all(self.machine.impure_guards.isdisjoint(guard.used) for guard in guards if guard)

    def list_allowed_events(self, frame: Frame, actor: Actor) -> list[str]:
        """Return the events whose guards pass for `actor`, or cannot be evaluated without a payload."""

        def is_allowed(event: str) -> bool:
            try:
                self._select_transition(frame, event, actor, authorization.get_acting_role(actor), {})
            except RefusedError as rejection:
                needs_payload = any(
                    transition.guard and transition.guard.reads_payload
                    for transition in self.transitions_by_event[event]
                )
                cause = rejection.details.get("cause")
                return cause == "guard_error" and (needs_payload or event in self.payloads)
            return True

        return list(filter(is_allowed, self.events))

    def _open(self, frame: Frame) -> WaitRequest | Outcome:
        return (
            self._build_wait_request(frame.lane.cursor)
            if self.transitions_by_event
            else Outcome(leave=self.machine.path)
        )

    def _build_wait_request(self, cursor: Cursor) -> WaitRequest:
        assert cursor.named_state
        return WaitRequest(
            WaitKind.STATE, cursor.named_state.entered_at + self.timer.after if self.timer else None
        )

    def _answer(self, frame: Frame, signal: Signal) -> WaitRequest | Outcome:
        if signal is DEADLINE:
            return self._fire_timer(frame)
        assert signal.actor
        try:
            return self._handle_event(frame, signal, signal.actor)
        except RefusedError as rejection:
            rejection.details["audit"] = StateChangeInfo(definition_hash=self.machine.lifecycle.hash).stored
            raise

    def _handle_event(self, frame: Frame, signal: Signal, actor: Actor) -> Outcome:
        event, payload = signal.name, signal.data.get("payload")
        if event not in self.events:
            is_timer_event = event in self.machine.lifecycle.timer_events
            reason = (
                "is fired only by its timer" if is_timer_event else f'is not legal in state "{self.name}"'
            )
            message = f'"{event:.100}" {reason}. Legal now: {", ".join(self.events) or "none"}'
            raise ConflictError(message, cause="illegal_event", state=self.name, legal=self.events)
        if frame.lane.cursor.paused:
            raise ConflictError(f'run "{frame.lane.run_id}" is paused; resume it first', cause="paused")
        role = authorization.get_acting_role(actor)
        payload = stored = {} if payload is None else payload
        if contract := self.payloads.get(event):
            serialized = contract.serialize(payload, "payload")
            payload, stored = (
                contract.deserialize(serialized),
                codec.decode(serialized.data, SensitiveValue),
            )
        transition = self._select_transition(frame, event, actor, role, payload)
        return self._build_outcome(frame, transition, actor.id, role, stored, signal.data.get("key"))

    def _fire_timer(self, frame: Frame) -> WaitRequest | Outcome:
        assert self.timer
        try:
            transition = self._select_transition(frame, self.timer.event, None, None, {})
        except RefusedError as rejection:
            if rejection.details["cause"] != "guard_false":  # a timer has no caller to receive the error
                raise NeedsHumanError(
                    f"the timer could not fire: {rejection}", **rejection.details
                ) from rejection
            info = StateChangeInfo(event=self.timer.event, rejection_cause="guard_false")
            return WaitRequest(WaitKind.STATE, None, info=info.stored)
        return self._build_outcome(frame, transition, None, None, {}, None)

    def _select_transition(
        self, frame: Frame, event: str, actor: Actor | None, role: str | None, payload: Any
    ) -> Transition:
        passed, user = [], actor.id if actor else None
        for transition in self.transitions_by_event[event]:
            if not transition.guard:
                return transition
            if transition.guard.used:
                frame = _GuardFrame(frame.plan, frame.lane, self)
                now = clock.to_datetime(clock.now())
                frame.event = context.Event(event, payload, user, role, self.name, transition.target, now)
            names = {"user_role": role, "user_id": user, "payload": payload}
            if transition.guard.reads_data:
                names["data"] = frame.read(self.machine.data)
            if self._evaluate_guard(transition.guard, frame, event, names):
                passed.append(transition)
        if len(passed) > 1:
            targets = " and ".join(f'"{transition.target}"' for transition in passed)
            raise ConflictError(f'"{event}" is ambiguous: guards lead to {targets}', cause="ambiguous")
        if not passed:
            guards = " or ".join(
                transition.guard.text for transition in self.transitions_by_event[event] if transition.guard
            )
            sender = f"{user} as {role}" if role else f"{user}, acting in no role,"
            raise NotAllowedError(f'"{event}" from {sender} does not meet: {guards}', cause="guard_false")
        return passed[0]

    def _evaluate_guard(self, guard: Guard, frame: Frame, event: str, names: Mapping[str, Any]) -> bool:
        try:
            return guard.evaluate(frame, names, self.machine.guard_timeout)
        except TooSlowError as error:
            raise NotAllowedError(f'the guard of "{event}" gave {error}', cause="guard_timeout") from None
        except (Exception, SystemExit) as error:
            message = f'the guard of "{event}" raised {codec.redact_text(transitions.describe_error(error))}'
            raise NotAllowedError(message, cause="guard_error") from error

    def _build_outcome(
        self, frame: Frame, transition: Transition, user: str | None, role: str | None, payload: Any, key: Any
    ) -> Outcome:
        assert frame.lane.cursor.named_state
        event = {
            "name": transition.event, "payload": payload, "user_id": user, "user_role": role,
            "source": self.name, "target": transition.target, "at": clock.now(), "node": self.path,
        }  # fmt: skip
        seconds_in_state = round(clock.now() - frame.lane.cursor.named_state.entered_at, 3)
        info = StateChangeInfo(
            source=self.name,
            target=transition.target,
            event=transition.event,
            definition_hash=self.machine.lifecycle.hash,
            seconds_in_state=seconds_in_state,
        ).stored
        if key:
            info |= EventInfo(key_hash=key).stored
        return Outcome(
            Payload.from_value(event),
            into=(context.EVENT,),
            iterate=self.machine.path,
            enter=transition.target,
            label=transition.label,
            info=info,
            metrics=[
                Metric("Transitions", 1, (transition.target,)),
                Metric("SecondsInState", seconds_in_state, (self.name,)),
            ],
        )


def enter_initial_state(machine: Machine, state: str, frame: Frame) -> Outcome:
    info = StateChangeInfo(target=state, event="start", definition_hash=machine.lifecycle.hash).stored
    return Outcome(
        machine.data.serialize(frame.read(machine.data), "input"),
        enter=state,
        info=info,
        metrics=[Metric("Transitions", 1, (state,))],
    )


def finish_entry_flow(data: Contract[Any], state_to_restore: str | None, frame: Frame) -> Outcome:
    return Outcome(data.serialize(frame.read(data), "flow's output"), enter=state_to_restore)


def build_action_node(name: str, action: Step[..., Any], data: Contract[Any]) -> StepNode:
    """Build the node that calls `action`, and stores its result as the machine's data."""
    fields = get_fields(data.annotation)

    def supply(frame: Frame, result: Any) -> Outcome:
        if fields and isinstance(changes := result, dict):  # omitted fields keep their values
            result = data.restore(frame.get_payload().decode_annotated() | changes, "action's result")
            known = {*fields, *(field.alias for field in fields.values())}
            for key in map(str, changes):  # pydantic would silently drop an unknown key
                if key not in known and not hasattr(result, key):
                    raise ContractError(f'the data has no field "{key}".{suggest_name(key, fields)}')
        return Outcome(frame.get_payload() if result is None else data.serialize(result, "action's result"))

    def call_action(frame: Frame) -> Outcome:
        current = frame.read(data)
        result = user_calls.call_user_function(frame, action.signature, current)
        return supply(frame, current if result is None else result)  # it may have mutated the data

    policy = replace(action.policy, escalate_on_failure=True)
    if not action.options.keys() & {"retries", "retry_on", "once"}:
        policy = replace(policy, retries=ACTION_RETRIES)
    return StepNode(
        name=name,
        source=action.source,
        action=call_action,
        supply=supply,
        profile=action.profile,
        policy=policy,
        step=action.function,
        input=data,
        output=data,
    )


def log_state_change(frame: Frame) -> Outcome:
    if get_playback(frame):  # the real run has not moved
        return Outcome()
    change = _describe_state_change(frame)
    message = 'run "%(run)s" went from %(from)s to %(to)s on %(event)s'
    waits.run_after_commit(frame.lane, partial(logger.info, message, {**change, "run": frame.lane.run_id}))
    return Outcome()


def send_notification(frame: Frame) -> Outcome:
    """Set `announce` on the record. An engine with an event bus publishes each such record."""
    return Outcome(info=StateChangeInfo(announcement=_describe_state_change(frame)).stored)


def _describe_state_change(frame: Frame) -> dict[str, Any]:
    assert frame.lane.cursor.named_state
    event = frame.get_payload(context.EVENT).decode() if frame.has(context.EVENT) else {}
    return {
        "from": event.get("source"),
        "to": frame.lane.cursor.named_state.name,
        "event": event.get("name", "start"),
        "actor": event.get("user_id"),
    }


BUILT_IN = {"log_state_change": log_state_change, "send_notification": send_notification}
