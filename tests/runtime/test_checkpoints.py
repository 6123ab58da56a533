"""`ctx.checkpoint` returns a recorded result to later attempts at its step."""

import asyncio
from decimal import Decimal
from functools import partial

import pytest
from pydantic import BaseModel

from handrail import Agent, Chain, Context, Sensitive, Workflow, step
from handrail.engines.timeline import build_timeline
from handrail.testing import ScriptedModel, tool_call


class Receipt(BaseModel):
    amount: Decimal
    card: Sensitive[str] = "4111-1111"


def read_payloads(engine, run_id):
    return b"".join(engine.store.get_payload(record) or b"" for record in engine.journal(run_id))


def test_checkpoint_returns_exact_masked_and_erasable_values_to_a_retry(engine):
    calls, results = [], []

    def pay() -> Receipt:
        calls.append("pay")
        return Receipt(amount=Decimal("1.50"))

    def list_values():
        calls.append("list")
        return (Receipt(amount=Decimal("2.0")), {1, 2}, b"\xff", None)

    @step(retries=1, backoff=0)
    def settle(ctx: Context) -> None:
        results.append((ctx.checkpoint("pay:ann", pay), ctx.checkpoint('list,"value":', list_values)))
        if ctx.attempt == 1:
            raise ConnectionError

    run = engine.run(Workflow("settle", settle))
    assert (run.status, calls) == ("completed", ["pay", "list"])
    assert repr(results[0]) == repr(results[1])
    assert results[1][1] == (Receipt(amount=Decimal("2.0")), {1, 2}, b"\xff", None)
    timeline = str(build_timeline(engine, run.id, data=True))
    assert "pay:ann" in timeline
    assert "4111-1111" not in timeline
    assert b"4111-1111" in read_payloads(engine, run.id)
    engine.erase(run.id)
    assert b"4111-1111" not in read_payloads(engine, run.id)
    assert not any(b"pay:ann" in record.header for record in engine.journal(run.id))


def test_checkpoint_awaits_async_functions_and_survives_a_resume(engine):
    calls, failures = [], [ConnectionError()]

    async def compute_double(number) -> int:
        calls.append(number)
        return number * 2

    async def add_up(ctx: Context) -> int:
        first = ctx.checkpoint("first", partial(compute_double, 1))
        total = sum(await asyncio.gather(first, ctx.checkpoint("second", lambda: compute_double(2))))
        if failures:
            raise failures.pop()
        return total

    run = engine.run(Workflow("add", add_up))
    assert (run.status, engine.resume(run.id).output, calls) == ("failed", 6, [1, 2])


def test_checkpoint_name_is_free_after_an_exception_and_in_another_step(local_engine):
    def count(previous: int, ctx: Context) -> int:
        with pytest.raises(ZeroDivisionError):
            ctx.checkpoint("count", lambda: 1 // 0)
        return ctx.checkpoint("count", lambda: previous + 1)

    assert local_engine.run(Workflow("count", Chain(count, count)), 0).output == 2


def test_checkpoint_is_separate_for_each_tool_call(local_engine):
    results = []

    def echo(text: str, ctx: Context) -> str:
        """Return the text."""
        results.append(ctx.checkpoint("echo", lambda: text))
        return text

    model = ScriptedModel([tool_call("echo", text="a"), tool_call("echo", text="b")], "done")
    local_engine.run(Workflow("echo", Agent("clerk", prompt="Echo.", model=model, tools=[echo])))
    assert sorted(results) == ["a", "b"]


def return_wrong_type() -> int:
    return "many"


@pytest.mark.parametrize(
    ("use_context", "expected"),
    [
        (lambda ctx: [ctx.checkpoint("pay", int) for _ in range(2)], 'checkpoint "pay" was already used'),
        (lambda ctx: ctx.checkpoint("pay", 5), "needs a function without parameters"),
        (lambda ctx: ctx.checkpoint("", int), "must be a non-empty str"),
        (lambda ctx: ctx.checkpoint("pay", return_wrong_type), 'checkpoint "pay" is not a valid int'),
    ],
)
def test_checkpoint_rejects_invalid_calls(local_engine, use_context, expected):
    def pay(ctx: Context) -> None:
        use_context(ctx)

    assert expected in local_engine.run(Workflow("pay", pay)).error.message


def test_checkpoint_header_size_is_independent_of_the_count(local_engine):
    def count(ctx: Context) -> int:
        return sum(ctx.checkpoint(str(index), lambda: 1) for index in range(50))

    run = local_engine.run(Workflow("count", count))
    sizes = [len(record.header) for record in local_engine.journal(run.id) if record.kind == "note"]
    assert (run.output, len(sizes)) == (50, 50)
    assert sizes[-1] < sizes[1] + 20
