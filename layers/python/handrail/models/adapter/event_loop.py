"""Runs Pydantic AI's coroutines for synchronous callers, on one event loop that owns the connection pools."""

import asyncio
import math
import os
import threading
from collections.abc import Coroutine
from contextvars import ContextVar
from functools import cache
from queue import SimpleQueue
from typing import Any

from anyio.to_thread import current_default_thread_limiter

from handrail import clock
from handrail.models.base import SendPermit

_start_lock = threading.Lock()
_PERMIT: ContextVar[SendPermit | None] = ContextVar("send_permit", default=None)


def get_send_delay() -> float:
    """Return the seconds for which a transport must hold back the request that it has prepared."""
    permit = _PERMIT.get()
    return max(permit.not_before - clock.now(), 0) if permit else 0


def report_request_sent() -> None:
    """Report that a transport has written its request. It never blocks."""
    if permit := _PERMIT.get():
        permit.on_sent(clock.now())


def run_with_timeout[T](coroutine: Coroutine[Any, Any, T], timeout: float, permit: SendPermit | None) -> T:
    """Block until `coroutine` ends. Cancel it and raise TimeoutError after `timeout` seconds.

    The transport under `coroutine` follows `permit`, whose `on_sent` runs on the calling thread.
    """
    send_times = SimpleQueue[float | None]()

    async def await_result() -> T:
        _PERMIT.set(permit and permit._replace(on_sent=send_times.put))
        # Bedrock's calls each take a worker thread, of which AnyIO allows 40 by default.
        current_default_thread_limiter().total_tokens = math.inf
        async with asyncio.timeout(timeout):
            return await coroutine

    with _start_lock:
        loop = _start_loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(await_result(), loop)
    future.add_done_callback(lambda _: send_times.put(None))
    try:
        while permit and (sent_at := send_times.get()) is not None:
            permit.on_sent(sent_at)
        return future.result()
    finally:
        future.cancel()  # the caller may have been interrupted


@cache
def _start_loop(_pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="handrail-models", daemon=True).start()
    return loop
