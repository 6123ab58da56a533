"""An event's idempotency key applies one event once, and is refused for any other event."""

from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from handrail import Chain, WaitFor, Workflow
from handrail.errors import ConflictError, InvalidInputError


class Payment(BaseModel):
    amount: int
    currency: str = "EUR"
    receipt: UUID = Field(default_factory=uuid4)


payments = Workflow("payments", Chain(WaitFor("opened"), WaitFor("paid", payload=Payment), WaitFor("closed")))


@pytest.mark.parametrize("is_buffered", [False, True])
def test_send_refuses_key_reused_for_another_event(engine, is_buffered):
    run = engine.run(payments, None)
    if not is_buffered:
        engine.send(run.id, "opened")
    with pytest.raises(InvalidInputError):
        engine.send(run.id, "paid", {"amount": "many"}, key="k")
    engine.send(run.id, "paid", {"amount": 5, "currency": "USD"}, key="k")

    for event, payload in (("paid", {"amount": 6, "currency": "USD"}), ("closed", None)):
        with pytest.raises(ConflictError, match="already used for an event with a different name or payload"):
            engine.send(run.id, event, payload, key="k")

    assert engine.send(run.id, "paid", {"currency": "USD", "amount": 5}, key="k").status == "waiting"
    if is_buffered:
        engine.send(run.id, "opened")
    assert engine.send(run.id, "closed").status == "completed"


def test_send_deduplicates_after_erasure(local_engine):
    run = local_engine.run(payments, None)
    for event, payload in (("opened", None), ("paid", {"amount": 5}), ("closed", None)):
        local_engine.send(run.id, event, payload, key=event)
    local_engine.erase(run.id)

    for guess in (5, 6):  # the reply must not reveal which payload was erased
        assert local_engine.send(run.id, "paid", {"amount": guess}, key="paid").status == "completed"
