"""A durable function never receives a recorded value that its changed type would read with a loss."""

import pytest
from pydantic import create_model

from handrail import Approval, Chain, LocalEngine, WorkflowContext, workflow
from tests.support.actors import MANAGER, get_only_task

sign_off = Approval("sign_off", roles=["manager"])


def build_payments(field_name, source, paid):
    Payment = create_model("Payment", amount=(int, ...), **{field_name: (str, "USD")})

    def keep_amount(amount: int) -> int:
        return amount

    def quote(amount: int) -> Payment:
        return Payment(amount=amount, **{field_name: "JPY"})

    def pay(payment: Payment) -> None:
        paid.append(getattr(payment, field_name))

    quoting = Chain(keep_amount, quote)

    @workflow
    async def payments(amount: int, ctx: WorkflowContext) -> None:
        if source == "flow":
            payment = await ctx.call(quoting, amount)
        elif source == "event":
            payment = await ctx.wait_for("quoted", payload=Payment)
        await ctx.call(keep_amount, amount)
        await ctx.call(sign_off, amount)
        if source == "early_event":
            payment = await ctx.wait_for("quoted", payload=Payment)
        await ctx.call(pay, payment)

    return payments


@pytest.mark.parametrize("source", ["flow", "event", "early_event"])
def test_renamed_field_stops_the_function_until_it_is_restored(local_engine, source):
    paid = []
    run = local_engine.run(build_payments("currency", source, paid), 50_000)
    if source != "flow":
        local_engine.send(run.id, "quoted", {"amount": 50_000, "currency": "JPY"})

    with LocalEngine(local_engine.store.path, [build_payments("code", source, paid)]) as changed:
        run = changed.approve(get_only_task(changed, run).id, actor=MANAGER)

    assert (run.status, run.error.details["field"], paid) == ("failed", "currency", [])
    assert (local_engine.resume(run.id).status, paid) == ("completed", ["JPY"])
