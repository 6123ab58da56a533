from threading import Event

import pytest

from handrail import Chain, Router, Workflow, step
from handrail.errors import ConflictError, InvalidInputError, NeedsHumanError
from tests.support.actors import MANAGER, get_only_task


def start_escalated_run(engine):
    calls = []

    def look_up(code: str) -> int:
        calls.append(code)
        if len(calls) < 3:
            raise NeedsHumanError("two customers have this code", candidates=[1, 2])
        return 7

    def compute_double(number: int) -> int:
        return number * 2

    run = engine.run(Workflow("unsure", Chain(look_up, compute_double)), "K-1")
    assert run.status == "needs_human"
    return run, get_only_task(engine, run)


def test_escalation_accepts_a_supplied_value(engine):
    _, task = start_escalated_run(engine)
    assert (task.why, task.data) == ("two customers have this code", "K-1")
    assert task.evidence["details"] == {"candidates": [1, 2]}
    assert engine.task_form(task.id) == {
        "answers": ["supply", "retry", "fail"],
        "schema": {"type": "integer"},
    }

    with pytest.raises(InvalidInputError, match="not a valid int"):
        engine.supply(task.id, "many", actor=MANAGER)
    with pytest.raises(InvalidInputError, match="choose supply or retry or fail"):
        engine.approve(task.id, actor=MANAGER)

    assert engine.supply(task.id, 2, actor=MANAGER).output == 4


def test_escalation_creates_a_new_task_after_a_failed_retry(engine):
    run, first = start_escalated_run(engine)
    assert engine.retry(first.id, actor=MANAGER).status == "needs_human"
    with pytest.raises(ConflictError, match="closed"):
        engine.retry(first.id, actor=MANAGER)
    assert engine.retry(get_only_task(engine, run).id, actor=MANAGER).output == 14


def test_escalation_can_fail_the_run(engine):
    run, task = start_escalated_run(engine)
    failed = engine.fail(task.id, "no such customer", actor=MANAGER)
    assert (failed.status, failed.error.details["reason"]) == ("failed", "no such customer")
    assert engine.tasks(run_id=run.id) == []


def test_escalation_routes_an_unroutable_input(engine, tmp_path):
    (tmp_path / "routes.yaml").write_text(
        "rules:\n- {id: big, conditions: [{field: value, operator: gt, value: 9}], action: big}\n"
        "- {id: rest, action: small}"
    )

    def list_keys(order: dict) -> list[str]:
        return list(order)

    def count_keys(order: dict) -> int:
        return len(order)

    router = Router(tmp_path / "routes.yaml", routes={"big": list_keys, "small": count_keys})
    task = get_only_task(engine, engine.run(Workflow("routed", router), {"value": "plenty"}))
    assert task.evidence["type"] == "UnroutableContextError"
    with pytest.raises(InvalidInputError):
        engine.supply(task.id, "medium", actor=MANAGER)
    assert engine.supply(task.id, "big", actor=MANAGER).output == ["value"]


def test_escalation_resolves_an_interrupted_once_step(local_engine):
    release = Event()

    @step(once=True, timeout=0.05)
    def charge(amount: int) -> str:
        release.wait(60)
        return "late"

    task = get_only_task(local_engine, local_engine.run(Workflow("charging", charge), 5))
    release.set()
    assert task.evidence["type"] == "StepInterruptedError"
    assert local_engine.supply(task.id, "charged by hand", actor=MANAGER).output == "charged by hand"
