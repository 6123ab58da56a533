"""Text deltas: live, replaced by later attempts, masked, and stored only for a reader."""

import random
import signal
import subprocess
import sys
from typing import Annotated

import pytest
from pydantic import BaseModel

from handrail import Agent, Context, Gathered, LocalEngine, Secret, Sensitive, Swarm, Workflow
from handrail.engines import retention
from handrail.models.base import ModelError, Reply
from handrail.runtime.streams import live_text
from handrail.runtime.streams.text_pages import announce_reader, get_stream_namespace
from handrail.runtime.streams.visible_text import VisibleText, mask_reply_text
from handrail.serialization.masking import MASK, StringMatcher
from handrail.testing.models import tool_call
from tests.support.polling import wait_until
from tests.support.streams import (
    Gate,
    check_protocol,
    dump_events,
    list_deltas,
    list_final_texts,
    list_types,
    stream_fragments,
)

AGENT_WORKFLOW = Workflow("asking", Agent("clerk", prompt="Say it.", backoff=0))
IBAN = "GB29NWBK60161331926819"
CRASHING_WORKER = """
import sys, time
from handrail import Agent, LocalEngine, Workflow
from handrail.testing.models import ScriptedModel, use_model

def respond(request):
    request.on_text("A first attempt")
    print(flush=True)
    time.sleep(120)

with use_model(ScriptedModel(respond)):
    LocalEngine(sys.argv[1]).run(Workflow("asking", Agent("clerk", prompt="Say it.", backoff=0)), run_id="a")
"""


class Payee(BaseModel):
    iban: Sensitive[str]


@pytest.fixture(autouse=True)
def _shorten_batches(monkeypatch):
    monkeypatch.setattr(live_text, "LOCAL_BATCH_SECONDS", 0.01)
    monkeypatch.setattr(live_text, "REMOTE_BATCH_SECONDS", 0.05)


def read_through_gates(events, *gates):
    """Open one gate after each delta, so that each fragment is read before the next is sent."""
    collected, closed = [], list(gates)
    for event in events:
        collected.append(event)
        if event.type == "TEXT_MESSAGE_CONTENT" and closed:
            closed.pop(0).open()
    return check_protocol(collected)


def read_first_delta(engine, run_id):
    events = []
    for event in engine.stream(run_id):
        events.append(event)
        if event.type == "TEXT_MESSAGE_CONTENT":
            return events
    raise AssertionError("the stream had no text")


def list_stream_documents(engine, run_id):
    return [document.key for document in engine.store.list_documents(get_stream_namespace(run_id))]


def test_deltas_arrive_before_the_reply_is_recorded(engine, model):
    first, second = Gate(), Gate()
    model.add(stream_fragments("<think>Hm.</think> One, ", first, "two" * 600, second, ", three."))
    handle = engine.start(AGENT_WORKFLOW)
    events = read_through_gates(handle.stream(), first, second)
    assert list_deltas(events)[0] == "One,"
    assert "".join(list_deltas(events)) == handle.result()
    assert "handrail.message_discarded" not in list_types(events)
    assert set(list_stream_documents(engine, handle.id)) <= {"reader"}


def test_reader_resumes_inside_a_message_from_another_engine(local_engine, model):
    gate = Gate()
    model.add(stream_fragments("One,", gate, " two."))
    handle = local_engine.start(AGENT_WORKFLOW)
    first = read_first_delta(local_engine, handle.id)
    gate.open()
    with LocalEngine(local_engine.store.path) as other:
        rest = list(other.stream(handle.id, after=first[-1].cursor))
    assert list_deltas(check_protocol(first + rest)) == ["One,", " two."]


@pytest.mark.parametrize(
    "failure", [ModelError("unavailable", "reset"), Reply("Wrong", stop="cut_off")], ids=["error", "cut_off"]
)
def test_retry_replaces_the_text_of_the_failed_attempt(engine, model, failure):
    gate = Gate()
    model.add(stream_fragments("Wrong", gate, failure), "Right.")
    handle = engine.start(AGENT_WORKFLOW)
    events = read_through_gates(handle.stream(), gate)
    assert list_final_texts(events) == ["Right."]
    start = list_types(events).index("TEXT_MESSAGE_CONTENT") + 1
    for index, event in enumerate(events[start - 1 :], start):
        assert dump_events(handle.stream(event.cursor)) == dump_events(events[index:])


def test_failed_run_leaves_no_partial_text(local_engine, model):
    gate = Gate()
    model.add(stream_fragments("Wrong", gate, ModelError("rejected", "no")))
    events = read_through_gates(local_engine.start(AGENT_WORKFLOW).stream(), gate)
    assert (list_final_texts(events), events[-1].type) == ([], "RUN_ERROR")


def test_replacing_one_message_keeps_a_concurrent_one(local_engine, model):
    def split(names: list[str]) -> list[str]:
        return names

    def merge(results: Gathered[str]) -> None:
        pass

    retried, steady = Gate(), Gate()
    scripts = {
        "a": [stream_fragments("Wrong", retried, ModelError("unavailable", "reset")), lambda _: "Right."],
        "b": [stream_fragments("Steady", steady, " on.")],
    }
    model.add(lambda request: scripts[request.text].pop(0)(request))
    swarm = Swarm(split, Agent("clerk", prompt=lambda name: name, input=str, output=str, backoff=0), merge)
    events = []
    for event in local_engine.start(Workflow("pair", swarm), ["a", "b"]).stream():
        events.append(event)
        if len(list_deltas(events)) == 2:
            retried.open()
        if event.type == "MESSAGES_SNAPSHOT":
            steady.open()
    assert sorted(list_final_texts(check_protocol(events))) == ["Right.", "Steady on."]


def test_reader_in_another_process_replaces_the_text_of_a_killed_worker(local_engine, model):
    local_engine.workflows["asking"] = AGENT_WORKFLOW
    command = [sys.executable, "-c", CRASHING_WORKER, str(local_engine.store.path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        try:
            worker.stdout.readline()
            first = read_first_delta(local_engine, "a")
        finally:
            worker.send_signal(signal.SIGKILL)
    model.add("The second attempt.")
    events = check_protocol([*first, *local_engine.stream("a", after=first[-1].cursor)])
    assert list_deltas(first) == ["A first attempt"]
    assert list_final_texts(events) == [local_engine.get("a").output] == ["The second attempt."]

    assert len(list_stream_documents(local_engine, "a")) == 2  # the announcement, and the dead worker's page
    local_engine.erase("a")
    assert list_stream_documents(local_engine, "a") == []
    assert list_deltas(check_protocol(list(local_engine.stream("a")))) == []


def test_run_without_a_reader_stores_no_deltas(engine, model, monkeypatch):
    gate, checks = Gate(), []
    has_reader = live_text.has_reader
    monkeypatch.setattr(
        live_text, "has_reader", lambda *arguments: checks.append(1) or has_reader(*arguments)
    )
    model.add(stream_fragments("One,", gate, " two."))
    handle = engine.start(AGENT_WORKFLOW)
    wait_until(lambda: len(checks) > 1)
    assert list_stream_documents(engine, handle.id) == []
    gate.open()
    assert handle.result() == "One, two."


def test_pruning_removes_stream_data(engine, model):
    gate = Gate()
    model.add(stream_fragments("One,", gate, " two."))
    handle = engine.start(AGENT_WORKFLOW)
    read_through_gates(handle.stream(), gate)
    announce_reader(engine.store, handle.id)
    handle.wait()
    expired = retention.list_expired_runs(engine.store, 0)
    assert retention.prune_runs(engine.store, expired, engine.caller()) == [handle.id]
    assert list_stream_documents(engine, handle.id) == []


def test_stalled_reader_does_not_block_the_run(local_engine, model):
    gate = Gate()
    model.add(stream_fragments("One", gate, *[" more"] * 2000))
    handle = local_engine.start(AGENT_WORKFLOW)
    events = handle.stream()
    first = next(event for event in events if event.type == "TEXT_MESSAGE_CONTENT")
    gate.open()
    output = handle.result(timeout=60)
    assert first.delta + "".join(list_deltas(events)) == output


def test_sensitive_value_is_masked_across_deltas(engine, model):
    def pay(iban: str, ctx: Context) -> str:
        ctx.emit("paying", f"to {iban}")
        return f"paid {iban}"

    first, second = Gate(), Gate()
    fragments = stream_fragments(f"Paid {IBAN[:9]}", first, f"{IBAN[9:]} and GB2", second, "0.")
    model.add(tool_call("pay", iban=IBAN), fragments)
    agent = Agent("clerk", prompt="Pay {iban}.", input=Payee, tools=[pay])
    events = read_through_gates(
        engine.start(Workflow("paying", agent), {"iban": IBAN}).stream(), first, second
    )
    assert list_deltas(events) == ["Paid ", f"{MASK} and ", "GB20."]
    assert IBAN[:5] not in str(dump_events(events))


def test_secret_is_masked_across_deltas(local_engine, model):
    def log_in(_: None, password: Annotated[str, Secret("streams/password")]) -> None:
        pass

    gate = Gate()
    model.add(stream_fragments("It is qz7", gate, "-kw."))
    with Secret("streams/password").override("qz7-kw"):
        local_engine.run(Workflow("login", log_in), None)
        handle = local_engine.start(AGENT_WORKFLOW)
        assert list_deltas(read_through_gates(handle.stream(), gate)) == ["It is ", f"{MASK}."]


def test_visible_text_is_always_a_prefix_of_the_masked_reply():
    generator = random.Random(0)
    for _ in range(1500):
        matcher = StringMatcher()
        matcher.add("".join(generator.choices("ab ", k=generator.randint(2, 6))) for _ in range(3))
        pieces = ["a", "b", " ", "c", "ab", "<", "<think>", "</think>"]
        text = "".join(generator.choices(pieces, [9, 9, 4, 2, 3, 1, 1, 1], k=20))
        text = generator.choice(["", "<think>\nab</think>"]) + "c" + text
        visible, expected = VisibleText(matcher), mask_reply_text(text, matcher)
        for end in sorted(generator.sample(range(len(text) + 1), 10)):
            assert expected.startswith(visible.compute_prefix(text[:end])), (matcher.known, text, end)
