import openpyxl
import pytest
from playwright.sync_api import expect

from handrail import Actor, DecisionTable
from handrail.engines.tables import LiveTables
from tests.console.locators import click_button, get_region


def try_value(page, value):
    page.get_by_label("Sku").fill("123")
    page.get_by_label("Value", exact=True).fill(value)
    click_button(page, "Try it")
    return get_region(page, "Try an input").get_by_role("status")


def test_rules_page_reviews_publishes_and_rolls_back_a_spreadsheet(visit, page, tmp_path):
    visit("rules/orders")
    expect(try_value(page, "6000")).to_contain_text("Rule otherwise sends it to standard")
    with page.expect_download() as download:
        click_button(page, "Download XLSX")
    download.value.save_as(file := tmp_path / "orders.xlsx")
    book = openpyxl.load_workbook(file)

    book.active["C2"], book.active["F2"] = ">= 5000", "huge"
    book.save(file)
    page.get_by_label("Spreadsheet").set_input_files(file)
    expect(page.locator(".notice.danger", has_text="huge").first).to_be_visible()
    expect(page.get_by_role("button", name="Publish")).to_have_count(0)
    page.keyboard.press("Escape")

    book.active["F2"] = "large"
    book.save(file)
    page.get_by_label("Spreadsheet").set_input_files(file)
    expect(page.get_by_role("dialog")).to_contain_text("5 of 14 recent decisions")
    expect(page.get_by_role("dialog")).to_contain_text("both match")
    page.get_by_label("Why this change?").fill("A lower limit")
    click_button(page, "Publish")
    expect(get_region(page, "Versions").locator("tr", has_text="Active")).to_contain_text("A lower limit")
    expect(try_value(page, "6000")).to_contain_text("sends it to large")

    click_button(page, "Roll back")
    click_button(page.get_by_role("dialog"), "Roll back")
    expect(get_region(page, "4 rules")).to_contain_text(">= 10000")

    page.get_by_label("Spreadsheet").set_input_files(file)
    page.get_by_label("Canary").fill("10")
    click_button(page, "Publish")
    click_button(get_region(page, "takes 10% of runs"), "Promote")
    click_button(page.get_by_role("dialog"), "Promote")
    expect(get_region(page, "4 rules")).to_contain_text(">= 5000")


def test_try_input_shows_the_validation_error_of_a_run(visit, page):
    visit("rules/orders")
    expect(try_value(page, "6000")).to_be_visible()
    result = try_value(page, "-5")
    expect(get_region(page, "Try an input").get_by_role("alert")).to_contain_text("greater than 0")
    expect(result).to_have_count(0)


@pytest.mark.parametrize("button", ["Promote", "Stop the canary", "Roll back"])
def test_change_from_an_outdated_page_is_refused(visit, page, seeded, button):
    tables, colleague = LiveTables(seeded.store, seeded.workflows["orders"]), Actor("operator-2")
    published, displayed, unseen = (
        DecisionTable.loads(f"value,action\n>= {limit},large\n-,standard\n", "t.csv") for limit in (1, 2, 3)
    )
    tables.publish(published, colleague)
    tables.publish(displayed, colleague, percent=10)
    # Route handlers run only inside Playwright calls, so no poll is sent between the colleague's two changes.
    page.route("**/rules?*", lambda route: route.continue_())
    visit("rules/orders")
    expect(get_region(page, "takes 10% of runs")).to_be_visible()
    page.get_by_role("button", name=button, exact=True).last.click()
    tables.rollback(colleague)
    revision = tables.publish(unseen, colleague, percent=20)["revision"]

    click_button(page.get_by_role("dialog"), button)
    expect(page.get_by_role("dialog")).to_contain_text("changed since revision")
    assert tables.status()["revision"] == revision

    page.reload()
    expect(get_region(page, "takes 20% of runs")).to_be_visible()
    page.get_by_role("button", name=button, exact=True).last.click()
    click_button(page.get_by_role("dialog"), button)
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert tables.status()["canary"] is None


def test_labelling_page_labels_an_unclassified_text(visit, page):
    visit("rules/support")
    text = page.get_by_role("listitem").filter(has_text="gift vouchers")
    text.get_by_label("Label").select_option("billing")
    click_button(text, "Save")
    expect(page.get_by_text("Nothing to label")).to_be_visible()
    page.get_by_role("link", name="Labelled").click()
    with page.expect_download() as download:
        click_button(page, "Download CSV")
    assert '"Do you sell gift vouchers?","billing"' in download.value.path().read_text()
