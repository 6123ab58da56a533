"""Weighted majority and weighted average over the values of one field."""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from enum import Enum
from itertools import accumulate
from typing import Any, NamedTuple

from handrail.patterns.parallel.models import Finding

NOT_MENTIONED = "not mentioned"


class WeightedVote(NamedTuple):
    source: str
    value: Any
    weight: float


def is_mentioned(value: Any) -> bool:
    """Return False for None, blank text, "not mentioned" and numbers that are not finite."""
    raw_value = value.value if isinstance(value, Enum) else value
    if isinstance(raw_value, str):
        return _normalize_text(raw_value).replace("_", " ") not in (NOT_MENTIONED, "")
    return math.isfinite(raw_value) if _is_number(raw_value) else raw_value is not None


def is_in_agreement(value: Any, other: Any, tolerance: float | None) -> bool:
    """Compare two values: numbers within the relative `tolerance`, or as categories if it is None."""
    if tolerance is not None and _is_number(value) and _is_number(other):
        return math.isclose(value, other, rel_tol=tolerance)
    if isinstance(value, str) and isinstance(other, str):
        return _normalize_text(value) == _normalize_text(other)
    return bool(value == other)


def compute_majority(votes: Sequence[WeightedVote]) -> tuple[Any, Finding]:
    """Return the value with the greatest total weight (None for a tie) and its finding."""
    groups = sorted(_group_by_value(votes), key=_sum_weights, reverse=True)
    tied = [group for group in groups if math.isclose(_sum_weights(group), _sum_weights(groups[0]))]
    if len(tied) > 1:
        return None, Finding(status="tie", tied=[[vote.source for vote in group] for group in tied])
    return groups[0][0].value, build_finding(votes, groups[0][0].value, None)


def compute_median(votes: Sequence[WeightedVote], tolerance: float) -> tuple[Any, Finding]:
    """Return the weighted median, which is always a value that a source gave, and its finding."""
    ordered = sorted(votes, key=lambda vote: vote.value)
    weights = accumulate(vote.weight for vote in ordered)
    median = next(
        vote.value
        for vote, cumulative in zip(ordered, weights, strict=True)
        if cumulative >= _sum_weights(ordered) / 2
    )
    return median, build_finding(votes, median, tolerance)


def compute_average(votes: Sequence[WeightedVote], tolerance: float) -> tuple[Decimal, Finding]:
    """Return the weighted mean of the votes within `tolerance` of the weighted median, and its finding."""
    median, finding = compute_median(votes, tolerance)
    votes = [vote for vote in votes if vote.source in finding.supporting]
    # As an offset from the median, so that identical values average to exactly that value.
    centre = Decimal(str(median))
    offset = sum((Decimal(str(vote.value)) - centre) * Decimal(vote.weight) for vote in votes)
    return centre + offset / Decimal(_sum_weights(votes)), finding


def build_finding(votes: Sequence[WeightedVote], value: Any, tolerance: float | None) -> Finding:
    supporting = [vote for vote in votes if is_in_agreement(vote.value, value, tolerance)]
    return Finding(
        status="agreed" if len(supporting) == len(votes) else "disputed",
        confidence=round(_sum_weights(supporting) / _sum_weights(votes), 4),
        supporting=[vote.source for vote in supporting],
        dissenting=[vote.source for vote in votes if vote not in supporting],
    )


def _group_by_value(votes: Sequence[WeightedVote]) -> Iterator[list[WeightedVote]]:
    while votes:
        group = [vote for vote in votes if is_in_agreement(vote.value, votes[0].value, None)]
        votes = [vote for vote in votes if vote not in group]
        yield group


def _sum_weights(votes: Sequence[WeightedVote]) -> float:
    return math.fsum(vote.weight for vote in votes)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool | Enum)


def _normalize_text(text: str) -> str:
    return " ".join(text.split()).casefold()
