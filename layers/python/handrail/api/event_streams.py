"""Server-sent events: written as they happen by the local server, and as a long poll by the API function."""

import time
from collections.abc import Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from aws_lambda_powertools.event_handler import Response

from handrail.api.routing import HttpResponse

if TYPE_CHECKING:
    from handrail.engines.streaming.event import StreamEvent
    from handrail.engines.streaming.run_reader import RunReader

MEDIA_TYPE = "text/event-stream"
_RETRY_MILLISECONDS, _IDLE_RETRY_MILLISECONDS = 250, 3000
_MAX_POLL_CHARACTERS = 500_000


def encode_event(event: Any) -> str:
    """Format an AG-UI event. Its cursor, if it has one, becomes the id."""
    data = event.model_dump_json(by_alias=True, exclude={"cursor"})
    # Python's clients, such as httpx's `iter_lines`, would split the event at these line breaks.
    data = data.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    return f"id: {event.cursor}\ndata: {data}\n\n" if hasattr(event, "cursor") else f"data: {data}\n\n"


class EventStream(HttpResponse):
    """A response whose body is yet to be read. A stopped run has `wait` seconds to continue."""

    is_resumable = True  # whether the client reconnects with its cursor

    def __init__(self, reader: RunReader, wait: float) -> None:
        super().__init__(200, MEDIA_TYPE, "")
        self.reader, self.wait = reader, wait
        self._has_events = False

    @property
    def is_exhausted(self) -> bool:
        """Whether the run has ended and the client has all of its events. Status 204 stops reconnection."""
        return self.is_resumable and not self._has_events and self.reader.is_stopped and self.reader.has_ended

    def encode_start(self) -> str:
        return f"retry: {_RETRY_MILLISECONDS}\n\n"

    def encode_batch(self, events: Iterable[StreamEvent]) -> str:
        text = "".join(map(encode_event, events))
        self._has_events |= bool(text)
        return text

    def encode_end(self) -> str:
        is_polling_idle_run = self.reader.is_stopped and not self.wait
        return f"retry: {_IDLE_RETRY_MILLISECONDS}\n\n" if is_polling_idle_run else ""

    def collect_response(self, deadline: float) -> HttpResponse:
        """Buffer the first events, or all if the client cannot resume. `deadline` is a monotonic time."""
        from handrail.engines.streaming.following import iter_batches

        body = ""
        with closing(iter_batches(self.reader, self.wait)) as batches:
            for batch in batches:
                body += self.encode_batch(batch)
                is_full = not self.reader.has_backlog or len(body) > _MAX_POLL_CHARACTERS
                if (body and is_full and self.is_resumable) or time.monotonic() >= deadline:
                    break
        if self.is_exhausted:
            return Response(204, MEDIA_TYPE, "")
        return Response(200, MEDIA_TYPE, self.encode_start() + body + self.encode_end())
