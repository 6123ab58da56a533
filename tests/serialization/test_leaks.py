"""Indirect paths by which a secret or private value could leak, or be overwritten by its mask."""

import json
from typing import Annotated

import pytest
from pydantic import BaseModel

from handrail import Actor, Approval, LocalEngine, Pass, Secret, Sensitive, StateMachine, Workflow
from handrail.engines.batch.runner import Batch
from handrail.errors import InvalidInputError, NotAllowedError
from handrail.formats.rows import Row, read_rows
from tests.support.history import dump_displayed_json, dump_stored_bytes

IBAN, KEY = "GB29NWBK60161331926819", "key-of-the-guard-7"
MANAGER = Actor("manager-1", ("manager",))


class Payee(BaseModel):
    iban: Sensitive[str]
    amount: int = 1


def keep(payee: Payee) -> Payee:
    return payee


def raise_with_secrets(payee: Payee, key: Annotated[str, Secret("guard/key")]) -> bool:
    raise ValueError(f"{payee.iban} with {key}")


def test_field_of_a_json_secret_is_not_recorded(local_engine, monkeypatch):
    monkeypatch.setenv("LOGIN", json.dumps({"host": "db-7.example.com", "auth": {"word": "open-sesame-7"}}))

    def select_field(expected: str, login: Annotated[str, Secret("login")]) -> object:
        return json.loads(login)[expected]

    workflow = Workflow("picking", select_field)
    assert local_engine.run(workflow, "auth", run_id="r").error.type == "ContractError"
    assert b"sesame" not in dump_stored_bytes(local_engine, "r")
    assert local_engine.run(workflow, "host").output == "db-7.example.com"


def test_guard_error_is_masked_and_audited(local_engine, tmp_path, monkeypatch):
    monkeypatch.setenv("GUARD_KEY", KEY)
    file = tmp_path / "paying.yaml"
    file.write_text(
        "states: [{name: open, initial: true}, paid]\n"
        "transitions: [{source: open, target: paid, event: pay, guard: raise_with_secrets()}]"
    )
    machine = StateMachine.load(file, data=Payee, guards=[raise_with_secrets], guard_timeout=5)
    local_engine.run(Workflow("paying", machine), {"iban": IBAN}, run_id="r")
    with pytest.raises(NotAllowedError, match=r"ValueError: \*{8} with \*{8}$"):
        local_engine.send("r", "pay")
    assert list(local_engine.journal("r"))[-1].info["cause"] == "guard_error"


def test_rejected_edits_and_reasons_are_masked(local_engine, monkeypatch):
    def report_closed_account(payee: Payee) -> list[str]:
        return [f"{payee.iban} is closed"]

    monkeypatch.setenv("GUARD_KEY", KEY)
    for validate in (raise_with_secrets, report_closed_account):
        workflow = Workflow("paying", Approval("ok", roles=["manager"], validate=validate), input=Payee)
        run = local_engine.run(workflow, {"iban": IBAN})
        [task] = local_engine.tasks()
        with pytest.raises(InvalidInputError, match=r"refused: \*{8} ") as refusal:
            local_engine.approve(task.id, edits={"amount": 2}, actor=MANAGER)
        assert not any(text in f"{refusal.value} {refusal.value.details}" for text in (IBAN, KEY))
        local_engine.reject(task.id, f"{IBAN} is wrong", actor=MANAGER)
        assert IBAN not in dump_displayed_json(local_engine, run.id)


def test_private_value_is_masked_as_a_key(local_engine):
    def index_by_iban(payee: Payee) -> dict[str, int]:
        return {payee.iban: payee.amount}

    run = local_engine.run(Workflow("totals", index_by_iban), {"iban": IBAN})
    assert (run.output, run.as_json()["output"]) == ({IBAN: 1}, {"********": 1})


def test_fork_of_a_masked_value_keeps_the_private_value(local_engine):
    run = local_engine.run(Workflow("keeping", keep), {"iban": IBAN})
    edited = {**run.as_json()["output"], "amount": 2}
    assert local_engine.fork(run.id, "keep", value=edited).output == Payee(iban=IBAN, amount=2)
    with pytest.raises(InvalidInputError, match="cannot hold masked"):
        local_engine.fork(run.id, "keep", value={"iban": "******** (old)"})


def test_row_id_cannot_be_derived_without_the_store(tmp_path):
    def get_row_id(store):
        with LocalEngine(tmp_path / store) as engine:
            [result] = Batch(engine, Workflow("keeping", keep), "payees", 1).run([Row(2, {"iban": IBAN})])
            return result.run.id

    assert get_row_id("one.db") == get_row_id("one.db") != get_row_id("another.db")


def test_row_error_masks_a_private_cell(local_engine, tmp_path):
    class Card(BaseModel):
        pin: Sensitive[int]

    file = tmp_path / "cards.csv"
    file.write_text("pin\n12x456\n")
    [result] = Batch(local_engine, Workflow("cards", Pass, input=Card), "cards", 1).run(read_rows(file, Card))
    assert str(result.refusal).endswith("A2 (pin): ******** is not a number")


def test_cancel_reason_is_masked(local_engine):
    local_engine.run(
        Workflow("gated", Approval("ok", roles=["manager"]), input=Payee), {"iban": IBAN}, run_id="r"
    )
    local_engine.cancel("r", reason=f"{IBAN} is closed")
    assert "******** is closed" in dump_displayed_json(local_engine, "r")
