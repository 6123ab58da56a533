"""The one definition of a percentile in reports."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate


def compute_percentile[T](sorted_values: Sequence[T], percent: int) -> T:
    """Return a percentile of non-empty, ascending `sorted_values`, by the nearest-rank method."""
    return sorted_values[_compute_rank(len(sorted_values), percent) - 1]


def compute_weighted_percentile(counts: Mapping[float, int], percent: int) -> float:
    """Like `compute_percentile`, for the number of times that each value occurs."""
    values, rank = sorted(counts), _compute_rank(sum(counts.values()), percent)
    cumulative_counts = accumulate(counts[value] for value in values)
    return next(value for value, count in zip(values, cumulative_counts, strict=True) if count >= rank)


def _compute_rank(count: int, percent: int) -> int:
    return math.ceil(count * percent / 100)
