"""The form for an approver's edits sends exactly what it shows."""

import json
from decimal import Decimal

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel

from handrail import Approval, Workflow
from handrail.api.local import ServingEngine
from tests.api.shop import parcels
from tests.console.locators import click_button, get_row
from tests.support.actors import CLERK
from tests.support.payouts import ALPHA, BETA, UNNAMED, Payout, Transfer


class Invoice(BaseModel):
    quantity: int
    discount: float
    total: Decimal


invoices = Workflow("invoices", Approval("check", roles=["manager"]), input=Invoice)
unrestricted = Workflow("unrestricted", Approval("check", roles=["manager"]), input=Payout)
restricted = Workflow(
    "restricted", Approval("check", roles=["manager"], editable=["payees.*.amount"]), input=Payout
)


@pytest.fixture
def backend(tmp_path):
    with ServingEngine(tmp_path / "runs.db", [unrestricted, restricted, parcels, invoices]) as engine:
        for name, payees in (("unrestricted", UNNAMED), ("restricted", [ALPHA, BETA])):
            engine.start(name, {"payees": payees}, run_id=f"run-{name}", actor=CLERK)
            engine.wait(f"run-{name}", 20)
        yield engine


def submit_edits(page, backend, run_id):
    click_button(page, "Approve with these edits")
    expect(get_row(page, run_id)).to_have_count(0)
    return backend.wait(run_id, 20).output


def test_edit_form_deletes_keys_and_keeps_masked_items_apart(visit, page, backend):
    get_row(page, "run-unrestricted").click()
    click_button(page, "Edit")
    page.get_by_label("Note").fill("")
    page.get_by_label("Options").fill('{"wrap": null}')
    page.get_by_label("Fallback").fill(json.dumps({"method": "transfer", "iban": "X", "amount": 6}))
    click_button(page, "Remove Payees 1")
    page.get_by_label("Amount").fill("1")  # it now looks exactly like the removed item

    assert submit_edits(page, backend, "run-unrestricted") == Payout(
        note=None,
        options={"wrap": None},
        fallback=Transfer(iban="X", amount=6),
        payees=[{**UNNAMED[1], "amount": 1}],
    )


def test_edit_form_disables_what_is_not_editable(visit, page, backend):
    get_row(page, "run-restricted").click()
    click_button(page, "Edit")
    for control in (page.get_by_label("Note"), page.get_by_label("Iban").first, page.get_by_text("Add to")):
        expect(control).to_be_disabled()
    page.get_by_label("Amount").first.fill("7")

    assert submit_edits(page, backend, "run-restricted") == Payout(payees=[{**ALPHA, "amount": 7}, BETA])


def test_edit_form_reads_numbers_as_uploads_do_and_refuses_an_ambiguous_one(visit, page, backend):
    invoice = Invoice(quantity=1, discount=0, total=Decimal("2.500"))
    backend.start(invoices, invoice, run_id="invoice-1", actor=CLERK).wait(20)
    get_row(page, "invoice-1").click()
    click_button(page, "Edit")
    page.get_by_label("Quantity").fill("12,000")
    expect(page.get_by_text("read as 12000")).to_be_visible()
    page.get_by_label("Total").fill("12.000")
    for _ in range(2):  # the second time from the draft
        click_button(page, "Approve with these edits")
        expect(page.get_by_role("alert")).to_contain_text("the point may mark decimals or thousands")
        page.get_by_role("link", name="Open the run").click()
        expect(page.locator(".subtitle .badge")).to_have_text("Waiting")
        page.go_back()
    page.get_by_label("Total").fill("€1.234,50")
    page.get_by_label("Discount").fill("30%")

    expected = Invoice(quantity=12_000, discount=0.3, total=Decimal("1234.50"))
    assert submit_edits(page, backend, "invoice-1") == expected


def test_rejection_reason_survives_a_visit_to_another_task(visit, page):
    get_row(page, "run-restricted").click()
    click_button(page, "Reject")
    page.get_by_label("Reason").fill("Wrong payee")
    get_row(page, "run-unrestricted").click()
    expect(page.get_by_label("Reason")).to_have_count(0)
    get_row(page, "run-restricted").click()
    expect(page.get_by_label("Reason")).to_have_value("Wrong payee")


def test_entity_history_shows_a_cancel(visit, page, backend):
    backend.start("parcels", {}, run_id="parcel")
    backend.wait("parcel", 20)
    backend.cancel("parcel", actor=CLERK)
    visit("runs/parcel")
    expect(page.locator("tbody tr").last).to_contain_text("packed → cancelledclerk")
