"""Large values of several shapes. Each model has `error_count` beside its bulk."""

import random
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, field_validator


class State(BaseModel):
    error_count: int


class Item(BaseModel):
    sku: str
    quantity: int
    weight: float
    note: str


class TypedRows(State):
    bulk: list[Item]


class DictRows(State):
    bulk: list[dict[str, Any]]


class LongText(State):
    bulk: str


class Parcel(BaseModel):
    id: int
    labels: dict[str, str]
    items: list[Item]


class Nested(State):
    bulk: list[Parcel]


class Currency(StrEnum):
    EUR = "EUR"
    USD = "USD"


class Payment(BaseModel):
    id: int
    amount: Decimal = Field(ge=0)
    currency: Currency
    at: datetime


class Payments(State):
    bulk: list[Payment]


class Contact(BaseModel):
    name: str
    email: str | None = None
    phone: str | None = None
    score: int = 0


class Contacts(State):
    bulk: list[Contact]


class Account(BaseModel):
    email: str
    note: str

    @field_validator("email")
    @classmethod
    def check_email(cls, email: str) -> str:
        if "@" not in email:
            raise ValueError("not an address")
        return email


class Accounts(State):
    bulk: list[Account]


def make_item(index: int) -> dict[str, Any]:
    note = random.randbytes(20).hex()
    return {"sku": f"A-{index}", "quantity": index % 9, "weight": index / 8, "note": note}


def make_parcel(index: int) -> dict[str, Any]:
    items = [make_item(index + offset) for offset in range(3 + index % 3)]
    return {"id": index, "labels": {"depot": f"D{index % 7}", "route": f"R{index}"}, "items": items}


def make_payment(index: int) -> dict[str, Any]:
    at = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=index)
    currency = ("EUR", "USD")[index % 2]
    return {"id": index, "amount": f"{index % 500}.99", "currency": currency, "at": at.isoformat()}


def make_contact(index: int) -> dict[str, Any]:
    optional = [{"email": f"user{index}@example.com"}, {"phone": None, "score": index}, {}][index % 3]
    return {"name": random.randbytes(8).hex(), **optional}


def make_account(index: int) -> dict[str, Any]:
    return {"email": f"user{index}@example.com", "note": random.randbytes(28).hex()}


class Shape(NamedTuple):
    model: type[State]
    make_row: Callable[[int], Any]
    row_bytes: int  # as JSON

    def make_bulk(self, kilobytes: int) -> Any:
        """Return untyped data, as a run's input arrives."""
        rows = [self.make_row(index) for index in range(kilobytes * 1000 // self.row_bytes)]
        return "".join(rows) if self.model is LongText else rows


SHAPES = {
    "typed": Shape(TypedRows, make_item, 100),
    "dicts": Shape(DictRows, make_item, 100),
    "text": Shape(LongText, lambda index: f"Clause {index:06}: {random.randbytes(42).hex()}\n", 100),
    "nested": Shape(Nested, make_parcel, 460),
    "decimal": Shape(Payments, make_payment, 100),
    "unset": Shape(Contacts, make_contact, 100),
    "validated": Shape(Accounts, make_account, 100),
}
