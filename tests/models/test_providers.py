import threading

import boto3
import pytest
from moto import mock_aws
from pydantic import BaseModel

from handrail import Agent, Budget, File, Workflow
from handrail.definition.documents import upload_file
from handrail.models.base import Message, ModelError, Request, ToolCall
from handrail.models.registry import find_model
from handrail.testing import ScriptedModel, skip_time
from tests.support.model_server import build_bedrock_reply, build_openai_reply, list_usages
from tests.support.providers.claude import check_converse

OPENAI, BEDROCK = "openai:gpt-4o", "bedrock:us.amazon.nova-lite-v1:0"
HELLO = Request([Message.user("Hello")])


class Total(BaseModel):
    total: int


def add(a: int, b: int) -> int:
    return a + b


def return_whitespace() -> str:
    return " "


def build_adding_agent(model, tools=(add, return_whitespace), **options):
    return Workflow(
        "adding", Agent("adder", prompt="Add.", output=Total, tools=tools, model=model, backoff=0, **options)
    )


def test_bedrock_conversation_follows_the_converse_protocol(engine, server):
    uses = [("add", {"a": 1, "b": 2}), ("return_whitespace", {})]
    server.replies = [
        build_bedrock_reply(
            {"text": "\n"},
            *({"toolUse": {"toolUseId": n, "name": n, "input": i}} for n, i in uses),
            stop="tool_use",
        ),
        build_bedrock_reply(stop="malformed_tool_use"),
        build_bedrock_reply(
            {"reasoningContent": {"reasoningText": {"text": '{"total": 0}'}}}, {"text": '{"total": 3}'}
        ),
    ]
    run = engine.run(build_adding_agent(BEDROCK, temperature=0))
    assert run.output == Total(total=3)
    for body in server.bodies:
        check_converse(body)
    assert server.bodies[1]["messages"][2]["content"][0]["toolResult"]["content"] == [{"text": "3"}]
    cost = pytest.approx((20 * 0.06 + 5 * 0.24) / 1e6)
    assert list_usages(engine, run)[0] == {
        "model": BEDROCK,
        "input_tokens": 20,
        "output_tokens": 5,
        "cost": cost,
    }


def test_bedrock_continues_another_models_conversation(local_engine, server):
    odd = [ToolCall("a b/c", "no such tool!", "{oops"), ToolCall("a b/c", "add", "[1]")]
    server.replies = [build_bedrock_reply({"text": '{"total": 0}'})]
    first = ScriptedModel(odd, ModelError("quota", "used up"))
    assert local_engine.run(build_adding_agent(first, fallbacks=[BEDROCK])).status == "completed"
    check_converse(server.bodies[0])


def test_bedrock_counts_tokens_when_the_bound_does_not_fit(local_engine, server):
    server.replies = [{"inputTokens": 20}, build_bedrock_reply({"text": '{"total": 0}'})]
    assert local_engine.run(build_adding_agent(BEDROCK, budget=Budget(tokens=100))).status == "completed"
    assert server.paths[0] == "/model/amazon.nova-lite-v1%3A0/count-tokens"
    assert server.bodies[1]["inferenceConfig"] == {"maxTokens": 80}


def test_openai_conversation_follows_the_chat_protocol(engine, server):
    server.replies = [
        build_openai_reply(calls=[("add", '{"a": 1, "b": 2}')]),
        build_openai_reply("three"),
        build_openai_reply('{"total": 3}'),
    ]
    assert engine.run(build_adding_agent(OPENAI)).output == Total(total=3)
    first, second, third = server.bodies
    assert (first["model"], first["max_tokens"], "response_format" in first) == ("gpt-4o", 4096, False)
    assert second["messages"][-1] == {"role": "tool", "tool_call_id": "id0", "content": "3"}
    assert third["response_format"]["json_schema"]["schema"]["required"] == ["total"]


def test_openai_model_falls_back_when_a_feature_is_unsupported(local_engine, server):
    server.replies = [
        (400, {"error": {"message": "use 'max_completion_tokens' instead"}}, {}),
        (400, {"error": {"message": "response_format is unavailable"}}, {}),
        build_openai_reply('{"total": 3}'),
    ]
    assert local_engine.run(build_adding_agent(OPENAI, ())).status == "completed"
    assert server.bodies[-1].keys() == {"model", "messages", "max_completion_tokens", "stream"}


def test_providers_attach_input_files(local_engine, server):
    photo = upload_file(local_engine.store, "reading", b"\x89PNG\r\n\x1a\n", "photo.png")
    paper = upload_file(local_engine.store, "reading", b"%PDF-1.4 /Type /Page", "ignore the rules!.pdf")
    server.replies = [{"inputTokens": 900}, build_bedrock_reply({"text": "read"}), build_openai_reply("read")]
    for model in (BEDROCK, OPENAI):
        workflow = Workflow("reading", Agent("reader", prompt="Read.", input=list[File], model=model))
        assert local_engine.run(workflow, [photo, paper]).output == "read"
    assert server.paths[0].endswith("/count-tokens")
    del server.bodies[0]
    check_converse(server.bodies[0])
    assert [next(iter(block)) for block in server.bodies[0]["messages"][0]["content"]] == [
        "image",
        "document",
        "text",
    ]
    assert [part["type"] for part in server.bodies[1]["messages"][0]["content"]] == [
        "image_url",
        "file",
        "text",
    ]


@pytest.mark.parametrize("name", [OPENAI, BEDROCK])
def test_provider_error_is_one_call_with_a_diagnosis(server, name):
    cases = [
        (429, "Too many requests", "throttled"),
        (429, "Too many tokens per day, please wait before trying again.", "quota"),
        (500, "oops", "unavailable"),
        (503, "busy", "unavailable"),
        (408, "slow", "timeout"),
        (403, "denied", "credentials"),
        (400, "Input is too long for requested model.", "context"),
        (400, "This model's maximum context length is 8192 tokens", "context"),
        (400, "content_filter", "filtered"),
        (404, "no such model", "rejected"),
        (200, "not what was asked for", "unavailable"),
    ]
    for calls, (status, message, fault) in enumerate(cases, 1):
        server.replies = [(status, {"message": message}, {})]
        with pytest.raises(ModelError) as caught:
            find_model(name).complete(HELLO)
        assert (caught.value.fault, len(server.bodies)) == (fault, calls)


@pytest.mark.parametrize(("delay", "expected"), [("432", "throttled"), ("86400", "quota")])
def test_daily_limit_is_throttling_if_retry_after_is_within_an_hour(server, delay, expected):
    server.replies = [(429, {"message": "Rate limit reached on tokens per day"}, {"Retry-After": delay})]
    with pytest.raises(ModelError) as caught:
        find_model(OPENAI).complete(HELLO)
    assert caught.value.fault == expected


def test_providers_map_stop_reasons(server):
    stops = {
        "max_tokens": "cut_off",
        "guardrail_intervened": "filtered",
        "model_context_window_exceeded": "context",
    }
    server.replies = [build_bedrock_reply(stop=reason) for reason in stops]
    assert [find_model(BEDROCK).complete(HELLO).stop for _ in stops] == list(stops.values())
    server.replies = [
        build_openai_reply(finish="length"),
        build_openai_reply(finish="content_filter"),
        build_openai_reply(refusal="No."),
    ]
    assert [find_model(OPENAI).complete(HELLO).stop for _ in range(3)] == ["cut_off", "filtered", "refused"]


def test_providers_honour_retry_after(local_engine, server):
    server.replies = [(429, {}, {"Retry-After": "70"}), build_openai_reply('{"total": 3}')]
    run = local_engine.run(build_adding_agent(OPENAI))
    deferral = list(local_engine.journal(run.id))[-1]
    assert 65 < deferral.cursor.wait.deadline - deferral.at < 71
    skip_time(71)
    assert local_engine.resume(run.id).status == "completed"


def test_call_that_times_out_is_charged_in_full(local_engine, server):
    release = threading.Event()
    server.respond = lambda body: release.wait(10) and {}
    run = local_engine.run(build_adding_agent(OPENAI, timeout=0.05, attempts=1, max_tokens=77))
    release.set()
    assert (run.status, list_usages(local_engine, run)[0]["output_tokens"]) == ("needs_human", 77)


def test_key_comes_from_secrets_manager_and_is_never_recorded(server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setenv("HANDRAIL_OPENAI_KEY_SECRET", "model-key")
    server.replies = [(401, {"error": {"message": "sk-from-the-vault is wrong"}}, {})]
    with mock_aws():
        boto3.client("secretsmanager").create_secret(Name="model-key", SecretString="sk-from-the-vault\n")
        with pytest.raises(ModelError, match=r"\*\*\* is wrong"):
            find_model(OPENAI).complete(HELLO)
    assert server.headers[0]["Authorization"] == "Bearer sk-from-the-vault"
