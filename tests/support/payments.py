"""A payment with a sensitive field."""

from pydantic import BaseModel

from handrail import Sensitive

PAYMENT = {"amount": 100, "note": "rent", "iban": "DE89370400440532013000"}


class Payment(BaseModel):
    amount: int
    note: str
    iban: Sensitive[str]


def pass_payment(payment: Payment) -> Payment:
    return payment
