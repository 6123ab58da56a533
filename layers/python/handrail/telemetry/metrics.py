"""Extracts metrics from journal records, for CloudWatch, `handrail stats` and spans."""

from collections.abc import Iterable, Iterator

from handrail.journal.header import Metric
from handrail.journal.info import NodeInfo
from handrail.journal.kinds import RecordKind
from handrail.journal.origin import LaneOrigin
from handrail.journal.records import ROOT, Record

_WORKFLOW = ("Workflow",)
_STEP = ("Workflow", "Step")
# The published metrics. Dimension values come from definitions, never from data, so cardinality is bounded.
DIMENSIONS: dict[str, tuple[str, ...]] = {
    "RunsStarted": _WORKFLOW,
    "RunsCompleted": _WORKFLOW,
    "RunsFailed": _WORKFLOW,
    "RunSeconds": _WORKFLOW,
    "Unroutable": _WORKFLOW,
    "BudgetExceeded": _WORKFLOW,
    "OverdueTasks": _WORKFLOW,
    "OpenTasks": _WORKFLOW,
    "OldestTaskSeconds": _WORKFLOW,
    "Milliseconds": _STEP,
    "Failures": _STEP,
    "Retries": _STEP,
    "Tokens": _STEP,
    "CacheReadTokens": _STEP,
    "CacheWriteTokens": _STEP,
    "Dollars": _STEP,
    "Iterations": _STEP,
    "DispatchMilliseconds": _STEP,
    "Skew": _STEP,
    "Disagreement": _STEP,
    "Degradation": _STEP,
    "Routed": (*_STEP, "Label"),
    "Decided": (*_STEP, "Tier"),
    "Stopped": (*_STEP, "Reason"),
    "Load": ("Workflow", "Agent"),
    "Transitions": ("Workflow", "State"),
    "SecondsInState": ("Workflow", "State"),
    "InState": ("Workflow", "State"),
    "BudgetUsed": ("Budget",),
    "BudgetWaiting": ("Budget",),
    "LimitUsed": ("Limit",),
    "LimitWaiting": ("Limit",),
}
_METRIC_BY_ERROR = {
    "UnroutableContextError": "Unroutable",
    "UnknownIntentError": "Unroutable",
    "BudgetExceededError": "BudgetExceeded",
}
_ATTEMPT_KINDS = frozenset(
    {
        RecordKind.STEP,
        RecordKind.JOINED,
        RecordKind.RETRY,
        RecordKind.FAILED,
        RecordKind.CAUGHT,
        RecordKind.NEEDS_HUMAN,
    }
)


def extract_metrics(record: Record, origin: LaneOrigin) -> Iterator[Metric]:
    """Yield the runtime's metrics for `record`, and those that its node reported. Copies have none."""
    if not record.fields.is_copy:
        yield from _extract_run_metrics(record, origin)
        if record.node:
            yield from _extract_step_metrics(record, (record.node,))
            yield from add_step_dimension(record.fields.metrics, record.node)


def add_step_dimension(metrics: Iterable[Metric], node: str) -> Iterator[Metric]:
    """Insert `node` as the first dimension value of each reported metric that has a Step dimension."""
    for metric in metrics:
        yield metric._replace(of=(node, *metric.of)) if "Step" in DIMENSIONS.get(metric.name, ()) else metric


def _extract_run_metrics(record: Record, origin: LaneOrigin) -> Iterator[Metric]:
    if record.lane != ROOT:
        if record.seq == 0 and (assignee := record.origin.assignee):
            yield Metric("Load", 1, (assignee,))
        return
    if record.seq == 0:
        yield Metric("RunsStarted", 1)
    # Not a cancel: an operator's process writes that record, so it never reaches CloudWatch.
    if (state := record.cursor.state) in ("completed", "failed") and record.kind not in (
        RecordKind.UPGRADED,
        RecordKind.PRUNED,
    ):
        yield Metric(f"Runs{state.title()}", 1)
        yield Metric("RunSeconds", round(max(record.at - origin.created_at, 0), 3))


def _extract_step_metrics(record: Record, step: tuple[str]) -> Iterator[Metric]:
    kind, info = record.kind, NodeInfo.read(record)
    if usage := record.usage:
        yield Metric("Tokens", usage.total_tokens, step)
        if read_count := usage.cache_read_tokens:
            yield Metric("CacheReadTokens", read_count, step)
        if write_count := usage.cache_write_tokens:
            yield Metric("CacheWriteTokens", write_count, step)
        if usage.cost:
            yield Metric("Dollars", usage.cost, step)
    if kind not in _ATTEMPT_KINDS or info.is_internal:
        return
    if record.fields.duration_ms is not None:
        yield Metric("Milliseconds", record.fields.duration_ms, step)
    if info.error_type:
        yield Metric("Retries" if kind == RecordKind.RETRY else "Failures", 1, step)
        # A join propagates its branch's error, which was counted in the branch.
        if info.error_type in _METRIC_BY_ERROR and record.fields.join is None:
            yield Metric(_METRIC_BY_ERROR[info.error_type], 1)
