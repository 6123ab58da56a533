"""Stops calls to a model or embedder that is failing or slow, and probes it periodically."""

import threading
from abc import ABC, abstractmethod
from typing import Literal, TypedDict
from weakref import WeakKeyDictionary

from handrail import clock
from handrail.errors import HandrailError
from handrail.models.base import Model

PROBE_INTERVAL_SECONDS = 30
_WINDOW_CALLS = 40
_MAX_SLOW_CALLS = 2  # 5% of the window; any more, and its 95th percentile is slow
_FAILURE_THRESHOLD = 3  # consecutive calls

type CallResult = Literal["well", "slow", "failing"]  # stored spellings


class BreakerState(TypedDict, total=False):
    """A breaker's state as it is stored. Empty for a healthy service."""

    calls: list[CallResult]  # the latest results, while the circuit is closed
    open: CallResult  # the result that opened the circuit
    probe_at: float


class SkippedError(HandrailError):
    """The circuit is open. The message is the cause: "slow" or "failing"."""


class CircuitBreaker(ABC):
    """The state machine of a circuit breaker. Subclasses store its state."""

    def admit_call(self) -> bool:
        """Return whether the call is the probe of an open circuit. Raise SkippedError to reject it."""
        version, state = self._load_state()
        if "open" not in state:
            return False
        if clock.now() < state["probe_at"] or not self._save_state(version, _build_open_state(state["open"])):
            raise SkippedError(state["open"])
        return True

    def record_result(self, result: CallResult, *, is_probe: bool) -> None:
        """Open or close the circuit after a call. An open circuit ignores all results but a probe's."""
        version, state = self._load_state()
        if "open" in state:
            if is_probe:
                self._save_state(version, {} if result == "well" else _build_open_state(result))
        elif state or result != "well":  # a healthy service costs no writes
            calls = [*state.get("calls", ()), result][-_WINDOW_CALLS:]
            is_failing = calls[-_FAILURE_THRESHOLD:].count("failing") == _FAILURE_THRESHOLD
            if is_failing or calls.count("slow") > _MAX_SLOW_CALLS:
                self._save_state(version, _build_open_state(result))
            else:
                self._save_state(version, {} if set(calls) == {"well"} else {"calls": calls})

    @abstractmethod
    def _load_state(self) -> tuple[int, BreakerState]:
        """Return the version and the state."""

    @abstractmethod
    def _save_state(self, version: int, state: BreakerState) -> bool:
        """Replace the state if it still has `version`, and return whether it had."""


class ModelBreaker(CircuitBreaker):
    """The breaker of one model, shared by the threads of this process."""

    def __init__(self) -> None:
        self._state = BreakerState()
        self._lock = threading.Lock()  # held across each load and save, so versions are not needed

    def allow_call(self) -> bool:
        with self._lock:
            try:
                self.admit_call()
            except SkippedError:
                return False
            return True

    def record_call(self, *, failed: bool) -> None:
        # The last fallback is called even while its circuit is open, so every call counts as a probe.
        with self._lock:
            self.record_result("failing" if failed else "well", is_probe=True)

    def _load_state(self) -> tuple[int, BreakerState]:
        return 0, self._state

    def _save_state(self, version: int, state: BreakerState) -> bool:
        self._state = state
        return True


_breakers: WeakKeyDictionary[Model, ModelBreaker] = WeakKeyDictionary()


def get_breaker(model: Model) -> ModelBreaker:
    return _breakers.get(model) or _breakers.setdefault(model, ModelBreaker())


def _build_open_state(cause: CallResult) -> BreakerState:
    return {"open": cause, "probe_at": clock.now() + PROBE_INTERVAL_SECONDS}
