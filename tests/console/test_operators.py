import json
import re
import sqlite3
from contextlib import closing

from playwright.sync_api import expect

from tests.console.locators import click_button, get_region, get_row
from tests.console.seed import gate, load_sample, squares


def get_node(page, step):
    return page.locator(f'.node[data-id="{step}"]')


def test_run_list_filters_and_starts_runs_from_a_form_or_json(visit, page, backend):
    page.keyboard.press("2")
    page.get_by_label("Workflow").select_option("claims")
    page.get_by_label("Status").select_option("failed")
    expect(page.locator("[data-row]")).to_have_text(["claim-declined"])
    page.reload()
    expect(page.locator("[data-row]")).to_have_text(["claim-declined"])
    visit("runs?period=between&to=2020-01-01T00:00")
    expect(page.get_by_text("No runs match")).to_be_visible()

    visit("runs?start=orders")
    page.get_by_label("Value").fill("12.50")
    click_button(page, "Start")
    expect(page.get_by_label("Sku")).to_have_accessible_description("Field required")
    expect(page.get_by_label("Sku")).to_be_focused()
    page.get_by_label("Edit as JSON").check()
    page.get_by_label("JSON", exact=True).fill(json.dumps({"sku": "P-9", "value": "12.50", "urgent": True}))
    click_button(page, "Start")
    expect(get_row(page, "by rule")).to_contain_text("express · by rule urgent")
    expect(get_node(page, "(end)")).to_contain_class("taken")
    expect(get_node(page, "route/standard/book")).not_to_contain_class("taken")
    get_row(page, "by rule").click()
    page.get_by_role("link", name="See the rule").click()
    expect(page.locator("tr[aria-current]")).to_contain_text("urgent")

    visit("runs/nothing")
    expect(page.get_by_role("alert")).to_contain_text('no run "nothing"')


def test_run_page_pauses_resumes_and_shows_attempts(visit, page):
    gate.clear()
    visit("runs?start=shipping")
    page.get_by_label("Value").fill("P-1")
    click_button(page, "Start")
    expect(get_node(page, "pack")).to_contain_class("current")
    expect(page.locator(".in-progress")).to_contain_text("pack running")
    click_button(page, "Pause")
    expect(page.get_by_role("button", name="Resume", exact=True)).to_be_visible()
    gate.set()
    expect(get_row(page, "pack").first).to_be_visible()
    expect(get_node(page, "(end)")).not_to_contain_class("taken")
    click_button(page, "Resume")
    expect(get_node(page, "(end)")).to_contain_class("taken")
    get_row(page, "attempt 2").click()
    expect(page.locator(".detail tbody tr")).to_contain_text(["ConnectionError", "Succeeded"])


def test_run_page_cancels_and_forks_with_a_new_input(visit, page, backend):
    visit("runs/order-large")
    click_button(page, "Cancel run")
    click_button(page, "Cancel the run")
    expect(page.locator(".badge.cancelled")).to_be_visible()

    visit("runs/order-1")
    get_row(page, "standard / book").click()
    click_button(page, "Fork from here")
    page.get_by_role("dialog").get_by_label("Value").fill('{"sku": "P-new", "goods": "5"}')
    click_button(page, "Start the fork")
    expect(page.get_by_role("alert")).to_contain_text("must go through the workflow's approvals")
    click_button(page, "Back")
    get_row(page, "by rule").click()
    click_button(page, "Fork from here")
    page.get_by_role("dialog").get_by_label("Value").fill('{"sku": "P-new", "value": 5}')
    click_button(page, "Start the fork")
    expect(page.get_by_role("link", name="fork of order-1")).to_be_visible()
    assert backend.wait(page.url.rpartition("/")[2], 10).output.sku == "P-new"
    get_row(page, "standard / book").click()
    click_button(page, "Fork from here")
    click_button(page, "Start the fork")
    expect(get_row(page, "standard / price")).to_contain_text("from the original run")


def test_run_page_shows_model_calls_rounds_and_missing_members(visit, page):
    visit("runs/paper")
    get_row(page, "outline").click()
    call = page.get_by_role("region", name="Transcript")
    expect(call).to_contain_text(re.compile(r"\d+ tokens in, \d+ out · \$0\.0"))
    expect(call.locator(".prompt")).to_contain_text("heat pumps")
    expect(call).to_contain_text("Pilot, costs, payback.")
    page.get_by_role("link", name="Rounds").click()
    expect(page.locator(".round").nth(2).locator("del, ins")).to_have_text(["45", "31"])

    visit("runs/survey")
    get_node(page, "regions/gather").click()
    expect(get_region(page, "Missing members")).to_contain_text("antarctica")
    click_button(page, "Backfill")
    click_button(page, "Start the backfill")
    expect(page.get_by_role("link", name="backfill of survey")).to_be_visible()


def test_file_input_uploads_and_downloads(visit, page):
    visit("runs?start=claims")
    page.get_by_label("Edit as JSON").check()
    page.get_by_label("JSON", exact=True).fill(
        json.dumps({**load_sample("claims"), "policy_number": "P-200"})
    )
    page.get_by_label("Edit as JSON").uncheck()
    click_button(page, "Add to documents")
    bill = {"name": "bill.pdf", "mimeType": "application/pdf", "buffer": b"%PDF-1.4"}
    page.get_by_label("Documents 1", exact=True).set_input_files(bill)
    expect(page.get_by_text("Attached: bill.pdf")).to_be_visible()
    click_button(page, "Start")
    page.get_by_role("link", name="Input and output").click()
    with page.expect_download() as download:
        click_button(page, "Download")
    assert download.value.path().read_bytes() == bill["buffer"]


def test_audit_tab_verifies_and_exports(visit, page, seeded):
    visit("runs/rx-0?tab=audit")
    expect(page.get_by_text("The hash chain is intact")).to_be_visible()
    with page.expect_download() as download:
        click_button(page, "Download CSV")
    assert "pharmacist-1" in download.value.path().read_text()

    with closing(sqlite3.connect(seeded.store.path)) as store, store:
        store.execute(
            "UPDATE journal SET header = replace(header, 'doctor-1', 'doctor-2') WHERE run_id = 'rx-0'"
        )
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("Verification failed")


def test_timeline_renders_a_thousand_branches_lazily(visit, page, seeded):
    seeded.run(squares, 1000, run_id="wide")
    visit("runs/wide")
    expect(page.get_by_text("1,000 branches, 1 failed")).to_be_visible()
    expect(page.locator("button.branch").first).to_contain_text("777 work / square failed · ValueError")
    assert page.locator("main *").count() < 500
    page.get_by_label("Find a branch").fill("912")
    get_row(page, "912").first.click()
    get_row(page, "square").click()
    expect(get_region(page, "Output")).to_contain_text("831744")
    page.reload()
    expect(get_region(page, "Output")).to_contain_text("831744")


def test_state_machine_page_finds_an_entity_and_sends_an_event_in_a_role(visit, page):
    visit("machines")
    expect(get_node(page, "draft").locator(".counter")).to_have_text("2")
    get_node(page, "draft").click()
    get_row(page, "rx-2").click()
    expect(page.get_by_label("Acting as")).to_have_value("doctor")  # the role that can do something
    page.get_by_label("Acting as").select_option("manager")
    expect(get_region(page, "Events")).to_contain_text("No events are available")
    page.get_by_label("Acting as").select_option("doctor")
    expect(get_region(page, "Events").get_by_role("button")).to_have_text(["Send “review”", "Send “cancel”"])
    click_button(page, "Send “review”")
    click_button(page, "Send")
    last_row = get_region(page, "History").locator("tr").last
    expect(last_row).to_contain_text("draft → reviewedmanager-1 as doctor")


def test_overview_shows_statistics_and_theme_persists(visit, page):
    visit("overview/orders")
    expect(get_region(page, "Route shares").locator("tr", has_text="express")).to_contain_text("21.4%")
    expect(get_region(page, "Volume").locator("canvas")).to_be_visible()
    page.get_by_role("link", name="claims").click()
    expect(get_region(page, "Steps").locator("tr", has_text="pay")).to_contain_text("50%")
    page.get_by_label("Theme").select_option("dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 17, 22)")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 17, 22)")
