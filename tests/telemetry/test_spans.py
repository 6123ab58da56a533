import json
import sys
from importlib import import_module

import pytest

from handrail import Agent, Chain, Workflow
from handrail.models.base import Reply
from handrail.testing.models import ScriptedModel
from tests.support.metered_workflows import Note


@pytest.fixture
def exporter(monkeypatch):
    """Loading the SDK turns tracing on, so it is loaded for this test alone."""
    provider = import_module("opentelemetry.sdk.trace").TracerProvider()
    exporter = import_module("opentelemetry.sdk.trace.export.in_memory_span_exporter").InMemorySpanExporter()
    provider.add_span_processor(import_module("opentelemetry.sdk.trace.export").SimpleSpanProcessor(exporter))
    monkeypatch.setattr("handrail.telemetry.tracing._tracer", provider.get_tracer("handrail"))
    yield exporter
    del sys.modules["opentelemetry.sdk.trace"]


def send(text: str) -> str:
    raise ValueError(text)


def test_run_is_one_trace_following_the_genai_conventions(exporter, engine):
    model = ScriptedModel(Reply("walnut", input_tokens=9, output_tokens=2), name="bedrock:small")
    draft = Agent("draft", prompt="walnut {text}", input=Note, model=model)
    engine.run(Workflow("reply", Chain(draft, send)), {"text": "walnut"})

    spans = [json.loads(span.to_json()) for span in exporter.get_finished_spans()]
    names = [span["name"] for span in spans]
    assert names == ["chat small", "invoke_agent draft", "send", "invoke_workflow reply"]
    assert len({span["context"]["trace_id"] for span in spans}) == 1
    call = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "aws.bedrock",
        "gen_ai.request.model": "small",
        "gen_ai.usage.input_tokens": 9,
        "gen_ai.usage.output_tokens": 2,
    }
    assert spans[0]["attributes"].items() >= call.items()
    assert [span["status"]["status_code"] for span in spans] == ["UNSET", "UNSET", "ERROR", "ERROR"]
    assert spans[2]["attributes"]["error.type"] == "ValueError"
    assert "walnut" not in json.dumps(spans)
