"""Run-time actions of a `Sleep`."""

from datetime import datetime
from typing import Any

from handrail import clock
from handrail.clock import to_seconds
from handrail.definition import user_calls
from handrail.definition.signature import Signature
from handrail.errors import ContractError
from handrail.journal.kinds import WaitKind
from handrail.runtime.frame import Frame
from handrail.runtime.plan import Outcome, WaitRequest
from handrail.serialization.contracts import Contract, Payload

_WAKE_TIME_SLOT = "!wake"


def save_wake_time(function: Signature, input_contract: Contract[Any], frame: Frame) -> Outcome:
    """Call `function` on the input, and store the wake time that its result specifies."""
    duration = user_calls.call_user_function(frame, function, frame.read(input_contract))
    return Outcome(Payload.from_value(compute_wake_time(duration)), into=(_WAKE_TIME_SLOT,))


def open_sleep(duration: Any, frame: Frame) -> WaitRequest | Outcome:
    """Suspend the lane for `duration`, or until the stored wake time if `duration` is None."""
    wake_time = (
        frame.get_payload(_WAKE_TIME_SLOT).decode() if duration is None else compute_wake_time(duration)
    )
    return WaitRequest(WaitKind.SLEEP, wake_time) if wake_time > clock.now() else Outcome()


def compute_wake_time(duration: Any) -> float:
    """Convert a duration from now, or an aware datetime, to a Unix time."""
    if isinstance(duration, datetime):
        if duration.utcoffset() is None:
            raise ContractError("a time to sleep until needs a time zone")
        return duration.timestamp()
    try:
        if 0 <= to_seconds(duration) < clock.MAX_WAIT_SECONDS:
            return clock.now() + to_seconds(duration)
    except TypeError, ValueError:
        pass
    raise ContractError(f"give seconds or a timedelta of zero or more, or a datetime, not {duration!r:.60}")
