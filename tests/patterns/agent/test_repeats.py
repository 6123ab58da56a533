import threading
from decimal import Decimal
from itertools import count, cycle

import pytest
from pydantic import BaseModel

from handrail import Actor, Agent, Approval, Chain, Sensitive, Workflow, step, tool
from handrail.engines.views import serialize_record
from handrail.testing import ScriptedModel, tool_call

MANAGER = Actor("manager-1", ("manager",))
READ, WRITE = tool_call("get_balance"), tool_call("withdraw", amount=1)


def run_agent(engine, model, *tools):
    return engine.run(Workflow("bank", Agent("teller", prompt="Serve.", tools=tools, model=model)))


def get_last_results(model):
    return [request.messages[-1].text for request in model.requests[1:]]


def build_account():
    withdrawals = []

    def get_balance() -> int:
        return 10 - sum(withdrawals)

    def withdraw(amount: int) -> str:
        withdrawals.append(amount)
        return "ok"

    return withdrawals, get_balance, withdraw


def test_agent_reads_again_after_each_write(engine):
    _, *tools = build_account()
    model = ScriptedModel(*[READ, WRITE] * 4, READ, "done")
    assert run_agent(engine, model, *tools).output == "done"
    assert get_last_results(model)[::2] == ["10", "9", "8", "7", "6"]


def test_agent_reads_again_after_a_concurrent_write(local_engine):
    _, get_balance, withdraw = build_account()
    model = ScriptedModel([WRITE, READ], READ, "done")
    run_agent(local_engine, model, get_balance, step(withdraw, retries=1))
    assert get_last_results(model) == ["ok\n10", "9"]


def test_agent_executes_a_failed_call_again(local_engine):
    attempts = count()

    def get_balance() -> float:
        return 10 / next(attempts)

    model = ScriptedModel(READ, READ, "done")
    run_agent(local_engine, model, get_balance)
    assert get_last_results(model)[1] == "10.0"


def test_agent_does_not_overlap_a_timed_out_call(local_engine):
    release = threading.Event()

    @step(timeout=0.05)
    def get_balance() -> bool:
        return release.wait(60)

    model = ScriptedModel(READ, READ, "done")
    run_agent(local_engine, model, get_balance)
    release.set()
    assert "is still running" in get_last_results(model)[1]


def test_agent_stops_alternating_calls_without_progress(local_engine):
    _, *tools = build_account()
    calls = cycle([READ, tool_call("withdraw", amount=0)])
    model = ScriptedModel(lambda request: next(calls))
    assert run_agent(local_engine, model, *tools).error.details == {"reason": "repeating"}
    assert len(model.requests) < 10


def test_agent_stops_a_call_that_keeps_failing(local_engine):
    request_ids = count()

    def get_balance() -> int:
        raise ConnectionError(f"request {next(request_ids)}")

    run = run_agent(local_engine, ScriptedModel(lambda request: READ), get_balance)
    assert (run.error.details, next(request_ids)) == ({"reason": "repeating"}, 3)


class Payment(BaseModel):
    amount: Decimal
    currency: str = "EUR"


@pytest.mark.parametrize("kind", ["function", "repeatable", "flow", "failing"])
def test_once_tool_never_runs_twice_with_equal_arguments(engine, kind):
    payments = []

    @step(once=True)
    def pay(amount: Decimal, currency: str = "EUR") -> str:
        payments.append(amount)
        if kind == "failing":
            raise ConnectionError
        return "paid"

    @step(once=True)
    def pay_model(payment: Payment) -> str:
        return pay(payment.amount)

    target = tool(Chain(pay_model) if kind == "flow" else pay, name="pay", repeatable=kind == "repeatable")
    model = ScriptedModel(
        tool_call("pay", amount="19.90"), READ, tool_call("pay", amount=19.9, currency="EUR"), "done"
    )
    assert run_agent(engine, model, target, build_account()[1]).output == "done"
    assert payments == [Decimal("19.90")]


def test_agent_reports_an_edit_and_does_not_repeat_the_edited_call(engine):
    withdrawals, get_balance, withdraw = build_account()
    gated = tool(step(withdraw, once=True), approval=Approval("sign_off", roles=["manager"]))
    first = tool_call("withdraw", amount=80)
    model = ScriptedModel(first, first, READ, tool_call("withdraw", amount=7), "done")
    run = run_agent(engine, model, gated, get_balance)
    engine.reject(engine.tasks(run_id=run.id)[0].id, "Ask again.", actor=MANAGER)
    run = engine.approve(engine.tasks(run_id=run.id)[0].id, edits={"amount": 7}, actor=MANAGER)
    assert (run.output, withdrawals) == ("done", [7])
    assert '{"amount":7}\nResult: ok' in get_last_results(model)[1]


def test_agent_reports_a_private_edit_of_a_failed_call_and_masks_it(local_engine):
    @tool(approval=Approval("sign_off", roles=["manager"]))
    def transfer(iban: Sensitive[str]) -> str:
        raise ConnectionError("offline")

    model = ScriptedModel(tool_call("transfer", iban="DE11-1111"), "done")
    run = run_agent(local_engine, model, transfer)
    local_engine.approve(local_engine.tasks(run_id=run.id)[0].id, edits={"iban": "DE22-2222"}, actor=MANAGER)
    [result] = model.requests[1].messages[-1].content
    assert (result.error, "DE22-2222" in result.text, "offline" in result.text) == (True, True, True)
    displayed = [
        serialize_record(local_engine.store, record, data=True) for record in local_engine.journal(run.id)
    ]
    assert "DE22-2222" not in str(displayed)
