"""An evaluation reports a reversed order of effects, and no order between concurrent ones."""

import asyncio
import threading
from itertools import permutations

import pytest

from handrail import (
    Agent,
    Chain,
    Gathered,
    Swarm,
    WaitFor,
    Workflow,
    WorkflowContext,
    evaluate,
    step,
    workflow,
)
from handrail.engines.evaluation.export import export_dataset
from handrail.testing import ScriptedModel, tool_call
from tests.support.actors import MANAGER
from tests.support.evaluation import get_only_case


def charge(order: int) -> int:
    return order


def ship(order: int) -> int:
    return order


def notify(order: int) -> int:
    return order


@step(pure=True)
def check(order: int) -> int:
    return order


@step(pure=True)
def split(order: int) -> list[int]:
    return [order]


@step(pure=True)
def merge(orders: Gathered[int]) -> int:
    return orders.results[0]


def build_chain(*flows):
    return Workflow("orders", Chain(*flows))


def build_function(*stages):
    """Each stage is a step, or a list of concurrent tasks, each of which is a list of steps."""

    @workflow(name="orders", uses=[charge, ship, notify, check])
    async def orders(ctx: WorkflowContext, order: int) -> None:
        async def run_task(steps):
            for each in steps:
                await ctx.call(each, order)

        for stage in stages:
            await (asyncio.gather(*map(run_task, stage)) if isinstance(stage, list) else run_task([stage]))

    return orders


def list_verdicts(definition, engine):
    return [case.verdict for case in evaluate(definition, engine).cases]


@pytest.mark.parametrize("build_workflow", [build_chain, build_function])
def test_evaluate_reports_swapped_effects_with_equal_inputs(sampled_engine, build_workflow, tmp_path):
    sampled_engine.run(recorded := build_workflow(charge, check, ship), 7)
    export_dataset(recorded, sampled_engine, tmp_path / "runs.jsonl")

    for source in ({"engine": sampled_engine}, {"dataset": tmp_path / "runs.jsonl"}):
        assert get_only_case(evaluate(build_workflow(check, charge, ship), **source)) == ("same", [])
        verdict, [difference] = get_only_case(evaluate(build_workflow(ship, check, charge), **source))
        assert verdict == "diverged"
        assert difference.index("ship") < difference.index("now runs before") < difference.index("charge")


def test_evaluate_reports_an_effect_moved_across_a_fan_out(local_engine, tmp_path):
    swarm = Swarm(split, ship, merge)
    for steps in permutations([charge, swarm]):
        run = local_engine.run(build_chain(*steps), 7)
        export_dataset(build_chain(*steps), local_engine, tmp_path / "runs.jsonl", run_ids=[run.id])
        for flows, expected in ((steps, "same"), (steps[::-1], "diverged")):
            assert (
                get_only_case(evaluate(build_chain(*flows), dataset=tmp_path / "runs.jsonl"))[0] == expected
            )


def test_evaluate_reports_swapped_agents_that_call_tools_with_effects(local_engine):
    def build_agents(*tools):
        agents = (
            Agent(
                f"{name}_agent",
                prompt="Go.",
                tools=[charge, ship],
                model=ScriptedModel(tool_call(name, order=7), "ok"),
            )
            for name in tools
        )
        return build_chain(*agents)

    local_engine.run(build_agents("charge", "ship"), "order 7")

    assert list_verdicts(build_agents("charge", "ship"), local_engine) == ["same"]
    assert list_verdicts(build_agents("ship", "charge"), local_engine) == ["diverged"]


def test_evaluate_reports_an_effect_moved_before_an_event(local_engine):
    run = local_engine.run(build_chain(WaitFor("paid"), ship), 7)
    local_engine.send(run.id, "paid", actor=MANAGER)

    assert list_verdicts(build_chain(WaitFor("paid"), ship), local_engine) == ["same"]
    assert list_verdicts(build_chain(ship, WaitFor("paid")), local_engine) == ["diverged"]


def test_evaluate_accepts_any_order_of_the_compensations_of_branches(local_engine):
    has_second_ended = threading.Event()

    def cancel(order: int) -> None:
        pass

    @step(compensate=cancel)
    def book(order: int) -> int:
        assert order == 2 or has_second_ended.wait(60)
        return order

    @workflow
    async def orders(ctx: WorkflowContext) -> None:
        async def book_second():
            await ctx.call(book, 2)
            has_second_ended.set()

        await asyncio.gather(ctx.call(book, 1), book_second())
        raise ValueError("sold out")

    assert local_engine.run(orders).error.message == "sold out"
    assert list_verdicts(orders, local_engine) == ["same"]


@pytest.mark.parametrize(
    ("recorded", "changed", "expected"),
    [
        ([[[charge], [ship]]], [[[ship], [charge]]], "same"),
        ([[[charge], [ship]]], [charge, ship], "same"),
        ([[[charge], [ship]]], [ship, charge], "same"),
        ([charge, ship], [[[ship], [charge]]], "same"),
        ([[[charge], [ship, notify]]], [[[check, charge], [ship, notify]]], "same"),
        ([charge, ship, notify], [[[check, charge], [ship, notify]]], "same"),
        ([[[charge], [ship, notify]]], [[[charge], [notify, ship]]], "diverged"),
        ([[[charge], [ship]], notify], [notify, [[charge], [ship]]], "diverged"),
        ([notify, [[charge], [ship]]], [[[charge], [ship]], notify], "diverged"),
    ],
)
def test_evaluate_orders_only_the_sequential_calls_of_a_function(local_engine, recorded, changed, expected):
    local_engine.run(build_function(*recorded), 7)

    assert list_verdicts(build_function(*recorded), local_engine) == ["same"]
    assert list_verdicts(build_function(*changed), local_engine) == [expected]
