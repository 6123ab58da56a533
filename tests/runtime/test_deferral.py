"""A step that defers itself suspends its lane, and later runs again as the same attempt."""

import asyncio
import threading

import pytest

from handrail import Context, Parallel, Workflow, clock, step
from handrail.api.local import ServingEngine
from handrail.engines.local import LocalEngine
from handrail.runtime.deferral import Deferred, wake_lane
from handrail.schedulers.aws.compiler.machine import get_machine


@pytest.fixture(autouse=True)
def _reset_clock():
    yield
    clock.reset()


def create_deferring_step(seconds, calls, *, is_ready=None, **options):
    @step(**options)
    def fetch(value: int, ctx: Context) -> int:
        calls.append((ctx.attempt, ctx.idempotency_key))
        if len(calls) == 1:
            raise Deferred(clock.now() + seconds, "a test", is_ready=is_ready)
        return value + 1

    return fetch


def list_kinds(engine, run_id):
    return [record.kind for record in engine.journal(run_id) if not record.lane]


def test_deferral_of_short_duration_repeats_the_attempt_within_one_run_call(engine):
    calls = []
    workflow = Workflow("short", create_deferring_step(0.2, calls), timeout=60)
    assert get_machine(workflow.plan).is_express

    run = engine.run(workflow, 1)

    assert (run.status, run.output) == ("completed", 2)
    assert calls == [calls[0]] * 2
    assert list_kinds(engine, run.id) == ["started", "deferred", "continued", "step"]


def test_deferral_of_long_duration_uses_no_working_time_and_no_once_intent(engine):
    calls = []
    run = engine.run(Workflow("long", create_deferring_step(3000, calls, once=True), timeout=60), 1)
    assert (run.status, engine.tasks()) == ("waiting", [])
    assert engine.resume(run.id).status == "waiting"

    clock.skip(3001)
    engine.sweep()

    assert engine.get(run.id).output == 2


def test_deferral_in_a_branch_ends_when_woken(engine):
    def compute_double(value: int) -> int:
        return value * 2

    run = engine.run(
        Workflow("branch", Parallel({"a": create_deferring_step(3000, []), "b": compute_double})), 5
    )
    assert run.status == "waiting"

    woken = [wake_lane(engine.store, run.id, name) for name in engine.list_lane_names(run.id)]
    engine.sweep()

    assert woken.count(True) == 1
    assert engine.resume(run.id).status == "completed"


def test_deferral_respects_pause_and_cancel(engine):
    calls = []
    workflow = Workflow("controlled", create_deferring_step(3000, calls))
    paused = engine.pause(engine.run(workflow, 1).id)
    calls.clear()
    cancelled = engine.cancel(engine.run(workflow, 1).id)

    clock.skip(3001)
    engine.sweep()

    assert (engine.get(paused.id).status, len(calls)) == ("paused", 1)
    assert not wake_lane(engine.store, cancelled.id, "")
    assert engine.resume(paused.id).output == 2
    assert engine.get(cancelled.id).status == "cancelled"


def test_deferral_is_ready_covers_a_wake_up_before_the_commit(engine):
    assert (
        engine.run(Workflow("ready", create_deferring_step(3000, [], is_ready=lambda: True)), 1).output == 2
    )


def test_step_retry_with_a_long_backoff_suspends_the_run(engine):
    @step(retries=1, backoff=600)
    def call_supplier(value: int, ctx: Context) -> int:
        if ctx.attempt == 1:
            raise ConnectionError
        return ctx.attempt

    run = engine.run(Workflow("backoff", call_supplier, timeout=200), 1)
    assert run.status == "waiting"

    clock.skip(601)
    engine.sweep()

    assert engine.get(run.id).output == 2


def test_deferral_inside_a_task_group_is_not_a_failure(tmp_path):
    calls = []

    async def defer_once():
        calls.append(1)
        if len(calls) == 1:
            raise Deferred(clock.now(), "a test")

    async def return_results(value: int) -> int:
        async with asyncio.TaskGroup() as group:
            group.create_task(defer_once())
        return value

    with LocalEngine(tmp_path / "runs.db") as engine:
        assert engine.run(Workflow("group", return_results), 1).output == 1


def test_deferral_holds_no_server_worker_and_survives_a_restart(tmp_path):
    is_deferred = threading.Event()

    def return_value(value: int) -> int:
        return value

    workflows = [
        Workflow("deferring", create_deferring_step(59, [], is_ready=is_deferred.set)),
        Workflow("other", return_value),
    ]
    with ServingEngine(tmp_path / "runs.db", workflows, workers=1) as server:
        run = server.start("deferring", 1)
        assert is_deferred.wait(30)
        assert server.wait(server.start("other", 7).id, 30).output == 7
        assert server.get(run.id).status == "running"

    with ServingEngine(tmp_path / "runs.db", workflows, workers=1) as server:
        server.recover_interrupted_runs()
        assert wake_lane(server.store, run.id, "")
        assert server.wait(run.id, 30).output == 2
