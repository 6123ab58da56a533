"""Writes an `EventStream` to an ASGI connection. An open stream is a coroutine, and holds no thread."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

from handrail.api.event_streams import EventStream
from handrail.errors import HandrailError

_STOP_CHECK_SECONDS = 0.5
_HEARTBEAT_SECONDS = 10  # proxies close a connection that is silent for long

type Message = dict[str, Any]
type Receive = Callable[[], Awaitable[Message]]
type Send = Callable[[Message], Awaitable[None]]

logger = logging.getLogger("handrail")


def build_response_start(status: int, headers: dict[str, str]) -> Message:
    encoded_headers = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
    return {"type": "http.response.start", "status": status, "headers": encoded_headers}


async def write_stream(
    stream: EventStream,
    headers: dict[str, str],
    receive: Receive,
    send: Send,
    is_stopping: Callable[[], bool],
) -> None:
    """Write until the run stops, the client disconnects or `is_stopping` returns True."""
    from handrail.engines.streaming.following import iter_batches_async

    async def send_text(text: str) -> None:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    async def send_batches() -> None:
        sent_at = time.monotonic()
        async for batch in batches:
            if (text := stream.encode_batch(batch)) or time.monotonic() > sent_at + _HEARTBEAT_SECONDS:
                await send_text(text or ":\n\n")
                sent_at = time.monotonic()

    async with aclosing(iter_batches_async(stream.reader, stream.wait)) as batches:
        first_text = stream.encode_batch(await anext(batches))
        if stream.is_exhausted:
            await send(build_response_start(204, headers))
        else:
            await send(build_response_start(200, headers | {"X-Accel-Buffering": "no"}))
            await send_text(stream.encode_start() + first_text)
            try:
                await _run_while_connected(send_batches(), receive, is_stopping)
            except HandrailError as error:  # the client's next request gets it as a problem
                logger.warning('the stream of run "%s" ended early: %s', stream.reader.run_id, error)
            await send_text(stream.encode_end())
    await send({"type": "http.response.body", "body": b""})


async def _run_while_connected(
    work: Awaitable[None], receive: Receive, is_stopping: Callable[[], bool]
) -> None:
    # The request's body has been read, so the next message is the disconnection.
    working, disconnected = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        while not (working.done() or disconnected.done() or is_stopping()):
            await asyncio.wait(
                (working, disconnected), timeout=_STOP_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
    finally:
        disconnected.cancel()
        working.cancel()
        with suppress(asyncio.CancelledError):
            await working
