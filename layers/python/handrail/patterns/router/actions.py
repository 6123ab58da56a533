"""Run-time actions of a `Router`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from handrail.errors import InvalidInputError, UnroutableContextError
from handrail.patterns.metrics import measure_routing
from handrail.patterns.record_info import RoutingInfo
from handrail.patterns.router.live_table import LiveTable
from handrail.runtime.frame import Frame
from handrail.runtime.plan import Outcome, StepNode


@dataclass(kw_only=True, eq=False)
class TableDecision(StepNode):
    """The node that evaluates a decision table. Publishing finds a workflow's tables by this type."""

    stable_name = "TableDecision"

    live: LiveTable
    input_type: Any


def route_by_table(live: LiveTable, labels: list[str], frame: Frame) -> Outcome:
    """Evaluate the table version that applies to this run, and return the matching rule's label."""
    lane = frame.lane
    table, canary_info = live.select_for_run(lane.store, frame.plan.name, frame.node.path, lane.run_id)
    frame.info |= RoutingInfo(table_hash=table.sha256).stored | canary_info.stored
    try:
        rule = table.decide(frame.get_payload().decode())
    except UnroutableContextError as error:
        error.details["labels"] = labels
        raise
    return _select_route(rule.label, RoutingInfo(rule_id=rule.id))


def _select_route(label: str, info: RoutingInfo) -> Outcome:
    return Outcome(label=label, info=info.stored, metrics=measure_routing(label))


def route_by_function(function_node: StepNode, frame: Frame) -> Outcome:
    """Call the routing function, and return its result as the label."""
    result = function_node.action(frame).payload
    assert result
    label = normalize_label(result.decode())
    return _select_route(label, RoutingInfo(router="function"))


def make_label_supplier(labels: Collection[str]) -> Callable[[Frame, Any], Outcome]:
    """Return a `supply` callback that accepts one of `labels` from a person."""

    def supply_label(frame: Frame, label: Any) -> Outcome:
        if isinstance(label, bool):
            label = normalize_label(label)
        if not isinstance(label, str) or label not in labels:
            raise InvalidInputError(f"{label!r:.80} is not a route. Choose one of: {', '.join(labels)}.")
        return _select_route(label, RoutingInfo(router="person"))

    return supply_label


def normalize_label(label: Any) -> str:
    return str(getattr(label, "value", label))
