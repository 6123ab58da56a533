from decimal import Decimal

import pytest

from handrail import Actor
from handrail.errors import ConflictError, NotAllowedError
from handrail.testing import skip_time
from statemachines.orders import orders
from statemachines.prescription import prescription
from tests.support.actors import DIRECTOR, get_only_task

pytestmark = pytest.mark.usefixtures("stock")

DOCTOR, PHARMACIST = Actor("doctor-1", ("doctor",)), Actor("pharmacist-1", ("pharmacist",))
TABLETS = {"patient": "P-1", "medicine": "aspirin", "quantity": 30}


def test_orders_take_three_routes_without_a_human(engine):
    extras = ({}, {"urgent": True}, {"category": "batteries", "urgent": True})
    bookings = [engine.run(orders, {"sku": "A-1", "value": 120, **extra}).output for extra in extras]
    assert [(booking.carrier, booking.total) for booking in bookings] == [
        ("post", Decimal("120.00")),
        ("courier", Decimal("144.00")),
        ("licensed", Decimal("180.00")),
    ]


def test_large_order_waits_however_urgent_and_escalates(engine):
    run = engine.run(orders, {"sku": "A-1", "value": 10_000, "urgent": True})
    skip_time(86_401)
    engine.sweep()
    booking = engine.approve(get_only_task(engine, run).id, actor=DIRECTOR).output
    assert (booking.total, booking.approved_by) == (Decimal("9400.00"), "director-1")


def get_aspirin_stock(stock):
    return stock.execute("SELECT units FROM available WHERE medicine = 'aspirin'").fetchone()[0]


@pytest.mark.parametrize(("last", "left"), [("dispense", 70), ("cancel", 100)])
def test_prescription_needs_the_pharmacist_and_moves_stock(engine, stock, last, left):
    run = engine.run(prescription, TABLETS)
    engine.send(run.id, "review", actor=DOCTOR)
    with pytest.raises(ConflictError):
        engine.send(run.id, "dispense", actor=PHARMACIST)
    engine.send(run.id, "approve", actor=PHARMACIST)
    assert get_aspirin_stock(stock) == 70
    assert engine.send(run.id, last, actor=PHARMACIST).status == "completed"
    assert get_aspirin_stock(stock) == left


def test_prescriptions_share_one_stock(local_engine):
    for run_id in ("first", "second"):
        local_engine.run(prescription, {**TABLETS, "quantity": 60}, run_id=run_id)
        local_engine.send(run_id, "review", actor=DOCTOR)
    local_engine.send("first", "approve", actor=PHARMACIST)
    with pytest.raises(NotAllowedError):
        local_engine.send("second", "approve", actor=PHARMACIST)
    local_engine.send("first", "cancel", actor=DOCTOR)
    assert local_engine.send("second", "approve", actor=PHARMACIST).state == "approved"


def test_prescription_needs_stock_and_two_people(local_engine):
    for quantity, approver in ((101, PHARMACIST), (1, Actor("doctor-1", ("pharmacist",)))):
        run = local_engine.run(prescription, {**TABLETS, "quantity": quantity})
        local_engine.send(run.id, "review", actor=DOCTOR)
        with pytest.raises(NotAllowedError):
            local_engine.send(run.id, "approve", actor=approver)


def test_forked_prescription_cannot_be_edited_past_its_approval(local_engine):
    run = local_engine.run(prescription, TABLETS)
    local_engine.send(run.id, "review", actor=DOCTOR)
    local_engine.send(run.id, "approve", actor=PHARMACIST)
    with pytest.raises(NotAllowedError, match="must go through"):
        local_engine.fork(run.id, "approved", value={**TABLETS, "quantity": 99})
