"""OpenTelemetry spans by the GenAI conventions, made from records. They hold no payloads or prompts."""

from hashlib import sha256
from typing import Any

from opentelemetry import trace

from handrail.journal.info import LoopInfo, ModelCallInfo, NodeInfo
from handrail.journal.records import Record
from handrail.runtime.lane import Lane
from handrail.telemetry.metrics import extract_metrics

_PROVIDERS = {
    "bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "azure-responses": "azure.ai.openai",
    "google": "gcp.gemini",
    "openai-responses": "openai",
}
_FINISH_REASONS = {"end": "stop"}

_tracer = trace.get_tracer("handrail")


def record_span(lane: Lane, record: Record) -> None:
    metrics = {metric.name: metric.value for metric in extract_metrics(record, lane.origin)}
    call, loop, step = ModelCallInfo.read(record), LoopInfo.read(record), record.node
    error_type = NodeInfo.read(record).error_type
    run_attributes = {"gen_ai.workflow.name": lane.workflow, "gen_ai.conversation.id": record.run_id}
    step_attributes = {"handrail.step": step, "handrail.lane": record.lane or None}
    if "Tokens" in metrics and (usage := record.usage):
        provider, _, model = (usage.model or "").partition(":")
        stop, used_cache = call.stop_reason, usage.cache_read_tokens or usage.cache_write_tokens
        call_attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": model or provider,
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens if used_cache else None,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens if used_cache else None,
            "gen_ai.response.finish_reasons": stop and [_FINISH_REASONS.get(stop, stop)],
            "handrail.cost": metrics.get("Dollars"),
            "error.type": call.fault,
        }
        _emit_span(
            record,
            f"chat {model or provider}",
            call.duration_ms,
            run_attributes | step_attributes | call_attributes,
            client=True,
        )
    if step and metrics.keys() & {"Milliseconds", "Failures"}:
        attributes: dict[str, Any] = {"handrail.label": record.fields.label, "error.type": error_type}
        attributes |= {
            "handrail.iterations": metrics.get("Iterations"),
            "handrail.stopped": loop.stop_reason or None,
        }
        # The GenAI conventions call any step that prompts a model an agent.
        agent_name = step.rpartition("/")[2] if loop.prompt_version is not None else None
        if agent_name:
            attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent_name}
        name = f"invoke_agent {agent_name}" if agent_name else step
        _emit_span(
            record, name, metrics.get("Milliseconds", 0), run_attributes | step_attributes | attributes
        )
    if "RunSeconds" in metrics:
        attributes = {"gen_ai.operation.name": "invoke_workflow", "handrail.status": record.cursor.state}
        attributes["error.type"] = error_type if "RunsFailed" in metrics else None
        _emit_span(
            record,
            f"invoke_workflow {lane.workflow}",
            metrics["RunSeconds"] * 1000,
            run_attributes | attributes,
        )


def _emit_span(
    record: Record, name: str, duration_ms: float, attributes: dict[str, Any], *, client: bool = False
) -> None:
    # The trace id derives from the run id, so that all workers of a run share one trace.
    digest = sha256(record.run_id.encode()).digest()
    sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
    run = trace.SpanContext(int.from_bytes(digest[:16]), int.from_bytes(digest[16:24]), True, sampled)
    end_ns = int(record.at * 1e9)
    span = _tracer.start_span(
        name,
        trace.set_span_in_context(trace.NonRecordingSpan(run)),
        trace.SpanKind.CLIENT if client else trace.SpanKind.INTERNAL,
        {key: value for key, value in attributes.items() if value is not None},
        start_time=end_ns - int(duration_ms * 1e6),
    )
    if attributes.get("error.type"):
        span.set_status(trace.StatusCode.ERROR)
    span.end(end_ns)
