"""Verbatim copies of private values in events, answers, keys and errors."""

import json
from datetime import UTC, date, datetime, timedelta
from enum import Enum
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Secret, SecretStr, create_model

from handrail import Actor, Approval, Chain, Gathered, Sensitive, Swarm, WaitFor, Workflow, step
from handrail.errors import InvalidInputError
from tests.support.history import dump_displayed_json

IBAN = "GB29NWBK60161331926819"


class Payee(BaseModel):
    iban: Sensitive[str]


class Address(BaseModel):
    street: str


class Ledger(BaseModel):
    balances: Sensitive[dict[str, int]]
    address: Sensitive[Address] = Address(street="1 Elm Row")


def load_payee(number: int) -> Payee:
    return Payee(iban=IBAN)


def open_ticket(payee: Payee) -> str:
    return "ticket"


def test_event_payload_is_masked_where_it_repeats_an_earlier_output(engine):
    workflow = Workflow("events", Chain(load_payee, open_ticket, WaitFor("confirmed", payload=dict)))
    engine.run(workflow, 1, run_id="r")

    run = engine.send("r", "confirmed", {"note": f"paid to {IBAN}"})

    assert run.output == {"note": f"paid to {IBAN}"}
    assert run.as_json()["output"] == {"note": "paid to ********"}
    assert IBAN not in dump_displayed_json(engine, "r")


def test_event_payload_is_masked_where_it_repeats_a_value_of_a_branch(local_engine):
    def split(count: int) -> list[int]:
        return list(range(count))

    def merge(gathered: Gathered[dict]) -> list[dict]:
        return gathered.results

    branch = Chain(load_payee, open_ticket, WaitFor("confirmed", payload=dict))
    local_engine.run(Workflow("events", Swarm(split, branch, merge)), 1, run_id="r")

    assert local_engine.send("r", "confirmed", {"iban": IBAN}).output == [{"iban": IBAN}]
    assert IBAN not in dump_displayed_json(local_engine, "r")


@pytest.mark.parametrize("operation", ["approve", "cancel"])
def test_comment_is_masked_where_it_repeats_an_earlier_output(engine, operation):
    workflow = Workflow("tickets", Chain(load_payee, open_ticket, Approval("ok", roles=["manager"])))
    engine.run(workflow, 1, run_id="r")

    if operation == "approve":
        engine.approve(engine.tasks()[0].id, comment=f"checked {IBAN}", actor=Actor("m-1", ("manager",)))
    else:
        engine.cancel("r", reason=f"checked {IBAN}")

    assert "checked ********" in dump_displayed_json(engine, "r")
    assert IBAN not in dump_displayed_json(engine, "r")


def test_fork_input_is_masked_where_it_repeats_a_private_value(local_engine):
    def close_ticket(ticket: str) -> str:
        return ticket

    local_engine.run(Workflow("tickets", Chain(load_payee, open_ticket, close_ticket)), 1, run_id="r")

    fork = local_engine.fork("r", "close_ticket", value=f"for {IBAN}")

    assert (fork.output, fork.as_json()["output"]) == (f"for {IBAN}", "for ********")


@pytest.mark.parametrize("key", [IBAN, "alice"])
def test_key_of_a_private_dict_is_masked_in_an_error(engine, key):
    def check_ledger(ledger: Ledger) -> str:
        raise ValueError(f"{next(iter(ledger.balances))} has no street")

    run = engine.run(Workflow("ledger", check_ledger), {"balances": {key: -5}})

    assert run.error.message == "******** has no street"
    assert key not in dump_displayed_json(engine, run.id)


def test_key_of_a_private_dict_is_masked_in_a_validation_error(local_engine):
    def keep_ledger(ledger: Ledger) -> Ledger:
        return ledger

    with pytest.raises(InvalidInputError, match=r"balances\.\*{8}: .*address\.street: ") as refusal:
        local_engine.run(Workflow("ledger", keep_ledger), {"balances": {IBAN: "x"}, "address": {}})

    assert IBAN not in f"{refusal.value} {refusal.value.details}"


@pytest.mark.parametrize(("iban", "template"), [(IBAN, "account {}"), ("alice", "{}"), ("alice", "user_{}")])
def test_key_that_contains_a_private_value_is_masked(local_engine, iban, template):
    def count_payments(payee: Payee) -> dict[str, int]:
        return {template.format(payee.iban): 1, "total": 1}

    run = local_engine.run(Workflow("counts", count_payments), {"iban": iban})

    assert run.output == {template.format(iban): 1, "total": 1}
    assert run.as_json()["output"] == {template.format("********"): 1, "total": 1}


@pytest.mark.parametrize("secret_type", [SecretStr, Secret[str]])
def test_event_payload_is_masked_where_it_repeats_a_secret_type(engine, secret_type):
    account = create_model("Account", iban=secret_type)
    engine.run(
        Workflow("events", WaitFor("confirmed", payload=dict), input=account), {"iban": IBAN}, run_id="r"
    )

    run = engine.send("r", "confirmed", {"note": f"paid to {IBAN}"})

    assert run.as_json()["output"] == {"note": "paid to ********"}


def test_dict_is_masked_where_a_later_step_reads_a_secret_type(engine):
    load = step(lambda _: {"iban": IBAN}, name="load", input=int, output=dict)
    account = create_model("Account", iban=SecretStr)
    read = step(lambda value: len(value.iban.get_secret_value()), name="read", input=account, output=int)

    assert engine.run(Workflow("accounts", Chain(load, read)), 1, run_id="r").output == len(IBAN)
    assert IBAN not in dump_displayed_json(engine, "r")


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_copy_is_masked_in_json_text(engine, ensure_ascii):
    def build_request(payee: Payee) -> str:
        return json.dumps({"to": payee.iban}, ensure_ascii=ensure_ascii)

    run = engine.run(Workflow("requests", build_request), {"iban": 'Müller "GB29"'})

    assert run.as_json()["output"] == '{"to": "********"}'


@pytest.mark.parametrize("row_count", [1, 2000])
@pytest.mark.parametrize(
    "value",
    [
        b"secret key\n",
        date(1947, 3, 9),
        datetime(1947, 3, 9, 1, 2, tzinfo=UTC),
        datetime(1947, 3, 9, 1, 2, tzinfo=ZoneInfo("Europe/Oslo")),
        timedelta(days=9876, seconds=5),
    ],
    ids=repr,
)
def test_copy_of_a_tagged_scalar_is_masked(local_engine, value, row_count):
    record_type = create_model("Record", field=Sensitive[type(value)])
    copies_type = create_model("Copies", rows=list[type(value)], texts=list[str])

    def copy_field(record):
        return copies_type(rows=[record.field] * row_count, texts=[record.model_dump_json(), repr(record)])

    workflow = Workflow("copies", step(copy_field, input=record_type, output=copies_type))
    run = local_engine.run(workflow, {"field": value})

    shown = run.as_json()["output"]
    assert (run.output.rows[-1], set(shown["rows"])) == (value, {"********"})
    assert shown["texts"][0] == '{"field":"********"}'
    assert shown["texts"][1] in ("Record(field=********)", "Record(field=b'********')")


class Diagnosis(Enum):
    ASTHMA = 1
    DIABETES = 2


class Patient(BaseModel):
    diagnoses: Sensitive[list[Diagnosis]]
    screened_for: Diagnosis


def test_name_of_a_private_enum_member_is_masked(local_engine):
    def describe(patient: Patient) -> str:
        return f"has {patient.diagnoses[0]}, screened for {patient.screened_for}"

    run = local_engine.run(Workflow("patients", describe), {"diagnoses": [1], "screened_for": 2})

    assert run.as_json()["output"] == "has ********, screened for Diagnosis.DIABETES"
