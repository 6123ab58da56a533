"""The calendar windows, in UTC, after which a shared budget is renewed."""

from datetime import timedelta
from typing import Literal, get_args

from handrail import clock

Window = Literal["hour", "day", "month"]
WINDOWS: tuple[Window, ...] = get_args(Window)


def compute_window_end(window: Window, timestamp: float) -> int:
    """Return the Unix time at which the window that contains `timestamp` ends."""
    if window == "month":
        start = clock.to_datetime(timestamp // 1).replace(day=1, hour=0, minute=0, second=0)
        return int((start + timedelta(days=31)).replace(day=1).timestamp())
    seconds = 3600 if window == "hour" else 86_400
    return int(timestamp // seconds + 1) * seconds
