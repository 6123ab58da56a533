import asyncio
import logging
from datetime import timedelta

import pytest
from pydantic import BaseModel

from handrail import Approval, Chain, Context, WaitFor, Workflow, WorkflowContext, step, workflow
from handrail.engines.verification import verify_run
from handrail.errors import InvalidInputError
from handrail.patterns.approval.models import ApprovalRejectedError
from handrail.patterns.wait_for.models import EventTimeoutError
from handrail.testing import skip_time
from handrail.testing.aws_lambda import Killed
from tests.support.actors import CLERK, MANAGER, get_only_task
from tests.support.polling import wait_until

pytestmark = pytest.mark.usefixtures("replay_always")


class Quote(BaseModel):
    supplier: str
    total: int


class DeclinedError(Exception):
    def __init__(self, code, reason):
        super().__init__()
        self.code, self.reason = code, reason

    def __str__(self):
        return f"{self.code}: {self.reason}"


def double(amount: int) -> int:
    return amount * 2


def test_call_runs_steps_functions_and_flows_once(engine):
    effects = []

    @step(retries=1, backoff=0)
    def get_quote(supplier: str, ctx: Context, quantity: int = 1) -> Quote:
        effects.append((supplier, ctx.attempt))
        if ctx.attempt == 1:
            raise ConnectionError
        return Quote(supplier=supplier, total=10 * quantity)

    async def add(*amounts, **extra):
        return sum(amounts) + sum(extra.values())

    quadruple = Chain(double, double)

    async def get_supplier_price(ctx, supplier):
        return (await ctx.call(get_quote, supplier, quantity=2)).total

    @workflow
    async def select_supplier(suppliers: list[str], ctx: WorkflowContext) -> int:
        totals = [await get_supplier_price(ctx, supplier) for supplier in suppliers]
        return await ctx.call(quadruple, await ctx.call(add, *totals, tip=1))

    run = engine.run(select_supplier, ["a", "a"])
    assert (run.error, run.output) == (None, 164)
    assert effects == [("a", 1), ("a", 2)] * 2
    assert verify_run(engine.store, run.id).ok


@pytest.mark.parametrize(
    "error", [DeclinedError(51, "no funds"), KeyError("sku"), OSError(2, "gone")], ids=repr
)
def test_call_raises_callee_exception_class_on_replay(local_engine, error):
    def pay() -> None:
        raise error

    @workflow
    async def process_order(ctx: WorkflowContext) -> str:
        try:
            await ctx.call(pay)
        except type(error) as caught:
            return str(caught)
        finally:
            await ctx.call(double, 1)

    assert local_engine.run(process_order).output == str(error)


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_resume_retries_only_the_failed_call(engine, is_concurrent):
    keys, reservations = [], []

    def reserve() -> None:
        reservations.append(1)

    def pay(ctx: Context) -> int:
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise ConnectionError("bank is down")
        return 7

    @workflow
    async def process_order(ctx: WorkflowContext) -> int:
        await ctx.call(reserve)
        if is_concurrent:
            return sum(await asyncio.gather(ctx.call(pay), ctx.call(double, 0)))
        return await ctx.call(pay)

    run = engine.run(process_order)
    assert (run.status, run.error.type, run.error.step) == ("failed", "ConnectionError", "pay")
    assert engine.resume(run.id).output == 7
    assert (reservations, len(keys), len(set(keys))) == ([1], 2, 1)


@pytest.mark.parametrize("is_once", [False, True])
@pytest.mark.parametrize("is_concurrent", [False, True])
def test_resume_keeps_the_checkpoints_of_the_failed_call(local_engine, is_concurrent, is_once):
    effects = []

    @step(once=is_once)
    def answer_ticket(ctx: Context) -> None:
        ctx.checkpoint("refund", lambda: effects.append("refund"))
        effects.append("reply")
        if effects.count("reply") < 3:
            raise ConnectionError

    @workflow
    async def handle_ticket(ctx: WorkflowContext) -> None:
        await asyncio.gather(ctx.call(answer_ticket), *([ctx.call(double, 1)] if is_concurrent else []))

    run = local_engine.run(handle_ticket)
    assert [local_engine.resume(run.id).status for _ in range(2)] == ["failed", "completed"]
    assert effects == ["refund", "reply", "reply", "reply"]


def test_rejected_approval_is_caught_only_by_name(engine):
    sign_off = Approval("sign_off", roles=["manager"])

    @workflow
    async def process_order(names_class: bool, ctx: WorkflowContext) -> str:
        try:
            try:
                await ctx.call(sign_off, 5)
            except Exception:
                return "swallowed"
        except ApprovalRejectedError as error:
            if not names_class:
                raise
            return error.details["reason"]
        return "approved"

    runs = [engine.run(process_order, names_class, actor=CLERK) for names_class in (True, False)]
    handled, failed = (
        engine.reject(get_only_task(engine, run).id, reason="dear", actor=MANAGER) for run in runs
    )
    assert handled.output == "dear"
    assert (failed.status, failed.error.type) == ("failed", "ApprovalRejectedError")


def test_wait_for_correlates_buffers_and_times_out(engine):
    @workflow
    async def collect(ctx: WorkflowContext) -> list[int]:
        totals = []
        for supplier in ("a", "b", "a", "c"):
            try:
                reply = await ctx.wait_for("reply", payload=Quote, key=supplier, timeout=timedelta(days=2))
                totals.append(reply.total)
            except EventTimeoutError:
                await ctx.sleep(timedelta(days=1))
        return totals

    run = engine.run(collect)
    with pytest.raises(InvalidInputError):
        engine.send(run.id, "reply", {"total": "many"}, at="a")
    for supplier, total in [("b", 2), ("a", 1), ("a", 3)]:
        assert (
            engine.send(run.id, "reply", {"supplier": supplier, "total": total}, at=supplier).status
            == "waiting"
        )
    for days, status in [(2, "waiting"), (1, "completed")]:
        skip_time(timedelta(days=days, seconds=1))
        engine.sweep()
        assert engine.get(run.id).status == status
    assert engine.get(run.id).output == [1, 2, 3]


def test_callees_of_a_helper_class_are_collected(local_engine):
    class Buyer:
        def __init__(self, ctx):
            self.ctx = ctx

        async def create_order(self, amount):
            return await self.ctx.call(double, amount)

    @workflow
    async def process_order(amount: int, ctx: WorkflowContext) -> int:
        return await Buyer(ctx).create_order(amount)

    assert local_engine.run(process_order, 2).output == 4


def test_uses_declares_callees_and_events_chosen_at_run_time(local_engine):
    lookup = {"double": double}.get

    @workflow(uses=[double, WaitFor("go", payload=int)])
    async def call_by_name(name: str, ctx: WorkflowContext) -> int:
        return await ctx.call(lookup("double"), await ctx.wait_for(name, payload=int))

    assert local_engine.send(local_engine.run(call_by_name, "go").id, "go", 4).output == 8


def test_context_values_and_logs_are_stable_on_replay(local_engine, caplog):
    seen = []

    @workflow
    async def record_timestamps(ctx: WorkflowContext) -> None:
        for index in range(2):
            seen.append((index, ctx.run_id, ctx.now(), ctx.uuid(), ctx.random()))
            ctx.logger.warning("round %d", index)
            await ctx.call(double, index)

    with caplog.at_level(logging.WARNING):
        assert [local_engine.run(record_timestamps).status for _ in range(2)] == ["completed"] * 2
    assert len(seen) > 4
    assert len(set(seen)) == len({values[3] for values in seen}) == 4
    assert caplog.messages == ["round 0", "round 1"] * 2


def test_start_recovers_a_run_that_died_with_its_starter(local_engine, monkeypatch):
    child = Workflow("child", double)

    @workflow
    async def parent(ctx: WorkflowContext) -> str:
        return await ctx.start(child, 2)

    def kill_process(**options):
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr("handrail.engines.local.Thread", kill_process)
        with pytest.raises(Killed):
            local_engine.run(parent, run_id="parent")
    assert local_engine.get_handle(local_engine.resume("parent").output).result(timeout=60) == 4


def test_start_begins_each_independent_run_once(engine):
    @workflow
    async def countdown(count: int, ctx: WorkflowContext) -> str | None:
        run_id = await ctx.start(countdown, count - 1) if count else None
        await ctx.call(double, count)
        return run_id

    child_id = engine.run(countdown, 1).output
    wait_until(lambda: engine.get(child_id).status == "completed")
    assert engine.get(child_id).output is None
    assert len(engine.runs()) == 2


@pytest.mark.parametrize("row_count", [3, 3000], ids=["small", "large"])
def test_mutation_of_an_argument_or_a_result_reaches_no_other_call(local_engine, row_count):
    def sum_and_clear(rows: list[dict[str, int]]) -> int:
        total = sum(row["amount"] for row in rows)
        rows[0]["amount"] = 0
        return total

    def return_rows(rows: list[dict[str, int]]) -> list[dict[str, int]]:
        return rows

    @workflow
    async def add_up(ctx: WorkflowContext) -> list[int]:
        rows = await ctx.call(return_rows, [{"amount": 1} for _ in range(row_count)])
        totals = [await ctx.call(sum_and_clear, rows), await ctx.call(sum_and_clear, rows)]
        pending = asyncio.create_task(ctx.call(sum_and_clear, rows))
        await asyncio.sleep(0)
        rows[1]["amount"] = 2
        totals += [await pending, await ctx.call(sum_and_clear, await ctx.call(return_rows, rows))]
        return [*totals, rows[0]["amount"]]

    assert local_engine.run(add_up).output == [row_count] * 3 + [row_count + 1, 1]
