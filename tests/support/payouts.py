"""A value with unions, maps and sensitive fields, for approvers to edit."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import BaseModel, ConfigDict, Field, computed_field

from handrail import Sensitive


class Card(BaseModel):
    model_config = ConfigDict(extra="forbid")
    method: Literal["card"] = "card"
    number: str
    amount: int = Field(gt=0)


class Transfer(BaseModel):
    model_config = ConfigDict(extra="forbid")
    method: Literal["transfer"] = "transfer"
    iban: str
    amount: int = Field(gt=0)


class Payee(BaseModel):
    name: str = ""
    iban: Sensitive[str]
    amount: int


class Address(TypedDict):
    city: str
    floor: NotRequired[int]


class Payout(BaseModel):
    note: str | None = "urgent"
    options: dict[str, Any] = {"gift": True, "wrap": "red"}
    limits: dict[int, int | None] = {1: 5}
    address: Address = {"city": "Oslo", "floor": 2}
    payment: Annotated[Card | Transfer, Field(discriminator="method")] = Card(number="4111", amount=5)
    fallback: Card | Transfer | None = Card(number="4222", amount=6)
    payees: list[Payee] = []

    @computed_field
    def total(self) -> int:
        return sum(payee.amount for payee in self.payees)


ALPHA = {"name": "alpha", "iban": "NO11-1111-1111", "amount": 1}
BETA = {"name": "beta", "iban": "NO22-2222-2222", "amount": 2}
UNNAMED = [{**ALPHA, "name": ""}, {**BETA, "name": ""}]
