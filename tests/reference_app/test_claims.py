import json
import re
import sqlite3
from decimal import Decimal

import pytest

from functions.claims import TABLES, Settlement, policy_database
from handrail import Actor
from handrail.errors import InvalidInputError
from handrail.testing.models import ScriptedModel, use_model
from statemachines.claims import claims
from tests.support import PROJECT_ROOT
from tests.support.history import dump_displayed_json, set_secret

CLAIM = json.loads((PROJECT_ROOT / "statemachines/inputs/claims.json").read_text())
ADJUSTER = Actor("adjuster-1", ("adjuster",))


@pytest.fixture
def db(tmp_path):
    connection = sqlite3.connect(tmp_path / "policies.db", isolation_level=None, check_same_thread=False)
    connection.executescript(TABLES)
    with policy_database.override(connection):
        yield connection
    connection.close()


@pytest.fixture(autouse=True)
def model():
    with use_model(ScriptedModel()) as scripted:
        yield scripted


@pytest.fixture
def insurer(engine, db, monkeypatch):
    set_secret(engine, monkeypatch, "bank/api-key", "bank-key-for-tests")
    return engine


def build_loss(*costs, total=None):
    items = [{"what": "repair", "cost": cost} for cost in costs]
    return {"happened": "2026-03-14", "items": items, "total": total or sum(costs)}


def get_column(db, sql):
    return [value for (value,) in db.execute(sql)]


def test_small_claim_is_read_fixed_and_paid_without_showing_the_account(insurer, db, model):
    model.add(build_loss(180, 420, total=660), {"total": 600})
    files = [insurer.upload(claims, b"\x89PNG", "floor.png"), insurer.upload(claims, b"%PDF", "bill.pdf")]
    run = insurer.run(claims, {**CLAIM, "documents": files}, run_id="r")
    assert (run.output.outcome, run.output.amount) == ("paid", Decimal(600))
    assert get_column(db, "SELECT amount FROM reserves") == ["600"]
    assert list(db.execute("SELECT email, body FROM letters")) == [(CLAIM["email"], "We have paid you 600.")]
    kinds = {type(block).__name__ for block in model.requests[0].messages[0].content}
    assert kinds == {"Text", "Image", "Document"}
    seen = dump_displayed_json(insurer, "r") + "".join(request.text for request in model.requests)
    assert CLAIM["iban"] not in seen
    assert CLAIM["email"] not in seen


def test_declined_payment_releases_the_reserve_and_tells_the_claimant(insurer, db, model):
    model.add(build_loss(2000))
    assert insurer.run(claims, {**CLAIM, "iban": "GB29NWBK60161331920000"}, run_id="r").status == "waiting"
    run = insurer.approve(insurer.tasks()[0].id, actor=ADJUSTER)
    assert (run.status, run.error.step, run.error.message) == ("failed", "pay", "account ******** is closed")
    assert {"reserve", "!undo/reserve"} <= {r.node for r in insurer.journal("r") if r.kind == "step"}
    assert get_column(db, "SELECT amount FROM reserves") == []
    [letter] = get_column(db, "SELECT body FROM letters")
    assert letter.startswith("Your bank declined our payment")


@pytest.mark.parametrize("total", [9000, 4000])
def test_claim_above_its_cover_escalates_and_is_never_lowered(insurer, db, model, total):
    model.add(build_loss(6000, 3000, total=total), lambda request: {"total": 5000})
    run = insurer.run(claims, CLAIM)
    assert run.status == "needs_human"
    assert "above_cover" in run.error.message
    assert len(model.requests) == 1
    [task] = insurer.tasks()
    assert [item["cost"] for item in task.data["items"]] == ["6000", "3000"]
    assert task.data["total"] == str(total)
    assert get_column(db, "SELECT amount FROM reserves") == []


def test_rejected_claim_and_a_lapsed_policy_end_with_a_letter(insurer, db, model):
    assert insurer.run(claims, {**CLAIM, "policy_number": "P-200"}).output == Settlement(
        outcome="not_covered"
    )
    assert not model.requests
    model.add(build_loss(2000))
    insurer.run(claims, CLAIM)
    assert insurer.reject(insurer.tasks()[0].id, "wear and tear", actor=ADJUSTER).output.outcome == "rejected"
    assert len(get_column(db, "SELECT body FROM letters")) == 2


def test_claims_pays_only_an_edit_that_the_policy_covers(insurer, model):
    model.add(build_loss(2000))
    insurer.run(claims, CLAIM)
    [task] = insurer.tasks()
    for edits, message in [
        ({"loss": {"total": -50}}, "greater than 0"),
        ({"loss": build_loss(220_000)}, "cover of 5000"),
        ({"loss": {"total": 2001}}, "costs of 2000"),
        ({"loss": {"happened": "2023-12-31"}}, "before the cover began"),
        ({"policy": {"cover": 300_000}, "loss": build_loss(220_000)}, "policy.cover cannot be edited"),
        ({"iban": "GB00OTHER"}, "iban cannot be edited"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            insurer.approve(task.id, edits=edits, actor=ADJUSTER)
    assert insurer.approve(task.id, edits={"loss": {"total": 1500}}, actor=ADJUSTER).output.amount == 1500


def test_tutorial_shows_the_applications_own_code():
    tutorial = (PROJECT_ROOT / "docs/tutorial.md").read_text()
    for path in ("functions/claims.py", "statemachines/claims.py", "statemachines/claims_routes.yaml"):
        for paragraph in re.split(r"\n\n+", (PROJECT_ROOT / path).read_text()):
            assert paragraph.startswith(('"""', "from functions")) or paragraph.strip() in tutorial
