"""Streamed requests: the same reply and usage as buffered ones, also from nonconforming servers."""

from dataclasses import replace

import pytest

from handrail import Agent, Budget, RateLimit, Workflow
from handrail.models.base import Message, ModelError, Request, ToolSpec
from handrail.models.registry import find_model
from handrail.testing.models import tool_call
from tests.support.model_server import build_bedrock_reply, build_openai_reply, list_usages
from tests.support.providers.server import BEDROCK, MODELS
from tests.support.providers.streams import build_chat_chunk, encode_stream

TEXT = "Your parcel left the depot."
TOOL = ToolSpec("track", "Track.", {"type": "object", "properties": {"id": {"type": "string"}}})
HELLO = Request([Message.user("Hello")], tools=[TOOL])
USAGE = {"choices": [], "usage": {"prompt_tokens": 20, "completion_tokens": 5}}
RESPONSES, ANTHROPIC = "openai-responses:gpt-6-luna", "anthropic:claude-sonnet-5-5"
HTTP_MODELS = [name for name in MODELS if name != BEDROCK]


def stream_reply(name):
    fragments = []
    return find_model(name).complete(replace(HELLO, on_text=fragments.append)), fragments


def build_workflow(name, budget=None, **options):
    return Workflow("asking", Agent("ask", prompt="Say it.", model=name, backoff=0, **options), budget=budget)


def script_chunks(server, *chunks):
    server.replies = [encode_stream("completions", chunks)]


@pytest.mark.parametrize("name", MODELS)
def test_streamed_reply_equals_the_buffered_reply(providers, name):
    providers.script = [TEXT, TEXT]
    buffered = find_model(name).complete(HELLO)
    reply, fragments = stream_reply(name)
    assert ("".join(fragments), len(fragments)) == (TEXT, 7)
    assert replace(reply, input_tokens=0) == replace(buffered, input_tokens=0)
    assert 0 <= reply.input_tokens - buffered.input_tokens < 20  # the simulation counts the stream options


@pytest.mark.parametrize("name", MODELS)
def test_streamed_tool_calls_keep_their_arguments_and_reasoning(providers, name):
    providers.script = [[tool_call("track", id="first"), tool_call("track", id="second")]]
    reply, fragments = stream_reply(name)
    assert [call.as_object() for call in reply.calls] == [{"id": "first"}, {"id": "second"}]
    assert (fragments, reply.reasoning is not None) == ([], name != "azure:gpt-4.1")


@pytest.mark.parametrize("name", MODELS)
def test_stream_that_ends_early_is_a_billed_error(providers, name):
    providers.script, providers.edit_events = [TEXT * 3], lambda events: events[: len(events) // 2]
    with pytest.raises(ModelError) as raised:
        stream_reply(name)
    assert (raised.value.fault, raised.value.billed, len(providers.bodies)) == ("unavailable", True, 1)


@pytest.mark.parametrize("name", HTTP_MODELS)
@pytest.mark.parametrize("value", [None, "many", {"prompt_tokens": None, "input_tokens": "?"}], ids=str)
def test_streamed_reply_survives_invalid_metadata(providers, name, value):
    keys = ("id", "created", "created_at", "model", "object", "service_tier", "usage", "usageMetadata")
    providers.script = ["Yes."]
    providers.edit_response = lambda response: response | dict.fromkeys(keys, value)
    reply, _ = stream_reply(name)
    assert (reply.text, reply.stop, reply.input_tokens) == ("Yes.", "end", None)


def test_bedrock_stream_without_usage_has_no_counts(providers):
    providers.script, providers.edit_events = ["Yes."], lambda events: events[:-1]
    reply, _ = stream_reply(BEDROCK)
    assert (reply.text, reply.input_tokens) == ("Yes.", None)


@pytest.mark.parametrize(
    ("error", "fault"), [("throttlingException", "throttled"), ("modelStreamErrorException", "unavailable")]
)
def test_bedrock_error_inside_a_stream_is_classified(providers, error, fault):
    providers.script, providers.edit_events = [TEXT], lambda events: [*events[:4], {error: {"message": "no"}}]
    with pytest.raises(ModelError) as raised:
        stream_reply(BEDROCK)
    assert (raised.value.fault, raised.value.billed) == (fault, True)


def test_chat_error_inside_a_stream_is_classified(server):
    script_chunks(server, build_chat_chunk(content="Hal"), {"error": {"code": 402, "message": "No credit"}})
    with pytest.raises(ModelError, match="No credit") as raised:
        stream_reply("openai:odd")
    assert (raised.value.fault, raised.value.billed) == ("quota", True)


@pytest.mark.parametrize(
    ("name", "body"),
    [("openai:odd", build_openai_reply(TEXT)), (BEDROCK, build_bedrock_reply({"text": TEXT}))],
    ids=["openai", "bedrock"],
)
def test_server_that_ignores_streaming_gets_one_request(server, name, body):
    server.replies = [body]
    reply, fragments = stream_reply(name)
    assert (reply.text, reply.input_tokens, fragments, len(server.bodies)) == (TEXT, 20, [], 1)


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("azure:gpt-4.1", 400, "Unrecognized request argument: stream_options"),
        ("azure:gpt-4.1", 500, "Cannot use tools with stream"),
        (BEDROCK, 400, "This model doesn't support tool use in streaming mode."),
        (BEDROCK, 403, "not authorized to perform: bedrock:InvokeModelWithResponseStream"),
    ],
)
def test_server_that_rejects_streaming_gets_buffered_requests(local_engine, providers, name, status, message):
    providers.script = [(status, {"message": message}, {}), TEXT, TEXT]
    workflow = build_workflow(name, attempts=1, budget=Budget(calls=2 if status == 500 else 1))
    runs = [local_engine.run(workflow) for _ in range(2)]
    assert [run.output for run in runs] == [TEXT, TEXT]
    assert [len(list_usages(local_engine, run)) for run in runs] == [2, 1]
    assert len(providers.bodies) == 3
    assert not providers.bodies[2].get("stream")
    assert "stream" not in providers.paths[2]


def test_buffered_request_after_a_rejected_stream_waits_for_the_rate_limit(local_engine, providers):
    providers.script = [(400, {"message": "stream is not supported"}, {}), TEXT]
    run = local_engine.run(build_workflow("azure:gpt-4.1", limits=[RateLimit("model", 1, per=3600)]))
    assert (run.status, len(providers.bodies)) == ("waiting", 1)


@pytest.mark.parametrize("name", ["azure:gpt-4.1", BEDROCK])
def test_other_rejection_of_a_stream_is_not_repeated(providers, name):
    providers.script = [(400, {"message": "upstream: no such model"}, {})]
    with pytest.raises(ModelError, match="no such model"):
        stream_reply(name)
    assert len(providers.bodies) == 1


def test_chat_running_usage_totals_are_not_summed(server):
    chunks = [build_chat_chunk(content="a"), build_chat_chunk("stop", content="b")]
    script_chunks(server, *(USAGE | chunk for chunk in chunks))
    reply, _ = stream_reply("openai:odd")
    assert (reply.text, reply.input_tokens, reply.output_tokens) == ("ab", 20, 5)


@pytest.mark.parametrize("finish", ["length", "max_tokens", "error", "abort"])
def test_chat_stream_reports_a_partial_reply(server, finish):
    script_chunks(server, build_chat_chunk(content="Half a"), build_chat_chunk(finish), "[DONE]")
    assert stream_reply("openai:odd")[0].stop in ("cut_off", "malformed")


@pytest.mark.parametrize(
    "positions", [[{"id": "a"}, {"id": "b"}], [{"id": "a", "index": 0}, {"id": "b", "index": 0}], [{}, {}]]
)
def test_chat_stream_separates_calls_without_distinct_indexes(server, positions):
    calls = [
        position | {"function": {"name": "track", "arguments": {"id": str(index)}}}
        for index, position in enumerate(positions)
    ]
    script_chunks(server, *(build_chat_chunk(tool_calls=[call]) for call in calls), USAGE, "[DONE]")
    reply, _ = stream_reply("openai:odd")
    assert [(call.name, call.as_object()["id"]) for call in reply.calls] == [("track", "0"), ("track", "1")]


def test_chat_stream_holds_back_reasoning_whose_start_tag_is_in_the_prompt(server):
    chunks = [build_chat_chunk(content=text) for text in ("Hmm.</th", "ink>", "Yes.")]
    script_chunks(server, *chunks, USAGE, "[DONE]")
    assert stream_reply("openai:deepseek-r1")[1] == ["<think>\nHmm.</think>", "Yes."]


@pytest.mark.parametrize(
    ("fragments", "expected"),
    [
        (["a\ud83d", "\ude00\ud83d", "\ude01b"], "a\U0001f600\U0001f601b"),
        (["a\ud83d", "b\ud83d"], "a\ufffdb\ufffd"),
        (["a\\ud83d", "\ude00"], "a\\ud83d\ufffd"),
    ],
    ids=["pairs", "unpaired", "escaped"],
)
def test_surrogate_pair_is_joined_across_events(providers, fragments, expected):
    chunks = [*(build_chat_chunk(content=fragment) for fragment in fragments), build_chat_chunk("stop")]
    providers.script, providers.edit_events = [TEXT], lambda events: chunks
    reply, received = stream_reply("openai:gpt-4.1")
    assert reply.text == "".join(received) == expected


def build_failed_response(code):
    response = {"status": "failed", "output": [], "error": {"code": code, "message": "No."}}
    return {"type": "response.failed", "response": response}


THROTTLING_EVENTS = [
    (BEDROCK, {"throttlingException": {"message": "No."}}),
    (ANTHROPIC, {"type": "error", "error": {"type": "rate_limit_error", "message": "No."}}),
    (RESPONSES, {"type": "error", "code": "rate_limit_exceeded", "message": "No."}),
    (RESPONSES, build_failed_response("rate_limit_exceeded")),
    ("azure:gpt-4.1", {"error": {"type": "too_many_requests", "code": None, "message": "No."}}),
    ("openai:odd", {"error": {"code": 429, "message": "No."}}),
]


@pytest.mark.parametrize(("name", "event"), THROTTLING_EVENTS)
def test_throttling_before_any_output_uses_no_attempt_and_no_tokens(local_engine, providers, name, event):
    providers.script = [TEXT, TEXT]
    providers.edit_events = lambda events: [events[0], event] if len(providers.bodies) == 1 else events
    run = local_engine.run(build_workflow(name, attempts=1))
    throttled, _ = list_usages(local_engine, run)
    assert (run.output, throttled["input_tokens"], throttled["output_tokens"]) == (TEXT, 0, 0)


@pytest.mark.parametrize(("name", "event"), THROTTLING_EVENTS)
def test_throttling_after_some_output_is_billed(providers, name, event):
    providers.script, providers.edit_events = [TEXT], lambda events: [*events[:4], event]
    with pytest.raises(ModelError) as raised:
        stream_reply(name)
    assert (raised.value.fault, raised.value.billed) == ("throttled", True)


@pytest.mark.parametrize(
    ("code", "fault"),
    [("context_length_exceeded", "context"), ("insufficient_quota", "quota"), ("new_code", "unavailable")],
)
def test_failed_response_is_classified_by_its_code(providers, code, fault):
    providers.script, providers.edit_events = [TEXT], lambda events: [events[0], build_failed_response(code)]
    with pytest.raises(ModelError) as raised:
        stream_reply(RESPONSES)
    assert (raised.value.fault, raised.value.billed) == (fault, fault == "unavailable")


@pytest.mark.parametrize(
    ("name", "last_event"),
    [
        *((name, "[DONE]") for name in (RESPONSES, ANTHROPIC, "google:gemini-3.8-flash")),
        (ANTHROPIC, {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 3}}),
    ],
)
def test_interrupted_stream_is_not_completed_by_its_last_event(providers, name, last_event):
    providers.script, providers.edit_events = [TEXT * 3], lambda events: [*events[:-6], last_event]
    with pytest.raises(ModelError, match="ended before"):
        stream_reply(name)


UNMARKED_ENDS = [
    [build_chat_chunk(content="Half a"), "[DONE]"],
    [USAGE | build_chat_chunk(content="Half a"), "[DONE]"],  # a running total
    [USAGE, build_chat_chunk(content="Half a"), "[DONE]"],
]


@pytest.mark.parametrize("chunks", UNMARKED_ENDS)
def test_chat_stream_without_a_finish_reason_or_final_usage_is_requested_again(local_engine, server, chunks):
    whole = encode_stream("completions", [build_chat_chunk("stop", content=TEXT)])
    server.replies = [encode_stream("completions", chunks), build_openai_reply(TEXT), whole] * 2
    workflow = build_workflow("openai:odd", attempts=1)

    runs = [local_engine.run(workflow) for _ in range(4)]

    assert [run.output for run in runs] == [TEXT] * 4
    assert [bool(body.get("stream")) for body in server.bodies] == [True, False, True] * 2
    assert list_usages(local_engine, runs[0])[0]["output_tokens"] > 0


def test_server_that_never_marks_the_end_of_a_stream_gets_buffered_requests(local_engine, server):
    stream = encode_stream("completions", [build_chat_chunk(content=TEXT), "[DONE]"])
    server.respond = lambda body: stream if body.get("stream") else build_openai_reply(TEXT, finish=None)
    workflow = build_workflow("openai:odd", attempts=1)

    assert [local_engine.run(workflow).output for _ in range(3)] == [TEXT] * 3
    assert [bool(body.get("stream")) for body in server.bodies] == [True, False, True, False, False]


@pytest.mark.parametrize(("max_tokens", "stop"), [(6, "end"), (5, "cut_off")])
def test_chat_reply_without_a_finish_reason_is_cut_off_at_its_cap(server, max_tokens, stop):
    stream = encode_stream("completions", [build_chat_chunk(content=TEXT), USAGE, "[DONE]"])
    server.replies = [stream, build_openai_reply(TEXT, finish=None)]
    for on_text in (len, None):
        reply = find_model("openai:odd").complete(replace(HELLO, max_tokens=max_tokens, on_text=on_text))
        assert (reply.text, reply.stop) == (TEXT, stop)


def test_incomplete_response_without_a_reason_is_cut_off(providers):
    providers.script = [TEXT, TEXT]
    providers.edit_response = lambda response: response | {"status": "incomplete", "incomplete_details": None}
    assert find_model(RESPONSES).complete(HELLO).stop == stream_reply(RESPONSES)[0].stop == "cut_off"


@pytest.mark.parametrize(
    ("name", "metadata"),
    [
        (BEDROCK, {"usage": {"inputTokens": 20}}),
        (BEDROCK, {"usage": {"inputTokens": 20, "outputTokens": -5}}),
        (BEDROCK, {"usage": {"inputTokens": "many", "outputTokens": 5}}),
        ("google:gemini-3.8-flash", {"usageMetadata": {"promptTokenCount": 20}}),
        ("openai:odd", {"usage": {"prompt_tokens": 20, "completion_tokens": 0}}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Failed to extract usage")
def test_reply_with_partial_usage_has_no_counts(providers, name, metadata):
    providers.script, providers.edit_response = [TEXT, TEXT], lambda response: response | metadata
    for reply in (find_model(name).complete(HELLO), stream_reply(name)[0]):
        assert (reply.text, reply.stop, reply.input_tokens) == (TEXT, "end", None)


def test_chat_usage_before_the_last_output_is_not_final(server):
    script_chunks(server, USAGE | build_chat_chunk(content="a"), build_chat_chunk("stop", content="b"))
    assert stream_reply("openai:odd")[0].output_tokens is None


@pytest.mark.parametrize("headers", [{"Content-Type": "text/plain"}, {"Content-Length": 9999}], ids=str)
def test_complete_stream_survives_a_wrong_content_type_or_a_late_disconnect(server, headers):
    status, body, defaults = encode_stream("completions", [build_chat_chunk("stop", content=TEXT), USAGE])
    server.replies = [(status, body, defaults | headers)]
    reply, _ = stream_reply("openai:odd")
    assert (reply.text, reply.output_tokens) == (TEXT, 5)
