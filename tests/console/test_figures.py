"""The overview, the timeline and the audit trail show true figures."""

import re
import sqlite3
from contextlib import closing
from datetime import date, datetime, time

import pytest
from playwright.sync_api import expect

from handrail import Actor, Agent, Chain, Gathered, Swarm, Workflow, clock
from handrail.testing import skip_time
from handrail.testing.models import Reply, ScriptedModel
from tests.console.locators import get_region, get_row
from tests.console.seed import orders, split_range

OPERATOR = Actor("operator-1")


@pytest.fixture
def add_workflow(backend):
    """Serve a workflow, and return it. Also resets the clock after the test."""
    yield lambda workflow: backend._register_workflow(workflow) or workflow
    clock.reset()


def sum_numbers(numbers: Gathered[int]) -> int:
    return sum(numbers.results)


def test_overview_covers_the_whole_period_and_marks_a_partial_cost(visit, page, seeded, add_workflow):
    def check(number: int) -> int:
        return 1 // (number % 14)

    def build_agent(name, model_name):
        model = ScriptedModel(Reply("fine", input_tokens=1000, output_tokens=1000), name=model_name)
        return Agent(name, model=model, prompt="Answer.")

    checks = add_workflow(Workflow("checks", check))
    clock.skip(-3 * 86_400)
    for number in range(1100):
        if number == 50:
            clock.reset()
        seeded.run(checks, number)
    agents = Chain(build_agent("a", "openai:gpt-4o-mini"), build_agent("b", "openai:custom"))
    seeded.run(add_workflow(Workflow("mixed", agents)), "Hi", run_id="mixed")

    visit("overview/checks")
    expect(page.locator(".metrics")).to_contain_text("Runs1,100Failed79")
    expect(get_region(page, "Volume").get_by_role("listitem").first).to_contain_text("50 runs, 4 failed")
    expect(page.locator(".u-legend")).to_contain_text("Runs1,100Failed79")
    for address in ("overview/mixed", "runs/mixed"):
        visit(address)
        expect(page.locator(".metrics")).to_contain_text("$0.00075 (partial)")


def test_overview_shows_no_rate_without_a_finished_run_and_fits_a_phone(visit, page):
    page.set_viewport_size({"width": 360, "height": 640})
    visit("overview/claims")
    for workflow, expected_rate in (("refunds", "–"), ("support", "0%")):
        expect(page.locator("tr", has=get_row(page, workflow)).locator("td").nth(2)).to_have_text(
            expected_rate
        )
    steps = get_region(page, "Steps, slowest first")
    assert steps.locator(".swatch").first.bounding_box()["width"] > 250
    box = steps.locator("td[data-title=Cost]").first.bounding_box()
    assert box["x"] + box["width"] <= 360
    expect(steps.get_by_title("fail", exact=True)).to_be_visible()  # it has failures, but no duration


def test_run_list_filters_by_yesterday(visit, page, seeded):
    midnight = datetime.combine(date.today(), time()).timestamp()
    for run_id, hours in (("earlier", 26), ("yesterday", 22)):
        clock.skip(midnight - hours * 3600 - clock.now())
        seeded.run(orders, {"sku": "P-1", "value": 1}, run_id=run_id)
    clock.reset()
    visit("runs")
    page.get_by_label("Started").select_option("Yesterday")
    expect(page.locator("[data-row]")).to_have_text(["yesterday"])
    expect(page.locator("tbody time")).to_have_text(re.compile("^(2. h|1 d) ago$"))


def test_timeline_shows_the_time_spent_paused_and_failed(visit, page, seeded, add_workflow):
    errors = [ConnectionError("the bank is down")]

    def prepare(number: int) -> int:
        seeded.pause("delayed", actor=OPERATOR)
        skip_time(3)
        return number

    def pay(number: int) -> int:
        if errors:
            raise errors.pop()
        return number

    seeded.run(add_workflow(Workflow("delayed", Chain(prepare, pay))), 1, run_id="delayed")
    skip_time(29)
    seeded.resume("delayed")
    skip_time(86_400)
    seeded.resume("delayed", actor=OPERATOR)

    visit("runs/delayed")
    expect(get_row(page, "paused").first).to_contain_text(re.compile(r"3\d s$"))
    expect(get_row(page, "failed until resumed by operator-1")).to_contain_text("1 d")
    expect(page.get_by_label("Time by step")).to_contain_text("100% failed at pay")


def test_timeline_counts_a_failed_swarm_once(visit, page, seeded, add_workflow):
    def divide(number: int) -> int:
        skip_time(10)
        return 1 // number

    swarm = add_workflow(Workflow("dividing", Swarm(split_range, divide, sum_numbers, name="numbers")))
    assert seeded.run(swarm, 1, run_id="dividing").status == "failed"
    for expected_count in (1, 2):
        visit("runs/dividing")
        page.reload()
        expect(page.locator("button.span.failed:not(.branch)")).to_have_count(expected_count)
        shares = page.get_by_label("Time by step").locator("strong").all_inner_texts()
        assert 90 < sum(float(share.rstrip("%")) for share in shares) < 100.2
        skip_time(20)
        seeded.resume("dividing")


def test_run_page_names_a_tampered_first_or_last_record(visit, page, seeded):
    for run_id, aggregate in (("order-1", "min"), ("order-2", "max")):
        with closing(sqlite3.connect(seeded.store.path)) as store, store:
            [(seq,)] = store.execute(f"SELECT {aggregate}(seq) FROM journal WHERE run_id = ?", [run_id])
            store.execute(
                "UPDATE journal SET header = header || ' ' WHERE run_id = ? AND seq = ?", [run_id, seq]
            )
        visit("runs")
        expect(page.locator("tr", has=page.get_by_text(run_id, exact=True))).to_contain_text("Damaged record")
        visit(f"runs/{run_id}")
        expect(page.get_by_role("alert")).to_contain_text(f"Verification failed. Record {seq} was changed")


def test_run_page_notes_an_earlier_definition_and_links_a_backfill(visit, page, seeded, add_workflow):
    errors = [ConnectionError("no answer")]

    def fetch(number: int) -> int:
        if number == 1 and errors:
            raise errors.pop()
        return number

    swarm = add_workflow(
        Workflow("fetching", Swarm(split_range, fetch, sum_numbers, name="numbers", minimum=1))
    )
    seeded.run(swarm, 2, run_id="partial")
    backfill = seeded.backfill("partial")
    visit("runs/partial")
    expect(get_row(page, "1 backfilled")).to_be_visible()
    expect(page.get_by_text("1 missing")).to_have_count(0)
    expect(page.locator(".node").first).to_be_visible()
    expect(page.get_by_text("an earlier version of the workflow")).to_have_count(0)
    page.get_by_role("link", name="Its backfill").click()
    expect(page.get_by_role("heading", name=backfill.id)).to_be_visible()

    add_workflow(Workflow(orders.name, fetch))
    visit("runs/order-1")
    expect(page.get_by_text("This run used an earlier version of the workflow")).to_be_visible()
