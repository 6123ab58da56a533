"""A reply that quotes a tool's sensitive value is masked, in whichever lane its step runs."""

import threading
from itertools import count
from typing import Any

import pytest
from pydantic import BaseModel

from handrail import Agent, Approval, Chain, Conversation, Sensitive, Workflow, tool
from handrail.patterns.conversation.history import read_messages
from handrail.runtime.frame import Frame
from handrail.runtime.lane import Lane
from handrail.runtime.private_values import clear_private_values
from handrail.testing import tool_call
from tests.support.actors import MANAGER
from tests.support.conversations import ALICE, APPROVED_REFUND, OPERATOR, build_chat
from tests.support.streams import list_final_texts

PASSWORD = 'correct"horse'


class Login(BaseModel):
    password: Sensitive[str]


def get_login() -> Login:
    return Login(password=PASSWORD)


def answer(request):
    if request.system.startswith("Summarize"):
        return f"The password is {PASSWORD}."
    return f"It is {PASSWORD}." if request.messages[-1].text == "Which password?" else "Fine."


def check_last_reply(engine):
    assert read_messages(Lane.load(engine.store, "c-1"))[-1].text == "It is ********."
    assert list_final_texts(engine.stream("c-1"))[-1] == "It is ********."


@pytest.mark.parametrize("is_approval_pending", [False, True])
def test_sensitive_value_stays_masked_after_a_summary(engine, model, is_approval_pending):
    model.add(tool_call("get_login"), *[tool_call("refund", amount=150)] * is_approval_pending, answer)
    chat = build_chat(Agent("clerk", tools=[get_login, APPROVED_REFUND]), max_history_tokens=200)
    engine.run(chat, "Find my login", run_id="c-1", actor=ALICE)

    for text in ("word " * 200, "word " * 200, "Which password?"):
        engine.send("c-1", "message", text)

    check_last_reply(engine)


def test_sensitive_value_of_a_late_result_is_masked(engine, model):
    model.add([tool_call("get_login"), tool_call("refund", amount=150)], answer)
    approved_login = tool(get_login, approval=Approval("login", roles=["manager"]))
    chat = build_chat(Agent("clerk", tools=[approved_login, APPROVED_REFUND]))
    engine.run(chat, "Find my login", run_id="c-1", actor=ALICE)
    engine.send("c-1", "reply", "One moment.", actor=OPERATOR)
    [task] = [task for task in engine.tasks() if not task.data]
    engine.approve(task.id, actor=MANAGER)

    engine.send("c-1", "release", actor=OPERATOR)
    engine.send("c-1", "message", "Which password?")

    check_last_reply(engine)


def get_untyped_login() -> Any:
    return get_login()


@pytest.mark.parametrize("login_tool", [get_login, get_untyped_login])
def test_message_that_quotes_an_inline_result_is_masked(engine, model, login_tool):
    model.add(tool_call(login_tool.__name__), "Found.", "Yes.")
    engine.run(build_chat(Agent("clerk", tools=[login_tool])), "Find my login", run_id="c-1")

    engine.send("c-1", "message", f"Is it {PASSWORD}?")

    assert read_messages(Lane.load(engine.store, "c-1"))[-2].text == "Is it ********?"


def test_message_that_quotes_a_value_of_a_pending_tool_is_masked(engine, model):
    def find_login(user: str) -> Login:
        return get_login()

    reset = tool(Chain(find_login, Approval("reset", roles=["manager"]), ignore_login), name="reset")
    model.add(tool_call("reset", value="alice"), "Yes.")
    engine.run(build_chat(Agent("clerk", tools=[reset])), "Reset my login", run_id="c-1")
    assert engine.tasks()

    engine.send("c-1", "message", f"Is it {PASSWORD}?")

    assert read_messages(Lane.load(engine.store, "c-1"))[-2].text == "Is it ********?"


def test_result_that_was_checkpointed_before_a_crash_is_masked(local_engine, model, monkeypatch):
    def crash_after_the_checkpoint(frame, key, *args):
        save_checkpoint(frame, key, *args)
        if key.startswith("tool:"):
            raise KeyboardInterrupt

    def get_status() -> str:
        assert has_crashed.wait(30)
        return "open"

    has_crashed, save_checkpoint = threading.Event(), Frame.save_checkpoint
    model.add([tool_call("get_login"), tool_call("get_status")], f"It is {PASSWORD}.")
    with monkeypatch.context() as patch:
        patch.setattr(Frame, "save_checkpoint", crash_after_the_checkpoint)
        with pytest.raises(KeyboardInterrupt):
            local_engine.run(build_chat(Agent("clerk", tools=[get_login, get_status])), "Hi", run_id="c-1")
    has_crashed.set()

    local_engine.resume("c-1")

    check_last_reply(local_engine)


def test_compaction_does_not_store_earlier_values_again(local_engine, model):
    def call_then_answer(request):
        return tool_call("get_login") if request.messages[-1].text == "Find my login" else "Fine."

    def count_copies():
        records = local_engine.store.read("c-1", "")
        return sum(local_engine.store.get_payload(record).count(b"horse") for record in records)

    def send_long_messages():
        for _ in range(8):
            local_engine.send("c-1", "message", "word " * 200)

    model.add(call_then_answer)
    chat = build_chat(Agent("clerk", tools=[get_login]), max_history_tokens=200)
    local_engine.run(chat, "Find my login", run_id="c-1")
    send_long_messages()
    copy_count = count_copies()

    send_long_messages()

    assert count_copies() == copy_count > 0


def ignore_login(login: Login) -> None:
    return None


@pytest.mark.parametrize("is_approval_pending", [False, True])
def test_new_process_masks_old_values_without_reading_the_whole_journal(
    local_engine, model, monkeypatch, is_approval_pending
):
    tokens = (f"token-{number}-secret" for number in count())

    def issue_token() -> Login:
        return Login(password=next(tokens))

    def call_then_answer(request):
        return tool_call("issue_token") if request.messages[-1].text == "A token, please" else "Fine."

    model.add(*[tool_call("refund", amount=150)] * is_approval_pending, call_then_answer)
    conversation = Conversation(Agent("clerk", tools=[issue_token, APPROVED_REFUND]), max_history_tokens=300)
    local_engine.run(
        Workflow("chat", Chain(ignore_login, conversation)), Login(password=PASSWORD), run_id="c-1"
    )
    for text in ["Hi", *["A token, please", "word " * 300] * 3, *["word " * 150] * 12]:
        local_engine.send("c-1", "message", text)
    store, read_seqs = local_engine.store, []
    get_payload = store.get_payload
    monkeypatch.setattr(
        store, "get_payload", lambda record: read_seqs.append(record.seq) or get_payload(record)
    )
    clear_private_values()

    local_engine.send("c-1", "message", f"{PASSWORD} token-0-secret token-2-secret")

    root = Lane.load(store, "c-1")
    assert read_messages(root)[-2].text == "******** ******** ********"
    assert len(set(read_seqs)) < root.seq / 3
