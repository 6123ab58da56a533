"""A classifier over sentence embeddings, with a calibrated confidence.

It uses kernel ridge regression over embedding and word similarity, for two reasons. Scores decay far from
every example, so off-topic text can be detected. Leave-one-out scores have a closed form, so confidence is
calibrated without a validation set.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import uuid4
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from handrail.patterns.intent_router.words import WordIndex

Array = NDArray[Any]

# Chosen on held-out rows of Banking77's training set. Neighbouring values do about as well.
_EMBEDDING_WEIGHT = 1.5  # divided by the mean distance between examples, which depends on the embedder
_WORD_WEIGHT = 0.3
_RIDGE = 0.05
_TIE_LOG_ODDS = -0.7  # the log-odds of a correct prediction when two labels have equal scores
# An example scores about 1 for its label and off-topic text at most about 0.2; confidence drops between.
_ON_TOPIC_SCORE, _ON_TOPIC_SLOPE = 0.25, 10

# Fitting is cubic in the examples kept, so keep a sample, then add those with the largest errors each round.
_KEPT_BY_ROUND = (2_000, 3_500, 5_000)
_BLOCK_SIZE = 1_000


class _Kernel:
    """Computes the similarity, from 0 to 1, of any text to each kept example."""

    def __init__(self, texts: Sequence[str], vectors: Array, spread: float) -> None:
        self.vectors, self.scale, self.index = vectors, _EMBEDDING_WEIGHT / spread, WordIndex(texts)
        self.postings = {
            word: (np.fromiter(postings, np.intp), np.fromiter(postings.values(), np.float32))
            for word, postings in self.index.postings.items()
        }

    def __call__(self, texts: Sequence[str], vectors: Array) -> Array:
        similarity: Array = vectors @ self.vectors.T
        similarity *= self.scale
        similarity -= self.scale + _WORD_WEIGHT
        for row, text in zip(similarity, texts, strict=True):
            for word, weight in self.index.compute_weights(text).items():
                indexes, weights = self.postings[word]
                row[indexes] += _WORD_WEIGHT * weight * weights
        return np.exp(similarity, out=similarity)


@dataclass(frozen=True)
class Classifier:
    texts: Sequence[str]  # all training texts; not saved
    kept: Array  # indexes into `texts`
    vectors: Array
    weights: Array  # kept examples by labels
    spread: float
    sharpness: float

    @classmethod
    def fit(
        cls, texts: Sequence[str], labels: Sequence[int], embedded: Sequence[Sequence[float]]
    ) -> Classifier:
        """Fit a classifier. `labels` are consecutive integers from 0, each with at least one example."""
        vectors, label_ids = np.array(embedded, np.float32), np.array(labels)
        targets = np.eye(label_ids.max() + 1, dtype=np.float32)[label_ids]
        spread = max(1 - float(np.square(vectors.mean(axis=0)).sum()), 1e-3)
        order = _shuffle_stratified(label_ids)
        for size in [size for size in _KEPT_BY_ROUND if len(texts) > _KEPT_BY_ROUND[-1]] or [len(texts)]:
            kept, rest = order[:size], order[size:]
            kernel = _Kernel([texts[i] for i in kept], vectors[kept], spread)
            gram = kernel([texts[i] for i in kept], vectors[kept])
            gram[np.diag_indices(size)] += _RIDGE
            inverse = np.linalg.inv(gram)
            weights = inverse @ targets[kept]
            held_out_scores = np.empty_like(targets)  # each example's scores from a fit without it
            held_out_scores[kept] = targets[kept] - weights / inverse.diagonal()[:, None]
            for start in range(0, len(rest), _BLOCK_SIZE):
                block = rest[start : start + _BLOCK_SIZE]
                held_out_scores[block] = kernel([texts[i] for i in block], vectors[block]) @ weights
            errors = np.square(held_out_scores - targets).sum(axis=1)
            order = np.concatenate([kept, rest[np.argsort(-errors[rest])]])
        return cls(texts, kept, vectors[kept], weights, spread, _calibrate(held_out_scores, label_ids))

    def predict(self, text: str, vector: Sequence[float]) -> tuple[float, list[int], list[int]]:
        """Return the top label's confidence, the labels by score, and the example indexes by similarity."""
        similarity = self._kernel([text], np.array([vector], np.float32))
        scores = similarity @ self.weights
        on_topic = _compute_logistic(_ON_TOPIC_SLOPE * (scores.max() - _ON_TOPIC_SCORE))
        confidence = min(
            _compute_margin_probability(scores, self.sharpness)[0],
            on_topic,
            _compute_max_confidence(len(self.texts)),
        )
        return (
            float(confidence),
            np.argsort(-scores[0]).tolist(),
            self.kept[np.argsort(-similarity[0])].tolist(),
        )

    def save(self, path: Path, version: str) -> None:
        arrays = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        temporary_path = path.with_name(f".{uuid4().hex}.npz")
        try:
            np.savez(temporary_path, version=version, **arrays)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: Path, version: str, texts: Sequence[str]) -> Classifier | None:
        """Load the classifier at `path`, or return None if it is unreadable or not of `version`."""
        try:
            with path.open("rb") as file, np.load(file) as saved:
                if saved["version"] == version:
                    return cls(texts, *(saved[field.name][()] for field in fields(cls)[1:]))
        except OSError, ValueError, KeyError, EOFError, BadZipFile:
            pass
        return None

    @cached_property
    def _kernel(self) -> _Kernel:
        return _Kernel([self.texts[i] for i in self.kept], self.vectors, self.spread)


def _shuffle_stratified(label_ids: Array) -> Array:
    """Return all indexes, shuffled and interleaved by label."""
    shuffled = np.random.default_rng(0).permutation(len(label_ids))
    rank = np.empty_like(shuffled)
    for label in np.unique(label_ids):
        has_label = label_ids[shuffled] == label
        rank[has_label] = np.arange(has_label.sum())
    return shuffled[np.argsort(rank, kind="stable")]


def _compute_margin_probability(scores: Array, sharpness: float) -> Array:
    """Return the probability that each row's top label is correct, from its margin over the second."""
    ranked = np.sort(np.pad(scores, ((0, 0), (0, 1))), axis=1)  # a single label's margin is over zero
    return _compute_logistic(sharpness * (ranked[:, -1] - ranked[:, -2]) + _TIE_LOG_ODDS)


def _compute_logistic(value: Array) -> Array:
    probability: Array = (1 + np.tanh(value.astype(np.float64) / 2)) / 2
    return probability


def _calibrate(held_out_scores: Array, label_ids: Array) -> float:
    """Return the sharpness that minimizes the log loss of the margin probabilities."""
    is_correct = held_out_scores.argmax(axis=1) == label_ids
    targets = is_correct * _compute_max_confidence(int(is_correct.sum()))

    def compute_log_loss(sharpness: float) -> float:
        probability = _compute_margin_probability(held_out_scores, sharpness).clip(1e-9, 1 - 1e-9)
        return float(-(targets * np.log(probability) + (1 - targets) * np.log(1 - probability)).sum())

    return min(map(float, np.geomspace(2, 40, 60)), key=compute_log_loss)


def _compute_max_confidence(example_count: int) -> float:
    """Apply Laplace's rule of succession, so that a few correct examples do not imply certainty."""
    return (example_count + 1) / (example_count + 2)
