"""Every pattern as a workflow over a list of order lines. Steps are trivial; models are scripted."""

import random
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from handrail import (
    Actor,
    Agent,
    Approval,
    Chain,
    DecisionTable,
    Delegate,
    FixRequest,
    Gathered,
    IntentRouter,
    Loop,
    Parallel,
    Refine,
    Router,
    StateMachine,
    Swarm,
    Violation,
    Workflow,
    step,
)
from handrail.engines.base import Engine
from handrail.patterns.delegate import Goal
from handrail.patterns.refine import Draft, Round
from handrail.testing import ScriptedModel, tool_call


class Line(BaseModel):
    sku: str
    quantity: int
    price: Decimal
    note: str


class Order(BaseModel):
    text: str = "Where is my parcel?"
    error_count: int = 2
    lines: list[Line]


class Count(BaseModel):
    lines: int


def make_order(lines: int) -> dict[str, Any]:
    """About 100 bytes a line."""
    rng = random.Random(lines)
    return {
        "lines": [
            {"sku": f"A-{n}", "quantity": n % 9, "price": f"{n % 500}.99", "note": rng.randbytes(16).hex()}
            for n in range(lines)
        ]
    }


def return_input(order: Order) -> Order:
    return order


def count(order: Order) -> Count:
    return Count(lines=len(order.lines))


def check(order: Order) -> list[Violation]:
    return (
        [Violation(error_code="BAD", field_path="$.error_count", actual=order.error_count)]
        if order.error_count
        else []
    )


def fix(request: FixRequest[Order]) -> Order:
    return request.current.model_copy(update={"error_count": request.current.error_count - 1})


def write(round: Round[Order]) -> Draft:
    return Draft(text=" ".join(line.note for line in round.request.lines))


def look_up(sku: str) -> int:
    """How many are in stock."""
    return len(sku)


def split_in_ten(order: Order) -> list[Order]:
    return [Order(lines=order.lines[start::10]) for start in range(10)]


def sum_counts(gathered: Gathered[Count]) -> Count:
    return Count(lines=sum(result.lines for result in gathered.results))


def split_in_three(order: Order) -> dict[str, Goal[Order]]:
    return {name: Goal(task=Order(lines=order.lines[start::3])) for start, name in enumerate("abc")}


def make_scripted_model(*turns: Any) -> ScriptedModel:
    return ScriptedModel(lambda request: turns[len(request.messages) // 2])


chain = Workflow("chain", Chain(*(step(return_input, name=f"keep{n}") for n in range(4)), count))
router = Workflow(
    "router",
    Router(
        DecisionTable.loads("error_count,action\n> 5,review\n-,accept\n", "routes.csv"),
        routes={"review": step(count, name="review"), "accept": count},
    ),
)
intents = Workflow(
    "intents",
    IntentRouter(
        "topic",
        examples={"billing": ["Please send an invoice"], "delivery": ["My parcel is late"]},
        routes={"billing": step(count, name="billing"), "delivery": count},
        embedder="none",
        model=make_scripted_model({"label": "delivery", "confidence": 0.99}),
    ),
    input=Order,
)
loop = Workflow("loop", Chain(Loop(check, fix), count))
refine = Workflow("refine", Refine(write))
agent = Workflow(
    "agent",
    Agent(
        "clerk",
        prompt="{text}",
        input=Order,
        output=Count,
        tools=[look_up],
        model=make_scripted_model(
            tool_call("look_up", sku="A-1"), tool_call("look_up", sku="A-2"), {"lines": 2}
        ),
    ),
)
swarm = Workflow("swarm", Swarm(split_in_ten, count, sum_counts, timeout=600))
parallel = Workflow("parallel", Parallel(dict.fromkeys("abc", count)))
delegate = Workflow("delegate", Delegate(split_in_three, dict.fromkeys("abc", count)))
approval = Workflow(
    "approval", Chain(return_input, Approval("ok", roles=["manager"], requester_may_approve=True), count)
)
machine = Workflow("machine", StateMachine.load("order.yaml", data=Order))

WORKFLOWS = [chain, router, intents, loop, refine, agent, swarm, parallel, delegate, approval, machine]
MANAGER = Actor("manager-1", ("manager",))


def run_to_completion(engine: Engine, workflow: Workflow, value: Any) -> None:
    run = engine.run(workflow, value)
    if workflow is approval:
        run = engine.approve(engine.tasks(run_id=run.id)[0].id, actor=MANAGER)
    elif workflow is machine:
        run = engine.send(run.id, "ship", actor=MANAGER)
    assert run.output, run
