"""`Sensitive` holds under any serializer, and in untyped data that a later step reads as a model."""

from typing import Annotated, Any

import pytest
from pydantic import (
    BaseModel,
    PlainSerializer,
    PlainValidator,
    SerializeAsAny,
    field_serializer,
    model_serializer,
    model_validator,
)

from handrail import Chain, Gathered, Sensitive, Swarm, Workflow, step

IBAN = "GB29NWBK60161331926819"


class Payee(BaseModel):
    name: str = "Acme"
    iban: Sensitive[str]


class WithFieldSerializer(Payee):
    @field_serializer("iban", when_used="json")
    def format_iban(self, iban):
        return iban.upper()


class WithWrapSerializer(Payee):
    @field_serializer("*", mode="wrap")
    def strip_text(self, value, handler):
        return handler(value).strip()


class WithRenamingSerializer(Payee):
    @model_serializer
    def rename_iban(self):
        return {"name": self.name, "account": self.iban}

    @model_validator(mode="before")
    @classmethod
    def read_account(cls, raw_value):
        return {"iban": raw_value.get("account"), **raw_value}


class WithPlainFunctions(Payee):
    iban: Annotated[Sensitive[str], PlainValidator(str), PlainSerializer(str)]


class WithSerializeAsAny(Payee):
    iban: SerializeAsAny[Sensitive[str]]


def assert_masked(engine, run):
    assert run.status == "completed", run.error
    payloads = [record.payload for record in engine.journal(run.id) if IBAN.encode() in record.payload]
    assert payloads
    assert [
        data for data in payloads if IBAN.encode() in data.replace(b'{"$private":"%b"}' % IBAN.encode(), b"")
    ] == []


@pytest.mark.parametrize(
    "model",
    [WithFieldSerializer, WithWrapSerializer, WithRenamingSerializer, WithPlainFunctions, WithSerializeAsAny],
)
def test_sensitive_survives_a_serializer(local_engine, model):
    payee = model(iban=IBAN)
    dumped = Annotated[model, PlainSerializer(lambda payee: payee.model_dump())]
    for annotation in (model, dumped, Any, SerializeAsAny[BaseModel]):
        load = step(lambda: [payee], name="load", output=list[annotation])

        run = local_engine.run(Workflow("payees", load))

        assert_masked(local_engine, run)
        assert run.output == [payee]
        assert run.as_json()["output"][0]["name"] == "Acme"


def load_payee(_: Any) -> dict:
    return {"iban": IBAN}


def load_payees(_: Any) -> list[dict]:
    return [{"iban": IBAN}]


def list_numbers(_: Any) -> list[int]:
    return [1]


def count_payee(payee: Payee) -> int:
    return 1


def count_payees(gathered: Gathered[Payee]) -> int:
    return len(gathered.results)


def add_counts(gathered: Gathered[int]) -> int:
    return sum(gathered.results)


FLOWS = {
    "chain": Chain(load_payee, count_payee),
    "into": Chain(load_payee, step(list_numbers).into("numbers"), count_payee),
    "tasks": Swarm(load_payees, count_payee, add_counts),
    "results": Swarm(list_numbers, load_payee, count_payees),
}


@pytest.mark.parametrize("flow", FLOWS)
def test_untyped_output_is_masked_for_a_later_model(local_engine, flow):
    assert_masked(local_engine, local_engine.run(Workflow("payees", FLOWS[flow])))


def test_untyped_input_is_masked_for_a_later_model(engine):
    assert_masked(engine, engine.run(Workflow("payees", count_payee, input=dict), {"iban": IBAN}))
