"""A local engine keeps a waiting conversation's records in memory. The store remains the authority."""

import pytest

from handrail import LocalEngine
from handrail.engines.verification import verify_run
from handrail.errors import ConflictError
from tests.support.conversations import build_chat, echo, list_texts

CHAT = build_chat()


def test_turn_reads_only_the_head_and_the_queue(local_engine, model, monkeypatch):
    model.add(echo, echo, echo)
    local_engine.run(CHAT, "One", run_id="c-1")
    local_engine.send("c-1", "message", "Two")
    read, forward_reads = local_engine.store.read, set()

    def record_read(run_id, lane, start=None, **options):
        if not options.get("backwards"):
            forward_reads.add(lane)
        return read(run_id, lane, start, **options)

    monkeypatch.setattr(local_engine.store, "read", record_read)
    local_engine.send("c-1", "message", "Three")

    assert forward_reads == {"!events"}
    assert [message.text for message in model.requests[-1].messages] == [
        "One",
        "re: One",
        "Two",
        "re: Two",
        "Three",
    ]


def test_turn_follows_those_of_another_engine(local_engine, model):
    model.add(*[echo] * 7)
    local_engine.run(CHAT, "0", run_id="c-1")

    with LocalEngine(local_engine.store.path, [CHAT]) as other:
        engines = [local_engine, other, other, local_engine, local_engine, other]
        runs = [engine.send("c-1", "message", str(index)) for index, engine in enumerate(engines, 1)]

    expected = [text for index in range(7) for text in (str(index), f"re: {index}")]
    assert [message.text for message in model.requests[-1].messages] == expected[:-1]
    assert [list_texts(run) for run in runs] == [expected[: 2 * count] for count in range(2, 8)]
    assert verify_run(local_engine.store, "c-1").ok


def test_turn_is_refused_after_another_engine_erases_the_conversation(local_engine, model):
    model.add(echo)
    local_engine.run(CHAT, "Hi", run_id="c-1")
    with LocalEngine(local_engine.store.path, [CHAT]) as other:
        other.cancel("c-1")
        other.erase("c-1")

    with pytest.raises(ConflictError, match="is cancelled"):
        local_engine.send("c-1", "message", "Still there?")
    assert len(model.requests) == 1
