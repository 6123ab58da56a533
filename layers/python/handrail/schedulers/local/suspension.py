"""The timers of a local run whose short waits hold no thread."""

import threading

from handrail import clock
from handrail.runtime.lane import Lane

_PERMIT_POLL_INTERVAL_SECONDS = 0.01


class PermitPollLimiter:
    """Spaces out the polls of all runs that wait for an assignee's permit, to bound their total rate."""

    def __init__(self) -> None:
        self._last_poll_time = 0.0
        self._mutex = threading.Lock()

    def reserve_poll_time(self) -> float:
        """Return the time at which the caller may poll next."""
        with self._mutex:
            self._last_poll_time = max(self._last_poll_time, clock.now()) + _PERMIT_POLL_INTERVAL_SECONDS
            return self._last_poll_time


class Suspension:
    """Makes a `Scheduler` return where it would sleep. Its owner drives the run again at its wake time."""

    def __init__(self, permit_polls: PermitPollLimiter) -> None:
        self.permit_polls = permit_polls
        self.wake_times: dict[str, float] = {}  # by lane name; removed when the lane is driven again
        self._retry_times: dict[tuple[str, str | None], float] = {}

    def defer_retry(self, lane: Lane, seconds: float) -> None:
        """Record that the current step of `lane` must not be retried for `seconds`."""
        self._retry_times[lane.name, lane.cursor.node] = clock.now() + seconds

    def get_retry_time(self, lane: Lane) -> float | None:
        """Return the end of the back-off that `lane` is in, if it is in one."""
        retry_time = self._retry_times.get((lane.name, lane.cursor.node), 0)
        return retry_time if lane.cursor.attempts and retry_time > clock.now() else None
