import time


def wait_until(condition, timeout_seconds=120, interval_seconds=0.01):
    """Polls `condition` and returns its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition.__qualname__} stayed false for {timeout_seconds} s"
        time.sleep(interval_seconds)
    return result
