"""People answer a conversation from the inbox and from its page, and lose nothing that they type."""

import pytest
from playwright.sync_api import expect

from handrail import HumanAgent
from handrail.api.local import ServingEngine
from handrail.testing import tool_call
from tests.console.conftest import MANAGER
from tests.console.locators import click_button, get_region, get_row
from tests.support.conversations import ALICE, BILLING_AGENT, OPERATOR, build_chat
from tests.support.streams import Gate, stream_fragments

CHAT = build_chat(handoffs=[BILLING_AGENT, HumanAgent("desk", roles=["manager"])])


@pytest.fixture
def backend(tmp_path, model):
    with ServingEngine(tmp_path / "runs.db", [CHAT]) as engine:
        yield engine


def test_inbox_shows_a_reply_task_as_messages_and_sends_the_reply(backend, model, visit, page):
    model.add(tool_call("transfer_to_desk"))
    backend.start(CHAT, "I want a person", run_id="c-1", actor=ALICE).wait(20)
    page.get_by_label("Approval").select_option("Replies to users")
    get_row(page, "I want a person").click()
    expect(get_region(page, "Recent messages").locator(".bubble")).to_have_text(["I want a person"])
    click_button(page, "Reply")
    page.get_by_label("Your reply to the user").fill("Here I am.")
    page.get_by_role("link", name="Open the run").click()
    expect(get_region(page, "Conversation")).to_be_visible()
    page.go_back()
    page.get_by_label("Hand the conversation back").check()
    click_button(page, "Send")
    expect(page.get_by_text("Reply sent")).to_be_visible()
    run = backend.wait("c-1", 20)
    assert (run.messages[-1].text, run.messages[-1].author) == ("Here I am.", MANAGER.id)
    assert not run.conversation.is_human


def test_chat_never_sends_an_unsent_reply_as_the_user(backend, model, visit, page):
    model.add("Hello.")
    backend.start(CHAT, "Hi", run_id="c-1", actor=MANAGER).wait(20)
    visit("runs/c-1")
    click_button(page, "Take over")
    page.get_by_label("Your reply to the user").fill("It arrives today.")
    backend.send("c-1", "release", actor=OPERATOR)
    click_button(page, "Take over and send")
    expect(page.locator(".message.human")).to_contain_text("It arrives today.")
    expect(page.locator(".bubble")).to_have_count(3)


def test_chat_shows_a_queued_message_until_its_turn_starts(backend, model, visit, page):
    gate = Gate()
    model.add(stream_fragments("One", gate, " moment."), "Yes.")
    backend.start(CHAT, "Hi", run_id="c-1", actor=MANAGER)
    visit("runs/c-1")
    expect(page.locator(".streaming")).to_have_text("One")
    page.get_by_label("Your message to the agent").fill("Still there?")
    click_button(page, "Send")
    expect(page.locator(".queued")).to_contain_text("Still there?")
    gate.open()
    expect(page.locator(".bubble")).to_have_text(["Hi", "One moment.", "Still there?", "Yes."])


def test_graph_marks_only_the_agents_that_spoke(backend, model, visit, page):
    model.add(tool_call("track", order=1), "It is in Leeds.")
    backend.start(CHAT, "Where is it?", run_id="c-1", actor=ALICE).wait(20)
    visit("runs/c-1?tab=timeline")
    expect(page.locator(".node.taken", has_text="clerk")).to_have_count(1)
    expect(page.locator(".node.taken", has_text="billing")).to_have_count(0)


def test_take_over_stops_a_streaming_reply(backend, model, visit, page):
    gate = Gate()
    model.add(stream_fragments("Your refund is", gate, " refused."))
    backend.start(CHAT, "Hi", run_id="c-1", actor=ALICE)
    visit("runs/c-1")
    expect(page.locator(".streaming")).to_have_text("Your refund is")
    with page.expect_response("**/take-over*"):
        click_button(page, "Take over")
    gate.open()
    expect(page.get_by_label("Your reply to the user")).to_be_visible()
    expect(page.locator(".bubble")).to_have_text(["Hi"])
