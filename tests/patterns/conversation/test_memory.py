"""What a process caches of conversations is bounded in bytes, and ends with their erasure."""

import gc
import tracemalloc

import pytest

from handrail import Agent, LocalEngine
from handrail.engines import local, retention
from handrail.models.base import Model, Reply
from handrail.patterns.agent import transcript
from handrail.runtime import fragment_cache
from handrail.runtime.run_cache import RunCache
from tests.support.conversations import OPERATOR, build_chat, list_texts

MESSAGE_BYTES = 500_000


class StatelessModel(Model):
    """Unlike a ScriptedModel, it keeps no request."""

    name = "stateless"

    def complete(self, request):
        return Reply("OK", input_tokens=1, output_tokens=1)

    def estimate_max_input_tokens(self, request):
        return 1


CHAT = build_chat(Agent("clerk", instructions="Help.", model=StatelessModel()))


def build_text(index):
    return str(index).ljust(MESSAGE_BYTES, "x")


def measure_retained_bytes(action):
    tracemalloc.start()
    try:
        action()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def start_chat(engine, run_id):
    """Also import what a turn and a summary need, so that this is not measured."""
    engine.run(CHAT, build_text(0), run_id=run_id)
    engine.send(run_id, "message", "Hi")


def test_summarized_turns_are_released(local_engine, monkeypatch):
    monkeypatch.setattr(fragment_cache, "_MAX_RETAINED_BYTES", 0)
    start_chat(local_engine, "c-1")

    def send_messages():
        for index in range(12):
            local_engine.send("c-1", "message", build_text(index))

    assert measure_retained_bytes(send_messages) < 6 * MESSAGE_BYTES


def test_idle_conversations_are_bounded_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(fragment_cache, "_MAX_RETAINED_BYTES", 0)
    monkeypatch.setattr(local, "_MAX_IDLE_ROOT_BYTES", MESSAGE_BYTES)
    monkeypatch.setattr(transcript, "_cache", RunCache(128, MESSAGE_BYTES))
    with LocalEngine(tmp_path / "runs.db") as engine:
        start_chat(engine, "first")

        def start_chats():
            for index in range(12):
                engine.run(CHAT, build_text(index), run_id=f"c-{index}")

        assert measure_retained_bytes(start_chats) < 6 * MESSAGE_BYTES
        assert list_texts(engine.send("c-0", "message", "Hi")) == [build_text(0), "OK", "Hi", "OK"]


def erase_run(engine, run_id):
    engine.erase(run_id)


def prune_run(engine, run_id):
    assert retention.prune_runs(engine.store, engine.store.list_lanes(run_id), OPERATOR) == [run_id]


@pytest.mark.parametrize("remove_run", [erase_run, prune_run])
def test_removed_conversation_is_released(local_engine, remove_run):
    start_chat(local_engine, "first")
    remove_run(local_engine, local_engine.cancel("first").id)

    def start_and_remove():
        local_engine.run(CHAT, build_text(1), run_id="c-1")
        remove_run(local_engine, local_engine.cancel("c-1").id)

    assert measure_retained_bytes(start_and_remove) < MESSAGE_BYTES / 2
