"""Mergeable summaries of the metrics in runs' journals."""

from collections import Counter
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context
from functools import lru_cache
from typing import Any

from handrail.engines.format_1_metrics import derive_format_1_metrics
from handrail.engines.percentiles import compute_weighted_percentile
from handrail.errors import StoreError
from handrail.journal.header import Metric
from handrail.journal.origin import LaneOrigin
from handrail.journal.records import ENDED, ROOT, LaneRow, is_damage_error
from handrail.runtime.damage import iter_verified_records
from handrail.stores.base import Store
from handrail.telemetry.metrics import extract_metrics

UNPRICED_CALLS = "UnpricedCalls"
DAMAGED_RUNS = "DamagedRuns"

_BIN_PRECISION = Context(prec=3, rounding=ROUND_CEILING)
_SUMMED_ONLY = frozenset({"Tokens", "Dollars"})  # no report has their percentiles


@dataclass(slots=True)
class Distribution:
    """The values of one metric. Count, total and maximum are exact; bins have three significant digits."""

    count: int = 0
    total: float = 0
    maximum: float = 0
    bins: Counter[float] = field(default_factory=Counter)

    def merge(self, other: Distribution) -> None:
        self.count += other.count
        self.total += other.total
        self.maximum = max(self.maximum, other.maximum)
        self.bins.update(other.bins)

    def compute_percentile(self, percent: int) -> float:
        """Return a percentile that is at most 1% too high."""
        return min(compute_weighted_percentile(self.bins, percent), self.maximum)


class Measurements(dict[tuple[str, ...], Distribution]):
    """Distributions by (metric name, *dimension values)."""

    def add(self, metric: Metric) -> None:
        if not (distribution := self.get(key := (metric.name, *metric.of))):
            distribution = self[key] = Distribution()
        distribution.count += 1
        distribution.total += metric.value
        distribution.maximum = max(distribution.maximum, metric.value)
        if metric.name not in _SUMMED_ONLY:
            distribution.bins[_round_to_bin(metric.value)] += 1

    def merge(self, other: Measurements) -> None:
        for key, distribution in other.items():
            if key not in self:
                self[key] = Distribution()
            self[key].merge(distribution)

    def to_stored(self) -> list[Any]:
        return [
            [key, each.count, each.total, each.maximum, list(each.bins), list(each.bins.values())]
            for key, each in self.items()
        ]

    @classmethod
    def from_stored(cls, stored: list[Any]) -> Measurements:
        return cls(
            (tuple(key), Distribution(count, total, maximum, Counter(dict(zip(bins, counts, strict=True)))))
            for key, count, total, maximum, bins, counts in stored
        )


@lru_cache(maxsize=1024)
def _round_to_bin(value: float) -> float:
    return float(_BIN_PRECISION.create_decimal(repr(value)))


def measure_run(store: Store, row: LaneRow) -> tuple[Measurements, bool]:
    """Read a run's journal. Returns its metrics, and whether they can change while its index row does not."""
    measurements, origin = Measurements(), LaneOrigin(created_at=row.created)
    branches = [lane_row for lane_row in store.list_lanes(row.run_id) if lane_row.lane != ROOT]
    duration = None
    try:
        for lane in (ROOT, *(branch.lane for branch in branches)):
            for record in iter_verified_records(store, row.run_id, lane):
                for metric in (*extract_metrics(record, origin), *derive_format_1_metrics(record)):
                    if metric.name == "RunSeconds":
                        duration = metric  # a resumed run ends again
                    else:
                        measurements.add(metric)
                if (usage := record.usage) and usage.cost is None and record.node:
                    measurements.add(Metric(UNPRICED_CALLS, 1, (record.node,)))
    except (StoreError, LookupError, TypeError, ValueError) as error:  # one run must not hide the others
        if isinstance(error, StoreError) and not is_damage_error(error):
            raise
        measurements.add(Metric(DAMAGED_RUNS, 1))
    if duration and row.status in ("completed", "failed"):
        measurements.add(duration)
    has_open_branch = row.status not in ENDED and any(branch.status not in ENDED for branch in branches)
    return measurements, row.status == "running" or has_open_branch
