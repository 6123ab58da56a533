"""Conversations are rerun with their recorded messages, approvals and people's replies."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest

from handrail import Actor, Agent, Approval, Conversation, HumanAgent, Workflow, evaluate, tool
from handrail.engines.evaluation.export import export_dataset
from handrail.errors import NeedsHumanError
from handrail.models.base import ModelError, Reply
from handrail.testing import ScriptedModel, skip_time, tool_call, use_model
from tests.support.evaluation import get_only_case, list_differences
from tests.support.polling import wait_until

USER, MANAGER = Actor("user-1"), Actor("manager-1", ("manager",))


def build_chat(effects, amount=20, greeting="Hello", on_request=lambda text: None):
    def look_up() -> str:
        effects.append("look_up")
        return "shipped"

    def refund(amount: int) -> str:
        effects.append(amount)
        return "refunded"

    def reply(request):
        on_request(text := request.messages[-1].text)
        replies = {
            "status": tool_call("look_up"),
            "money back": tool_call("refund", amount=amount),
            "a person": tool_call("transfer_to_support"),
        }
        return replies.get(text, f"{greeting}, you wrote {len(request.messages)} message(s)")

    tools = [look_up, tool(refund, approval=Approval("sign_off", roles=["manager"]))]
    clerk = Agent("clerk", prompt="{input}", tools=tools, model=ScriptedModel(reply))
    return Workflow("chat", Conversation(clerk, handoffs=[HumanAgent("support", roles=["manager"])]))


def send_message(engine, text):
    return engine.send("c-1", "message", text, actor=USER)


def test_conversation_reproduces_without_effects(engine, tmp_path):
    effects = []
    engine.run(build_chat(effects), "status", run_id="c-1", actor=USER)
    send_message(engine, "money back")
    send_message(engine, "Are you there?")  # while the refund waits for its approval
    engine.approve(engine.tasks()[0].id, actor=MANAGER)
    send_message(engine, "a person")
    engine.supply(engine.tasks()[0].id, {"text": "Here I am", "release": True}, actor=MANAGER)
    send_message(engine, "Thanks")
    export_dataset(build_chat(effects), engine, tmp_path / "chats.jsonl")

    for source in ({"engine": engine}, {"dataset": tmp_path / "chats.jsonl"}):
        for recorded_model in (True, False):
            report = evaluate(build_chat(effects), recorded_model=recorded_model, **source)
            assert (list_differences(report), report.counts["same"], report.unscored_count) == ([], 1, 0)
    assert list_differences(evaluate(build_chat(effects, amount=999), engine))[0].endswith(
        "$.amount: 20 -> 999"
    )
    assert effects == ["look_up", 20]


@pytest.mark.parametrize("ending", ["closed", "idle"])
def test_conversation_reproduces_its_ending(sampled_engine, ending, tmp_path):
    sampled_engine.run(chat := build_chat([]), "status", run_id="c-1", actor=USER)
    send_message(sampled_engine, "Thanks")
    if ending == "closed":
        sampled_engine.send("c-1", "close", actor=USER)
    else:
        skip_time(timedelta(days=31))
        sampled_engine.sweep()
    export_dataset(chat, sampled_engine, tmp_path / "chats.jsonl")

    assert sampled_engine.get("c-1").output.reason == ending
    assert_reproduced(chat, sampled_engine)
    assert evaluate(chat, dataset=tmp_path / "chats.jsonl", recorded_model=True).counts["same"] == 1


@contextmanager
def open_sender(engine):
    """Yield a function that sends a message from the client's own thread, and returns once it is queued."""
    futures = []

    def count_events():
        return sum(record.kind == "event" for record in engine.journal("c-1"))

    def send_during_turn(text):
        event_count = count_events()
        futures.append(pool.submit(send_message, engine, text))
        wait_until(lambda: count_events() > event_count, interval_seconds=0.02)

    with ThreadPoolExecutor() as pool:
        yield send_during_turn
    assert [future.exception() for future in futures] == [None] * len(futures)


def test_conversation_reproduces_an_interrupt(engine):
    def interrupt_on_status(text):
        if text == "status":
            send_during_turn({"text": "Never mind", "interrupt": True})

    effects = []
    with open_sender(engine) as send_during_turn:
        engine.run(build_chat(effects, on_request=interrupt_on_status), "status", run_id="c-1", actor=USER)

    report = evaluate(build_chat(effects), engine, recorded_model=True)
    assert (list_differences(report), report.counts["same"], effects) == ([], 1, [])


def test_conversation_reproduces_an_interrupt_during_an_inline_tool(sampled_engine):
    class InterruptingEffects(list):
        def append(self, effect):
            super().append(effect)
            send_during_turn({"text": "Never mind", "interrupt": True})

    effects = InterruptingEffects()
    with open_sender(sampled_engine) as send_during_turn:
        sampled_engine.run(build_chat(effects), "status", run_id="c-1", actor=USER)

    assert_reproduced(build_chat(effects), sampled_engine)
    assert effects == ["look_up"]


def assert_reproduced(chat, engine):
    for recorded_model in (True, False):
        report = evaluate(chat, engine, recorded_model=recorded_model)
        assert (list_differences(report), report.counts["same"], report.unscored_count) == ([], 1, 0)


def test_conversation_reproduces_messages_that_were_queued(sampled_engine):
    def send_more(text):
        for queued_text in ("Second", "status", "Fourth") if text == "First" else ():
            send_during_turn(queued_text)

    with open_sender(sampled_engine) as send_during_turn:
        sampled_engine.run(build_chat([], on_request=send_more), "First", run_id="c-1", actor=USER)
    assert_reproduced(build_chat([]), sampled_engine)


def test_conversation_reproduces_approvals_in_their_recorded_order(sampled_engine):
    def refund(amount: int) -> str:
        return f"refunded {amount}"

    def reply(request):
        text = request.messages[-1].text
        return tool_call("refund", amount=int(text)) if text.isdecimal() else f"You said: {text}"

    tools = [tool(refund, approval=Approval("sign_off", roles=["manager"]))]
    chat = Workflow("chat", Conversation(Agent("clerk", tools=tools, model=ScriptedModel(reply))))
    sampled_engine.run(chat, "10", run_id="c-1", actor=USER)
    send_message(sampled_engine, "20")
    for task in sorted(sampled_engine.tasks(), key=lambda task: -task.data["amount"]):
        sampled_engine.approve(task.id, actor=MANAGER)

    assert_reproduced(chat, sampled_engine)


def test_conversation_reproduces_a_failed_summary(sampled_engine):
    model = ScriptedModel(
        lambda request: Reply(stop="filtered") if request.system.startswith("Summarize") else "Fine."
    )
    chat = Workflow("chat", Conversation(Agent("clerk", model=model), max_history_tokens=100))
    sampled_engine.run(chat, "word " * 200, run_id="c-1", actor=USER)
    send_message(sampled_engine, "Hello")

    assert_reproduced(chat, sampled_engine)


def test_conversation_reproduces_a_summary_that_shrank_to_fit(sampled_engine):
    model = ScriptedModel(
        lambda request: ModelError("context", "too long") if len(request.text) > 8000 else "Fine."
    )
    chat = Workflow("chat", Conversation(Agent("clerk", model=model)))
    sampled_engine.run(chat, "word " * 20_000, run_id="c-1", actor=USER)
    assert send_message(sampled_engine, "Hello").messages[-1].text == "Fine."

    assert_reproduced(chat, sampled_engine)


@pytest.mark.parametrize("first_message", ["Hi", "money back"], ids=["inline", "branch"])
def test_conversation_reproduces_a_model_that_raised(sampled_engine, first_message):
    def raise_on_crash(text):
        if text == "crash":
            raise ValueError("no reply")

    sampled_engine.run(
        chat := build_chat([], on_request=raise_on_crash), first_message, run_id="c-1", actor=USER
    )
    for text in ("crash", "status", "crash", "Thanks"):
        send_message(sampled_engine, text)

    assert_reproduced(chat, sampled_engine)


@pytest.mark.parametrize("tool_names", [["escalate"], ["look_up", "escalate"]], ids=len)
def test_conversation_reproduces_a_tool_that_asked_for_a_person(sampled_engine, tool_names):
    effects = []

    def look_up() -> str:
        effects.append("look_up")
        return "shipped"

    def escalate() -> str:
        effects.append("escalate")
        raise NeedsHumanError("ask a person")

    calls = [tool_call(name) for name in tool_names]
    model = ScriptedModel(lambda request: calls if request.messages[-1].text == "help" else "Fine.")
    chat = Workflow("chat", Conversation(Agent("clerk", tools=[look_up, escalate], model=model)))
    sampled_engine.run(chat, "Hi", run_id="c-1", actor=USER)
    assert send_message(sampled_engine, "help").messages[-1].error.type == "NeedsHumanError"
    send_message(sampled_engine, "Thanks")

    assert_reproduced(chat, sampled_engine)
    assert sorted(effects) == sorted(tool_names)


def test_conversation_needs_no_configured_model_offline(sampled_engine):
    chat = Workflow("chat", Conversation(Agent("clerk")))
    with use_model(ScriptedModel(lambda request: "Fine.")):
        sampled_engine.run(chat, "Hi", run_id="c-1", actor=USER)
        send_message(sampled_engine, "Thanks")

    assert get_only_case(evaluate(chat, sampled_engine, recorded_model=True)) == ("same", [])
    assert evaluate(chat, sampled_engine, model=ScriptedModel(lambda request: "Good.")).ok


def test_conversation_replies_are_scored_and_failed_turns_regress(sampled_engine, tmp_path):
    def is_polite(first_message, recorded_turns, new_turns):
        return all(turn["reply"].startswith("Hello") for turn in new_turns)

    sampled_engine.run(build_chat([]), "Hi", run_id="c-1", actor=USER)
    send_message(sampled_engine, "Hi again")
    rude = build_chat([], greeting="What")

    assert (evaluate(rude, sampled_engine).ok, evaluate(rude, sampled_engine, scorers=[is_polite]).ok) == (
        True,
        False,
    )
    failing = build_chat([], on_request=lambda text: 1 / 0)
    assert list_differences(evaluate(failing, sampled_engine))[0].endswith(
        '$[0].error: null -> "ZeroDivisionError"'
    )
    (tmp_path / "a.csv").write_text('input,expected\nHi,"Hello, you wrote 1 message(s)"\n')
    assert [evaluate(chat, dataset=tmp_path / "a.csv").ok for chat in (build_chat([]), rude)] == [True, False]
