"""Runs that were forked from another run are cases too."""

import asyncio

from handrail import Actor, Approval, Chain, Workflow, WorkflowContext, evaluate, step, workflow
from handrail.engines.evaluation.export import export_dataset
from tests.support.evaluation import list_differences

MANAGER = Actor("manager-1", ("manager",))


def reserve(n: int) -> int:
    return n + 1


def send(n: int) -> int:
    return n


@workflow
async def reserve_twice(n: int, ctx: WorkflowContext) -> int:
    return min(await asyncio.gather(ctx.call(reserve, n + 1), ctx.call(reserve, n + 2)))


def build_workflow(factor, *flows):
    @step(pure=True)
    def apply_factor(n: int) -> int:
        return n * factor

    return Workflow("orders", Chain(reserve_twice, *flows, apply_factor, send))


def list_outcomes(report):
    return {case.id: case.reason or case.verdict for case in report.cases}


def test_forked_run_is_evaluated_with_the_steps_that_it_shares(engine):
    approval = Approval("sign_off", roles=["manager"])
    engine.run(build_workflow(2, approval), 1, run_id="original")
    engine.approve(engine.tasks()[0].id, actor=MANAGER)
    engine.fork("original", "apply_factor", new_id="fork")
    engine.fork("fork", "send", new_id="second-fork")

    for factor, verdict in ((2, "same"), (3, "diverged")):
        assert list_outcomes(evaluate(build_workflow(factor, approval), engine)) == dict.fromkeys(
            ("original", "fork", "second-fork"), verdict
        )


def test_fork_inside_a_durable_function_is_evaluated(engine):
    engine.run(flow := build_workflow(2), 1, run_id="original")
    records = engine.store.read("original", "")
    seq = next(record.seq for record in records if record.kind == "fork_updated")
    assert engine.fork("original", str(seq + 1), new_id="fork").output == 6

    assert list_outcomes(evaluate(flow, engine)) == {"original": "same", "fork": "same"}


def test_fork_gets_its_edit_again(engine, tmp_path):
    engine.run(flow := build_workflow(2), 1, run_id="original")
    engine.fork("original", "reserve_twice", value=7, new_id="input")
    engine.fork("original", "apply_factor", value=7, new_id="edited")
    engine.fork("edited", "send", value=9, new_id="twice")
    export_dataset(flow, engine, tmp_path / "runs.jsonl")

    for source in ({"engine": engine}, {"dataset": tmp_path / "runs.jsonl"}):
        assert evaluate(flow, **source).counts["same"] == 4
    assert list_outcomes(evaluate(build_workflow(3), engine)) == {
        "original": "diverged", "input": "diverged", "edited": "diverged", "twice": "same",
    }  # fmt: skip
    assert list_differences(evaluate(build_workflow(3), engine, run_ids=["edited"])) == [
        "send: gets another input at $: 14 -> 21"
    ]


def test_fork_improves_if_its_edit_is_now_the_computed_value(sampled_engine):
    sampled_engine.run(build_workflow(2), 1, run_id="original")
    sampled_engine.fork("original", "send", value=9, new_id="edited")
    sampled_engine.fork("original", "send", value=6, new_id="unchanged")

    assert set(list_outcomes(evaluate(build_workflow(2), sampled_engine)).values()) == {"same"}
    assert list_outcomes(evaluate(build_workflow(3), sampled_engine, run_ids=["edited"])) == {
        "edited": "improved"
    }
