"""A value keeps its class when the reader's type is a wider union than the writer's."""

from enum import StrEnum
from typing import Any, Literal

import pytest
from pydantic import BaseModel

from handrail import Chain, Delegate, Gathered, Parallel, Sensitive, Swarm, Workflow, step
from handrail.patterns.delegate import Goal
from handrail.serialization.contracts import get_contract


class Accepted(BaseModel):
    number: int


class Declined(BaseModel):
    number: int


class Colour(StrEnum):
    RED = "red"


class Case(BaseModel):
    decision: Accepted | Declined | None = None


class Goals(BaseModel):
    describe: Goal[Declined]
    decide: Goal[int]


DECLINED = Declined(number=1)


def decide(_: Any) -> Accepted | Declined:
    return DECLINED


def describe(decision: Accepted | Declined) -> str:
    return type(decision).__name__


def define_constant(name, value, annotation):
    return step(lambda _: value, name=name, input=Any, output=annotation)


@pytest.mark.parametrize(
    ("value", "writer", "reader"),
    [
        (DECLINED, Accepted | Declined, Accepted | Declined),
        (DECLINED, Declined, Accepted | Declined),
        (Colour.RED, str | Colour, str | Colour),
    ],
)
def test_swarm_keeps_the_class_of_tasks_and_results(engine, value, writer, reader):
    split = define_constant("split", [value], list[type(value)])
    work = step(lambda task: task, name="work", input=reader, output=writer)
    merge = step(lambda gathered: repr(gathered.results), name="merge", input=Gathered[reader], output=str)

    assert engine.run(Workflow("w", Swarm(split, work, merge)), 0).output == repr([value])


def test_into_keeps_the_class_of_the_result(engine):
    workflow = Workflow("w", step(decide).into("decision"), input=Case)

    assert engine.run(workflow, {}).output.decision == DECLINED


def test_parallel_keeps_the_class_of_a_fact(engine):
    sources = {name: define_constant(name, Case(decision=DECLINED), Case) for name in ("first", "second")}

    assert engine.run(Workflow("w", Parallel(sources)), 0).output.value.decision == DECLINED


def test_delegate_keeps_the_class_of_tasks_and_results(engine):
    plan = define_constant("plan", Goals(describe=Goal(task=DECLINED), decide=Goal(task=1)), Goals)

    results = engine.run(Workflow("w", Delegate(plan, {"describe": describe, "decide": decide})), 0).output

    assert (results.describe, results.decide) == ("Declined", DECLINED)


@pytest.mark.parametrize("writer", [dict[str, list[Declined]], Sensitive[dict[str, list[Declined]]]])
def test_wider_reader_keeps_the_class_of_nested_values(local_engine, writer):
    value = {"cases": [DECLINED] * 8}
    read = step(
        lambda cases: repr(cases), name="read", input=dict[str, list[Accepted | Declined]], output=str
    )

    assert local_engine.run(
        Workflow("w", Chain(define_constant("load", value, writer), read)), 0
    ).output == repr(value)


def test_distinguishable_members_are_stored_without_a_class_name():
    class Card(BaseModel):
        method: Literal["card"]

    class Transfer(BaseModel):
        method: Literal["transfer"]

    assert get_contract(Card | Transfer).serialize(Card(method="card")).data == b'{"method":"card"}'
