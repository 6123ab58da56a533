"""The reference application's `procurement` ends alike after a crash at any write."""

import logging
from decimal import Decimal

import pytest

from functions import procurement as steps
from handrail import Actor, Chain, clock
from handrail.journal.records import ENDED
from handrail.runtime.frame import STEP_LOGGER
from handrail.runtime.lane import Lane
from handrail.testing import skip_time
from statemachines.procurement import procurement
from tests.chaos import execution_log
from tests.chaos.driver import run_scenario
from tests.chaos.fault_runs import run_with_faults
from tests.chaos.harnesses import CRASHES, AwsHarness, FaultInjector, LocalHarness
from tests.chaos.sampling import select_size
from tests.chaos.scenarios import Scenario

BUYER = Actor("buyer-1", ("buyer",))
# By correlation key, the price in each round. initech misses the first round's deadline.
PRICES = {"acme-A": ["3", "2"], "globex-A": ["4", "2.5"], "initech-A": [None, "5"]}


def build_requisition(n: int) -> steps.Requisition:
    return steps.Requisition(lines=[steps.Line(sku="A", quantity=10, target_price=2)])


def build_short_requisition(n: int) -> steps.Requisition:
    return steps.Requisition(lines=[steps.Line(sku="A", quantity=10, target_price=3)], suppliers=["acme"])


def get_total(receipt: steps.Receipt) -> Decimal:
    return receipt.total


def send_next_signal(engine, run):
    """Answer a task, or send a reply that a branch waits for, or else let the deadline pass."""
    for task in engine.tasks(run_id=run.id):
        return (engine.approve if task.kind == "approval" else engine.retry)(task.id, actor=BUYER)
    open_rows = [row for row in engine.store.list_lanes(run.id) if row.lane and row.status not in ENDED]
    for row in open_rows:
        if "ctx.wait_for.reply" in row.lane and row.status == "waiting":
            key = Lane.load(engine.store, run.id, row.lane).get_payload(0).decode()["key"]
            occurrence = int(row.lane.rpartition(".")[2])
            if price := PRICES[key][occurrence - 1]:
                return engine.send(run.id, "reply", {"unit_price": price}, at=key, key=row.lane)
            # Only after the other replies, so that a fault cannot make their suppliers miss the deadline.
            if len(open_rows) == 1 and count_reply_waits(engine, run) == len(PRICES):
                skip_time(max(row.deadline - clock.now(), 0) + 1)
                return engine.sweep()
    return None


def count_reply_waits(engine, run):
    return sum("ctx.wait_for.reply" in row.lane for row in engine.store.list_lanes(run.id))


SCENARIO = Scenario(Chain(build_requisition, procurement, get_total), send_signal=send_next_signal)
WORKFLOW = SCENARIO.workflow("purchase")
# One supplier and one round. On moto, a run of `SCENARIO` takes ten seconds.
SHORT_SCENARIO = SCENARIO._replace(flow=Chain(build_short_requisition, procurement, get_total))
SHORT_WORKFLOW = SHORT_SCENARIO.workflow("purchase")


@pytest.fixture(autouse=True)
def _record_effects(monkeypatch, caplog):
    """Report each execution of `request_quote`, which logs, and of `pay`, which builds the receipt."""
    receipt_class = steps.Receipt

    def build_receipt(**fields):
        execution_log.record_execution("payment")
        return receipt_class(**fields)

    monkeypatch.setattr(steps, "Receipt", build_receipt)
    monkeypatch.setattr(STEP_LOGGER, "filters", [lambda record: execution_log.record_execution("request")])
    caplog.set_level(logging.INFO, STEP_LOGGER.name)


def test_procurement_without_a_fault_needs_two_rounds(tmp_path, monkeypatch):
    result = run_scenario(LocalHarness(tmp_path, WORKFLOW, monkeypatch), SCENARIO, FaultInjector(None))
    names = [step.rpartition("/")[2] for _, step, _ in result.steps]
    assert (result.output, names.count("request_quote"), names.count("pay")) == (20, 6, 1)


@pytest.mark.parametrize("fault", CRASHES)
def test_procurement_survives_a_crash_on_sqlite(fault, tmp_path, monkeypatch, record_property):
    harness = LocalHarness(tmp_path, WORKFLOW, monkeypatch)
    fault_count = run_with_faults(harness, "procurement", fault, select_size(3, None), SCENARIO)
    record_property(f"on SQLite: {fault}", fault_count)


@pytest.mark.parametrize("fault", select_size(CRASHES[1:], CRASHES))
@pytest.mark.parametrize("size", select_size(["short"], ["short", "full"]))
def test_procurement_survives_a_crash_on_aws(size, fault, aws_engine, monkeypatch, record_property):
    scenario, workflow = (SCENARIO, WORKFLOW) if size == "full" else (SHORT_SCENARIO, SHORT_WORKFLOW)
    harness = AwsHarness(aws_engine, workflow, monkeypatch)
    fault_count = run_with_faults(harness, "procurement", fault, select_size(1, None), scenario)
    record_property(f"on AWS: {fault}", fault_count)
