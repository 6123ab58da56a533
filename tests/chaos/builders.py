"""Builds every pattern as a flow from a number to a number, so that they can be nested in any order."""

import asyncio
import json
import re
from typing import Any, Literal

from pydantic import BaseModel

from handrail import (
    Agent,
    Approval,
    Budget,
    Chain,
    Consensus,
    Delegate,
    FixAgent,
    FixRequest,
    Gathered,
    IntentRouter,
    Loop,
    Parallel,
    Refine,
    Router,
    Sleep,
    Source,
    StateMachine,
    Swarm,
    Violation,
    WaitFor,
    WorkflowContext,
    step,
    tool,
    workflow,
)
from handrail.patterns.delegate import Goal
from handrail.patterns.refine import Check, Draft, Refined, Round
from handrail.testing import ScriptedModel, tool_call
from tests.chaos import execution_log

MONTH = 30 * 86_400


class Box(BaseModel):
    n: int


class Goals(BaseModel):
    left: Goal[int]
    right: Goal[int]


def box(n: int) -> Box:
    return Box(n=n)


def unbox(box: Box) -> int:
    return box.n


def build_add(name, **options):
    def add_one(n: int) -> int:
        execution_log.record_execution("step")
        return n + 1

    return step(add_one, name=name, **options)


def build_model(reply):
    def record_and_reply(request):
        execution_log.record_execution(f"model {len(request.messages)}")
        return reply(request)

    return ScriptedModel(record_and_reply)


def parse_last_number(request):
    return int(re.findall(r"\d+", request.messages[-1].text)[-1])


def broken(n: int) -> int:
    raise ValueError("out of order")


def build_approval(name, **options):
    return Approval(name, roles=["manager"], timeout=MONTH, **options)


def build_sleep(name):
    return Sleep(MONTH, name=name)


def build_event(name):
    return WaitFor(name, payload=int, timeout=MONTH)


def build_lifecycle(name):
    def count_push(box: Box) -> Box:
        execution_log.record_execution("action")
        return Box(n=box.n + 1)

    machine = StateMachine.load("door.yaml", data=Box, actions=[count_push])
    return Chain(step(box, name=f"{name}_box"), machine, step(unbox, name=f"{name}_unbox"))


def build_router(name, inner):
    def route_by_parity(n: int) -> Literal["even", "odd"]:
        execution_log.record_execution("route")
        return "odd" if n % 2 else "even"

    return Router(step(route_by_parity, name=name), routes={"even": inner, "odd": build_add(f"{name}_odd")})


def build_intents(name, inner):
    def format_complaint(n: int) -> str:
        return f"You took {n} too much"

    def parse_amount(text: str) -> int:
        return int(text.split()[2])

    topic = IntentRouter(
        name,
        examples={"billing": ["Please send an invoice"], "delivery": ["Where is my parcel?"]},
        routes={"billing": Chain(parse_amount, inner), "delivery": step(parse_amount, name="other")},
        embedder="none",
        model=build_model(lambda request: {"label": "billing", "confidence": 0.99}),
    )
    return Chain(step(format_complaint, name=f"{name}_text"), topic)


def _check_positive(draft: Box) -> list[Violation]:
    execution_log.record_execution("check")
    return [] if draft.n > 0 else [Violation(error_code="LOW", field_path="$.n", expected="1", actual=0)]


def build_loop(name, inner=None):
    def return_zero(n: int) -> Box:
        return Box(n=0)

    def current(request: FixRequest[Box]) -> int:
        return request.current.n

    fix = (
        Chain(current, inner, build_add("raise"), box)
        if inner
        else FixAgent(model=build_model(lambda _: {"n": 7}))
    )
    fixing = Loop(_check_positive, fix, name=name)
    return Chain(step(return_zero, name=f"{name}_zero"), fixing, step(unbox, name=f"{name}_unbox"))


def build_refine(name, inner):
    def number(round: Round[int]) -> int:
        return round.request + round.number

    def write(n: int) -> Draft:
        return Draft(text=str(n))

    def check(draft: Draft) -> Check:
        execution_log.record_execution("check")
        return Check(verified=False, objections=["again"])

    def result(refined: Refined[Draft]) -> int:
        return int(refined.draft.text)

    rounds = Refine(Chain(number, inner, write), check=check, max_rounds=2, review_from=None, name=name)
    return Chain(rounds, step(result, name=f"{name}_result"))


def build_agent(name, inner=None, *, turns=1):
    def double(n: int) -> int:
        """Double a number."""
        execution_log.record_execution("tool")
        return 2 * n

    def respond_with_tool_call(request):
        n = parse_last_number(request)
        return tool_call("double", n=n) if len(request.messages) < 2 * turns else json.dumps({"n": n})

    offered_tool = tool(Chain(unbox, inner), name="double", description="Work.") if inner else double
    worker = Agent(
        name,
        prompt="Double {input}",
        input=int,
        output=Box,
        tools=[offered_tool],
        model=build_model(respond_with_tool_call),
    )
    return Chain(worker, step(unbox, name=f"{name}_unbox"))


def build_swarm(name, inner, **options):
    def split(n: int) -> list[int]:
        return [n, n + 1]

    def sum_results(gathered: Gathered[int]) -> int:
        execution_log.record_execution("merge")
        return sum(gathered.results) + 1000 * len(gathered.missing)

    return Swarm(split, inner, sum_results, name=name, **{"timeout": None, **options})


def build_parallel(name, inner):
    def count_findings(consensus: Consensus[Box]) -> int:
        return len(consensus.findings)

    sources = {"near": Source(Chain(inner, box), timeout=99 * MONTH), "far": Source(box, timeout=99 * MONTH)}
    return Chain(
        Parallel(sources, name=name, degradation=["partial"]), step(count_findings, name=f"{name}_agreed")
    )


def build_delegate(name, inner):
    def plan(n: int) -> Goals:
        return Goals(left=Goal(task=n), right=Goal(task=n))

    def sum_results(results: Any) -> int:
        return results["left"] + results["right"]

    team = Delegate(plan, {"left": inner, "right": build_add("right")}, name=name)
    return Chain(team, step(sum_results, name=f"{name}_both"))


def build_durable(name, inner=None):
    """Makes an inline call, a call that fails, and then calls `inner` beside a timer."""
    increment, callee = build_add(f"{name}_add"), inner or build_add(f"{name}_inner")

    @workflow(name=name)
    async def function(n: int, ctx: WorkflowContext) -> int:
        n = await ctx.call(increment, n)
        try:
            return await ctx.call(broken, n)
        except ValueError:
            timer = asyncio.create_task(ctx.sleep(99 * MONTH))
            result = await ctx.call(callee, n)
            timer.cancel()
            return result

    return function


def build_rescued(name, inner):
    return step(broken, name=name).on_error(ValueError, inner)


def build_budgeted(name, inner):
    return Budget(calls=200, tokens=1_000_000).around(inner, name=name)
