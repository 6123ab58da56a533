import asyncio
import threading

import pytest

from handrail import Budget, Chain, Context, Workflow, step
from handrail.runtime import attempts, worker
from handrail.runtime.lane import Lane
from handrail.runtime.plan import Signal


@pytest.fixture
def gate():
    """What a hanging step waits for."""
    event = threading.Event()
    yield event
    event.set()


def list_record_kinds(engine, run):
    return [record.kind for record in engine.journal(run.id)]


@pytest.fixture
def started(expire_timeout):
    """Set by a step when it is ready to time out."""
    event = threading.Event()
    expire_timeout(event)
    return event


def test_sync_step_times_out_and_its_late_result_does_not_move_the_run(engine, gate, started):
    reached, keys = [], []

    def hang(ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        started.set()
        gate.wait()
        return "late"

    def record_text(text: str) -> None:
        reached.append(text)

    run = engine.run(Workflow("hanging", Chain(hang, record_text)))
    head = engine.store.get_head(run.id, "")
    gate.set()
    assert attempts.wait_until_ended(Lane.load(engine.store, run.id), keys[0], 60)

    assert (run.status, run.error.type, run.error.step) == ("failed", "StepTimeoutError", "hang")
    assert (engine.store.get_head(run.id, ""), reached) == (head, [])


def test_async_step_is_cancelled_at_its_timeout(engine, started):
    cancelled = threading.Event()

    async def hang() -> None:
        try:
            started.set()
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancelled.set()
            raise

    assert engine.run(Workflow("hanging", hang)).error.type == "StepTimeoutError"
    assert cancelled.wait(60)


@pytest.mark.parametrize(
    ("workflow_seconds", "budget_seconds", "error_type"),
    [(200, 200, "StepTimeoutError"), (50, 200, "WorkflowTimeoutError"), (55, 40, "BudgetExceededError")],
)
def test_timeout_reports_the_shortest_limit(
    engine, gate, started, workflow_seconds, budget_seconds, error_type
):
    def hang() -> None:
        started.set()
        gate.wait()

    workflow = Workflow("brief", Budget(seconds=budget_seconds).around(hang), timeout=workflow_seconds)

    assert engine.run(workflow).error.type == error_type


def test_workflow_timeout_interrupts_a_step(engine, gate):
    def hang() -> None:
        gate.wait()

    assert engine.run(Workflow("brief", hang, timeout=0.2)).error.type == "WorkflowTimeoutError"


def test_retries_keep_the_key_and_count_attempts(engine):
    seen = []

    @step(retries=2, backoff=0)
    def fail_twice(ctx: Context) -> int:
        seen.append((ctx.attempt, ctx.idempotency_key))
        if ctx.attempt < 3:
            raise ConnectionError
        return ctx.attempt

    run = engine.run(Workflow("flaky", fail_twice))

    assert run.output == 3
    assert seen == [(attempt, seen[0][1]) for attempt in (1, 2, 3)]
    assert list_record_kinds(engine, run).count("retry") == 2


def test_retry_starts_after_the_cleanup_of_a_cancelled_attempt(engine, started):
    events = []

    @step(retries=1, backoff=0)
    async def block_first_attempt(ctx: Context) -> int:
        events.append("started")
        try:
            if ctx.attempt == 1:
                started.set()
                await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            events.append("ended")
        return ctx.attempt

    assert engine.run(Workflow("slow", block_first_attempt)).output == 2
    assert events == ["started", "ended"] * 2


@pytest.mark.parametrize(
    ("options", "error", "attempt_count"),
    [
        ({}, ConnectionError, 1),
        ({"retries": 2}, ConnectionError, 3),
        ({"retry_on": OSError}, ConnectionError, 4),
        ({"retries": 2, "retry_on": [OSError, KeyError]}, ValueError, 1),
        ({}, SystemExit, 1),
    ],
)
def test_retry_applies_only_to_declared_errors(local_engine, options, error, attempt_count):
    calls = []

    @step(backoff=0, **options)
    def raise_error() -> None:
        calls.append(1)
        raise error

    run = local_engine.run(Workflow("failing", raise_error))

    assert (run.error.type, len(calls)) == (error.__name__, attempt_count)


def test_backoff_doubles_with_jitter(local_engine, monkeypatch):
    pauses = []
    monkeypatch.setattr(worker, "delay_retry", lambda lane, seconds: pauses.append(seconds))

    @step(retries=4, backoff=0.5)
    def raise_error() -> None:
        raise ConnectionError

    local_engine.run(Workflow("failing", raise_error))

    shares = [pause / max_delay for pause, max_delay in zip(pauses, (0.5, 1, 2, 4), strict=True)]
    assert all(0.5 <= share <= 1 for share in shares)
    assert len(set(shares)) == 4


@pytest.mark.parametrize(
    ("signal", "status", "output", "charges"),
    [
        (Signal("supply", data={"value": 7}), "completed", 7, 1),
        (Signal("retry"), "completed", 2, 2),
        (Signal("fail"), "failed", None, 1),
    ],
    ids=["supply", "retry", "fail"],
)
def test_once_step_that_times_out_escalates(engine, gate, started, signal, status, output, charges):
    calls = []

    @step(once=True, retries=3, backoff=0)
    def charge(ctx: Context) -> int:
        calls.append(ctx.idempotency_key)
        if len(calls) == 1:
            started.set()
            gate.wait()
        return len(calls)

    run = engine.run(Workflow("charging", charge))
    assert (run.status, run.error.type) == ("needs_human", "StepInterruptedError")
    assert (engine.resume(run.id).status, len(calls)) == ("needs_human", 1)
    gate.set()
    assert attempts.wait_until_ended(Lane.load(engine.store, run.id), calls[0], 60)

    [task] = engine.tasks(run_id=run.id)
    run = engine.answer(task.id, signal)
    assert (run.status, run.output, len(calls)) == (status, output, charges)
