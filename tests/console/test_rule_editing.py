import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from handrail import Actor, DecisionTable, Router, Workflow
from handrail.api.local import ServingEngine
from handrail.api.server import Server
from handrail.engines.tables import LiveTables
from handrail.rules.canary import choose_arm
from handrail.testing import skip_time
from statemachines.orders import orders
from statemachines.support import support
from tests.console.conftest import MANAGER
from tests.console.locators import click_button, get_region
from tests.support.routers import accept_any

COLLEAGUE = Actor("operator-2")
PHONE = {"width": 375, "height": 740}


def build_untyped_workflow(limit):
    table = DecisionTable.loads(f"amount,rush,action\n>= {limit},true,fast\n-,-,slow\n", "t.csv")
    return Workflow("untyped", Router(table, {"fast": accept_any, "slow": accept_any}))


def build_orders_table(limit):
    return DecisionTable.loads(f"value,action\n>= {limit},large\n-,standard\n", "t.csv")


def get_cell(page, number, column):
    return page.get_by_label(f"Rule {number}, {column}", exact=True)


@pytest.fixture
def server(local_engine):
    """Serves an empty store, since each test needs only a few runs."""
    workflows = [orders, support, build_untyped_workflow(10_000)]
    with (
        ServingEngine(local_engine.store.path, workflows) as backend,
        Server(backend, actor=MANAGER) as serving,
    ):
        yield serving


def test_editor_marks_errors_at_cells_then_reviews_and_publishes(visit, page, local_engine):
    visit("rules/orders")
    click_button(page, "Edit")
    get_cell(page, 1, "value").fill(">= ")
    expect(get_cell(page, 1, "value")).to_have_accessible_description(re.compile("ends too soon"))
    get_cell(page, 1, "value").fill(">= 5,000")
    click_button(page, "Remove rule 3")
    click_button(page, "Add a rule")
    get_cell(page, 3, "category").fill("toys")
    get_cell(page, 3, "action").fill("expres")
    expect(get_cell(page, 3, "action")).to_have_accessible_description(re.compile('Did you mean "express"'))
    get_cell(page, 3, "action").fill("express")
    click_button(page, "Move rule 2 up")
    click_button(page, "Review")

    edits = get_region(page, "Changed rules")
    expect(edits).to_contain_text("value >= 10000 → >= 5000")
    expect(edits).to_contain_text("position 2 → 1")
    expect(edits).to_contain_text("urgent Removed")
    expect(get_region(page, "New warnings")).to_contain_text("rule_4")
    click_button(page, "Publish")
    expect(get_region(page, "4 rules, version")).to_contain_text(">= 5000")
    table = LiveTables(local_engine.store, orders).table()
    assert [rule.label for rule in table.rules] == ["restricted", "large", "express", "standard"]


def test_editor_shows_the_text_of_warnings_and_undoes_a_removal(visit, page):
    visit("rules/orders")
    click_button(page, "Edit")
    expect(page.get_by_text('both match {"value": 10000, "category": "batteries"}')).to_be_visible()
    click_button(page, "Remove rule 2")
    expect(get_cell(page, 2, "id")).to_have_value("urgent")
    click_button(page, "Undo")
    expect(get_cell(page, 2, "category")).to_have_value("batteries, chemicals")


def test_review_separates_existing_warnings(visit, page):
    visit("rules/orders")
    click_button(page, "Edit")
    get_cell(page, 1, "value").fill(">= 9000")
    click_button(page, "Review")
    expect(page.get_by_role("dialog")).to_contain_text("no new conflicts")
    page.get_by_text("3 warnings that the active table has too").click()
    expect(get_region(page, "Existing warnings")).to_contain_text("both match")


def test_editor_keeps_its_draft_when_someone_else_publishes(visit, page, local_engine):
    visit("rules/orders")
    click_button(page, "Edit")
    click_button(page, "Add a field")
    page.get_by_label("Field of the input").fill("sku")
    click_button(page, "Add")
    get_cell(page, 1, "sku").fill("P-1")
    LiveTables(local_engine.store, orders).publish(build_orders_table(1), COLLEAGUE)
    expect(page.get_by_text("while you were editing")).to_be_visible()
    expect(get_region(page, "Versions")).to_contain_text("operator-2")
    visit("runs")
    visit("rules/orders")
    expect(get_cell(page, 1, "sku")).to_have_value("P-1")
    click_button(page, "Discard")
    click_button(page.get_by_role("dialog"), "Discard")
    expect(get_region(page, "2 rules")).to_contain_text(">= 1")


def test_try_input_reads_spreadsheet_values(visit, page):
    visit("rules/untyped")
    card = get_region(page, "Try an input")
    page.get_by_label("Rush").fill("yes")
    for amount, label in (("12,000", "fast"), ("9,000", "slow"), ("€12000", "fast")):
        page.get_by_label("Amount").fill(amount)
        page.keyboard.press("Enter")
        expect(card.get_by_role("status")).to_contain_text(f"sends it to {label}")
    page.get_by_label("Amount").fill("many")
    click_button(page, "Try it")
    expect(page.get_by_label("Amount")).to_have_accessible_description("'many' is not a number")
    expect(card.get_by_role("status")).to_have_count(0)

    visit("rules/orders")
    page.get_by_label("Sku").fill("P-1")
    page.get_by_label("Value", exact=True).fill("€12,000")
    click_button(page, "Try it")
    expect(card.get_by_role("status")).to_contain_text("sends it to large")


def test_canary_card_shows_statuses_and_routes_and_history_names_its_end(visit, page, local_engine):
    table = build_orders_table(500)
    LiveTables(local_engine.store, orders).publish(table, COLLEAGUE, percent=50)
    run_ids = [f"r{n}" for n in range(99) if choose_arm(f"r{n}", table.sha256, 50) == "canary"]
    for run_id, value in zip(run_ids, [900] * 3 + [100] * 4, strict=False):
        local_engine.run(orders, {"sku": "P-1", "value": value}, run_id=run_id)
    visit("rules/orders")
    for text in ("Waiting 3 (42.9%)", "Completed 4 (57.1%)", "large 3 (42.9%)", "standard 4 (57.1%)"):
        expect(get_region(page, "Canary version")).to_contain_text(text)
    click_button(page, "Stop the canary")
    click_button(page.get_by_role("dialog"), "Stop the canary")
    versions = get_region(page, "Versions")
    expect(versions.locator("tbody tr").first).to_contain_text(f"{table.sha256[:8]}Canary stopped")
    expect(versions.locator("tr", has=page.locator(".badge"))).to_contain_text("Deployed with the code")


def test_rules_page_reports_a_table_that_a_deploy_deactivated(visit, page, local_engine):
    published = LiveTables(local_engine.store, build_untyped_workflow(77)).deployed
    LiveTables(local_engine.store, build_untyped_workflow(5)).publish(published, COLLEAGUE)
    visit("rules/untyped")
    notice = page.get_by_text(f"A deploy has set published version {published.sha256[:8]} aside")
    expect(notice).to_be_visible()
    click_button(page, "Activate it again")
    click_button(page.get_by_role("dialog"), "Activate it again")
    expect(get_region(page, "2 rules")).to_contain_text(">= 77")
    expect(notice).to_have_count(0)


def test_workbook_saved_by_libreoffice_is_published(visit, page, local_engine):
    visit("rules/orders")
    page.get_by_label("Spreadsheet").set_input_files(Path(__file__).parent / "fixtures/orders.xlsx")
    click_button(page, "Publish")
    expect(get_region(page, "5 rules")).to_contain_text(">= 5000")
    tables = LiveTables(local_engine.store, orders)
    inputs = ({"value": 5000}, {"category": "chemicals"}, {"value": 12.5}, {"urgent": True}, {})
    rules = [tables.try_input({"sku": "P-1", "value": 1} | fields)["rule"] for fields in inputs]
    assert rules == ["big", "dangerous", "sample", "rush", "otherwise"]


def test_labelling_page_groups_undoes_and_publishes_on_a_phone(visit, page, local_engine):
    def route_message(text):
        return local_engine.run(support, {"customer": "C-1", "text": text}).output.team

    for text in ("Do you sell gift vouchers?", "do you sell GIFT vouchers?", "Nice shop! " * 9 + "x" * 90):
        assert route_message(text) == "front desk"
    page.set_viewport_size(PHONE)
    visit("rules/support")
    item = page.get_by_role("listitem").filter(has_text="gift vouchers")
    expect(item).to_contain_text("2 times")
    assert item.locator("p").bounding_box()["width"] > 280
    expect(item.get_by_role("button", name="Dismiss")).to_be_visible()
    assert item.locator("form").evaluate("form => form.getBoundingClientRect().right") < PHONE["width"]
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    click_button(item, "Dismiss")
    expect(item).to_have_count(0)
    click_button(page, "Undo")
    item.get_by_label("Label").select_option("billing")
    click_button(item, "Save")
    expect(item).to_have_count(0)

    click_button(page, "Review and publish labels")
    expect(page.get_by_role("dialog")).to_contain_text("0 of 3 recent decisions")
    expect(get_region(page, "Evaluation")).to_contain_text("Best guess is right")
    page.get_by_label("Canary").fill("20")
    click_button(page, "Publish")
    click_button(get_region(page, "takes 20% of runs"), "Promote")
    click_button(page.get_by_role("dialog"), "Promote")
    expect(get_region(page, "Versions").locator("tr", has=page.locator(".badge"))).to_contain_text("Promoted")
    page.get_by_role("button", name="Roll back").last.click()
    click_button(page.get_by_role("dialog"), "Roll back")
    expect(get_region(page, "Versions")).to_contain_text("Rolled back")
    skip_time(60)
    assert route_message("Do you sell gift vouchers?") == "billing"


def test_labelling_page_pages_to_its_end_and_refreshes(visit, page, local_engine):
    def send_message(text):
        local_engine.run(support, {"customer": "C-1", "text": text})

    for number in range(52):
        send_message(f"zebra {number}")
    visit("rules/support")
    texts, labels = page.locator(".queued-texts .text"), page.get_by_label("Label", exact=True)
    expect(texts).to_have_count(50)
    labels.nth(1).select_option("billing")
    send_message("zebra 52")
    expect(texts.first).to_have_text("zebra 52")
    expect(labels.nth(2)).to_have_value("billing")
    page.get_by_role("link", name="Older").click()
    expect(texts).to_have_text(["zebra 2", "zebra 1", "zebra 0"])
    expect(page.get_by_role("link", name="Older")).to_have_count(0)

    held_requests = []
    page.route("**/intents/texts/*", lambda route: held_requests.append(route))
    for item in page.locator(".queued-texts li").all()[:2]:
        item.get_by_label("Label").select_option("billing")
        with page.expect_request("**/intents/texts/*"):
            click_button(item, "Save")
    expect(page.locator("button[aria-busy=true]")).to_have_count(2)
    for route in held_requests:
        route.continue_()
    expect(texts).to_have_text(["zebra 0"])
