"""The clock of timeouts, which stops while other lanes of the process may have the CPU."""

from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic

# Returns the seconds so far that do not count towards timeouts. By default there are none.
CONTENTION: ContextVar[Callable[[], float]] = ContextVar("handrail_contention", default=float)


def get_timeout_clock() -> Callable[[], float]:
    """Return the monotonic clock on which this context's timeouts run."""
    get_contended_seconds = CONTENTION.get(None)
    return (lambda: monotonic() - get_contended_seconds()) if get_contended_seconds else monotonic
