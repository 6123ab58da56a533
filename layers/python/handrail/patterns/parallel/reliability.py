"""Stores the accuracy scores and the latest readings of a Parallel's sources."""

from hashlib import sha256
from typing import NamedTuple

from pydantic_core import from_json, to_json

from handrail.runtime.lane import Lane
from handrail.serialization.codec import strip_metadata
from handrail.serialization.contracts import Payload
from handrail.stores.base import Store

_MAX_SCORES_PER_SOURCE = 200  # a sliding window, so reliability follows a source's recent accuracy
_PRIOR_WEIGHT = 10  # the declared reliability counts as this many scores


class PastReading(NamedTuple):
    timestamp: float
    data: bytes


def _compute_digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


class SourceReliabilityStore:
    def __init__(self, store: Store, workflow: str, parallel: str) -> None:
        self.store = store
        self._scores_namespace = f"agents-sources/{workflow}/{parallel}"
        self._history_namespace = f"{self._scores_namespace}:history"

    def compute_reliability(self, priors: dict[str, float]) -> dict[str, float]:
        """Return each source's mean score, smoothed towards its declared reliability in `priors`."""
        scores_by_source = {
            document.key: from_json(document.data).values()
            for document in self.store.list_documents(self._scores_namespace)
        }
        return {
            source: (prior * _PRIOR_WEIGHT + sum(scores)) / (_PRIOR_WEIGHT + len(scores))
            for source, prior in priors.items()
            for scores in [scores_by_source.get(source, ())]
        }

    def record_score(self, source: str, decision_id: str, score: float) -> None:
        """Store `score` for `source`, replacing any earlier score for `decision_id`."""

        def add_score(data: bytes | None) -> bytes:
            scores = {**from_json(data or b"{}"), _compute_digest(decision_id): round(score, 4)}
            return to_json(dict(list(scores.items())[-_MAX_SCORES_PER_SOURCE:]))

        self.store.update_document(self._scores_namespace, source, add_score)

    def save_readings(
        self, subject: Payload, sources: list[str], lane: Lane, seq: int, timestamp: float
    ) -> None:
        """Store pointers to the readings' record, not copies, so that erasing the run erases them too."""

        def update_pointers(data: bytes | None) -> bytes:
            pointers = from_json(data or b"{}")
            updated_sources = [
                source for source in sources if source not in pointers or pointers[source][0] <= timestamp
            ]
            return to_json(
                pointers | dict.fromkeys(updated_sources, (timestamp, lane.run_id, lane.name, seq))
            )

        self.store.update_document(
            self._history_namespace, _compute_digest(strip_metadata(subject.data).decode()), update_pointers
        )

    def load_reading(self, subject: Payload, source: str) -> PastReading | None:
        """Return the payload that contains the latest reading of `source` for `subject`, if any."""
        document = self.store.get_document(
            self._history_namespace, _compute_digest(strip_metadata(subject.data).decode())
        )
        pointer = from_json(document.data).get(source) if document else None
        record = self.store.get_record(*pointer[1:]) if pointer else None
        data = self.store.get_payload(record) if record else None
        return PastReading(pointer[0], data) if pointer and data else None
