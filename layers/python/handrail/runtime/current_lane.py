"""The context variable that gives files and sensitive values access to the current lane."""

from contextvars import ContextVar

from handrail.runtime.lane import Lane
from handrail.serialization.codec import SENSITIVE_STRINGS
from handrail.serialization.large_values import RECENT_FRAGMENTS
from handrail.serialization.masking import StringMatcher

PRIVATE_TEXTS_KEY = "!private"  # in a lane's cache
_RECENT_FRAGMENTS_KEY = "!fragments"
CURRENT_LANE: ContextVar[Lane | None] = ContextVar("lane", default=None)


class bind_current_lane:
    """A context manager that sets CURRENT_LANE, and masks quotes of the sensitive values read inside it."""

    __slots__ = ("_lane", "_tokens")

    def __init__(self, lane: Lane) -> None:
        self._lane = lane

    def __enter__(self) -> None:
        # In the lane's cache, because the values that patterns cache there are decoded only once.
        cache = self._lane.cache
        private = cache.get(PRIVATE_TEXTS_KEY) or cache.setdefault(PRIVATE_TEXTS_KEY, StringMatcher())
        recent = cache.setdefault(_RECENT_FRAGMENTS_KEY, {})
        self._tokens = (
            CURRENT_LANE.set(self._lane),
            SENSITIVE_STRINGS.set(private),
            RECENT_FRAGMENTS.set(recent),
        )

    def __exit__(self, *exception: object) -> None:
        CURRENT_LANE.reset(self._tokens[0])
        SENSITIVE_STRINGS.reset(self._tokens[1])
        RECENT_FRAGMENTS.reset(self._tokens[2])
