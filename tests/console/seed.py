"""Fills a store with runs of the reference workflows, and of a few that show what those do not."""

import json
import os
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from pydantic import BaseModel

from functions.claims import TABLES, policy_database
from functions.prescription import TABLES as STOCK_TABLES
from functions.prescription import stock_database
from handrail import Actor, Approval, Chain, Context, Gathered, Notice, Secret, Swarm, Workflow, step
from handrail.testing.models import ScriptedModel, use_model
from statemachines.claims import claims
from statemachines.contract_review import contract_review
from statemachines.orders import orders
from statemachines.prescription import prescription
from statemachines.sentiment import sentiment
from statemachines.support import support
from statemachines.white_paper import white_paper

CLERK = Actor("clerk-1", ("clerk",))
MARKUP = '<img src=x onerror="window.injected=1"><script>window.injected=1</script>'
links = {}
gate = threading.Event()


class Refund(BaseModel):
    customer: str
    amount: int


@step
def ask(refund: Refund) -> Refund:
    return refund


@step
def mail(notice: Notice[Refund]) -> None:
    links[notice.value.customer] = notice.links["manager-1"]


@step
def split_range(count: int) -> list[int]:
    return list(range(count))


@step
def square(number: int) -> int:
    if number == 777:
        raise ValueError("777 is out of order")
    return number * number


@step
def add_up(squares: Gathered[int]) -> int:
    return sum(squares.results)


@step
def pack(sku: str) -> str:
    assert gate.wait(30)
    return sku


@step(retries=1, backoff=0)
def ship(sku: str, ctx: Context) -> str:
    if ctx.attempt == 1:
        raise ConnectionError("the carrier is not answering")
    return sku


shipping = Workflow("shipping", Chain(pack, ship))
refunds = Workflow("refunds", Chain(ask, Approval("refund", assignees=["manager-1"], notify=mail)))
squares = Workflow("squares", Swarm(split_range, square, add_up, name="numbers", minimum=1))
WORKFLOWS = [
    claims,
    contract_review,
    orders,
    prescription,
    refunds,
    sentiment,
    shipping,
    squares,
    support,
    white_paper,
]


def load_sample(name):
    return json.loads((Path(__file__).parents[2] / "statemachines/inputs" / f"{name}.json").read_text())


@contextmanager
def override_resources():
    """Give the workflows in-memory databases and a bank API key."""
    connect = partial(sqlite3.connect, ":memory:", isolation_level=None, check_same_thread=False)
    with (
        closing(connect()) as policies,
        closing(connect()) as stock,
        policy_database.override(policies),
        stock_database.override(stock),
        patch.dict(os.environ, {Secret("bank/api-key").variable: "bank-key-for-tests"}),
    ):
        policies.executescript(TABLES)
        stock.executescript(STOCK_TABLES)
        yield


def seed(engine, model_delay_seconds=0.0):
    """Create the runs. `model_delay_seconds` delays each scripted model response."""

    def run(workflow, run_id, value, *script):
        def add_delay(line):
            return lambda request: (
                time.sleep(model_delay_seconds) or (line(request) if callable(line) else line)
            )

        with use_model(ScriptedModel(*map(add_delay, script), name="openai:gpt-4o-mini")):
            return engine.run(workflow, value, run_id=run_id, actor=CLERK)

    def make_loss(*costs, total):
        items = [{"what": what, "cost": cost} for what, cost in zip(("plumber", "floor"), costs, strict=True)]
        return {"happened": "2026-03-14", "items": items, "total": total}

    def classify_mood(request):
        return {"label": "negative" if "cracked" in request.text else "positive", "theme": "the lid"}

    for number in range(12):
        order = {"sku": f"P-{number}", "value": 700 * (number + 1), "urgent": number % 4 == 0}
        run(orders, f"order-{number}", order)
    run(orders, "order-large", load_sample("orders_large"))
    run(orders, "order-markup", {"sku": MARKUP, "value": 20000})

    claim = load_sample("claims")
    run(claims, "claim-paid", claim, make_loss(180, 420, total=660), {"total": 600})
    run(claims, "claim-fixed", claim, make_loss(800, 1400, total=2400), {"total": 2200})
    run(claims, "claim-over", claim, make_loss(6000, 3000, total=9000))
    run(claims, "claim-declined", {**claim, "iban": "GB29NWBK60161331920000"}, make_loss(100, 200, total=300))

    fix = {"starts": "2027-03-01", "clauses[2].penalty_rate": 0.3}
    run(contract_review, "contract", load_sample("contract_review"), fix)
    drafts = (
        "Pilot, costs, payback.",
        "Costs fell 45 percent in 12 sites.",
        "Costs fell 31 percent in 12 sites.",
    )
    run(
        white_paper,
        "paper",
        load_sample("white_paper"),
        *({"text": text, "confidence": 0.95} for text in drafts),
    )

    survey = load_sample("sentiment")
    survey["reviews"].append({"region": "Antarctica", "text": "It froze."})
    run(sentiment, "survey", survey, classify_mood)

    for number in range(4):
        run(prescription, f"rx-{number}", load_sample("prescription"))
    for number in range(2):
        engine.send(f"rx-{number}", "review", actor=Actor("doctor-1", ("doctor",)))
    engine.send("rx-0", "approve", actor=Actor("pharmacist-1", ("pharmacist",)))

    engine.run(support, load_sample("support"), run_id="message-clear", actor=CLERK)
    engine.run(
        support, {"customer": "C-7", "text": "Do you sell gift vouchers?"}, run_id="message-odd", actor=CLERK
    )
    run(refunds, "refund", {"customer": "C-1042", "amount": 240})
