"""A turn's first call is reserved by its message's record, and still counts against the default budget."""

import pytest

from handrail import Agent, Context, LocalEngine
from handrail.models.base import Reply, ToolCall
from handrail.runtime.budgets.accounts import DEFAULT_TOKENS
from handrail.runtime.lane import Lane
from tests.support.conversations import build_chat

CALL = Reply(calls=(ToolCall("", "get_spent_tokens", "{}"),), input_tokens=7, output_tokens=3)


def get_spent_tokens(ctx: Context) -> int:
    return int(DEFAULT_TOKENS - ctx.budget_left.tokens)


CHAT = build_chat(Agent("clerk", tools=[get_spent_tokens], max_tokens=1000))


def read_spent_tokens(model):
    return int(model.requests[-1].messages[-1].text)


def test_turn_with_one_call_makes_two_commits(local_engine, model, monkeypatch):
    model.add("Hello.")
    local_engine.run(CHAT, None, run_id="c-1")
    database, commits = local_engine.store._database, []
    write_items = database.write_items
    monkeypatch.setattr(database, "write_items", lambda *args: commits.append(args) or write_items(*args))

    local_engine.send("c-1", "message", "Hi")

    assert len(commits) == 2


def test_first_call_is_charged_when_another_follows(local_engine, model):
    model.add(CALL, "Done.")

    local_engine.run(CHAT, "Hi")

    assert read_spent_tokens(model) == 10


def test_rejected_answer_is_charged(local_engine, model):
    model.add(Reply("not a number", input_tokens=20, output_tokens=10), CALL, '{"value": 1}')

    local_engine.run(build_chat(Agent("clerk", tools=[get_spent_tokens], output=int)), "Hi")

    assert read_spent_tokens(model) == 40


def test_first_call_of_a_dead_worker_is_charged_in_full(tmp_path, model, monkeypatch):
    model.add("This reply is never stored.", CALL, "Done.")
    commit = Lane.commit

    def crash_after_the_call(lane, **options):
        if model.requests:
            raise KeyboardInterrupt
        commit(lane, **options)

    with LocalEngine(tmp_path / "runs.db") as engine, monkeypatch.context() as patch:
        patch.setattr(Lane, "commit", crash_after_the_call)
        with pytest.raises(KeyboardInterrupt):
            engine.run(CHAT, "Hi", run_id="c-1")

    with LocalEngine(tmp_path / "runs.db", [CHAT]) as engine:
        engine.resume("c-1")

    assert read_spent_tokens(model) == model.estimate_max_input_tokens(model.requests[0]) + 1000 + 10
