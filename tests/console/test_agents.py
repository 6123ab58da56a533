"""Transcripts, live text, conversations, limits and the graph of an agent."""

import re

import pytest
from playwright.sync_api import expect

from handrail import Agent, Budget, Chain, ConcurrencyLimit, LocalEngine, RateLimit, Workflow, step
from handrail.api.local import ServingEngine
from handrail.testing import tool_call
from tests.console.locators import click_button, get_region, get_row
from tests.support.conversations import ALICE, build_chat
from tests.support.streams import Gate, stream_fragments
from tests.support.transcripts import build_support_workflow


@step(
    limits=[RateLimit("suppliers", 4, per=3600, key=lambda tenant: tenant), ConcurrencyLimit("database", 10)]
)
def load_question(tenant: str) -> str:
    return f"A question of {tenant}"


WRITING = Workflow("writing", Agent("writer"))
LIMITED = Workflow(
    "limited", Chain(load_question, Agent("writer")), budget=Budget(calls=5, window="month", name="monthly")
)
CHAT = build_chat()


@pytest.fixture
def runner(tmp_path, model):
    with LocalEngine(tmp_path / "runs.db") as engine:
        yield engine


@pytest.fixture
def backend(runner):
    with ServingEngine(runner.store.path, [build_support_workflow(), WRITING, LIMITED, CHAT]) as engine:
        yield engine


def assert_fits_phone(page):
    page.set_viewport_size({"width": 375, "height": 760})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_agent_step_shows_a_transcript_and_no_internal_data(runner, visit, page):
    runner.run(build_support_workflow(), 7, run_id="s-1")
    visit("runs/s-1")
    get_row(page, "check_stock").click()
    transcript = get_region(page, "Transcript")
    expect(transcript.locator(".prompt")).to_contain_text("Where is order 7?")
    expect(transcript.locator(".tool", has_text="find_order")).to_contain_text(
        re.compile(r"\d m?s.*7.*Leeds")
    )
    expect(transcript.locator(".tool", has_text="check_stock")).to_contain_text("no item <b>A-1</b>")
    for text in ("Throttled", "overloaded", "attempt 2", "It is in Leeds.", "(900 cached)"):
        expect(transcript).to_contain_text(text)
    expect(page.get_by_label("Time by activity")).to_contain_text(
        re.compile("Tools.*Throttling.*Back-off.*Other")
    )
    expect(page.locator(".detail")).not_to_contain_text(re.compile("Reply|Uses|Tool ms"))
    expect(get_region(page, "Budgets")).to_contain_text("3 of 10 calls")  # a throttled request is not a call
    assert_fits_phone(page)


def test_graph_attaches_a_self_loop_to_its_node_and_labels_it_plainly(runner, visit, page):
    runner.run(build_support_workflow(), 7, run_id="s-1")
    visit("runs/s-1")
    loop = page.locator(".self-loop.taken")
    expect(loop.locator("text")).to_have_text("calls tools")
    expect(page.locator(".run")).not_to_contain_text(re.compile("again|lanes"))
    node = page.locator('[data-id="clerk/clerk"] > rect').bounding_box()
    curve = loop.locator("path").bounding_box()
    assert curve["x"] < node["x"] + node["width"] + 2 < curve["x"] + curve["width"]
    assert node["y"] < curve["y"] + curve["height"] / 2 < node["y"] + node["height"]


def test_timeline_streams_a_reply_before_it_ends(backend, model, visit, page):
    first_gate, second_gate = Gate(), Gate()
    model.add(stream_fragments("One,", first_gate, " two,", second_gate, " three."))
    backend.start(WRITING, "Count", run_id="w-1")
    visit("runs/w-1")
    replies = get_region(page, "Replies in progress")
    expect(replies.locator(".streaming")).to_have_text("One,")
    first_gate.open()
    expect(replies.locator(".streaming")).to_have_text("One, two,")
    second_gate.open()
    get_row(page, "writer").filter(has_not_text="model call").click()
    expect(get_region(page, "Transcript")).to_contain_text("One, two, three.")
    expect(replies).to_have_count(0)


def test_chat_lets_a_person_take_over_reply_and_hand_back(runner, backend, model, visit, page):
    gate = Gate()
    model.add(tool_call("track", order=1), "It is in Leeds.", stream_fragments("You are", gate, " welcome."))
    runner.run(CHAT, "Where is <i>it</i>?", run_id="c-1", actor=ALICE)
    visit("runs/c-1")
    chat = get_region(page, "Conversation")
    expect(chat.locator(".bubble")).to_have_text(["Where is <i>it</i>?", "It is in Leeds."])
    click_button(chat, "Take over")
    chat.get_by_label("Your reply to the user").fill("It arrives today.")
    click_button(chat, "Send and hand back")
    expect(chat.locator(".human")).to_contain_text(re.compile("manager-1.*It arrives today."))
    expect(chat.get_by_role("status")).to_have_text("clerk has this conversation.")

    backend.send("c-1", "message", "Thanks", actor=ALICE)
    expect(chat.locator(".streaming")).to_have_text("You are")
    gate.open()
    expect(chat.locator(".streaming")).to_have_count(0)
    expect(chat.locator(".bubble").last).to_have_text("You are welcome.")
    expect(chat.locator(".bubble")).to_have_count(5)
    expect(get_region(page, "Budgets")).to_contain_text(re.compile("The default.*turns.*of 500,000 tokens"))
    assert_fits_phone(page)
    chat.get_by_role("link", name="Transcript").first.click()
    expect(get_region(page, "Transcript")).to_contain_text("order 1 of alice is in Leeds")
    expect(page.locator(".detail")).not_to_contain_text("Turn count")


def test_limits_page_shows_use_and_finds_a_key(runner, model, visit, page):
    model.add(lambda request: "An answer")
    for tenant in ("acme", "acme", "globex"):
        runner.run(LIMITED, tenant)
    visit("limits")
    expect(get_region(page, "Budgets")).to_contain_text("3 of 5 calls")
    expect(get_region(page, "Concurrency limits")).to_contain_text("0 of 10 permits")
    expect(get_region(page, "Rate limits").get_by_role("meter")).to_have_count(2)
    page.get_by_label("Key", exact=True).fill("acme")
    click_button(page, "Filter")
    expect(get_region(page, "Rate limits")).to_contain_text(re.compile("key acme.*2 of 4 requests"))
    assert_fits_phone(page)
