"""`?wait=` on the local server: a waiting request is a coroutine, and holds no thread."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from handrail.api.backend import Backend
from handrail.api.local import ServingEngine
from handrail.engines.views import Run

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.05, 2.0


class RunWaiter:
    """Waits for runs on behalf of the requests of one event loop."""

    def __init__(self, engine: Backend) -> None:
        self._engine = engine
        self._listeners: set[Callable[[], object]] = set()
        self._closed = False

    def close(self) -> None:
        """End every wait now. Any thread may call this."""
        self._closed = True
        for listener in tuple(self._listeners):
            with suppress(RuntimeError):  # the request has ended and its loop is closed
                listener()

    async def wait_for_run(self, run_id: str, deadline: float) -> Run:
        """Return the run when it is no longer running, or at `deadline`, a value of `time.monotonic`."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        local_engine = self._engine if isinstance(self._engine, ServingEngine) else None
        poll_seconds = _MIN_POLL_SECONDS

        def notify_change() -> None:
            loop.call_soon_threadsafe(changed.set)

        with ExitStack() as cleanup:
            self._listeners.add(notify_change)
            cleanup.callback(self._listeners.remove, notify_change)
            if local_engine:
                cleanup.enter_context(local_engine.dispatcher.watch_run(run_id, notify_change))
            while not self._closed and (timeout := deadline - time.monotonic()) > 0:
                changed.clear()
                if not (local_engine and local_engine.dispatcher.is_busy(run_id)):
                    run = await asyncio.to_thread(self._engine.get, run_id)
                    if run.status != "running":
                        return run
                    # A stack sends no notifications, so it is polled.
                    timeout = min(deadline - time.monotonic(), timeout if local_engine else poll_seconds)
                    poll_seconds = min(poll_seconds * 1.5, _MAX_POLL_SECONDS)
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), timeout)
        return await asyncio.to_thread(self._engine.get, run_id)
