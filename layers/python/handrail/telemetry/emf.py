"""Log lines in CloudWatch's embedded metric format. A record is one line, and no line has a payload."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from handrail.journal.header import Metric
from handrail.journal.info import NodeInfo
from handrail.journal.origin import LaneOrigin
from handrail.journal.records import ENDED, ROOT, Record
from handrail.telemetry.metrics import DIMENSIONS, extract_metrics

# An alarm cannot search across dimensions, so these are also published for the stack as a whole.
STACK_WIDE = frozenset(
    {"RunsFailed", "Unroutable", "BudgetExceeded", "BudgetUsed", "OverdueTasks"}
    | {"Iterations", "DispatchMilliseconds", "Skew", "Disagreement", "Degradation"}
)


def get_metric_namespace(parameters: str) -> str:
    """Return the namespace of a stack's metrics, from its SSM parameter prefix."""
    return parameters.removeprefix("/")


def sanitize_dimension(text: str) -> str:
    """Escape all but printable ASCII, because CloudWatch drops a line with any other dimension value."""
    return (
        "".join(char if " " <= char <= "~" and char not in "\"'\\" else f"%{ord(char):X}" for char in text)[
            :250
        ].strip()
        or "-"
    )


def format_record_lines(namespace: str, record: Record, origin: LaneOrigin) -> list[str]:
    properties: dict[str, Any] = {"run_id": record.run_id, "seq": record.seq, "kind": record.kind}
    properties |= {"lane": record.lane} if record.lane else {}
    properties |= {"Step": sanitize_dimension(record.node)} if record.node else {}
    if error_type := NodeInfo.read(record).error_type:
        properties["error"] = error_type
    if record.lane == ROOT and record.cursor.state in ENDED:
        properties["hash"] = record.hash.hex()
    metrics = list(extract_metrics(record, origin))
    # A line has one value per dimension, but a transition has a State value for each of two metrics.
    durations = [metric for metric in metrics if metric.name == "SecondsInState"]
    groups = [[metric for metric in metrics if metric not in durations], *([durations] if durations else [])]
    return [format_metric_line(namespace, record.at, origin.workflow, group, properties) for group in groups]


def format_metric_line(
    namespace: str,
    timestamp: float,
    workflow: str | None,
    metrics: Iterable[Metric],
    properties: dict[str, Any],
) -> str:
    """Format one line with several dimension sets, where Powertools' Metrics would need a line for each."""
    fields, by_dimensions = ({"Workflow": workflow} if workflow else {}) | properties, defaultdict(list)
    for name, value, dimension_values in metrics:
        dimension_names = DIMENSIONS[name][1:] if workflow else DIMENSIONS[name]
        fields |= dict(zip(dimension_names, map(sanitize_dimension, dimension_values), strict=True)) | {
            name: value
        }
        by_dimensions[(DIMENSIONS[name], *([()] if name in STACK_WIDE else []))].append({"Name": name})
    if by_dimensions:
        directives = [
            {"Namespace": namespace, "Dimensions": dimensions, "Metrics": names}
            for dimensions, names in by_dimensions.items()
        ]
        fields["_aws"] = {"Timestamp": int(timestamp * 1000), "CloudWatchMetrics": directives}
    return json.dumps(fields, separators=(",", ":")) + "\n"
