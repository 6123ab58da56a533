"""A renamed field stops the readers of values that the root lane's slots do not hold."""

from contextlib import ExitStack

import pytest
from pydantic import create_model

from handrail import (
    Agent,
    Approval,
    Chain,
    Gathered,
    LocalEngine,
    Parallel,
    Sleep,
    Swarm,
    WaitFor,
    Workflow,
    step,
    tool,
)
from handrail.errors import ConflictError
from handrail.testing import skip_time, tool_call
from tests.support.actors import MANAGER, get_only_task

PAYMENT = {"amount": 1, "currency": "JPY"}
sign_off = Approval("sign_off", roles=["manager"])


def split(count: int) -> list[int]:
    return list(range(1, count + 1))


class Bank:
    """Defines steps for a Payment whose currency has the name `field_name`."""

    def __init__(self, field_name, failing_amounts=()):
        Payment = create_model("Payment", amount=(int | None, None), **{field_name: (str | None, "USD")})
        self.currencies = currencies = []

        def check_amount(amount: int) -> int:
            if amount in failing_amounts:
                raise ConnectionError("no route")
            return amount

        def quote(amount: int) -> Payment:
            return Payment(amount=amount, **{field_name: "JPY"})

        def pay(payment: Payment) -> int:
            check_amount(payment.amount)
            currencies.append(getattr(payment, field_name))
            return payment.amount

        def pay_all(payments: Gathered[Payment]) -> int:
            return sum(map(pay, payments.results))

        def add_amounts(amounts: Gathered[int]) -> int:
            return sum(amounts.results)

        def get_amount(payment: Payment) -> int:
            return payment.amount

        self.flows = {
            "compensation": Chain(step(quote, compensate=pay), get_amount, sign_off),
            "event": Swarm(split, WaitFor("quoted", payload=Payment), pay_all),
            "history": Parallel({"first": Chain(check_amount, quote), "second": quote}),
            "results": Swarm(split, Chain(check_amount, quote), pay_all, minimum=1),
            "partial": Swarm(split, Chain(quote, pay), add_amounts, minimum=1),
            "failing": Swarm(split, Chain(quote, pay), add_amounts),
            "sleeping": Swarm(split, Chain(quote, Sleep(3600), pay), add_amounts),
            "tool": Agent("clerk", input=int, tools=[tool(pay, approval=sign_off)]),
        }

    def build_workflow(self, name):
        return Workflow("payments", self.flows[name])


@pytest.fixture
def open_engine(local_engine):
    """Return a function that opens the store with one definition, and returns that engine and its bank."""
    stack = ExitStack()

    def open_with(field_name, flow_name, failing_amounts=()):
        bank = Bank(field_name, failing_amounts)
        engine = LocalEngine(local_engine.store.path, [bank.build_workflow(flow_name)])
        return stack.enter_context(engine), bank

    with stack:
        yield open_with


def start_run(open_engine, flow_name, value, failing_amounts=()):
    engine, _ = open_engine("currency", flow_name, failing_amounts)
    return engine.run(engine.workflows["payments"], value)


def test_compensation_escalates_until_the_field_is_restored(open_engine):
    run = start_run(open_engine, "compensation", 1)
    changed, changed_bank = open_engine("code", "compensation")

    assert '"currency"' in changed.cancel(run.id).error.message
    restored, bank = open_engine("currency", "compensation")
    assert restored.retry(get_only_task(restored, run).id).status == "cancelled"
    assert (changed_bank.currencies, bank.currencies) == ([], ["JPY"])


def test_join_rejects_an_event_that_ended_a_branch(open_engine):
    run = start_run(open_engine, "event", 2)
    open_engine("currency", "event")[0].send(run.id, "quoted", PAYMENT, at="0")
    changed, bank = open_engine("code", "event")

    run = changed.send(run.id, "quoted", {"amount": 2}, at="1")

    assert (run.error.details["field"], bank.currencies) == ("currency", [])


def test_parallel_leaves_out_a_reading_from_history(open_engine):
    start_run(open_engine, "history", 1)
    unchanged, changed = (open_engine(name, "history", [1])[0] for name in ("currency", "code"))

    assert list(unchanged.run(unchanged.workflows["payments"], 1).output.readings) == ["first", "second"]
    assert list(changed.run(changed.workflows["payments"], 1).output.readings) == ["second"]


@pytest.mark.parametrize("flow_name", ["results", "partial"])
def test_backfill_pays_nothing_until_the_field_is_restored(open_engine, flow_name):
    run = start_run(open_engine, flow_name, 2, failing_amounts=[2])
    changed, changed_bank = open_engine("code", flow_name)

    backfill = changed.backfill(run.id)

    restored, bank = open_engine("currency", flow_name)
    filled = restored.resume(backfill.id) if backfill.status == "failed" else restored.backfill(run.id)
    assert (changed_bank.currencies, set(bank.currencies), filled.output) == ([], {"JPY"}, 3)


@pytest.mark.parametrize("flow_name", ["failing", "sleeping"])
def test_resume_of_a_branch_is_refused_until_the_field_is_restored(open_engine, flow_name):
    run = start_run(open_engine, flow_name, 1, failing_amounts=[1])
    changed, changed_bank = open_engine("code", flow_name)
    skip_time(7200)

    changed.sweep()
    with pytest.raises(ConflictError, match='"currency"'):
        changed.resume(run.id)

    restored, bank = open_engine("currency", flow_name)
    assert (restored.resume(run.id).output, changed_bank.currencies, bank.currencies) == (1, [], ["JPY"])


def test_approval_of_a_tool_call_is_refused_until_the_field_is_restored(open_engine, model):
    model.add(tool_call("pay", payment=PAYMENT), "Paid.")
    run = start_run(open_engine, "tool", 1)
    changed, changed_bank = open_engine("code", "tool")
    task = get_only_task(changed, run)

    with pytest.raises(ConflictError, match=r"payment\.currency"):
        changed.approve(task.id, actor=MANAGER)

    restored, bank = open_engine("currency", "tool")
    assert restored.approve(task.id, actor=MANAGER).output == "Paid."
    assert (changed_bank.currencies, bank.currencies) == ([], ["JPY"])
