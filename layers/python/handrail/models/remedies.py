"""The retry policy of model calls: maps each failed attempt to a retry, a fallback or a human task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from handrail.models.base import Document, Image, Message, ModelError, Reply, Request, Text, ToolResult
from handrail.retry_delays import add_jitter, compute_backoff

TRANSIENT_FAULTS = frozenset({"throttled", "unavailable", "timeout"})
_MAX_ECHO_CHARACTERS = 4000  # of an invalid reply, when it is sent back to the model
_MIN_RESULT_CHARACTERS = 200


@dataclass(frozen=True)
class Attempt:
    """One model call and its outcome, as passed to the functions in `remedies=`.

    Attributes:
        model: The model's name.
        number: The attempt number on this model, from 1.
        request: The request.
        reply: The reply, unless the call raised.
        error: The error, if the call raised.
        value: The validated answer, if there is one.
        problem: None for a valid answer; otherwise "invalid", the reply's `stop` or the error's `fault`.
        message: A description of `problem`.
    """

    model: str
    number: int
    request: Request
    reply: Reply | None = None
    error: ModelError | None = None
    value: Any = None
    problem: str | None = None
    message: str = ""


@dataclass(frozen=True)
class Remedy:
    """The decision that follows an attempt.

    Args:
        action: "retry" calls the same model again; "fallback" calls the next model, or fails; "human"
            escalates the run immediately.
        feedback: A message to send to the model after its reply.
        request: A replacement for the request.
        wait: The delay before the retry, in seconds.
    """

    action: Literal["retry", "fallback", "human"] = "retry"
    feedback: str | None = None
    request: Request | None = None
    wait: float = 0


Diagnosis = Callable[[Attempt], Remedy | None]


def choose_standard_remedy(attempt: Attempt, backoff: float) -> Remedy | None:
    """Return the built-in remedy for `attempt`, or None if it succeeded. `backoff` is in seconds."""
    request = attempt.request
    match attempt.problem:
        case None:
            return None
        case "invalid" | "malformed":
            return Remedy(feedback=f"That reply cannot be used: {attempt.message}\nReply again, corrected.")
        case "cut_off":
            return Remedy(request=replace(request, max_tokens=request.max_tokens * 2))
        case "context" if truncated := truncate_tool_results(request.messages):
            return Remedy(request=replace(request, messages=truncated))
        case "schema" if request.schema:
            return Remedy(request=replace(request, schema=None))
        case problem if problem in TRANSIENT_FAULTS:
            delay = add_jitter(compute_backoff(backoff, attempt.number - 1))
            return Remedy(wait=delay + ((attempt.error and attempt.error.retry_after) or 0))
    return Remedy("fallback")


def append_feedback(request: Request, reply: Reply | None, feedback: str) -> Request:
    """Return `request`, extended by the text of `reply` and a user message with `feedback`."""
    reply_text = (reply.text[:_MAX_ECHO_CHARACTERS].strip() if reply else "") or "(no usable reply)"
    exchange = Message("assistant", (Text(reply_text),)), Message.user(feedback)
    return replace(request, messages=[*request.messages, *exchange])


def truncate_tool_results(messages: Sequence[Message]) -> list[Message] | None:
    """Halve the size of `messages` by truncating tool results, oldest first. Return None if none can be."""
    excess = initial_excess = sum(message.max_token_count for message in messages) // 2
    result = []
    for message in messages:
        blocks = []
        for block in message.content:
            if excess > 0 and isinstance(block, ToolResult) and len(block.text) > 2 * _MIN_RESULT_CHARACTERS:
                kept_length = max(_MIN_RESULT_CHARACTERS, len(block.text) - excess)
                excess -= len(block.text) - kept_length
                block = replace(block, text=f"{block.text[:kept_length]} [cut short to fit the context]")
            elif excess > 0 and isinstance(block, Image | Document) and message.has_tool_results:
                excess -= Message.user(block).max_token_count
                block = Text("[file removed to fit the context]")
            blocks.append(block)
        # Providers reject reasoning state whose preceding messages have changed.
        result.append(Message(message.role, tuple(blocks)))
    return result if excess < initial_excess else None
