"""Each reveal of private fields is a record in the run's audit trail."""

import pytest
from pydantic import BaseModel

from handrail import Actor, Approval, Pass, Sensitive, Workflow
from handrail.engines import audit
from handrail.engines.replay import replay
from handrail.engines.timeline import build_timeline
from handrail.engines.verification import verify_run
from handrail.errors import StoreError
from tests.support.cli import invoke

IBAN = "GB29NWBK60161331926819"
AUDITOR = Actor("auditor-1")


class Payee(BaseModel):
    iban: Sensitive[str]


payees = Workflow("payees", Pass, input=Payee)
approvals = Workflow("approvals", Approval("ok", roles=["manager"]), input=Payee)


def list_reveals(engine):
    rows = audit.export(engine.store, "r")
    return [(row["actor"], row["details"]["subject"]) for row in rows if row["kind"] == "revealed"]


def test_reveal_of_a_run_is_recorded_and_keeps_the_final_hash(engine):
    run = engine.run(payees, {"iban": IBAN}, run_id="r")
    assert run.as_json()["output"] != run.output.model_dump()
    assert list_reveals(engine) == []

    assert run.as_json(reveal=True, actor=AUDITOR)["output"] == {"iban": IBAN}
    run.as_json(reveal=True)

    assert list_reveals(engine) == [("auditor-1", "run"), (engine.caller().id, "run")]
    assert verify_run(engine.store, "r", [run.final_hash]).ok


def test_reveal_of_tasks_journal_and_export_is_recorded(engine):
    engine.run(approvals, {"iban": IBAN}, run_id="r")
    caller = engine.caller().id

    [task] = engine.tasks(reveal=True)
    engine.task(task.id, reveal=True, actor=AUDITOR)
    build_timeline(engine, "r", data=True, reveal=True)
    *_, last_row = audit.export(engine.store, "r", data=True, actor=AUDITOR)

    assert list_reveals(engine) == [
        (caller, "task"),
        ("auditor-1", "task"),
        (caller, "journal"),
        ("auditor-1", "export"),
    ]
    assert last_row["details"]["subject"] == "export"


def test_reveal_by_a_replay_is_recorded(local_engine):
    def keep_payee(payee: Payee) -> Payee:
        return payee

    local_engine.run(Workflow("keeping", keep_payee), {"iban": IBAN}, run_id="r")

    replay(local_engine, "r", "keep_payee")
    replay(local_engine, "r", "keep_payee", reveal=True)

    assert [subject for _, subject in list_reveals(local_engine)] == ["replay"]


def test_reveal_fails_if_it_cannot_be_recorded(local_engine, monkeypatch):
    def reject_write(*arguments):
        raise StoreError("the disk is full")

    local_engine.run(approvals, {"iban": IBAN})
    monkeypatch.setattr(local_engine.store, "append", reject_write)

    with pytest.raises(StoreError):
        local_engine.tasks(reveal=True)


@pytest.mark.parametrize(
    "command", ["show r --full --reveal", "tasks --reveal", "audit export r --with-data"]
)
def test_reveal_by_a_command_is_recorded_once(local_engine, command):
    local_engine.run(approvals, {"iban": IBAN}, run_id="r")

    result = invoke(
        *command.split(),
        "--json",
        "--as",
        "auditor-1",
        "--role",
        "manager",
        "--store",
        local_engine.store.path,
    )

    assert IBAN in result.out
    assert [actor for actor, _ in list_reveals(local_engine)] == ["auditor-1"]
