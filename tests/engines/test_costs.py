import io
import json
import random
from base64 import b85encode
from contextlib import redirect_stdout
from typing import NamedTuple

import pytest

from handrail.aws_clients import get_client
from handrail.engines.aws import telemetry
from handrail.engines.costs import estimate_bill
from handrail.engines.prices import PRICES, Usage
from handrail.journal.records import Actor
from handrail.stores.dynamodb import coalescing
from handrail.testing.aws import MotoEngine
from handrail.testing.aws_usage import Meter
from statemachines.orders import orders
from tests.support import metered_workflows
from tests.support.cli import invoke

EXACT_UNITS = ("transitions", "express_runs", "events", "queue_requests", "s3_writes")
COMPRESSIBLE = {
    "text": " ".join(random.Random(1).choices(["the", "order", "is", "due", "in", "May"], k=400))[:1024]
}
INCOMPRESSIBLE = {"text": b85encode(random.Random(1).randbytes(1024)).decode()[:1024]}
CASES = {
    "compressible": (metered_workflows.express, COMPRESSIBLE),
    "incompressible": (metered_workflows.express, INCOMPRESSIBLE),
    "standard": (metered_workflows.standard, {"text": metered_workflows.generate_random_text(3000)}),
    "large": (metered_workflows.routed, {"text": metered_workflows.generate_random_text(40_000)}),
    "orders": (orders, {"sku": "A-1", "value": 120}),
    "approval": (metered_workflows.approved, {"text": "short"}),
    "timer and long step": (metered_workflows.delayed, {"text": "short"}),
    "four branches": (metered_workflows.fanned, {"text": "word " * 4}),
    "a batch of branches": (metered_workflows.fanned, {"text": "word " * 12}),
    "durable function": (metered_workflows.durable, COMPRESSIBLE),
    "agent": (metered_workflows.agent, None),
    "chat": (metered_workflows.chat, "Where is my parcel?"),
}

CHAT_PAUSES = (1, 1, 250, 1, 3600, 1, 3600)  # seconds after each message but the first


class Bill(NamedTuple):
    counted: Usage
    estimate: dict


def finish(engine, workflow, value, meter=None):
    run = engine.run(workflow, value)
    if workflow is metered_workflows.chat:
        for pause_seconds in CHAT_PAUSES:
            run = engine.send(run.id, "message", "And the invoice?")
            meter.skip_time(pause_seconds, run.id)
    elif run.status == "waiting":
        run = engine.approve(engine.tasks(run_id=run.id)[0].id, actor=Actor("clerk-1", ("clerk",)))
    assert run.status == ("waiting" if workflow is metered_workflows.chat else "completed")
    return run


def get_amounts(estimate):
    return {item["unit"]: item["amount"] for item in estimate["items"]}


@pytest.fixture(scope="module")
def bills():
    bills = {}
    with MotoEngine() as engine, pytest.MonkeyPatch.context() as patch:
        patch.setattr(coalescing, "LINGER_SECONDS", 60)  # so that the count is the same on a slow machine
        engine.deploy(*{workflow for workflow, _ in CASES.values()})
        for name, (workflow, value) in CASES.items():
            engine.releases.retain(engine.releases.get_current(workflow.name))  # or its first run would
            with redirect_stdout(io.StringIO()) as logged, Meter(engine) as meter:
                for handler in telemetry.logger.handlers:
                    patch.setattr(handler, "stream", logged)
                run = finish(engine, workflow, value, meter)
            bills[name] = Bill(meter.compute_usage(logged.getvalue()), estimate_bill(engine, run.id))
    return bills


def test_cost_estimate_is_within_five_percent_of_the_count(bills):
    for name, (counted, estimate) in bills.items():
        amounts = get_amounts(estimate)
        for unit in EXACT_UNITS:
            assert amounts.get(unit, 0) == pytest.approx(counted[unit]), (name, unit)
        # The estimate includes the steps' measured time, and the count does not.
        step_dollars = (amounts["gb_seconds"] - counted["gb_seconds"]) * PRICES["gb_seconds"][1]
        assert estimate["total"] - max(step_dollars, 0) == pytest.approx(counted.dollars, rel=0.05), name


def test_default_settings_meet_the_cost_targets(bills):
    """The peers' costs are from benchmarks/aws_cost.py, for LangGraph with DynamoDBSaver."""
    dollars = {name: bill.counted.dollars * 1e6 for name, bill in bills.items()}  # for a million runs

    assert dollars["compressible"] <= 46.60 / 2
    assert dollars["incompressible"] <= 54.10 / 2
    assert dollars["orders"] <= 23
    assert dollars["approval"] <= 130
    assert dollars["agent"] <= 81.87 / 2
    assert dollars["chat"] / (len(CHAT_PAUSES) + 1) <= 0.7 * 14.64  # a turn, with long pauses
    assert dollars["durable function"] <= 1.2 * dollars["compressible"]


def test_cost_of_a_direct_start_excludes_the_control_function(aws_engine, capsys):
    aws_engine.deploy(metered_workflows.express)
    start = json.dumps({"run": "direct", "input": {"text": "short"}})
    with Meter(aws_engine) as meter:
        machine = aws_engine.releases.get_current("express").machine
        get_client("stepfunctions").start_execution(stateMachineArn=machine, input=start)
        metered_workflows.wait_for_run(aws_engine, "direct")
    counted, estimate = meter.compute_usage(capsys.readouterr().out), estimate_bill(aws_engine, "direct")
    assert get_amounts(estimate)["invocations"] == counted["invocations"] == 1
    assert get_amounts(estimate)["write_units"] == counted["write_units"]
    assert estimate["total"] == pytest.approx(counted.dollars, rel=0.02)


def test_cost_command_prices_a_local_run(local_engine):
    run, store = (
        finish(local_engine, metered_workflows.routed, {"text": "the longer route"}),
        local_engine.store.path,
    )
    found = invoke("cost", run.id, "--store", store, "--json").json
    assert get_amounts(found)["express_runs"] == 1
    assert found["total"] == pytest.approx(sum(item["dollars"] for item in found["items"]))
    assert "Step Functions Express executions" in invoke("cost", run.id, "--store", store).out
    assert invoke("cost", "missing", "--store", store).code == 2
