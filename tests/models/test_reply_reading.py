from dataclasses import dataclass
from typing import Literal, NotRequired, TypedDict

import pytest
from pydantic import AliasChoices, BaseModel, Field

from handrail import Agent, FixAgent, Loop, Sensitive, Violation, Workflow
from handrail.models.base import ToolCall
from handrail.serialization.masking import MASK
from handrail.testing import ScriptedModel, tool_call
from tests.support.model_server import build_bedrock_reply, build_openai_reply


def run_agent(engine, model, **options):
    return engine.run(Workflow("reading", Agent("reader", prompt="Go.", model=model, backoff=0, **options)))


@pytest.mark.parametrize(
    "text",
    [
        "Open a <think> block. Then answer.",
        "Close it with </think> and go on.",
        "Write <think>a plan</think> before you answer.",
        "The tags are `<thinking>` and `</thinking>`.",
        "The end tag (</think>) is optional.",
        "Example:\n```\n<think>\nplan\n</think>\n```\nThat is all.",
        "Example:\n```\n</think>\n```",
        "<think> opens a block.",
        "End the block with this line:\n</think>\nThen answer.",
        "The log says: Done.<think>retry</think> Exit 0.",
        "</think>",
        "<think> opens a block, and </think> closes it.",
    ],
)
@pytest.mark.parametrize(
    "reasoning", ["", "<think>plan</think>", "<think>\nplan\n</think>\n\n", "\ufeff<think>plan\n</think>\n"]
)
def test_text_answer_keeps_literal_think_tags(local_engine, reasoning, text):
    assert run_agent(local_engine, ScriptedModel(reasoning + text)).output == text


@pytest.mark.parametrize(
    ("model_id", "fields", "expected"),
    [
        ("DeepSeek-R1-Distill-Qwen-7B", {}, "Yes."),
        ("DeepSeek-R1-Distill-Qwen-7B", {"reasoning_content": "plan"}, "first\n</think>\nYes."),
        ("llama-3.3-70b", {}, "first\n</think>\nYes."),
    ],
)
def test_lone_end_tag_ends_reasoning_only_after_a_prefilled_start_tag(
    local_engine, server, model_id, fields, expected
):
    server.replies = [build_openai_reply("first\n</think>\nYes.")]
    server.replies[0]["choices"][0]["message"].update(fields)

    assert run_agent(local_engine, f"openai:{model_id}").output == expected


class Item(BaseModel):
    sku: str
    quantity: int = 1


class Service(BaseModel):
    kind: Literal["service"]
    hours: int = 1


class Goods(BaseModel):
    kind: Literal["goods"]
    quantity: int = 1


class Tree(BaseModel):
    item: Item | None = None
    children: list[Tree] = []


@dataclass
class Row:
    sku: str
    quantity: int = 1


class Entry(TypedDict):
    sku: str
    quantity: NotRequired[int]


@pytest.mark.parametrize(
    ("output", "wrap"),
    [
        (list[Item], lambda item: [item]),
        (list[Row], lambda item: {"value": [item]}),
        (dict[str, Entry], lambda item: {"first": item}),
        (tuple[int, Item], lambda item: [1, item]),
        (Tree, lambda item: {"children": [{"item": item}]}),
        (list[Service | Goods], lambda item: [{"kind": "goods", **item}]),
    ],
)
@pytest.mark.parametrize("name", ["Quantity", "qty", "count"])
def test_misnamed_field_is_requested_again_at_any_depth(local_engine, output, wrap, name):
    model = ScriptedModel(wrap({"sku": "A", name: "12" if name != "count" else 12}))
    model.add(wrap({"sku": "A", "quantity": 12}))
    assert "12" in repr(run_agent(local_engine, model, output=output).output)
    assert f'{name}". The fields are' in model.requests[1].text


def test_alias_and_extra_key_need_no_further_call(local_engine):
    class Aliased(BaseModel):
        quantity: int = Field(1, validation_alias=AliasChoices("amount", "qty"))
        weight: int = 0

    model = ScriptedModel([{"qty": 2, "remark": "ok"}, {"quantity": 3}, {}])
    output = run_agent(local_engine, model, output=list[Aliased]).output
    assert [item.quantity for item in output] == [2, 3, 1]


def test_misnamed_field_in_tool_arguments_does_not_run_the_tool(local_engine):
    def order(items: list[Item]) -> int:
        return items[0].quantity

    model = ScriptedModel(tool_call("order", items=[{"sku": "A", "qty": 12}]), "done")
    run_agent(local_engine, model, tools=[order])
    assert 'no field "items.0.qty"' in model.requests[1].messages[-1].text


def test_fix_agent_rejects_a_misnamed_field(local_engine):
    def check(tree: Tree) -> list[Violation]:
        return [] if tree.item else [Violation(error_code="EMPTY", field_path="$.item")]

    model = ScriptedModel(*({"item": {"sku": "A", name: 12}} for name in ("Quantity", "quantity")))
    run = local_engine.run(Workflow("fixing", Loop(check, FixAgent(model=model))), {})
    assert run.output.item.quantity == 12


def test_fix_agent_rejects_a_copied_mask(local_engine):
    class Payee(BaseModel):
        iban: Sensitive[str]

    def check(payee: Payee) -> list[Violation]:
        return [] if " " not in payee.iban else [Violation(error_code="SPACES", field_path="$.iban")]

    model = ScriptedModel({"iban": MASK}, {"iban": "DE111"})
    run = local_engine.run(Workflow("fixing", Loop(check, FixAgent(model=model))), {"iban": "DE1 11"})
    assert run.output.iban == "DE111"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"sku": "a\nb\tc"}', "a\nb\tc"),
        ('\ufeff{"sku": "a"}', "a"),
        ('{"sku": "a\\ud83d \\ud83d\\ude00 \\\\ud83d",}', "a\ufffd \U0001f600 \\ud83d"),
        ('{"sku": "a\udc00"}', "a\ufffd"),
    ],
)
def test_json_with_one_reading_is_accepted_in_answers_and_arguments(local_engine, text, expected):
    def echo(sku: str) -> str:
        return sku

    model = ScriptedModel(ToolCall("", "echo", text), f"Here:\n```json\n{text}\n```")
    assert run_agent(local_engine, model, output=Item, tools=[echo]).output.sku == expected
    assert model.requests[1].messages[-1].text == expected
    assert model.requests[1].messages[1].content[0].as_object() == {"sku": expected}


def test_providers_accept_null_arguments_and_lone_surrogates(local_engine, server):
    def greet(name: str = "you") -> str:
        return f"hello {name}"

    tool_use = {"toolUse": {"toolUseId": "1", "name": "greet", "input": {"name": "\ud83d"}}}
    server.replies = [build_openai_reply(calls=[("greet", "null")]), build_openai_reply("bye \ud83d")]
    server.replies += [
        build_bedrock_reply(tool_use, stop="tool_use"),
        build_bedrock_reply({"text": "bye \ud83d"}),
    ]
    for model in ("openai:local", "bedrock:local"):
        assert run_agent(local_engine, model, tools=[greet]).output == "bye \ufffd"
    assert "hello you" in str(server.bodies[1])
    assert "hello \ufffd" in str(server.bodies[3])
