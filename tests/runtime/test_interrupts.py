import subprocess
import sys

import pytest
from pydantic import BaseModel

from handrail import Approval, Chain, Context, File, Sensitive, Sleep, Swarm, Workflow, step
from handrail.engines.verification import verify_run
from handrail.errors import ConflictError, InvalidInputError, NotAllowedError, NotFoundError
from handrail.patterns.swarm.models import Gathered
from handrail.testing import skip_time
from tests.support import PROJECT_ROOT
from tests.support.actors import CLERK, MANAGER, MANAGER_2, get_only_task

CALLS = []


@pytest.fixture(autouse=True)
def _no_calls():
    CALLS.clear()


def price(quantity: int) -> int:
    CALLS.append("price")
    return quantity * 10


def add_tax(total: int) -> int:
    CALLS.append("add_tax")
    return total + 1


def book(total: int, ctx: Context) -> list[int]:
    CALLS.append("book")
    return [ctx.input, ctx.output_of(price), total]


def split(count: int) -> list[int]:
    return list(range(count))


def merge(gathered: Gathered[int]) -> int:
    return sum(gathered.results)


GATE = Approval("sign_off", roles=["manager"], when=lambda total: total > 100)
plain = Workflow("plain", Chain(price, add_tax, book))
gated = Workflow("gated", Chain(price, GATE, add_tax, book))


def start_approved_run(engine, **answer):
    run = engine.run(gated, 20, actor=CLERK)
    return engine.approve(get_only_task(engine, run).id, actor=MANAGER, **answer)


def test_pause_stops_at_the_next_step_and_resume_continues(engine):
    def pause_own_run(quantity: int, ctx: Context) -> int:
        engine.pause(ctx.run_id, actor=MANAGER)
        return quantity

    run = engine.run(Workflow("pausing", Chain(pause_own_run, price, add_tax)), 2)
    assert (run.status, run.step, CALLS) == ("paused", "price", [])
    assert engine.resume(run.id, actor=MANAGER_2).output == 21
    assert CALLS == ["price", "add_tax"]


def test_approval_given_during_a_pause_waits_for_the_resume(engine):
    run = engine.run(gated, 20, actor=CLERK)
    engine.pause(run.id)
    assert engine.approve(get_only_task(engine, run).id, actor=MANAGER).status == "paused"
    assert CALLS == ["price"]
    assert engine.resume(run.id).output == [20, 200, 201]


def test_cancel_closes_the_tasks_of_every_branch(engine):
    run = engine.run(Workflow("gates", Swarm(split, Approval("ok", roles=["manager"]), merge)), 2)
    tasks = engine.tasks(run_id=run.id)
    assert len(tasks) == 2

    assert engine.cancel(run.id, reason="withdrawn").status == "cancelled"

    assert engine.tasks() == []
    with pytest.raises(ConflictError, match="the run is cancelled"):
        engine.approve(tasks[0].id, actor=MANAGER)
    with pytest.raises(ConflictError):
        engine.resume(run.id)


def test_sweeper_recovers_from_a_crash_after_an_answer(local_engine):
    run = local_engine.run(gated, 20, actor=CLERK)
    script = f"""
import os
from handrail import LocalEngine
from tests.support.actors import MANAGER
from tests.runtime.test_interrupts import gated
engine = LocalEngine({str(local_engine.store.path)!r}, [gated])
append = engine.store.append
engine.store.append = lambda *arguments: (append(*arguments), os._exit(9))
engine.approve({get_only_task(local_engine, run).id!r}, actor=MANAGER)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=PROJECT_ROOT).returncode == 9
    assert local_engine.get(run.id).interrupted

    skip_time(61)
    local_engine.sweep()

    assert local_engine.get(run.id).output == [20, 200, 201]


def test_fork_reuses_earlier_steps_and_leaves_the_original(engine):
    original = engine.run(plain, 2)
    before = [record.hash for record in engine.journal(original.id)]

    fork = engine.fork(original.id, "add_tax", value=50, new_id="what-if", actor=MANAGER)

    assert (fork.id, fork.output, fork.as_json()["forked_from"]) == ("what-if", [2, 20, 51], original.id)
    assert CALLS == ["price", "add_tax", "book", "add_tax", "book"]
    assert [record.hash for record in engine.journal(original.id)] == before
    assert verify_run(engine.store, fork.id).ok
    with pytest.raises(ConflictError, match="already exists"):
        engine.fork(original.id, "add_tax", new_id="what-if")


def test_fork_of_a_fork_can_go_back_to_the_input(local_engine):
    first = local_engine.fork(local_engine.run(plain, 2).id, "book")
    assert local_engine.fork(first.id, "price", value=3).output == [3, 30, 31]
    assert local_engine.fork(first.id, "2").output == [2, 20, 21]


def test_fork_with_an_edit_requests_approval_again(engine):
    original = start_approved_run(engine, edits=150)
    assert engine.fork(original.id, "add_tax").output == [20, 200, 151]

    fork = engine.fork(original.id, "add_tax", value=9000, actor=MANAGER_2)

    task = get_only_task(engine, fork)
    assert (fork.status, task.data, task.terms["requesters"]) == ("waiting", 9000, ["clerk", "manager-2"])
    assert engine.approve(task.id, actor=MANAGER).output == [20, 200, 9001]


def test_fork_edit_cannot_bypass_a_skipped_approval(local_engine):
    small = local_engine.run(gated, 2)
    assert local_engine.fork(small.id, "add_tax", value=9000).status == "waiting"


def test_fork_edit_that_cannot_reach_the_approval_is_rejected(local_engine):
    with pytest.raises(NotAllowedError, match='Fork from "sign_off/when"'):
        local_engine.fork(start_approved_run(local_engine).id, "book", value=9000)


def test_fork_of_a_rejected_run_requests_approval_again(local_engine):
    run = local_engine.run(gated, 20, actor=CLERK)
    local_engine.reject(get_only_task(local_engine, run).id, actor=MANAGER)
    assert local_engine.fork(run.id, "sign_off", actor=CLERK).status == "waiting"
    with pytest.raises(NotFoundError, match="never reached"):
        local_engine.fork(run.id, "add_tax")


def test_fork_after_a_fan_out_verifies(local_engine):
    run = local_engine.run(Workflow("fanned", Chain(Swarm(split, price, merge), add_tax)), 3)
    fork = local_engine.fork(run.id, "add_tax")
    assert (fork.output, CALLS.count("price"), verify_run(local_engine.store, fork.id).ok) == (31, 3, True)
    with pytest.raises(NotFoundError, match="fork from the fan-out"):
        local_engine.fork(run.id, "price")


def test_fork_with_an_invalid_value_creates_no_run(local_engine):
    run = local_engine.run(plain, 2)
    with pytest.raises(InvalidInputError, match="edited value"):
        local_engine.fork(run.id, "add_tax", value="lots")
    assert len(local_engine.runs()) == 1


class Sale(BaseModel):
    quantity: int
    card: Sensitive[str] = "none"
    receipt: File | None = None


class Counted(BaseModel):
    quantity: int


def validate_sale(sale: Sale) -> Sale:
    return sale


@step
def compute_value(sale: Counted) -> int:
    return sale.quantity * 10


def test_fork_edit_is_validated_against_the_step_input_type(local_engine):
    sales = Workflow("sales", Chain(validate_sale, compute_value.into("total"), Sleep(0)))
    local_engine.run(sales, {"quantity": 1}, run_id="r")
    edit = {"quantity": 2, "card": "4000-1234"}

    inside = local_engine.fork("r", "compute_value", value=edit).output
    assert (inside.quantity, inside.card, inside.total) == (2, "4000-1234", 20)
    assert (
        local_engine.fork("r", "sleep", value={**edit, "total": 5}).as_json()["output"]["card"] == "********"
    )
    with pytest.raises(InvalidInputError, match="total: Field required"):
        local_engine.fork("r", "sleep", value=edit)
    foreign = local_engine.upload("another", b"text", "a.txt")
    with pytest.raises(InvalidInputError, match="was not uploaded for"):
        local_engine.fork("r", "sleep", value={**edit, "total": 5, "receipt": foreign.id})
