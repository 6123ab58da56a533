"""The metrics that several patterns report in an `Outcome`."""

from handrail.journal.header import Metric
from handrail.journal.info import LoopInfo
from handrail.patterns.record_info import JoinTimingInfo


def measure_routing(label: str, tier: str | None = None) -> list[Metric]:
    """Count a decision for the route `label`, and for the `tier` that made it."""
    return [Metric("Routed", 1, (label,)), *([Metric("Decided", 1, (tier,))] if tier else [])]


def measure_iterations(info: LoopInfo) -> list[Metric]:
    """Measure a finished loop."""
    return [Metric("Iterations", info.iteration_count), Metric("Stopped", 1, (info.stop_reason,))]


def measure_fan_out(timing: JoinTimingInfo, missing_rate: float | None) -> list[Metric]:
    """Measure a join: the `dispatch_ms` and `skew` in `timing`, and the rate of missing results."""
    values = {
        "DispatchMilliseconds": timing.dispatch_ms,
        "Skew": timing.skew,
        "Degradation": None if missing_rate is None else round(missing_rate, 4),
    }
    return [Metric(name, value) for name, value in values.items() if value is not None]
