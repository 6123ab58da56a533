"""Insurance claims: read the evidence, check it against the policy, reserve, pay and tell the claimant."""

import os
import sqlite3
import tempfile
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from handrail import Agent, Context, Failure, File, Secret, Sensitive, Violation, resource, step


class Claim(BaseModel):
    policy_number: str
    email: Sensitive[str]
    iban: Sensitive[str]
    story: str
    documents: list[File] = []


class Policy(BaseModel):
    status: Literal["active", "lapsed", "unknown"]
    cover: Decimal = Decimal(0)
    since: date = date.max


class Item(BaseModel):
    what: str
    cost: Decimal = Field(gt=0)


class Loss(BaseModel):
    happened: date
    items: list[Item] = Field(min_length=1)
    total: Decimal = Field(gt=0)


class Assessed(Claim):
    loss: Loss


class Settlement(BaseModel):
    outcome: Literal["paid", "not_covered", "rejected"]
    amount: Decimal = Decimal(0)
    payment: str | None = None


TABLES = """
CREATE TABLE IF NOT EXISTS policies (number TEXT PRIMARY KEY, status TEXT, cover TEXT, since TEXT);
CREATE TABLE IF NOT EXISTS reserves (id TEXT PRIMARY KEY, policy TEXT, amount TEXT);
CREATE TABLE IF NOT EXISTS letters (id TEXT PRIMARY KEY, email TEXT, body TEXT);
INSERT OR IGNORE INTO policies VALUES
    ('P-100', 'active', '5000', '2024-01-01'), ('P-200', 'lapsed', '5000', '2020-01-01');
"""


@resource
def policy_database() -> sqlite3.Connection:
    path = os.environ.get("POLICY_DB") or Path(tempfile.gettempdir(), "handrail-policies.db")
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript(TABLES)
    return connection


Database = Annotated[sqlite3.Connection, policy_database]


class PaymentDeclinedError(Exception):
    pass


class Bank:
    """A fake bank client. It moves no money, and declines accounts that end in 0000."""

    def __init__(self, api_key: str) -> None:
        self.api_key = api_key

    def transfer(self, iban: str, amount: Decimal, idempotency_key: str) -> str:
        if iban.endswith("0000"):
            raise PaymentDeclinedError(f"account {iban} is closed")
        return f"pay-{idempotency_key[:8]}"


@resource
def bank(api_key: Annotated[str, Secret("bank/api-key")]) -> Bank:
    return Bank(api_key)


@step
def find_policy(claim: Claim, db: Database) -> Policy:
    sql = "SELECT status, cover, since FROM policies WHERE number = ?"
    row = db.execute(sql, [claim.policy_number]).fetchone()
    return Policy(status=row[0], cover=row[1], since=row[2]) if row else Policy(status="unknown")


read_evidence = Agent(
    "read_evidence",
    prompt="From this account and any attachments, give the date, each cost and the total.\n\n{story}",
    input=Claim,
    output=Loss,
)


@step
def check_loss(loss: Loss, ctx: Context) -> list[Violation]:
    policy, costs = ctx.output_of(find_policy), sum(item.cost for item in loss.items)
    violations = []
    if loss.total != costs:
        violations.append(Violation(error_code="wrong_sum", field_path="$.total", expected=costs))
    # Not fixable: a model that changed these values would falsify the claim.
    if costs > policy.cover:
        violations.append(
            Violation(error_code="above_cover", field_path="$.total", expected=policy.cover, fixable=False)
        )
    if loss.happened < policy.since:
        violations.append(Violation(error_code="before_cover", field_path="$.happened", fixable=False))
    return violations


def is_large(claim: Assessed) -> bool:
    return claim.loss.total >= 1000


def check_edit(claim: Assessed, ctx: Context) -> list[str]:
    """An adjuster may pay less than the costs, but never more than them or the cover."""
    policy, costs = ctx.output_of(find_policy), sum(item.cost for item in claim.loss.items)
    errors = []
    if claim.loss.total > policy.cover:
        errors.append(f"loss.total must not exceed the cover of {policy.cover}")
    if claim.loss.total > costs:
        errors.append(f"loss.total must not exceed the items' costs of {costs}")
    if claim.loss.happened < policy.since:
        errors.append(f"loss.happened must not be before the cover began, on {policy.since}")
    return errors


def release(reserve_id: str, db: Database) -> None:
    db.execute("DELETE FROM reserves WHERE id = ?", [reserve_id])


@step(compensate=release)
def reserve(claim: Assessed, ctx: Context, db: Database) -> str:
    row = [ctx.idempotency_key, claim.policy_number, str(claim.loss.total)]
    db.execute("INSERT OR IGNORE INTO reserves VALUES (?, ?, ?)", row)
    return ctx.idempotency_key


@step(retry_on=ConnectionError)
def pay(claim: Assessed, ctx: Context, client: Annotated[Bank, bank]) -> Settlement:
    payment = client.transfer(claim.iban, claim.loss.total, ctx.idempotency_key)
    return Settlement(outcome="paid", amount=claim.loss.total, payment=payment)


def write_to_claimant(ctx: Context, db: sqlite3.Connection, body: str) -> None:
    db.execute("INSERT OR IGNORE INTO letters VALUES (?, ?, ?)", [ctx.idempotency_key, ctx.input.email, body])


@step
def tell_not_covered(claim: Claim, ctx: Context, db: Database) -> Settlement:
    write_to_claimant(ctx, db, f"Policy {claim.policy_number} is not in force.")
    return Settlement(outcome="not_covered")


@step
def tell_rejected(ctx: Context, db: Database) -> Settlement:
    write_to_claimant(ctx, db, "We have looked at your claim and cannot pay it.")
    return Settlement(outcome="rejected")


@step
def tell_declined(error: Failure, ctx: Context, db: Database) -> None:
    write_to_claimant(ctx, db, f"Your bank declined our payment: {error.message}.")


@step
def tell_paid(settlement: Settlement, ctx: Context, db: Database) -> Settlement:
    write_to_claimant(ctx, db, f"We have paid you {settlement.amount}.")
    return settlement
