"""Delays before retries, which an engine can keep from occupying its workers."""

import os
import time
from collections.abc import Callable
from contextvars import ContextVar

from handrail.runtime.lane import Lane

MAX_BLOCKING_BACKOFF_SECONDS = 5.0  # a longer delay before a retry suspends the lane
# The handler must make the worker's `may_run` refuse the lane until the delay has passed.
BACKOFF_HANDLER: ContextVar[Callable[[Lane, float], None] | None] = ContextVar(
    "backoff_handler", default=None
)
SLEEP_FUNCTION: ContextVar[Callable[[float], None] | None] = ContextVar("sleep_function", default=None)
# A child that a step forks must not call into its parent's dispatcher.
os.register_at_fork(after_in_child=lambda: SLEEP_FUNCTION.set(None))


def sleep_in_step(seconds: float) -> None:
    """Block inside a step, as between two model calls. A server runs another run in the meantime."""
    sleep = SLEEP_FUNCTION.get() or time.sleep
    sleep(seconds)


def delay_retry(lane: Lane, seconds: float) -> None:
    """Delay the next attempt at the current step of `lane` by `seconds`."""
    if defer_retry := BACKOFF_HANDLER.get():
        defer_retry(lane, seconds)
    else:
        sleep_in_step(seconds)
