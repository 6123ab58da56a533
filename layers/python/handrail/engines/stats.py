"""Statistics over a period's runs and the open tasks. On AWS, the same metrics also go to CloudWatch."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from operator import attrgetter
from typing import Any

from handrail import clock
from handrail.engines.rollups.compaction import Compaction
from handrail.engines.rollups.measurements import DAMAGED_RUNS, UNPRICED_CALLS, Distribution, Measurements
from handrail.engines.rollups.segments import Segment
from handrail.errors import InvalidInputError, LimitExceededError, StoreError
from handrail.journal.header import Metric
from handrail.journal.records import LaneRow
from handrail.runtime.damage import verify_header
from handrail.stores.base import Store

MAX_RUNS = 10_000
MAX_TASKS = 10_000  # for the gauges, those with the nearest deadlines first

Statistics = dict[str, Any]
_Metrics = defaultdict[str, Distribution]  # by name

_OLDEST_TASK_SAMPLE_SIZE = 10
_DISTRIBUTION_KEYS = {
    "Iterations": "iterations",
    "DispatchMilliseconds": "dispatch_ms",
    "Skew": "skew",
    "Disagreement": "disagreement",
    "Degradation": "degradation",
}
_SHARE_KEYS = {"Routed": "routes", "Decided": "tiers", "Stopped": "stopped"}


@dataclass
class _WorkflowTotals:
    counts: Counter[tuple[int, str]] = field(default_factory=Counter)  # by minute of creation, and status
    measurements: Measurements = field(default_factory=Measurements)
    unmeasured_count: int = 0


def stats(
    store: Store,
    *,
    workflow: str | Collection[str] | None = None,
    since: datetime | None = None,
    runs: int | None = None,
    seconds: float = math.inf,
    interval: int | None = None,
) -> Statistics:
    """Compute statistics over every run of a period, by workflow. They contain no business data.

    Each run's journal is read once, into rollups that later calls reuse.

    Args:
        store: The engine's store.
        workflow: Only runs of the workflow with this name, or with one of these names.
        since: Only runs created at or after this time.
        runs: Only this many of the newest runs.
        seconds: Stop reading after this time. The next call continues the work.
        interval: Add each workflow's `volume`: its runs by status, in intervals of this many seconds.

    Returns:
        JSON data: the number of `runs` counted, whether the period has `more`, the minute `since` which they
        were created, and the `workflows`. Of those, `unmeasured_runs` are in the counts and in nothing else.
        A rate or a distribution without any sample is None.

    Raises:
        LimitExceededError: `runs` is not from 1 to 10,000.
        InvalidInputError: `interval` is not a whole number of minutes.
    """
    if runs is not None and not 0 < runs <= MAX_RUNS:
        raise LimitExceededError(f"runs must be from 1 to {MAX_RUNS:,}, got {runs:,}")
    if interval is not None and (interval <= 0 or interval % 60):
        raise InvalidInputError(f"interval must be a positive multiple of 60 seconds, got {interval}")
    compaction = Compaction(store, max(since.timestamp(), 0) if since else 0, clock.now() + seconds)
    names = [workflow] if isinstance(workflow, str) else workflow
    totals = _sum_segments(compaction.load_latest_runs(names, runs) if runs else compaction.load_segments())
    for name, metric in compute_gauges(store, max_tasks=None):
        totals[name].measurements.add(metric)
    selected = {name: totals[name] for name in sorted(totals) if names is None or name in names}
    first_minute = min((minute for each in selected.values() for minute, _ in each.counts), default=None)
    return {
        "runs": sum(each.counts.total() for each in selected.values()),
        "more": not compaction.is_complete,
        "since": None if first_minute is None else clock.to_datetime(first_minute * 60).isoformat(),
        "workflows": [
            _summarize_workflow(name, each, has_uncounted_runs=not runs and not compaction.is_complete)
            | ({"volume": _list_volume(each, interval)} if interval else {})
            for name, each in selected.items()
        ],
    }


def _sum_segments(segments: list[Segment]) -> dict[str, _WorkflowTotals]:
    totals: dict[str, _WorkflowTotals] = defaultdict(_WorkflowTotals)
    for segment in segments:
        for key, count in segment.count_runs().items():
            totals[key.workflow].counts[key.minute, key.status] += count
        for name, measurements in segment.iter_measurements():
            if measurements is None:
                totals[name].unmeasured_count += 1
            else:
                totals[name].measurements.merge(measurements)
    return totals


def _list_volume(totals: _WorkflowTotals, interval: int) -> list[Statistics]:
    """List the intervals that have runs. Each starts at a multiple of `interval` since the epoch."""
    intervals: dict[int, Counter[str]] = defaultdict(Counter)
    for (minute, status), count in totals.counts.items():
        intervals[minute * 60 // interval * interval][status] += count
    return [
        {"start": clock.to_datetime(start).isoformat(), "statuses": dict(intervals[start])}
        for start in sorted(intervals)
    ]


def compute_gauges(store: Store, max_tasks: int | None = MAX_TASKS) -> Iterator[tuple[str, Metric]]:
    """Yield each workflow's current state counts and task gauges, without reading every run."""
    for (workflow, state), count in store.count_states().items():
        yield workflow, Metric("InState", count, (state,))
    tasks: dict[str, list[LaneRow]] = defaultdict(list)
    for row in islice(store.iter_tasks(), max_tasks):
        tasks[row.workflow].append(row)
    for workflow, rows in tasks.items():
        yield workflow, Metric("OpenTasks", len(rows))
        yield (
            workflow,
            Metric("OldestTaskSeconds", round(max(clock.now() - _find_oldest_task_time(store, rows), 0))),
        )


def _find_oldest_task_time(store: Store, rows: list[LaneRow]) -> float:
    """Read the oldest task's opening time from the journal: an escalation resets it in the index."""
    times = []
    for sort_key in ("created", "since"):
        for row in heapq.nsmallest(_OLDEST_TASK_SAMPLE_SIZE, rows, attrgetter(sort_key)):
            times.append(_read_task_time(store, row))
    return min(times)


def _read_task_time(store: Store, row: LaneRow) -> float:
    head = store.get_head(row.run_id, row.lane)
    try:
        wait = verify_header(head).cursor.wait if head else None
    except StoreError:  # the record is damaged
        return row.since
    return float(wait.parameters.get("asked", wait.opened_at)) if wait else clock.now()


def _summarize_values(values: Distribution) -> Statistics | None:
    """Return the mean and the 50th, 95th and 99th percentiles, or None for no values."""
    if not values.count:
        return None
    ranks = {f"p{percent}": values.compute_percentile(percent) for percent in (50, 95, 99)}
    return {"mean": round(values.total / values.count, 4), **ranks}


def _summarize_workflow(name: str, totals: _WorkflowTotals, *, has_uncounted_runs: bool) -> Statistics:
    statuses = Counter[str]()
    for (_, status), count in totals.counts.items():
        statuses[status] += count
    overall: _Metrics = defaultdict(Distribution)
    by_dimension: dict[str, _Metrics] = defaultdict(lambda: defaultdict(Distribution))
    shares: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for (metric, *dimensions), values in totals.measurements.items():
        if metric in _SHARE_KEYS:
            shares[dimensions[0]][_SHARE_KEYS[metric]][dimensions[1]] = values.count
        elif len(dimensions) < 2:
            (by_dimension[dimensions[0]] if dimensions else overall)[metric] = values
    step_metrics = {"Milliseconds", "Failures", "Tokens", *_DISTRIBUTION_KEYS}
    paths = dict.fromkeys(
        [*(path for path, metrics in by_dimension.items() if metrics.keys() & step_metrics), *shares]
    )
    steps = [_summarize_step(path, by_dimension[path], shares[path]) for path in paths]
    unpriced_count = sum(step["unpriced_calls"] for step in steps)
    has_unread_runs = has_uncounted_runs or totals.unmeasured_count > 0
    return {
        "workflow": name,
        "runs": statuses.total(),
        "unmeasured_runs": totals.unmeasured_count,
        "damaged_runs": overall[DAMAGED_RUNS].count,
        "statuses": dict(statuses),
        "failure_rate": _compute_rate(statuses["failed"], statuses["failed"] + statuses["completed"]),
        "seconds": _summarize_values(overall["RunSeconds"]),
        "tokens": sum(step["tokens"] for step in steps),
        "cache_read_tokens": sum(step["cache_read_tokens"] for step in steps),
        "cache_write_tokens": sum(step["cache_write_tokens"] for step in steps),
        "cost": round(sum(step["cost"] for step in steps), 10),
        "unpriced_calls": unpriced_count,
        "is_cost_partial": bool(unpriced_count or has_unread_runs or overall[DAMAGED_RUNS].count),
        "unroutable": overall["Unroutable"].count,
        "budget_exceeded": overall["BudgetExceeded"].count,
        "overdue_tasks": overall["OverdueTasks"].count,
        "open_tasks": overall["OpenTasks"].total,
        "oldest_task_seconds": overall["OldestTaskSeconds"].maximum if overall["OpenTasks"].count else None,
        "steps": steps,
        "agents": {agent: each["Load"].count for agent, each in by_dimension.items() if "Load" in each},
        "states": [
            {
                "state": state,
                "count": metrics["InState"].total,
                "entered": metrics["Transitions"].count,
                "seconds": _summarize_values(metrics["SecondsInState"]),
            }
            for state, metrics in by_dimension.items()
            if metrics.keys() & {"InState", "Transitions"}
        ],
    }


def _summarize_step(path: str, metrics: _Metrics, shares: dict[str, Counter[str]]) -> Statistics:
    failures, retries = metrics["Failures"].count, metrics["Retries"].count
    attempts = max(metrics["Milliseconds"].count, failures + retries)
    return {
        "step": path,
        "attempts": attempts,
        "failures": failures,
        "retries": retries,
        "failure_rate": _compute_rate(failures, attempts - retries),
        "ms": _summarize_values(metrics["Milliseconds"]),
        "tokens": metrics["Tokens"].total,
        "cache_read_tokens": metrics["CacheReadTokens"].total,
        "cache_write_tokens": metrics["CacheWriteTokens"].total,
        "cost": round(metrics["Dollars"].total, 10),
        "unpriced_calls": metrics[UNPRICED_CALLS].count,
        "is_cost_partial": metrics[UNPRICED_CALLS].count > 0,
        **{
            key: _summarize_values(metrics[metric])
            for metric, key in _DISTRIBUTION_KEYS.items()
            if metric in metrics
        },
        **{
            key: {choice: _compute_rate(count, counts.total()) for choice, count in counts.most_common()}
            for key, counts in shares.items()
        },
    }


def _compute_rate(count: int, total: int) -> float | None:
    """Round to four decimals, but never to 0 or 1, which mean none and all. None if `total` is 0."""
    if not total:
        return None
    return count / total if count in (0, total) else min(max(round(count / total, 4), 0.0001), 0.9999)
