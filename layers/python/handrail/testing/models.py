"""A model that follows a script, for tests."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from handrail.models.attachments import list_binary_blocks
from handrail.models.base import Model, Reply, Request, ToolCall
from handrail.models.registry import ANY_NAME, substitutes
from handrail.models.repair import repair_strings

_BYTES_PER_TOKEN = 4


class ScriptedModel(Model):
    """A model that returns scripted replies in order, and records its `requests`.

    It counts a token per four bytes, and truncates a reply at the request's `max_tokens`.

    Args:
        *script: The replies. Each is text, a value to send as JSON, a `tool_call` or a list of them, a
            `Reply`, an exception to raise, or a function from the request to any of these. A function in
            the last position answers all remaining requests.
        name: The model's name in the journal.
    """

    def __init__(self, *script: Any, name: str = "scripted") -> None:
        self.name = name
        self.requests: list[Request] = []
        self._script = deque(script)
        self._lock = threading.Lock()

    def add(self, *script: Any) -> None:
        """Append replies to the script."""
        self._script.extend(script)

    def complete(self, request: Request) -> Reply:
        with self._lock:
            self.requests.append(request)
            number = len(self.requests)
            if not self._script:
                raise AssertionError(f"the script has no reply for call {number}")
            is_repeating = len(self._script) == 1 and callable(self._script[0])
            entry = self._script[0] if is_repeating else self._script.popleft()
        if callable(entry):
            entry = entry(request)
        if isinstance(entry, BaseException):
            raise entry
        reply = _to_reply(entry)
        calls = tuple(replace(c, id=c.id or f"call_{number}_{i}") for i, c in enumerate(reply.calls))
        output_bytes = len(reply.text.encode()) + sum(len(call.name) + len(call.arguments) for call in calls)
        input_tokens = (
            self.estimate_max_input_tokens(request) if reply.input_tokens is None else reply.input_tokens
        )
        output_tokens = (
            -(-output_bytes // _BYTES_PER_TOKEN) if reply.output_tokens is None else reply.output_tokens
        )
        if output_tokens > request.max_tokens:
            truncated = reply.text[: request.max_tokens * _BYTES_PER_TOKEN]
            return Reply(truncated, calls, "cut_off", input_tokens, request.max_tokens)
        return Reply(reply.text, calls, reply.stop, input_tokens, output_tokens, reply.cache)

    def estimate_max_input_tokens(self, request: Request) -> int:
        return super().estimate_max_input_tokens(request) // _BYTES_PER_TOKEN

    def count_input_tokens(self, request: Request) -> int | None:
        return self.estimate_max_input_tokens(request) if list_binary_blocks(request.messages) else None


def tool_call(name: str, /, **arguments: Any) -> ToolCall:
    """Build a scripted reply that calls a tool.

    Args:
        name: The tool's name.
        **arguments: The tool's arguments.

    Returns:
        An entry for the script of a `ScriptedModel`.
    """
    return ToolCall("", name, to_json(repair_strings(arguments)).decode())


@contextmanager
def use_model[M: Model](model: M, name: str = ANY_NAME) -> Iterator[M]:
    """Override a named model in all threads, for the duration of a `with` block.

    Args:
        model: The replacement.
        name: The model to override. By default, every named model.

    Yields:
        `model`.
    """
    previous = substitutes.get(name)
    substitutes[name] = model
    try:
        yield model
    finally:
        if previous:
            substitutes[name] = previous
        else:
            del substitutes[name]


def _to_reply(entry: Any) -> Reply:
    if isinstance(entry, Reply):
        return entry
    if isinstance(entry, ToolCall):
        return Reply(calls=(entry,))
    if isinstance(entry, list | tuple) and entry and isinstance(entry[0], ToolCall):
        return Reply(calls=tuple(entry))
    return Reply(entry if isinstance(entry, str) else to_json(repair_strings(entry)).decode())
