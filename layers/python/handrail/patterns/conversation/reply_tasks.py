"""The inbox task at which a person replies to a conversation. It is a branch of the conversation's fork."""

from handrail import clock
from handrail.errors import InvalidInputError
from handrail.journal.kinds import WaitKind
from handrail.patterns.conversation.models import HumanReply
from handrail.patterns.conversation.state import ConversationState
from handrail.runtime import authorization
from handrail.runtime.frame import Frame
from handrail.runtime.plan import DEADLINE, Outcome, Signal, WaitRequest
from handrail.serialization.contracts import Payload, get_contract


def open_task(frame: Frame) -> WaitRequest:
    state = ConversationState.from_stored(frame.get_payload().decode())
    assignment = state.assignment
    assert assignment
    return WaitRequest(
        WaitKind.REPLY,
        None if assignment["timeout"] is None else clock.now() + assignment["timeout"],
        task=True,
        parameters={
            "name": assignment["name"],
            "roles": assignment["roles"],
            "assignees": assignment["assignees"],
            "requesters": [],
            "approved_by": [],
        },
    )


def answer_task(frame: Frame, signal: Signal) -> Outcome:
    """Return the reply and its author. At the deadline, release the conversation without a reply."""
    if signal is DEADLINE:
        reply, author = HumanReply(release=True), None
    elif signal.name == "supply" and signal.actor:
        authorization.resolve_deciding_role(frame.wait_parameters, signal.actor, approving=False)
        reply, author = parse_reply(signal.data["value"]), signal.actor.id
    else:
        raise InvalidInputError(f'this task cannot be answered with "{signal.name}"; supply the reply')
    return Outcome(Payload.from_value({**reply.model_dump(), "author": author, "id": frame.idempotency_key}))


def parse_reply(value: object) -> HumanReply:
    """Validate a `HumanReply`, its fields or its text. Raises ContractError if `value` is invalid."""
    fields = {"text": value} if isinstance(value, str) else value
    reply: HumanReply = get_contract(HumanReply).validate(fields, "reply")
    return reply
