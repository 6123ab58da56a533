"""Derives the metrics of patterns from records of format 1, which did not store them."""

from collections.abc import Iterator

from handrail.journal.header import Metric
from handrail.journal.info import ApprovalInfo, LoopInfo, StateChangeInfo
from handrail.journal.kinds import RecordKind
from handrail.journal.records import Record
from handrail.patterns.metrics import measure_fan_out, measure_iterations, measure_routing
from handrail.patterns.record_info import JoinTimingInfo, ParallelInfo, RoutingInfo, SwarmInfo
from handrail.telemetry.metrics import add_step_dimension


def derive_format_1_metrics(record: Record) -> Iterator[Metric]:
    """Yield what the node of a format 1 `record` would report today. Yields nothing for a later format."""
    header = record.fields
    # A compensation's record repeats the info of the failure.
    is_repeat = header.is_copy or record.kind == RecordKind.COMPENSATED
    if header.stored["v"] == 1 and record.node and not header.metrics and not is_repeat:
        yield from add_step_dimension(_derive_from_info(record), record.node)


def _derive_from_info(record: Record) -> Iterator[Metric]:
    routing, label = RoutingInfo.read(record), record.fields.label
    if label and (routing.rule_id is not None or routing.tier or routing.router):
        yield from measure_routing(label, routing.tier)
    if (loop := LoopInfo.read(record)).stop_reason:
        yield from measure_iterations(loop)
    timing, parallel, swarm = JoinTimingInfo.read(record), ParallelInfo.read(record), SwarmInfo.read(record)
    if parallel.disagreement_rate is not None:
        yield from measure_fan_out(timing, parallel.degradation_rate)
        yield Metric("Disagreement", parallel.disagreement_rate)
    if swarm.path:
        task_count = swarm.missing_count + swarm.result_count
        yield from measure_fan_out(timing, swarm.missing_count / max(task_count, 1))
    change, approval = StateChangeInfo.read(record), ApprovalInfo.read(record)
    if change.definition_hash and change.target:
        yield Metric("Transitions", 1, (change.target,))
        if change.source and change.seconds_in_state is not None:
            yield Metric("SecondsInState", change.seconds_in_state, (change.source,))
    if approval.name and (approval.escalated_to is not None or approval.decision == "expired"):
        yield Metric("OverdueTasks", 1)
