"""Scores an intent router's decisions against the labels of their texts."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from handrail.patterns.intent_router.examples import Example
from handrail.patterns.intent_router.models import Decision
from handrail.patterns.intent_router.tiers import TIERS, Tiers

THRESHOLDS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.99)
_MAX_CONFUSIONS = 10


@dataclass(frozen=True)
class Share:
    answered: int
    coverage: float  # of all texts
    precision: float | None  # of those answered


@dataclass(frozen=True)
class Confusion:
    expected: str
    got: str
    count: int
    example: str


@dataclass(frozen=True)
class Evaluation:
    """A router's accuracy. A text with a label unknown to the router is off-topic: no answer is correct."""

    texts: int
    accuracy: float  # of the best guess, at any confidence
    coverage: float
    precision: float | None
    median_ms: float
    tiers: dict[str, Share]
    thresholds: dict[str, Share]  # of the classifier's guesses
    confusions: list[Confusion]
    off_topic: dict[str, int]  # texts by label
    skipped: dict[str, int]


def score_tiers(
    tiers: Tiers,
    labelled: Sequence[Example],
    decide_texts: Callable[[Sequence[str]], Iterator[Decision]] | None = None,
) -> Evaluation:
    """Score the decisions of `decide_texts`; by default, those of `tiers` without the model."""
    if tiers.embedder:
        tiers.load_classifier()  # so that fitting is not timed
    texts = [example.text for example in labelled]
    decisions, seconds = [], []
    started = time.perf_counter()
    for decision in decide_texts(texts) if decide_texts else map(tiers.decide, texts):
        decisions.append(decision)
        seconds.append(time.perf_counter() - started)
        started = time.perf_counter()
    known = {*tiers.labels, *(tiers.keywords.labels if tiers.keywords else ())}
    cases = list(zip(labelled, decisions, strict=True))

    def compute_share(answers: list[tuple[Example, str | None]]) -> Share:
        correct_count = sum(
            label == (example.label if example.label in known else None) for example, label in answers
        )
        return Share(
            len(answers), len(answers) / len(cases), correct_count / len(answers) if answers else None
        )

    def compute_share_above(threshold: float) -> Share:
        return compute_share([(example, d.guess) for example, d in cases if d.guess_confidence >= threshold])

    guesses = [(example, d.label or (d.guess if example.label in known else None)) for example, d in cases]
    mistakes = [(example, guess) for example, guess in guesses if guess and guess != example.label]
    sample_texts = {(example.label, guess): example.text for example, guess in reversed(mistakes)}
    pairs = Counter((example.label, guess) for example, guess in mistakes).most_common(_MAX_CONFUSIONS)
    answered = compute_share([(example, d.label) for example, d in cases if d.label])
    return Evaluation(
        texts=len(cases),
        accuracy=compute_share(guesses).precision or 0,
        coverage=answered.coverage,
        precision=answered.precision,
        median_ms=median(seconds) * 1000,
        tiers={
            tier: compute_share([(example, d.label) for example, d in cases if d.tier == tier])
            for tier in TIERS
        },
        thresholds={
            f"{t:g}": compute_share_above(t) for t in sorted({*THRESHOLDS, tiers.threshold}) if tiers.embedder
        },
        confusions=[Confusion(*pair, count, sample_texts[pair]) for pair, count in pairs],
        off_topic=dict(Counter(example.label for example in labelled if example.label not in known)),
        skipped=dict(Counter(f"{tier}: {cause}" for d in decisions for tier, cause in d.skipped.items())),
    )
