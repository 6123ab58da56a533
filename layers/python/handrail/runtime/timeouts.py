"""Hard timeouts.

A lane's steps run in sequence on a worker thread while the calling thread checks the deadline, so a step
costs no thread switch. A step that exceeds its timeout is abandoned together with its thread.
"""

import threading
from collections.abc import Callable, Coroutine
from queue import Empty, SimpleQueue
from typing import Any

from handrail.runtime.contention import get_timeout_clock
from handrail.runtime.thread_pool import spawn as spawn

_POLL_SECONDS = 1.0


class Abandoned(BaseException):
    """Unwinds a worker thread whose supervisor has stopped waiting for it."""


class Watchdog:
    """The deadline that a worker thread sets and its supervising thread enforces."""

    def __init__(self) -> None:
        self.abandoned = False
        self._clock = get_timeout_clock()
        self._deadline: float | None = None
        self._next_check_at = 0.0
        self._lock = threading.Lock()
        self._messages: SimpleQueue[BaseException | bool] = SimpleQueue()

    def arm(self, seconds: float) -> None:
        """Set the deadline `seconds` from now. Raises Abandoned if an earlier one has passed."""
        with self._lock:
            if self.abandoned:
                raise Abandoned
            self._deadline = self._clock() + seconds
            if self._deadline < self._next_check_at:
                self._messages.put(False)

    def disarm(self) -> bool:
        """Return whether the work finished in time. If not, it is abandoned and must only unwind."""
        with self._lock:
            if self._deadline is not None and self._clock() >= self._deadline:
                self.abandoned = True
            if not self.abandoned:
                self._deadline = None
            return not self.abandoned

    def supervise(self, work: Callable[[], None]) -> bool:
        """Run `work` on another thread. Returns False if it exceeded a deadline and was abandoned."""

        def run_and_report() -> None:
            try:
                work()
                self._messages.put(True)
            except BaseException as error:
                self._messages.put(error)

        spawn(run_and_report)
        try:
            while (timeout := self._check_deadline()) is not None:
                try:
                    message = self._messages.get(timeout=timeout)
                except Empty:
                    continue
                if self.abandoned:
                    break
                if isinstance(message, BaseException):
                    raise message
                if message:
                    return True
        except KeyboardInterrupt:
            self.abandoned = True
            raise
        return False

    def _check_deadline(self) -> float | None:
        """Return the seconds until the next check, or abandon the work and return None at the deadline."""
        with self._lock:
            now = self._clock()
            if self._deadline is not None and now >= self._deadline:
                self.abandoned = True
                return None
            self._next_check_at = min(self._deadline or now + _POLL_SECONDS, now + _POLL_SECONDS)
            return self._next_check_at - now


def await_result[T](coroutine: Coroutine[Any, Any, T], seconds: float) -> T:
    """Run a coroutine on the process's one event loop, and cancel it after `seconds`."""
    from handrail.runtime.event_loop import run_coroutine  # asyncio is slow to import

    return run_coroutine(coroutine, seconds)
