"""Wall time for deadlines and records. Tests move it forward instead of sleeping."""

import time
from datetime import UTC, datetime, timedelta

Duration = float | timedelta
MAX_WAIT_SECONDS = 3e9  # about 95 years; keeps every deadline a valid date

_offset_seconds = 0.0


def now() -> float:
    """Return the Unix time in seconds, plus the offset that `skip` has added."""
    return time.time() + _offset_seconds


def skip(duration: Duration) -> None:
    """Advance this process's clock by `duration`."""
    global _offset_seconds
    _offset_seconds += to_seconds(duration)


def reset() -> None:
    """Remove the offset that `skip` has added."""
    global _offset_seconds
    _offset_seconds = 0.0


def to_seconds(duration: Duration) -> float:
    """Convert a number of seconds or a timedelta to seconds. Raises TypeError for any other value."""
    try:
        return duration.total_seconds() if isinstance(duration, timedelta) else float(duration)
    except TypeError, ValueError:
        raise TypeError(f"a duration is a number of seconds or a timedelta, not {duration!r}") from None


def is_valid_timeout(timeout: float | None) -> bool:
    """Return whether `timeout` is None, or between 0 and MAX_WAIT_SECONDS exclusive."""
    return timeout is None or 0 < timeout < MAX_WAIT_SECONDS


def to_datetime(timestamp: float) -> datetime:
    """Convert a Unix time to a datetime in UTC."""
    return datetime.fromtimestamp(timestamp, UTC)
