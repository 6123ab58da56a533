import inspect
import socket
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field

from handrail import Chain, Context, FixAgent, Router, Swarm, Workflow, step
from handrail.errors import DefinitionError, InvalidInputError


class Batch(BaseModel):
    total_amount: Decimal
    count: int


class Payment(BaseModel):
    amount: Decimal
    count: str


@dataclass
class Counted:
    count: int


def clean(text: str) -> Batch: ...
def match(payment: Payment) -> list[int]: ...
def shout(text: str) -> str: ...


def collect_problems(*flows, name="broken", **options):
    with pytest.raises(DefinitionError) as raised:
        Workflow(name, Chain(*flows), **options)
    return raised.value.problems


def test_definition_reports_every_mismatch_with_location_and_suggestion():
    missing, mistyped, unrelated = collect_problems(clean, match, shout)

    assert missing.source.endswith(f"test_definition.py:{inspect.getsourcelines(match)[1]}")
    assert missing.message == (
        'step "match" needs field "amount", but "clean" returns Batch, which has no such field. '
        'Did you mean "total_amount"?'
    )
    assert '"count" to be str' in mistyped.message
    assert unrelated.source.endswith(f"test_definition.py:{inspect.getsourcelines(shout)[1]}")
    assert "Add a step between them" in unrelated.message


def build_step_pair(output_type, input_type):
    return step(lambda _: None, name="a", input=Any, output=output_type), step(
        lambda _: None, name="b", input=input_type, output=None
    )


@pytest.mark.parametrize(
    ("output_type", "input_type"),
    [
        (Batch, Counted),
        (list[Batch], list[Counted]),
        (int, float),
        (int, int | None),
        (Literal["a"], str),
        (dict[str, Any], Batch),
        (Any, Batch),
    ],
)
def test_definition_accepts_compatible_types(output_type, input_type):
    assert list(Workflow("fits", Chain(*build_step_pair(output_type, input_type))).plan.nodes) == ["a", "b"]


@pytest.mark.parametrize(
    ("output_type", "input_type"),
    [
        (Counted, Batch),
        (list[Counted], list[Batch]),
        (float, int),
        (int | None, int),
        (Literal["a", "b"], Literal["a"]),
        (list[int], int),
        (dict[str, str], dict[str, int]),
    ],
)
def test_definition_rejects_incompatible_types(output_type, input_type):
    [problem] = collect_problems(*build_step_pair(output_type, input_type))
    assert problem.message.startswith('step "b" needs')


def accept_untyped(value) -> int: ...
def omit_return_type(value: int): ...
def accept_two_values(first: int, second: int) -> int: ...
def return_unstorable(value: int) -> socket.socket: ...
def accept_unresolved(value: "Nowhere") -> int: ...  # noqa: F821, UP037


class Lossy(BaseModel):
    kept_back: int = Field(exclude=True)


def return_lossy(value: int) -> Lossy: ...


@dataclass
class Clerk:
    def __call__(self, text: str) -> str: ...

    @step
    def file(self, text: str) -> str: ...


@pytest.mark.parametrize(
    ("flow", "message"),
    [
        (accept_untyped, 'no annotation on "value"'),
        (omit_return_type, "no return annotation"),
        (accept_two_values, 'second value, "second"'),
        (return_unstorable, "cannot be stored"),
        (accept_unresolved, "cannot be resolved"),
        (return_lossy, "exclude=True"),
        (step(shout, timeout=0), "timeout above zero"),
        (step(shout, retries=-1), "zero or more"),
        (step(shout, retrys=1), 'unknown option "retrys"'),
        (step(shout, retry_on="ValueError"), "an exception class"),
        (Chain(), "is empty"),
        (step(lambda text: text, input=str), r"step(lambda ..., input=, output=)"),
        (Clerk().file, "give step(instance.method)"),
    ],
)
def test_definition_names_an_invalid_step(flow, message):
    [problem] = collect_problems(flow)
    assert message in problem.message


def test_definition_rejects_reading_a_later_output():
    def read_later_output(text: str, ctx: Context) -> str:
        return ctx.output_of(shout)

    [problem] = collect_problems(read_later_output, shout)
    assert '"read_later_output" reads the output of "shout"' in problem.message


def test_definition_rejects_a_called_function():
    with pytest.raises(DefinitionError, match=r"test_definition\.py:\d+: 3 is not a flow"):
        Chain(shout, len("abc"))


def test_definition_suggests_a_fix_for_common_errors(local_engine):
    with pytest.raises(DefinitionError, match=r"Write FixAgent\(\.\.\.\)"):
        Chain(FixAgent)
    with pytest.raises(DefinitionError, match=r"Chain\(\*flows\)"):
        Chain([shout, shout])
    with pytest.raises(InvalidInputError, match="workflow must be a Workflow"):
        local_engine.run(Chain(shout), "hello")
    with pytest.raises(DefinitionError, match="routes by label"):
        Router("routes.yaml", [shout])
    with pytest.raises(DefinitionError, match="a Clerk is not hashable"):
        Chain(Clerk())
    with pytest.raises(DefinitionError, match='hides the step "shout"'):
        Chain(cache(step(shout, once=True)))


def test_definition_suggests_the_patterns_output_type():
    def split_words(text: str) -> list[str]: ...

    [problem] = collect_problems(Swarm(split_words, shout, match))
    assert problem.message.endswith("Take that type, whose fields are status, results, partitions, missing.")


def test_partial_keeps_its_bound_arguments_and_step_options(local_engine):
    @step(name="greeting")
    def format_greeting(word: str, name: str) -> str:
        return f"{word} {name}"

    workflow = Workflow("greets", partial(format_greeting, word="hello"))
    assert (local_engine.run(workflow, "you").output, list(workflow.plan.nodes)) == (
        "hello you",
        ["greeting"],
    )


def test_workflow_validates_its_name_and_timeout():
    assert len(collect_problems(shout, name="two words", timeout=0)) == 2
