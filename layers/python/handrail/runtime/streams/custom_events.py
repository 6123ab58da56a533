"""Records the events of `Context.emit`."""

from typing import Any

from handrail.errors import ContractError, LimitExceededError
from handrail.runtime.frame import Frame
from handrail.runtime.plan import StepNode
from handrail.serialization import codec
from handrail.serialization.contracts import Payload, get_contract

EMIT_CHECKPOINT = "!emit"  # all events share it, so that the cursor does not grow
RESERVED_PREFIX = "handrail."
MAX_VALUE_BYTES = 256 * 1024
_MAX_NAME_LENGTH = 200


def record_custom_event(frame: Frame, name: str, value: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(
            f'emit takes a name and a value, as in emit("progress", 0.5); got a {type(name).__name__}'
        )
    if not 0 < len(name) <= _MAX_NAME_LENGTH or name.startswith(RESERVED_PREFIX):
        raise ContractError(
            f"the name of an event must have 1 to {_MAX_NAME_LENGTH} characters and not start with "
            f'"{RESERVED_PREFIX}"'
        )
    if not isinstance(frame.node, StepNode):
        raise ContractError("a guard cannot emit events. Move the call into a step.")
    description = codec.redact_text(f'value of event "{name}"')
    data = get_contract(Any).serialize(value, description).data
    if len(data) > MAX_VALUE_BYTES:
        raise LimitExceededError(
            f"the {description} takes {len(data) // 1024:,} KB; the limit is {MAX_VALUE_BYTES // 1024} KB"
        )
    frame.save_checkpoint(EMIT_CHECKPOINT, Payload(b'{"name":%b,"value":%b}' % (codec.encode(name), data)))
