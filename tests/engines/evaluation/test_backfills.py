"""A backfill is rerun from its swarm, with the results of the earlier rounds."""

import asyncio

import pytest

from handrail import (
    Approval,
    Chain,
    Context,
    Gathered,
    Swarm,
    Workflow,
    WorkflowContext,
    evaluate,
    step,
    workflow,
)
from handrail.engines.evaluation.export import export_dataset
from handrail.testing import skip_time
from tests.support.actors import MANAGER
from tests.support.evaluation import get_only_case


def reserve(n: int) -> int:
    return n


@workflow
async def reserve_twice(n: int, ctx: WorkflowContext) -> int:
    return min(await asyncio.gather(ctx.call(reserve, n), ctx.call(reserve, n + 1)))


def load_rate() -> int:
    return 10


@step(pure=True)
def split(rate: int) -> list[int]:
    return [1, 2, 3]


def build_workflow(effects, outages=(), *, offset=0, is_nested=False, **options):
    def charge(n: int, ctx: Context) -> int:
        effects.append(n)
        if n in outages:
            raise ConnectionError("down")
        return n * ctx.output_of(load_rate)

    @step(pure=True)
    def merge(gathered: Gathered[int], ctx: Context) -> int:
        return sum(gathered.results) + ctx.output_of(load_rate) + offset

    def publish(total: int) -> str:
        return f"published {total}"

    swarm = Chain(load_rate, Swarm(split, Chain(reserve_twice, charge), merge, minimum=1, **options))

    @workflow(uses=[swarm])
    async def charge_in_branch(ctx: WorkflowContext) -> int:
        return (await asyncio.gather(ctx.call(swarm), ctx.call(reserve, 0)))[0]

    return Workflow("charges", Chain(charge_in_branch if is_nested else swarm, publish))


@pytest.mark.parametrize("is_nested", [False, True])
def test_backfill_is_evaluated_with_the_steps_that_it_continues(sampled_engine, is_nested, tmp_path):
    effects, outages = [], {2, 3}
    run = sampled_engine.run(flow := build_workflow(effects, outages, is_nested=is_nested))
    backfills = []
    for n in (2, 3):
        outages.remove(n)
        backfills.append(sampled_engine.backfill(run.id))
    assert [backfill.output for backfill in backfills] == [40, 70]
    export_dataset(flow, sampled_engine, tmp_path / "runs.jsonl")
    effects.clear()

    def is_published(input, recorded, new):
        return new.startswith("published")

    for source in ({"engine": sampled_engine}, {"dataset": tmp_path / "runs.jsonl"}):
        report = evaluate(flow, scorers=[is_published], **source)
        assert [(case.verdict, case.differences) for case in report.cases] == [("same", ())] * 3
    changed = build_workflow(effects, offset=1, is_nested=is_nested)
    assert get_only_case(evaluate(changed, sampled_engine, run_ids=[backfills[1].id])) == (
        "regressed",
        ["the output differs at $: 70 -> 71"],
    )
    assert effects == []


def test_scheduled_backfill_is_evaluated_before_and_after_its_delay(engine):
    outages = {3}
    engine.run(flow := build_workflow([], outages, backfill_after=3600))
    assert evaluate(flow, engine).counts["same"] == 2

    outages.clear()
    skip_time(3601)
    engine.sweep()
    assert [run.status for run in engine.runs()] == ["completed"] * 2
    assert evaluate(flow, engine).counts["same"] == 2


def test_backfill_keeps_the_approval_of_an_earlier_round(sampled_engine):
    def build_gated_workflow(role, outages=()):
        def charge(n: int) -> int:
            if n in outages:
                raise ConnectionError("down")
            return n

        def merge(gathered: Gathered[int]) -> int:
            return sum(gathered.results)

        work = Chain(Approval("sign_off", roles=[role]), charge)
        return Workflow("charges", Chain(load_rate, Swarm(split, work, merge, minimum=1, timeout=None)))

    outages = {3}
    run = sampled_engine.run(build_gated_workflow("manager", outages))
    for task in sampled_engine.tasks():
        sampled_engine.approve(task.id, actor=MANAGER)
    outages.clear()
    run_ids = [sampled_engine.backfill(run.id).id]

    verdicts = [
        evaluate(build_gated_workflow(role), sampled_engine, run_ids=run_ids).cases[0].verdict
        for role in ("manager", "director")
    ]
    assert verdicts == ["same", "diverged"]
