"""Exponential backoff, for every retry and polling loop."""

import random

MAX_BACKOFF_SECONDS = 20.0
_MAX_EXPONENT = 30  # keeps the product within the range of a float


def compute_backoff(base_seconds: float, retry_index: int, max_seconds: float = MAX_BACKOFF_SECONDS) -> float:
    """Return `base_seconds` doubled `retry_index` times, capped at `max_seconds`."""
    return min(base_seconds * 2.0 ** min(retry_index, _MAX_EXPONENT), max_seconds)


def compute_step_backoff(base_seconds: float, retry_index: int) -> float:
    """Return the delay before a step's retry. The cap never shortens the `base_seconds` that it declares."""
    return compute_backoff(base_seconds, retry_index, max(base_seconds, MAX_BACKOFF_SECONDS))


def add_jitter(seconds: float) -> float:
    """Return a random delay from half of `seconds` to all of it, so that concurrent retries spread out."""
    return seconds * random.uniform(0.5, 1)
