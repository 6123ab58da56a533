"""Finding runs, tasks and entities at volume, and answering tasks quickly."""

import pytest
from playwright.sync_api import expect

from handrail.engines import search
from tests.console.locators import click_button, get_region, get_row
from tests.console.seed import CLERK, load_sample, prescription, refunds
from tests.support.shop_orders import build_order, indexed


def search_for(page, text):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")


@pytest.fixture
def add_refunds(seeded):
    def add(count):
        for number in range(count):
            seeded.run(refunds, {"customer": f"K-{number}", "amount": 1}, run_id=f"r{number:03}", actor=CLERK)

    return add


def test_run_list_searches_and_describes_runs_on_a_phone_too(visit, page, seeded, monkeypatch):
    seeded.run(indexed, build_order("ORD-77", "Müller GmbH", quantity=500), run_id="stuck")
    visit("runs")
    expect(page.locator("tr", has_text="survey")).to_contain_text("Partial result")
    expect(page.locator("tr", has_text="claim-paid")).to_contain_text("$0.0")
    search_for(page, "MÜLLER")
    expect(page.locator("[data-row]")).to_have_text(["stuck"])
    expect(page.locator("tbody tr")).to_contain_text("Customer name: Müller GmbH · Order id: ORD-77")
    expect(page.locator("tbody tr")).to_contain_text("ValueError in reserve: only 100 in stock for ********")

    page.set_viewport_size({"width": 360, "height": 640})
    for text in ("Müller GmbH", "only 100 in stock", "just now"):
        box = page.get_by_text(text).bounding_box()
        assert box["x"] + box["width"] <= 360
    assert page.locator(".run-summary").bounding_box()["width"] > 280

    monkeypatch.setattr(search, "SCAN_SIZE", 20)
    search_for(page, "p-0")
    expect(page.get_by_text("Searched the inputs of 20 runs, back to")).to_be_visible()
    page.get_by_role("link", name="Search older runs").click()
    expect(page.locator("[data-row]")).to_have_text(["order-0"])


def test_lists_page_to_the_end_and_keep_their_position_on_back(visit, page, seeded, add_refunds):
    add_refunds(105)
    for number in range(25):
        seeded.run(prescription, load_sample("prescription"), run_id=f"entity-{number}")

    visit("runs?workflow=refunds")
    page.get_by_role("link", name="Older").click()
    get_row(page, "r010").scroll_into_view_if_needed()
    offset = page.evaluate("scrollY")
    get_row(page, "r010").click()
    expect(page.get_by_role("heading", name="r010")).to_be_visible()
    page.go_back()
    expect(get_row(page, "r010")).to_be_focused()
    assert page.evaluate("scrollY") == offset > 0

    visit("machines/prescription?state=draft")
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("[data-row]")).to_have_text(["entity-23", "entity-24"])

    visit("inbox?workflow=refunds")
    page.set_viewport_size({"width": 360, "height": 640})
    get_row(page, "r080").click()
    page.get_by_role("link", name="All tasks").click()
    expect(get_row(page, "r080")).to_be_in_viewport()
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("[data-row]")).to_have_count(6)


def test_inbox_filters_and_answers_by_keyboard(visit, page, backend, add_refunds):
    add_refunds(3)
    page.get_by_label("Approval").select_option("Escalated steps")
    expect(get_row(page, "order-large")).to_have_count(0)
    expect(get_row(page, "claim-over")).to_be_visible()
    page.get_by_label("Approval").select_option("Refund")
    expect(page.locator("[data-row]")).to_have_count(4)
    page.get_by_label("Workflow").select_option("refunds")
    page.get_by_label("Sort").select_option("newest")
    search_for(page, "k-")
    expect(page.locator("[data-row]")).to_contain_text(["r002", "r001", "r000"])

    get_row(page, "r002").click()
    expect(get_region(page, "Data")).to_contain_text("K-2")
    page.keyboard.press("a")
    expect(page.get_by_role("button", name="Confirm approval")).to_be_focused()
    page.keyboard.press("Enter")
    expect(get_region(page, "Data")).to_contain_text("K-1")
    page.keyboard.press("r")
    expect(page.get_by_label("Reason")).to_be_focused()
    page.keyboard.type("a duplicate")
    page.keyboard.press("Control+Enter")
    expect(get_region(page, "Data")).to_contain_text("K-0")
    assert backend.wait("r002", 10).status == "completed"
    assert "a duplicate" in backend.wait("r001", 10).error.message


def test_inbox_answers_several_tasks_after_listing_them(visit, page, backend, add_refunds):
    add_refunds(3)
    visit("inbox?search=K-")
    expect(page.locator("[data-row]")).to_have_count(3)
    page.get_by_label("Select all").check()
    click_button(page, "Approve 3")
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_role("listitem")).to_contain_text(["K-0", "K-1", "K-2"])
    backend.cancel("r001")
    click_button(dialog, "Approve 3 tasks")
    expect(page.get_by_text("No tasks match")).to_be_visible()
    expect(dialog.get_by_role("listitem")).to_contain_text(["the run is cancelled"])
    assert [backend.wait(run_id, 10).status for run_id in ("r000", "r002")] == ["completed"] * 2
