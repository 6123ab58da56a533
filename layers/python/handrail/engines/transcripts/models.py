"""The parts of a transcript, as the HTTP API returns them. Durations are in milliseconds."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

WaitReason = Literal["throttling", "backoff", "limit", "paused", "person", "failed", "interrupted"]
Activity = Literal["model", "tools", "other"] | WaitReason


class _Model(BaseModel):
    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="strings")


class TranscriptUsage(_Model):
    input_tokens: int = Field(description="Including those read from and written to the cache")
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost: float = Field(description="In dollars")
    is_cost_partial: bool = Field(description="Whether `cost` omits a call of a model without a price")


class MessagePart(_Model):
    """Text that was sent to the model."""

    kind: Literal["message"]
    role: Literal["system", "user"]
    text: str


class ModelCallPart(_Model):
    """One request to a model, and its reply or error."""

    kind: Literal["model_call"]
    ms: float = Field(description="Without the time that overlaps an earlier part")
    model: str | None
    attempt: int = Field(description="1, plus the number of unusable responses that directly precede it")
    text: str
    stop: str | None = Field(description='Why the reply ended, such as "end", "tool_calls" or "cut_off"')
    fault: str | None = Field(description='Why there is no reply, such as "throttled"')
    error: str | None
    is_rejected: bool = Field(description="Whether the reply was not accepted as the answer")
    usage: TranscriptUsage


class TranscriptToolCall(_Model):
    name: str
    arguments: Any
    status: Literal["pending", "succeeded", "failed", "skipped", "unfinished"]
    result: Any
    ms: float | None
    is_estimate: bool = Field(description="Whether `ms` is derived from the times of records")


class ToolsPart(_Model):
    """Tool calls that ran concurrently."""

    kind: Literal["tools"]
    ms: float
    calls: list[TranscriptToolCall]


class WaitPart(_Model):
    kind: Literal["wait"]
    ms: float
    reason: WaitReason
    detail: str | None = Field(description="The limit or budget that the step waited for")


class ErrorPart(_Model):
    """The end of a failed attempt at the step."""

    kind: Literal["error"]
    type: str
    message: str


class CheckpointPart(_Model):
    """A value that the step's own code recorded."""

    kind: Literal["checkpoint"]
    name: str
    value: Any


Part = MessagePart | ModelCallPart | ToolsPart | WaitPart | ErrorPart | CheckpointPart


class TranscriptTurn(_Model):
    """A usable reply, the attempts that led to it, and its tool calls."""

    index: int
    first_seq: int
    last_seq: int
    ms: float = Field(description="The sum of `other_ms` and the `ms` of its parts")
    other_ms: float = Field(description="Journal writes, the step's own code, and short waits for a limit")
    parts: list[Annotated[Part, Field(discriminator="kind")]]


class Transcript(_Model):
    step: str | None
    kind: Literal["agent", "conversation", "step"]
    started: datetime
    ms: float = Field(description="From `started` to the step's latest record, over all turns")
    time: dict[Activity, float] = Field(description="`ms`, divided by activity")
    usage: TranscriptUsage
    is_erased: bool
    turn_count: int = Field(description="0 if the step has called no model")
    turns: list[TranscriptTurn]
