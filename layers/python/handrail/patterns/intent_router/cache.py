"""State that intent routers share between runs: cached paid results and circuit breakers.

Documents hold no user text, only pointers into a run's journal, so erasing or pruning the run removes it.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from handrail import clock
from handrail.errors import ConflictError
from handrail.models.circuit_breaker import BreakerState, CircuitBreaker
from handrail.runtime.damage import suppress_damage_error, verify_header
from handrail.runtime.frame import Frame
from handrail.runtime.lane import load_payload
from handrail.serialization.contracts import Payload
from handrail.stores.base import Store

_CACHE_NAMESPACE, _HEALTH_NAMESPACE = "intents/cache", "intents/health"
_SLOT_DIGITS = 4  # 65,536 slots per router; a new result evicts the one in its slot


def save_to_journal(frame: Frame, key: str, value: Any) -> list[Any]:
    """Save `value` as a checkpoint in the run's journal, and return a pointer to its record."""
    frame.save_checkpoint(key, Payload.from_value(value))
    record = frame.lane.get_record(frame.lane.cursor.checkpoints[key])
    return [record.run_id, record.lane, record.seq, record.hash.hex()]


def resolve_pointer(store: Store, pointer: list[Any]) -> bytes | None:
    """Return the data that `save_to_journal` saved, or None if it is erased, pruned or damaged."""
    *address, digest = pointer
    record = store.get_record(*address)
    if record and record.hash.hex() == digest:
        with suppress(ConflictError), suppress_damage_error("an intent router ignores a stored text"):
            return load_payload(store, verify_header(record)).data
    return None


def load_cached_answer(store: Store, router: str, digest: str) -> tuple[str, float] | None:
    document = store.get_document(_CACHE_NAMESPACE, f"{digest[:_SLOT_DIGITS]}:{router}")
    if document and (data := resolve_pointer(store, json.loads(document.data))):
        cached_digest, label, confidence = json.loads(data)
        if cached_digest == digest:
            return label, confidence
    return None


def cache_answer(frame: Frame, router: str, digest: str, label: str, confidence: float) -> None:
    pointer = json.dumps(save_to_journal(frame, "cached", [digest, label, confidence])).encode()
    frame.lane.store.update_document(_CACHE_NAMESPACE, f"{digest[:_SLOT_DIGITS]}:{router}", lambda _: pointer)


def erase_cached_answers(store: Store, run_id: str) -> None:
    """Delete the pointers into a run, since a slot could identify a short text such as a PIN."""
    for document in store.list_documents(_CACHE_NAMESPACE):
        if json.loads(document.data)[0] == run_id:
            store.compare_and_swap(_CACHE_NAMESPACE, document.key, document.version, None)


@dataclass(frozen=True)
class Breaker(CircuitBreaker):
    """A circuit breaker whose state is in the store, so that workers share it."""

    store: Store
    key: str
    max_latency_seconds: float
    error_types: tuple[type[Exception], ...]

    def call[T](self, service: Callable[[], T]) -> T:
        is_probe, started = self.admit_call(), clock.now()
        try:
            result = service()
        except self.error_types:
            self.record_result("failing", is_probe=is_probe)
            raise
        self.record_result(
            "slow" if clock.now() - started > self.max_latency_seconds else "well", is_probe=is_probe
        )
        return result

    def _load_state(self) -> tuple[int, BreakerState]:
        document = self.store.get_document(_HEALTH_NAMESPACE, self.key)
        return (document.version, json.loads(document.data)) if document else (0, {})

    def _save_state(self, version: int, state: BreakerState) -> bool:
        # No retry: under contention, losing a sample is better than delaying a request.
        return self.store.compare_and_swap(_HEALTH_NAMESPACE, self.key, version, json.dumps(state).encode())
