"""The stored form of a model call's attempts."""

from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from pydantic_core import to_json

from handrail.models.base import CacheUsage, ReasoningState, Reply, Request, Text, ToolCall
from handrail.runtime.budgets.reservations import store_implicit_reservation
from handrail.runtime.frame import Frame
from handrail.serialization.contracts import Payload
from handrail.serialization.markers import RedactedValue

_MAX_PROMPT_CHARACTERS = 20_000
STREAM_REJECTED = "stream_rejected"


def serialize_reply(reply: Reply, request: Request) -> dict[str, Any]:
    fields = {**vars(reply), "calls": [vars(call) for call in reply.calls]}
    fields["cache"] = list(reply.cache) if any(reply.cache) else None
    fields["reasoning"] = reply.reasoning and vars(reply.reasoning)
    non_default = {key: part for key, part in fields.items() if part and (key, part) != ("stop", "end")}
    return (
        {"reply": non_default, "cap": request.max_tokens}
        if reply.stop == "cut_off"
        else {"reply": non_default}
    )


def extract_prompts(request: Request) -> dict[str, str]:
    """Return the text that `request` adds to the conversation. Tool results have their own records."""
    prompt = "\n".join(block.text for block in request.messages[-1].content if isinstance(block, Text))
    texts = {"prompt": prompt, "system": request.system if len(request.messages) == 1 else ""}
    return {key: text[:_MAX_PROMPT_CHARACTERS] for key, text in texts.items() if text}


def compute_request_digest(request: Request) -> str:
    """Return a digest of what `request` adds to its conversation, and of its options."""
    options = request.schema, request.may_call, request.max_tokens, request.temperature, request.settings
    parts = request.system, len(request.messages), request.messages[-1].content, request.tools, options
    data = to_json(parts, bytes_mode="base64", fallback=lambda value: type(value).__name__)
    return sha256(data).hexdigest()[:16]


def parse_recorded_reply(recorded: dict[str, Any]) -> Reply:
    fields = dict(recorded["reply"])
    fields["calls"] = tuple(ToolCall(**call) for call in fields.get("calls", ()))
    fields["cache"] = CacheUsage(*fields.get("cache", ()))
    if "reasoning" in fields:
        fields["reasoning"] = ReasoningState(**fields["reasoning"])
    return Reply(**fields)


def has_sensitive_values(payload: Payload) -> bool:
    return b'{"$private"' in payload.data or b'{"$withheld"' in payload.data


def is_throttled_response(recorded: dict[str, Any]) -> bool:
    return "error" in recorded and recorded["error"][0] == "throttled"


@dataclass
class AttemptCheckpoints:
    """The checkpoints of one model call: `key:0`, `key:1` and so on."""

    frame: Frame
    key: str
    private: bool  # whether they are stored masked
    count: int = 0  # of the attempts that were saved or replayed

    def load_next(self) -> dict[str, Any] | None:
        checkpoint = self.frame.load_checkpoint(f"{self.key}:{self.count}")
        return checkpoint.decode() if checkpoint else None

    @property
    def has_stream_rejection(self) -> bool:
        return self.frame.load_checkpoint(f"{self.key}:{STREAM_REJECTED}") is not None

    def save(
        self,
        recorded: dict[str, Any],
        info: dict[str, Any],
        *,
        is_attempt: bool = True,
        is_last: bool = False,
    ) -> None:
        """Only attempts are replayed. Other requests have a key for each cause, so the cursor does not grow.

        With `is_last`, the node is expected to end now, and the checkpoint shares that commit.
        """
        payload = Payload.from_value(RedactedValue(recorded) if self.private else recorded)
        suffix = self.count if is_attempt else STREAM_REJECTED if STREAM_REJECTED in recorded else "throttled"
        if not is_last:
            store_implicit_reservation(self.frame)
        record = self.frame.add_checkpoint if is_last else self.frame.save_checkpoint
        record(f"{self.key}:{suffix}", payload, info)
        self.count += is_attempt
