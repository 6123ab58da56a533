"""The state that one streamed request shares between `ModelClient` and the transport under the SDK."""

import re
from collections.abc import AsyncGenerator, AsyncIterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from handrail.models.base import ModelError

type Event = dict[str, Any]

# In JSON: a high surrogate that ends a string, and a low surrogate that starts one.
_TRAILING_HIGH_SURROGATE = re.compile(r'(?<!\\)(?:\\\\)*+(\\ud[89ab][0-9a-f]{2})"', re.IGNORECASE)
_LEADING_LOW_SURROGATE = re.compile(r'(?<!\\)"(?=\\ud[c-f][0-9a-f]{2})', re.IGNORECASE)


@dataclass
class StreamExchange:
    has_usage: bool = True  # whether the stream's token counts are valid and final
    has_output: bool = False  # whether the model has begun to generate, so that any later error is billed
    # Whether the stream may be either interrupted or a nonconforming server's whole reply.
    is_end_ambiguous: bool = False
    # The response of a server that ignored the request to stream. While it is set, the transport returns it
    # instead of sending a request.
    buffered_body: bytes | None = None

    def keep_buffered_body(self, body: bytes) -> ModelError:
        """Keep `body`, and return the error that makes the SDK abandon its stream."""
        self.buffered_body = body
        return ModelError("unavailable", "the response is not an event stream", billed=True)


EXCHANGE: ContextVar[StreamExchange | None] = ContextVar("stream_exchange", default=None)


async def join_surrogate_pairs(event_texts: AsyncIterable[str]) -> AsyncGenerator[str]:
    """Yield the JSON of each event, with a surrogate pair that spans two events moved into the second."""
    high: re.Match[str] | None = None  # in the event that is held back
    async for text in event_texts:
        if high and (low := _LEADING_LOW_SURROGATE.search(text)):
            yield high.string[: high.start(1)] + high.string[high.end(1) :]
            text = text[: low.end()] + high[1] + text[low.end() :]
        elif high:
            yield high.string
        if not (high := _TRAILING_HIGH_SURROGATE.search(text)):
            yield text
    if high:
        yield high.string


class EventRepair:
    """Corrects the server-sent events of one response. Each wire format has a subclass.

    Attributes:
        is_complete: Whether the server has marked the end of the reply.
        is_end_ambiguous: Whether the server has ended the stream without marking the end of the reply.
        has_usage: Whether valid final token counts have arrived.
        has_hidden_output: Whether the model has generated output that Pydantic AI may not have reported.
    """

    is_complete = is_end_ambiguous = has_usage = has_hidden_output = False

    def handle_done_marker(self) -> None:
        """Handle `[DONE]`, which gateways also append to an interrupted stream."""

    def repair_event(self, event: Event) -> list[Event]:
        """Return the events to pass to the SDK in place of `event`."""
        return [event]

    def flush_events(self) -> list[Event]:
        """Return the events that were held back until the end of the stream."""
        return []
