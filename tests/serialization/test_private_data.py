from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator, model_validator

from handrail import (
    Actor,
    Agent,
    Approval,
    Chain,
    FixRequest,
    Gathered,
    Loop,
    Sensitive,
    Swarm,
    Violation,
    WaitFor,
    Workflow,
    step,
)
from handrail.errors import HandrailError, InvalidInputError
from handrail.serialization import codec
from handrail.serialization.contracts import get_contract
from handrail.serialization.markers import SensitiveValue
from handrail.testing.models import ScriptedModel, tool_call
from tests.support.history import dump_displayed_json

IBAN, MASK = "DE89370400440532013000", "********"


class Payee(BaseModel):
    name: str
    iban: Sensitive[str]
    age: Sensitive[int] = 47


class Address(BaseModel):
    street: str


@dataclass
class Card:
    number: Sensitive[str]


class Shapes(BaseModel):
    home: Sensitive[Address]
    office: Address
    born: Sensitive[date] | None
    salary: Sensitive[Decimal] = Field(gt=0)
    phones: list[Sensitive[str]]
    either: int | Sensitive[str]
    card: Card
    anything: Any


PAYEE = {"name": "payee one", "iban": IBAN}


def assert_hidden(engine, *texts):
    masked, revealed = dump_displayed_json(engine, "r"), dump_displayed_json(engine, "r", reveal=True)
    for text in texts:
        assert text not in masked
        assert text in revealed


def test_steps_get_the_private_value_and_readers_a_mask(engine):
    def copy_last_digits(payee: Payee) -> Payee:
        return payee.model_copy(update={"name": payee.iban[-3:]})

    workflow = Workflow("pay", Chain(copy_last_digits, Approval("ok", roles=["clerk"])))
    engine.run(workflow, PAYEE, run_id="r")
    [task] = engine.tasks()
    assert task.data == {"name": "000", "iban": MASK, "age": MASK}
    assert_hidden(engine, IBAN)


def test_masking_round_trips_every_field_shape():
    value = Shapes(
        home={"street": "Home Road"},
        office={"street": "Work Road"},
        born=date(1980, 2, 3),
        salary="51000.50",
        phones=["555-0100"],
        either="tax-77",
        card=Card("4111"),
        anything=Payee(**PAYEE),
    )
    contract = get_contract(Shapes)
    payload = contract.serialize(value)
    assert codec.to_masked_json(payload.data) == {
        "home": MASK,
        "office": {"street": "Work Road"},
        "born": MASK,
        "salary": MASK,
        "phones": [MASK],
        "either": MASK,
        "card": {"number": MASK},
        "anything": {"name": "payee one", "iban": MASK, "age": MASK},
    }
    assert contract.validate(payload.decode(), strict=False).model_dump() == value.model_dump()
    assert Shapes.model_validate_json(value.model_dump_json()).born == value.born
    assert Payee.model_json_schema()["properties"]["iban"]["type"] == "string"


def test_copy_stays_masked_through_untyped_steps_and_branches(engine):
    def split(payee: Payee) -> list[str]:
        return [f"pay {payee.iban} now"]

    def append_suffix(line: str) -> dict:
        return {"line": line + "!"}

    def merge(gathered: Gathered[dict]) -> Any:
        return gathered.results[0]

    run = engine.run(Workflow("copied", Swarm(split, append_suffix, merge)), PAYEE, run_id="r")
    assert run.output == {"line": f"pay {IBAN} now!"}
    assert run.as_json()["output"] == {"line": f"pay {MASK} now!"}
    assert_hidden(engine, IBAN)


def test_errors_and_retries_mask_what_they_quote(engine):
    @step(retries=1, backoff=0)
    def pay(payee: Payee) -> None:
        raise HandrailError(f"{payee.iban} is closed at age {payee.age}", account=payee.iban, payee=payee)

    error = engine.run(Workflow("failing", pay), PAYEE, run_id="r").error
    assert error.message == f"{MASK} is closed at age {MASK}"
    assert error.details["account"] == error.details["payee"]["iban"] == MASK
    assert_hidden(engine, IBAN)


def test_pydantic_error_inside_a_step_shows_no_part_of_its_input(local_engine):
    def convert(payee: Payee) -> Address:
        return Address(iban=payee.iban, padding="x" * 80)

    error = local_engine.run(Workflow("converting", convert), PAYEE).error
    assert error.message == "not a valid Address: street: Field required"


def test_violations_and_fix_requests_are_masked(engine):
    def check(payee: Payee) -> list[Violation]:
        return [
            Violation(error_code="closed", field_path="$.iban", actual=payee.iban),
            Violation(error_code="young", field_path="$.age", expected=65, actual=payee.age),
        ]

    def replace_iban(request: FixRequest[Payee]) -> Payee:
        assert request.violations[0].actual == request.current.iban
        return request.current.model_copy(update={"iban": "GB29NWBK60161331926819"})

    run = engine.run(
        Workflow("fixing", Loop(check, replace_iban, 1, on_exhausted="human")), PAYEE, run_id="r"
    )
    assert [violation["actual"] for violation in run.error.details["violations"]] == [MASK, MASK]
    assert_hidden(engine, IBAN, "GB29NWBK60161331926819")


def test_model_extraction_is_masked_in_checkpoints(engine):
    class Letter(BaseModel):
        text: str

    read = Agent("read", prompt="{text}", input=Letter, output=Payee, model=ScriptedModel(PAYEE))
    run = engine.run(Workflow("reading", read), {"text": "see my last letter"}, run_id="r")
    assert run.as_json()["output"]["name"] == "payee one"
    assert_hidden(engine, IBAN)


def test_input_validation_errors_are_masked(local_engine):
    class Checked(Payee):
        @field_validator("iban", "name")
        @classmethod
        def short(cls, text):
            assert len(text) < 23, f"{text} is too long"
            return text

        @model_validator(mode="after")
        def known(self):
            raise ValueError(f"{self.name} does not own {self.iban}")

    def pay(payee: Checked) -> None: ...

    def get_rejection_message(**fields):
        with pytest.raises(InvalidInputError) as refused:
            local_engine.run(Workflow("checked", pay), {**PAYEE, **fields})
        assert IBAN not in f"{refused.value} {refused.value.details}"
        return str(refused.value)

    assert f"{MASK} is too long" in get_rejection_message(iban=IBAN + "9")
    assert f"{'n' * 30} is too long" in get_rejection_message(name="n" * 30)
    assert f"payee one does not own {MASK}" in get_rejection_message()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab$ ", min_size=4, max_size=6), min_size=1, max_size=50), st.text("ab$ c"))
def test_masking_hides_all_copies_and_changes_no_value(private, text):
    data = codec.encode([[SensitiveValue(part) for part in private], text, {1: (text,)}])
    assert codec.decode(data) == [private, text, {1: (text,)}]
    assert not any(part in codec.to_masked_json(data)[1] for part in private)


def test_answers_and_events_are_masked(engine):
    other, clerk = "GB29NWBK60161331926819", Actor("clerk", ("clerk",))
    flow = Chain(WaitFor("first"), WaitFor("details", payload=Payee), Approval("ok", roles=["clerk"]))
    engine.run(Workflow("collecting", flow), run_id="r")
    engine.send("r", "details", PAYEE)  # before the run waits for it
    engine.send("r", "first")
    assert engine.approve(engine.tasks()[0].id, edits={"iban": other}, actor=clerk).output.iban == other
    assert_hidden(engine, IBAN, other)


def test_tool_result_stays_masked_in_later_turns(engine):
    def look_up(name: str) -> Payee:
        """Find a payee."""
        return Payee(**PAYEE)

    def check(text: str) -> str:
        """Check a text."""
        return f"{text} is fine"

    model = ScriptedModel(tool_call("look_up", name="x"), tool_call("check", text=IBAN), f"It is {IBAN}.")
    agent = Agent("clerk", prompt="Find the account.", tools=[look_up, check], model=model)
    assert engine.run(Workflow("tools", agent), run_id="r").output == f"It is {IBAN}."
    assert_hidden(engine, IBAN)


def test_whole_result_can_be_sensitive(local_engine):
    def pin() -> Sensitive[int]:
        return 7

    run = local_engine.run(Workflow("pin", pin))
    assert (run.output, run.as_json()["output"]) == (7, MASK)
