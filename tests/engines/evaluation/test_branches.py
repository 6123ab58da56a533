"""Concurrent branches end as they did in the recording."""

import asyncio
import threading

from handrail import (
    Approval,
    Chain,
    Consensus,
    Gathered,
    Parallel,
    Swarm,
    SwarmAgent,
    Swarms,
    Workflow,
    WorkflowContext,
    evaluate,
    step,
    workflow,
)
from handrail.testing import skip_time
from handrail.testing.aws import MotoEngine
from tests.support.actors import MANAGER
from tests.support.evaluation import Refund, get_only_case
from tests.support.swarms import Counting, build_census_workflow


def test_durable_function_gets_its_recorded_race_time_and_random_values(engine):
    effects, has_fast_ended = [], threading.Event()

    def call_slow(token: str) -> str:
        effects.append(token)
        return "slow"

    def call_fast(token: str) -> str:
        effects.append(token)
        return "fast"

    def log_result(text: str) -> str:
        has_fast_ended.set()
        return text

    def wait_for_fast() -> None:
        assert has_fast_ended.wait(30)

    slow, child = Chain(step(call_slow), wait_for_fast), Workflow("child", step(call_fast, name="noted"))

    def build_workflow(suffix):
        @workflow(name="race")
        async def race(ctx: WorkflowContext) -> list[str]:
            order = []

            async def record_order(target, name):
                await ctx.call(target, str(ctx.uuid()) + suffix)
                order.append(f"{name} {ctx.random()} {ctx.now()}")
                await ctx.call(log_result, name)

            await asyncio.gather(record_order(slow, "slow"), record_order(call_fast, "fast"))
            await ctx.start(child, "once")
            return [*order, str(ctx.uuid()), ctx.now().isoformat()]

        return race

    if isinstance(engine, MotoEngine):
        engine.deploy(child)
    run = engine.run(build_workflow(""))
    [child_run] = engine.runs(workflow="child")
    engine.get_handle(child_run.id).result(timeout=30)
    assert (run.output[0].split()[0], len(effects)) == ("fast", 3)

    assert get_only_case(evaluate(build_workflow(""), engine)) == ("same", [])
    assert evaluate(build_workflow("!"), engine).counts["diverged"] == 1
    assert (len(effects), len(engine.runs())) == (3, 2)


def test_swarm_keeps_its_recorded_quorum_and_external_results(engine):
    def split(n: int) -> list[int]:
        return [1, 2, 3]

    def reject_local_call(n: int) -> int:
        raise AssertionError("only the external agent works")

    @step(pure=True)
    def merge(gathered: Gathered[int]) -> list[int]:
        return gathered.results

    agents = [SwarmAgent("remote", external=True)]
    flow = Workflow("spread", Swarm(split, reject_local_call, merge, agents=agents, quorum=2, timeout=None))
    run = engine.run(flow, 0)
    assert get_only_case(evaluate(flow, engine)) == ("same", [])
    swarms = Swarms(engine)
    for task in swarms.tasks("remote"):
        if (n := task.payload["task"]) > 1:
            fields = {"correlation_id": task.correlation_id, "timestamp": "2030-01-01T00:00:00Z"}
            swarms.publish("remote", {"topic": "result", "payload": {"output": 10 * n}, **fields})
    assert engine.get(run.id).output == [20, 30]
    assert get_only_case(evaluate(flow, engine)) == ("same", [])


def test_resumed_and_timed_out_branches_keep_their_final_results(engine):
    work = Counting(broken=["emea"])
    failed = engine.run(flow := build_census_workflow(work), ["emea", "apac"])
    assert get_only_case(evaluate(flow, engine)) == ("same", [])
    work.broken.clear()
    assert engine.resume(failed.id).status == "completed"
    assert get_only_case(evaluate(flow, engine)) == ("same", [])

    gated = build_census_workflow(
        Chain(Approval("ok", roles=["manager"], timeout=None), work), timeout=3600, minimum=1
    )
    run = engine.run(gated, ["emea", "apac"])
    engine.approve(engine.tasks()[0].id, actor=MANAGER)
    skip_time(7200)
    engine.sweep()
    assert [missing.reason for missing in engine.get(run.id).output.missing] == ["timeout"]
    assert get_only_case(evaluate(gated, engine, run_ids=[run.id])) == ("same", [])


def test_parallel_keeps_its_recorded_history_and_reliability(engine):
    outages = []

    def read_first(sku: str) -> Refund:
        if outages:
            raise ConnectionError("down")
        return Refund(amount=5)

    def read_second(sku: str) -> Refund:
        return Refund(amount=9)

    def store_consensus(consensus: Consensus[Refund]) -> str:
        return consensus.status

    sources = {"first": read_first, "second": read_second}
    flow = Workflow("prices", Chain(Parallel(sources, degradation=["history"]), store_consensus))
    complete = engine.run(flow, "A-1")
    outages.append("first")
    assert engine.run(flow, "A-1").output == "degraded"
    Swarms(engine).feedback(complete.id, {"amount": 9})

    assert evaluate(flow, engine).counts["same"] == 2
