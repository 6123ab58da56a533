"""Turns a bank customer's message into a ticket for one team."""

from typing import Literal

from pydantic import BaseModel, Field

from handrail import step

Team = Literal["security", "payments", "cards", "accounts", "general"]


class Message(BaseModel):
    text: str = Field(min_length=1)


class Ticket(BaseModel):
    team: Team
    answer_within_hours: int
    text: str


@step(pure=True)
def alert_security(message: Message) -> Ticket:
    return Ticket(team="security", answer_within_hours=1, text=message.text)


@step(pure=True)
def queue_for_payments(message: Message) -> Ticket:
    return Ticket(team="payments", answer_within_hours=8, text=message.text)


@step(pure=True)
def queue_for_cards(message: Message) -> Ticket:
    return Ticket(team="cards", answer_within_hours=24, text=message.text)


@step(pure=True)
def queue_for_accounts(message: Message) -> Ticket:
    return Ticket(team="accounts", answer_within_hours=24, text=message.text)


@step(pure=True)
def queue_for_anyone(message: Message) -> Ticket:
    return Ticket(team="general", answer_within_hours=48, text=message.text)
