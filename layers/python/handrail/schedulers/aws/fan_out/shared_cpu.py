"""Keeps the branches of one invocation from timing out because of each other's CPU use."""

import threading
import time
from collections.abc import Callable


class SharedCpu:
    """Measures how long the function's CPU was busy while several branches shared it.

    That time does not count towards their timeouts. If they outlast the invocation, each is retried alone.
    """

    def __init__(self, branch_count: int, get_busy_seconds: Callable[[], float]) -> None:
        self._branch_count, self._get_busy_seconds = branch_count, get_busy_seconds
        self._sampled_at, self._busy_seconds = time.monotonic(), get_busy_seconds()
        self._contended_seconds = 0.0
        self._lock = threading.Lock()

    def get_contended_seconds(self) -> float:
        with self._lock:
            self._sample()
            return self._contended_seconds

    def remove_branch(self) -> None:
        with self._lock:
            self._sample()
            self._branch_count -= 1

    def _sample(self) -> None:
        now, busy_seconds = time.monotonic(), self._get_busy_seconds()
        if self._branch_count > 1:
            self._contended_seconds += min(busy_seconds - self._busy_seconds, now - self._sampled_at)
        self._sampled_at, self._busy_seconds = now, busy_seconds
