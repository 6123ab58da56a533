import asyncio
import re

import pytest
from playwright.sync_api import expect

from handrail import LocalEngine, WorkflowContext, workflow
from handrail.api.local import ServingEngine
from tests.console.locators import get_region, get_row


def get_quote(supplier: str) -> int:
    return len(supplier)


def pay(total: int) -> int:
    return total


@workflow
async def procure(ctx: WorkflowContext) -> int:
    quotes = await asyncio.gather(ctx.call(get_quote, "acme"), ctx.call(get_quote, "globex"))
    return await ctx.call(pay, min(await ctx.call(get_quote, "initech"), *quotes))


@pytest.fixture
def backend(tmp_path):
    with LocalEngine(tmp_path / "runs.db") as engine:
        engine.run(procure, run_id="p-1")
    with ServingEngine(tmp_path / "runs.db", [procure]) as engine:
        yield engine


def test_run_page_shows_calls_by_name(visit, page):
    visit("runs/p-1")
    graph = page.get_by_label("The path taken")
    expect(graph).to_contain_text("×3")
    expect(graph.locator(".node")).to_have_count(5)
    expect(graph.locator(".node.taken")).to_have_count(5)
    expect(page.locator("main")).not_to_contain_text("get_quote.")


def test_concurrent_call_opens_to_its_argument_and_result(visit, page):
    visit("runs/p-1")
    get_row(page, "procure / calls").click()
    expect(page.locator(".detail small").first).to_be_visible()
    expect(get_region(page, "Output")).to_have_count(0)
    page.locator(".branches [data-row]").first.click()
    expect(get_region(page, "Input")).to_contain_text(re.compile("acme|globex"))
    expect(get_region(page, "Output")).to_contain_text(re.compile("[46]"))
