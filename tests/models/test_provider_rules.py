"""Each provider, against a server that enforces its documented rules."""

import json
from dataclasses import replace
from itertools import pairwise

import boto3
import pytest
from moto import mock_aws
from pydantic import BaseModel

from handrail import Agent, Budget, File, Workflow
from handrail.errors import DefinitionError
from handrail.models.base import Message, ModelError, Request, ToolResult, ToolSpec
from handrail.models.catalog import PROVIDERS
from handrail.models.registry import find_model
from handrail.patterns.agent import transcript
from handrail.testing import tool_call
from tests.support.model_server import list_usages
from tests.support.providers.server import API_KEY, BEDROCK, MODELS, REASONING_MODELS
from tests.support.providers.simulation import REASONING_TOKENS

HELLO = Request([Message.user("Hello")])
UNLISTED_MODEL = "openai:tuned-deepseek"  # only a truncated reply reveals that it reasons
ANSWER = {"total": 3}
FIXED_BUDGET_CLAUDE = "bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0"


class Total(BaseModel):
    total: int


def get_stock(sku: str) -> str:
    return f"{sku}: " + "in stock. " * 100


def build_workflow(model, tools=(get_stock,), **options):
    agent = Agent("clerk", prompt="Count.", output=Total, tools=tools, model=model, backoff=0, **options)
    return Workflow("counting", agent)


def build_calls(*skus):
    return [tool_call("get_stock", sku=sku) for sku in skus]


@pytest.mark.parametrize("name", REASONING_MODELS)
def test_reasoning_state_is_sent_back_unchanged(local_engine, providers, name):
    providers.script = [build_calls("a", "b"), *build_calls("c"), ANSWER]
    run = local_engine.run(build_workflow(name))
    assert (run.output, providers.reasoning_count, len(providers.bodies)) == (Total(total=3), 2, 3)
    assert all(usage["output_tokens"] > REASONING_TOKENS for usage in list_usages(local_engine, run))


def test_reasoning_state_is_restored_from_the_journal(engine, providers):
    providers.script = [*build_calls("a", "b"), (403, {"message": "denied"}, {}), ANSWER]
    run = engine.run(build_workflow(BEDROCK))
    assert run.status == "failed"
    transcript._cache.clear()  # as in a new process
    assert (engine.resume(run.id).output, providers.reasoning_count) == (Total(total=3), 2)


@pytest.mark.parametrize("name", REASONING_MODELS)
def test_reasoning_state_is_dropped_when_the_history_is_truncated(local_engine, providers, name):
    too_long = 400, {"message": "prompt is too long", "error": {"message": "prompt is too long"}}, {}
    providers.script = [*build_calls("a", "b"), too_long, *build_calls("c"), ANSWER]
    assert local_engine.run(build_workflow(name)).output == Total(total=3)
    assert providers.reasoning_count == 1  # that of the turn after the truncation


@pytest.mark.parametrize(("name", "fallback"), list(pairwise([*REASONING_MODELS, BEDROCK])))
def test_reasoning_state_is_dropped_when_the_model_changes(local_engine, providers, name, fallback):
    providers.script = [*build_calls("a"), (403, {"message": "denied"}, {}), ANSWER]
    assert local_engine.run(build_workflow(name, fallbacks=[fallback])).output == Total(total=3)
    assert "Check the tools" not in json.dumps(providers.bodies[-1])
    assert providers.reasoning_count == 0


@pytest.mark.parametrize("name", REASONING_MODELS[:2])
def test_reasoning_state_is_dropped_when_its_prefix_changes(providers, name):
    providers.script = [*build_calls("a"), "Done.", "Done."]
    model, request = find_model(name), replace(HELLO, tools=[ToolSpec("get_stock", "", {})])
    reply = model.complete(request)
    result = Message.user(ToolResult(reply.calls[0].id, "7"))
    for system, expected_count in (("", 1), ("Today is Monday.", 0)):
        model.complete(replace(request, messages=[*HELLO.messages, reply.message, result], system=system))
        assert providers.reasoning_count == expected_count


@pytest.mark.parametrize("name", [*REASONING_MODELS, UNLISTED_MODEL])
def test_small_max_tokens_leaves_room_for_reasoning(local_engine, providers, name):
    providers.script = [ANSWER]
    assert local_engine.run(build_workflow(name, (), max_tokens=50)).output == Total(total=3)
    assert len(providers.bodies) == (2 if name == UNLISTED_MODEL else 1)


def test_reasoning_tokens_stay_within_the_budget(local_engine, providers):
    providers.script = [lambda _: build_calls(str(len(providers.bodies)))]
    run = local_engine.run(build_workflow(BEDROCK, budget=Budget(tokens=8_000)))
    assert run.error.type == "BudgetExceededError"
    assert 2 * REASONING_TOKENS < sum(map(sum, providers.usages)) <= 8_000


def test_fixed_thinking_budget_must_fit_the_budget(local_engine, providers):
    providers.script, options = [ANSWER], {"model_settings": {"thinking": "low"}, "max_tokens": 100}
    workflow = build_workflow(FIXED_BUDGET_CLAUDE, (), budget=Budget(tokens=2_000), **options)
    assert local_engine.run(workflow).error.type == "BudgetExceededError"
    assert local_engine.run(build_workflow(FIXED_BUDGET_CLAUDE, (), **options)).output == Total(total=3)
    assert providers.bodies[-1]["inferenceConfig"] == {"maxTokens": 2048 + 100}


def test_model_settings_reach_their_provider(local_engine, providers):
    guardrail = {"guardrailIdentifier": "abc123", "guardrailVersion": "1"}
    settings = {"thinking": "high", "bedrock_guardrail_config": guardrail}
    providers.script = [ANSWER, ANSWER]
    for name in (BEDROCK, "openai-responses:gpt-6-luna"):
        assert local_engine.run(build_workflow(name, model_settings=settings)).status == "completed"
    assert providers.bodies[0]["guardrailConfig"] == guardrail
    assert (providers.bodies[1]["reasoning"]["effort"], providers.bodies[1]["store"]) == ("high", False)


def test_model_settings_reject_unknown_and_reserved_keys(local_engine, providers):
    run = local_engine.run(build_workflow(BEDROCK, model_settings={"thinkng": "high"}))
    assert 'Did you mean "thinking"?' in run.error.message
    assert providers.bodies == []
    with pytest.raises(DefinitionError, match="Use attempts="):
        build_workflow(BEDROCK, model_settings={"max_retries": 3})


@pytest.mark.parametrize("name", MODELS)
def test_repeating_agent_is_made_to_answer(local_engine, providers, name):
    providers.script = [lambda tool_names: build_calls("a") if tool_names else ANSWER]
    assert local_engine.run(build_workflow(name)).output == Total(total=3)
    assert "in stock" in json.dumps(providers.bodies[-1])


UNUSUAL_SCHEMAS = [
    {},
    {"type": "object", "properties": {"tags": {"type": "array"}, "any": True}, "required": ["tags", "gone"]},
    {"type": "object", "properties": {"pair": {"type": "array", "items": [{"type": "string"}]}}},
    {"oneOf": [{"properties": {"id": {"type": "integer"}}}, {"properties": {"id": {"type": "string"}}}]},
    {
        "$ref": "#/definitions/Node",
        "definitions": {"Node": {"properties": {"next": {"$ref": "#/definitions/Node"}}}},
    },
    {"properties": {"a": {"type": ["string", "null"]}, "b": {"$ref": "#/properties/a"}, "c": {"$ref": "#"}}},
    {"properties": {"größe": {"type": "number"}, "link": {"$ref": "other.json"}}, "required": ["größe"]},
]


@pytest.mark.parametrize("name", [*MODELS, "bedrock:us.amazon.nova-lite-v1:0"])
def test_tool_schemas_are_accepted_whatever_their_source(providers, name):
    tools = [ToolSpec(f"{index}-tool", "", schema) for index, schema in enumerate(UNUSUAL_SCHEMAS)]
    providers.script = [lambda tool_names: tool_call(tool_names[3], id=7)]
    [call] = find_model(name).complete(replace(HELLO, tools=tools)).calls
    assert (call.name, call.as_object()) == ("3-tool", {"id": 7})
    assert "größe" in json.dumps(providers.bodies[0], ensure_ascii=False)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "value", [None, "many", -1, [], {"prompt_tokens": None, "input_tokens": "?"}], ids=str
)
def test_reply_survives_invalid_metadata(providers, name, value):
    keys = (
        "id",
        "created",
        "created_at",
        "model",
        "object",
        "service_tier",
        "usage",
        "usageMetadata",
        "metrics",
    )
    providers.script = ["Yes."]
    providers.edit_response = lambda response: response | dict.fromkeys(keys, value)
    reply = find_model(name).complete(HELLO)
    assert (reply.text, reply.stop, reply.input_tokens) == ("Yes.", "end", None)


@pytest.mark.parametrize("name", MODELS)
def test_provider_error_is_one_request_with_its_retry_delay(providers, name):
    for count, (status, fault) in enumerate(
        [(429, "throttled"), (500, "unavailable"), (401, "credentials")], 1
    ):
        providers.script = [(status, {"message": "no"}, {"Retry-After": "7"})]
        with pytest.raises(ModelError) as raised:
            find_model(name).complete(HELLO)
        assert (raised.value.fault, len(providers.bodies)) == (fault, count)
        assert raised.value.retry_after == (None if status == 401 else 7)


@pytest.mark.parametrize(("period", "expected"), [("Minute", ("throttled", 26)), ("Day", ("quota", None))])
def test_gemini_quota_error_is_classified_by_its_period(providers, period, expected):
    details = [{"violations": [{"quotaId": f"GenerateRequestsPer{period}"}]}, {"retryDelay": "26s"}]
    providers.script = [
        (429, {"error": {"message": "You exceeded your current quota", "details": details}}, {})
    ]
    with pytest.raises(ModelError) as raised:
        find_model("google:gemini-3.8-flash").complete(HELLO)
    assert (raised.value.fault, raised.value.retry_after) == expected


@pytest.mark.parametrize("name", ["anthropic:claude-sonnet-5-5", "google:gemini-3.8-flash", "azure:gpt-4.1"])
def test_provider_reads_its_key_from_secrets_manager(providers, monkeypatch, name):
    provider = PROVIDERS[name.partition(":")[0]]
    monkeypatch.delenv(provider.key_variable)
    monkeypatch.setenv(provider.secret_variable, provider.key_variable)
    providers.script = ["Yes."]
    with mock_aws():
        boto3.client("secretsmanager").create_secret(Name=provider.key_variable, SecretString=API_KEY)
        assert find_model(name).complete(HELLO).text == "Yes."


@pytest.mark.parametrize("name", REASONING_MODELS[:4])
def test_provider_counts_the_tokens_of_a_file(local_engine, providers, name):
    workflow = Workflow("reading", Agent("reader", prompt="Read.", input=File, model=name))
    providers.script = ["Read."]
    assert local_engine.run(workflow, local_engine.upload(workflow, b"%PDF-1.7", "a.pdf")).output == "Read."
    providers.edit_response = lambda response: dict.fromkeys(response, 600_000)
    run = local_engine.run(workflow, local_engine.upload(workflow, b"%PDF-1.7", "a.pdf"))
    assert (run.error.type, len(providers.bodies)) == ("BudgetExceededError", 3)
