import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from handrail import Actor, Agent, Approval, Chain, Context, Gathered, Pass, Swarm, Workflow, step
from handrail.errors import ConflictError, DefinitionError
from handrail.runtime.plan import Signal
from handrail.testing import skip_time
from handrail.testing.aws_lambda import Killed
from handrail.testing.models import ScriptedModel, tool_call

CLERK = Actor("clerk", ("clerk",))


class Bookings:
    """Steps that book a thing, and a log of what was undone."""

    def __init__(self):
        self.undone, self.keys, self.broken = [], [], set()

    def book(self, thing, before=lambda: None):
        def book(trip: str) -> str:
            before()
            return f"{trip}/{thing}"

        def unbook(booking: str, ctx: Context) -> None:
            if thing in self.broken:
                raise ConnectionError(f"{thing} is down")
            self.undone.append(booking)
            self.keys.append(ctx.idempotency_key)

        return step(book, name=thing, compensate=unbook)


def pay(trip: str) -> str:
    raise ValueError("declined")


def split(trip: str) -> list[str]:
    return ["x", "y"]


def merge(gathered: Gathered[str]) -> str:
    return "both"


@pytest.fixture
def log():
    return Bookings()


def test_failed_run_is_compensated_in_reverse_and_cannot_resume(engine, log):
    workflow = Workflow("trip", Chain(log.book("flight"), log.book("hotel"), pay, log.book("car")))
    run = engine.run(workflow, "t", run_id="r")
    assert (run.status, run.error.step, run.error.message) == ("failed", "pay", "declined")
    assert log.undone == ["t/flight/hotel", "t/flight"]
    journalled = [r.node for r in engine.journal("r") if r.kind == "step"]
    assert journalled[-2:] == ["!undo/hotel", "!undo/flight"]
    with pytest.raises(ConflictError, match="were undone"):
        engine.resume("r")
    with pytest.raises(ConflictError, match="were undone"):
        engine.fork("r", "pay")
    assert engine.run(workflow, "t", run_id="r").status == "failed"
    assert len(log.undone) == 2


def test_failed_run_without_compensation_can_resume(engine, log):
    faults = [OSError("not yet")]

    def raise_queued_fault(trip: str) -> str:
        if faults:
            raise faults.pop()
        return trip

    assert (
        engine.run(Workflow("trip", Chain(raise_queued_fault, log.book("flight"))), "t", run_id="r").step
        == "raise_queued_fault"
    )
    assert engine.resume("r").output == "t/flight"
    assert not log.undone


def test_caught_failure_compensates_nothing(local_engine, log):
    flow = Chain(log.book("flight"), pay).on_error(ValueError, Pass)
    assert local_engine.run(Workflow("trip", flow), "t").output == "t"
    assert not log.undone


def test_cancelled_run_is_compensated(engine, log):
    engine.run(Workflow("trip", Chain(log.book("flight"), Approval("ok", roles=["clerk"]))), "t", run_id="r")
    assert engine.cancel("r").status == "cancelled"
    assert engine.cancel("r").status == "cancelled"
    assert log.undone == ["t/flight"]
    assert not engine.tasks()


def test_child_lane_steps_are_compensated_in_order(engine, log):
    branches = Swarm(split, Chain(log.book("a"), log.book("b")), merge)
    run = engine.run(Workflow("trip", Chain(log.book("first"), branches, log.book("last"), pay)), "t")
    assert run.status == "failed"
    assert (log.undone[0], log.undone[-1]) == ("both/last", "t/first")
    for key in "xy":
        assert [booking for booking in log.undone if booking[0] == key] == [f"{key}/a/b", f"{key}/a"]
    assert len(set(log.keys)) == 6


def test_cancel_compensates_waiting_branches(engine, log):
    branches = Swarm(split, Chain(log.book("a"), Approval("ok", roles=["clerk"])), merge)
    assert engine.run(Workflow("trip", branches), "t", run_id="r").status == "waiting"
    assert engine.cancel("r").status == "cancelled"
    assert sorted(log.undone) == ["x/a", "y/a"]


@pytest.mark.parametrize("in_a_branch", [False, True])
def test_cancel_compensates_an_in_flight_step(engine, log, in_a_branch):
    started = threading.Semaphore(0)

    def split_into_one(trip: str) -> list[str]:
        return [trip]

    def wait_until_cancelled():
        started.release()
        while not any(record.kind == "cancelled" for record in engine.store.read("r", "")):
            threading.Event().wait(0.01)
        threading.Event().wait(0.4)

    slow = log.book("slow", wait_until_cancelled)
    workflow = Workflow("trip", Swarm(split_into_one, slow, merge) if in_a_branch else slow)
    with ThreadPoolExecutor() as pool:
        pool.submit(engine.run, workflow, "t", run_id="r")
        assert started.acquire(timeout=30)
        assert engine.cancel("r").status == "cancelled"
    assert log.undone == ["t/slow"]


@pytest.mark.parametrize(
    ("choice", "undone"),
    [("retry", ["t/flight/hotel", "t/flight"]), ("supply", ["t/flight"]), ("fail", ["t/flight"])],
)
def test_failed_compensation_escalates(engine, log, choice, undone):
    log.broken.add("hotel")
    run = engine.run(Workflow("trip", Chain(log.book("flight"), log.book("hotel"), pay)), "t", run_id="r")
    assert (run.status, run.error.type) == ("needs_human", "CompensationError")
    assert "hotel is down" in run.error.message
    [task] = engine.tasks()
    assert task.data == "t/flight/hotel"
    with pytest.raises(ConflictError, match="being undone"):
        engine.cancel("r")
    log.broken.clear()
    run = engine.answer(task.id, Signal(choice, CLERK, {"value": None}))
    assert (run.status, run.error.message, log.undone) == ("failed", "declined", undone)


def test_compensation_runs_after_the_run_timeout(local_engine, log, expire_timeout):
    started, release = threading.Event(), threading.Event()
    expire_timeout(started)

    def block_until_released(trip: str) -> str:
        started.set()
        release.wait()
        return trip

    run = local_engine.run(Workflow("trip", Chain(log.book("flight"), block_until_released), timeout=50), "t")
    release.set()
    assert (run.error.type, log.undone) == ("WorkflowTimeoutError", ["t/flight"])


CRASHING = """
import os, pathlib
from handrail import Chain, Context, LocalEngine, Workflow, step

def undo(n: int, ctx: Context) -> None:
    print(n, ctx.idempotency_key, flush=True)
    if n == 2 and ctx.attempt == 1:
        os._exit(9)

@step(compensate=undo)
def add(n: int) -> int:
    return n + 1

def fail(n: int) -> int:
    raise ValueError

print(LocalEngine("runs.db").run(Workflow("w", Chain(add, add, add, fail)), 0, run_id="r").status)
"""


def test_compensation_survives_a_crash(tmp_path):
    def run_crashing_process():
        command = [sys.executable, "-c", CRASHING]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()

    before, after = run_crashing_process(), run_crashing_process()
    assert [line[0] for line in before] == ["3", "2"]
    assert after[0] == before[1]
    assert [after[1][0], after[2]] == ["1", "failed"]


def test_compensation_survives_a_killed_function(aws_engine):
    calls = []

    def undo(n: int, ctx: Context) -> None:
        calls.append((n, ctx.idempotency_key))
        if len(calls) == 2:
            skip_time(1000)  # expires the dead function's lease
            raise Killed

    @step(compensate=undo)
    def add(n: int) -> int:
        return n + 1

    def fail(n: int) -> int:
        raise ValueError

    aws_engine.run(Workflow("w", Chain(add, add, add, fail)), 0, run_id="r")
    assert aws_engine.get("r").status == "failed"
    assert [n for n, _ in calls] == [3, 2, 2, 1]
    assert calls[1] == calls[2]


def test_undo_function_must_accept_the_step_output():
    def undo(n: int) -> None: ...

    with pytest.raises(DefinitionError, match='step "undo" needs int, but "pay" returns str'):
        Workflow("trip", step(pay, compensate=undo))


def test_tool_step_is_compensated(engine, log):
    model = ScriptedModel(tool_call("flight", trip="t"), "booked")
    agent = Agent("planner", prompt="Book it.", tools=[log.book("flight")], model=model)
    assert engine.run(Workflow("trip", Chain(agent, pay))).status == "failed"
    assert log.undone == ["t/flight"]


@pytest.mark.parametrize("fanned_out", [False, True])
def test_fork_cannot_rely_on_a_step_that_the_original_may_still_undo(local_engine, log, fanned_out):
    booking = Swarm(split, log.book("flight"), merge) if fanned_out else log.book("flight")
    flow = Chain(booking, Approval("check", roles=["clerk"]))
    local_engine.run(Workflow("trip", flow), "t", run_id="r")
    with pytest.raises(ConflictError, match=r'may still undo ".*flight"'):
        local_engine.fork("r", "check")
    assert local_engine.fork("r", "1").status == "waiting"

    local_engine.approve(local_engine.tasks(run_id="r")[0].id, actor=CLERK)
    assert local_engine.fork("r", "check").status == "waiting"
