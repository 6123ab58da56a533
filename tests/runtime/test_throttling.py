"""Throttled model calls wait, at a pace that all workers share."""

import heapq
import random
from collections import deque
from importlib import import_module
from pathlib import Path

import pytest

from handrail import Agent, Budget, Chain, Workflow, clock
from handrail.engines.replay import replay
from handrail.errors import DefinitionError
from handrail.models.base import ModelError
from handrail.models.remedies import Remedy
from handrail.runtime.pacing import Pacer
from handrail.testing import ScriptedModel, skip_time, tool_call


def build_workflow(model, **options):
    return Workflow("ask", Agent("ask", prompt="Answer.", output=str, model=model, backoff=0, **options))


def create_throttling_error(retry_after=None):
    return ModelError("throttled", "slow down", retry_after=retry_after)


def sweep_after(engine, seconds):
    skip_time(seconds)
    engine.sweep()


def test_throttled_calls_use_no_attempts(engine):
    model = ScriptedModel(*[create_throttling_error()] * 4, "done")

    run = engine.run(build_workflow(model, attempts=1))

    assert (run.status, run.output) == ("completed", "done")
    assert [record.info.get("fault") for record in engine.journal(run.id)].count("throttled") == 4


@pytest.mark.parametrize("window", [None, "month"])
def test_throttled_calls_use_none_of_a_budgets_calls(local_engine, window):
    model = ScriptedModel(*[create_throttling_error()] * 2, "done", "never")
    first, second = (Agent(name, prompt="Answer.", model=model, backoff=0) for name in ("first", "second"))

    run = local_engine.run(Workflow("ask", Chain(first, second), budget=Budget(calls=1, window=window)))

    assert (run.error.details["measure"], len(model.requests)) == ("calls", 3)


def test_retry_after_suspends_the_run_and_repeats_no_finished_work(engine):
    tool_calls = []

    def look_up() -> str:
        tool_calls.append(1)
        return "found"

    model = ScriptedModel(tool_call("look_up"), create_throttling_error(1000), "done")
    run = engine.run(build_workflow(model, tools=[look_up]))
    sweep_after(engine, 30)
    assert (engine.resume(run.id).status, len(model.requests), engine.tasks()) == ("waiting", 2, [])

    sweep_after(engine, 1000)

    assert (engine.get(run.id).output, len(model.requests), len(tool_calls)) == ("done", 3, 1)


def test_throttling_escalates_after_an_hour_and_a_retry_waits_again(local_engine):
    model = ScriptedModel(*[create_throttling_error(2000)] * 3, "done")
    run = local_engine.run(build_workflow(model))
    sweep_after(local_engine, 2001)
    sweep_after(local_engine, 1500)
    assert local_engine.get(run.id).status == "waiting"

    sweep_after(local_engine, 100)

    [task] = local_engine.tasks()
    assert task.why == '"scripted" was throttled for longer than throttle_timeout=3600 s. slow down'
    assert local_engine.retry(task.id).status == "waiting"
    sweep_after(local_engine, 2001)
    assert local_engine.get(run.id).output == "done"


def test_throttle_timeout_is_configurable_and_validated(engine):
    run = engine.run(build_workflow(ScriptedModel(create_throttling_error(100)), throttle_timeout=0))
    assert (run.status, run.error.details["fault"]) == ("needs_human", "throttled")
    with pytest.raises(DefinitionError, match="throttle_timeout must be 0 or more"):
        build_workflow(ScriptedModel(), throttle_timeout=-1)


def test_throttled_model_is_awaited_when_its_fallback_fails(local_engine):
    primary = ScriptedModel(create_throttling_error(100), "done")
    fallback = ScriptedModel(ModelError("credentials", "bad key"))
    run = local_engine.run(build_workflow(primary, fallbacks=[fallback]))
    assert run.status == "waiting"

    sweep_after(local_engine, 102)

    assert (local_engine.get(run.id).output, len(fallback.requests)) == ("done", 1)


def test_pause_after_a_throttled_call_applies_to_other_runs(engine):
    model = ScriptedModel(create_throttling_error(200), "one", "two")
    workflow = build_workflow(model)

    runs = [engine.run(workflow), engine.run(workflow)]

    assert ([run.status for run in runs], len(model.requests)) == (["waiting", "waiting"], 1)
    sweep_after(engine, 202)
    assert {engine.get(run.id).output for run in runs} == {"one", "two"}


def test_outage_escalates_a_run_that_never_got_to_call(local_engine):
    model = ScriptedModel(lambda request: create_throttling_error(200))
    workflow = build_workflow(model, throttle_timeout=500)
    runs = [local_engine.run(workflow) for _ in range(5)]

    for _ in range(3):
        sweep_after(local_engine, 210)

    assert {local_engine.get(run.id).status for run in runs} == {"needs_human"}
    assert len(model.requests) == 4


def test_custom_remedy_overrides_throttling(local_engine):
    model = ScriptedModel(create_throttling_error())
    assert (
        local_engine.run(build_workflow(model, remedies=[lambda _: Remedy("human")])).status == "needs_human"
    )


def test_long_backoff_of_an_unavailable_model_suspends_the_run(local_engine):
    model = ScriptedModel(ModelError("unavailable", "down", retry_after=1000), "done")
    run = local_engine.run(build_workflow(model))
    assert run.status == "waiting"

    sweep_after(local_engine, 1001)

    assert local_engine.get(run.id).output == "done"


def test_replay_waits_for_a_throttled_model(local_engine):
    model = ScriptedModel("done", create_throttling_error(0.1), "done")
    run = local_engine.run(build_workflow(model))

    replayed = replay(local_engine, run.id, "ask")

    assert (replayed.same, len(model.requests)) == (True, 3)


@pytest.mark.parametrize(
    ("allowed_count", "window_seconds", "worker_count", "retry_after"),
    [(20, 1, 8, None), (20, 1, 8, 1), (20, 1, 30, None), (60, 60, 8, None)],
)
def test_pacer_keeps_throttled_requests_under_five_percent(
    local_engine, monkeypatch, allowed_count, window_seconds, worker_count, retry_after
):
    """Simulates, in virtual time, workers that call a server with a sliding window."""
    now = start = clock.now()
    monkeypatch.setattr(clock, "now", lambda: now)
    monkeypatch.setattr(random, "uniform", random.Random(1).uniform)
    pacer, window = Pacer(local_engine.store, "model"), deque(maxlen=allowed_count)
    wake_ups = [(now, worker, None) for worker in range(worker_count)]
    admitted_count = throttled_count = 0
    while admitted_count < 1000:
        now, worker, slot = heapq.heappop(wake_ups)
        if (pace := pacer.load_pace()) and not (slot and slot.epoch == pace.epoch):
            slot = pacer.reserve_slot(pace)
            heapq.heappush(wake_ups, (slot.time, worker, slot))
            continue
        if len(window) == allowed_count and now - window[0] < window_seconds:
            throttled_count += 1
            pacer.slow_down(slot, retry_after, 0.5)
        else:
            admitted_count += 1
            window.append(now)
        heapq.heappush(wake_ups, (now + 0.02, worker, None))

    assert throttled_count < 0.05 * (admitted_count + throttled_count)
    assert admitted_count / (now - start) > 0.7 * allowed_count / window_seconds


def test_each_completes_every_row_against_a_limited_server(monkeypatch):
    """The benchmark at a small size. Its share of throttled requests depends on the machine's speed."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")

    assert import_module("throttling").measure_batch(50).statuses == {"completed": 50}
