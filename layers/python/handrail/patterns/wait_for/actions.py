"""Run-time actions of a `WaitFor`."""

from dataclasses import dataclass
from typing import Any

from handrail import clock
from handrail.errors import ConflictError, InvalidInputError, NotAllowedError
from handrail.journal.info import EventInfo
from handrail.journal.kinds import WaitKind
from handrail.journal.records import Record
from handrail.patterns.wait_for.models import EventTimeoutError
from handrail.runtime import authorization, events
from handrail.runtime.frame import Frame
from handrail.runtime.lane import load_payload
from handrail.runtime.plan import DEADLINE, Outcome, Signal, WaitRequest
from handrail.serialization.contracts import Contract, Payload


@dataclass(frozen=True)
class WaitForActions:
    name: str
    contract: Contract[Any] | None  # of the payload
    roles: tuple[str, ...]
    timeout: float | None
    has_timeout_flow: bool
    claimant_id: str | None = None  # see `events.claim_event`

    def validate_event(self, signal: Signal) -> Payload | None:
        assert signal.actor
        chosen_role = authorization.get_chosen_role(signal.actor)
        if self.roles and not set(self.roles).intersection(
            [chosen_role] if chosen_role else signal.actor.roles
        ):
            message = f'"{self.name}" can be sent only by: {", ".join(self.roles)}'
            raise NotAllowedError(message, cause="not_allowed")
        payload = signal.data.get("payload")
        if not self.contract and payload not in (None, {}):
            raise InvalidInputError(f'"{self.name}" takes no payload, so this one would be lost')
        return self.contract.serialize(payload, "payload") if self.contract else None

    def open(self, frame: Frame) -> WaitRequest | Outcome:
        if record := events.claim_event(frame, claimant_id=self.claimant_id):
            return self._build_outcome(frame, record)
        deadline = None if self.timeout is None else clock.now() + self.timeout
        return WaitRequest(WaitKind.EVENT, deadline, parameters={"event": self.name})

    def answer(self, frame: Frame, signal: Signal) -> Outcome:
        deadline = frame.lane.cursor.wait.deadline if frame.lane.cursor.wait else None
        if record := events.claim_event(frame, deadline, self.claimant_id):
            return self._build_outcome(frame, record)
        if signal is not DEADLINE:
            raise ConflictError(f'no "{self.name}" is kept for this branch')
        if not self.has_timeout_flow:
            raise EventTimeoutError(f'"{self.name}" did not arrive within {self.timeout:g} s')
        return Outcome(label="timeout")

    def _build_outcome(self, frame: Frame, record: Record) -> Outcome:
        return Outcome(
            None if self.contract is None else load_payload(frame.lane.store, record),
            label="received" if self.has_timeout_flow else None,
            info=EventInfo(name=self.name, sender=record.fields.actor, buffered_seq=record.seq).stored,
        )
