"""Duplicates, batches that partly fail, and other faults that span several requests."""

import asyncio
import json
import threading

import pytest
from botocore.exceptions import ClientError, ResponseStreamingError
from botocore.response import StreamingBody

from handrail import Chain, Context, Router, WaitFor, Workflow, step
from handrail.aws_clients import get_client
from handrail.errors import StoreError
from handrail.runtime import lifecycle
from handrail.runtime.lane import Lane
from handrail.testing import skip_time
from handrail.testing.aws_lambda import Killed
from tests.chaos import builders, execution_log
from tests.chaos.driver import run_scenario
from tests.chaos.harnesses import AwsHarness, FaultInjector
from tests.chaos.sampling import IS_FULL_RUN, create_rng
from tests.chaos.scenarios import SCENARIOS
from tests.support.order_steps import parity


@pytest.mark.parametrize(
    "name", SCENARIOS if IS_FULL_RUN else create_rng("twice").sample(sorted(SCENARIOS), 1)
)
def test_handler_tolerates_concurrent_duplicate_invocations(name, aws_engine, monkeypatch, record_property):
    scenario, lambdas, duplicate_threads = SCENARIOS[name], aws_engine.lambdas, []
    harness = AwsHarness(aws_engine, scenario.workflow(name), monkeypatch)
    expected, invoke = run_scenario(harness, scenario, FaultInjector(None)), lambdas.invoke

    def invoke_twice(function, event):
        if "operation" in event:  # a client's call, which is never sent again
            return invoke(function, event)
        duplicate_threads.append(thread := threading.Thread(target=invoke, args=(function, event)))
        thread.start()
        try:
            return invoke(function, event)
        finally:
            thread.join()

    monkeypatch.setattr(lambdas, "invoke", invoke_twice)

    assert run_scenario(harness, scenario, FaultInjector(None)) == expected
    record_property("on AWS: duplicate invocations", len(duplicate_threads))


def test_express_run_tolerates_overlapping_executions(aws_engine):
    flow = Chain(
        builders.build_add("a"),
        Router(parity, routes={"odd": builders.build_add("b"), "even": builders.build_add("c")}),
    )
    aws_engine.deploy(Workflow("w", flow, timeout=300))
    aws_engine.lambdas.retry_speed = 20
    machine = aws_engine.releases.get_current("w").machine

    for copy in range(4):
        execution_input = json.dumps({"run": "r", "input": 0})
        get_client("stepfunctions").start_execution(
            stateMachineArn=machine, name=f"copy-{copy}", input=execution_input
        )

    assert aws_engine.wait("r").output == 2
    assert len(execution_log.executions) == 2


def test_fan_out_survives_partial_batch_loss(aws_engine, monkeypatch):
    bus, calls = get_client("events"), []
    put_events = bus.put_events

    def drop_the_first(Entries):
        calls.append(Entries)
        if len(Entries) < 2 or len(calls) % 2:
            return put_events(Entries=Entries)
        accepted = put_events(Entries=Entries[1:])["Entries"]
        return {"FailedEntryCount": 1, "Entries": [{"ErrorCode": "InternalFailure"}, *accepted]}

    monkeypatch.setattr(bus, "put_events", drop_the_first)

    assert (
        aws_engine.run(Workflow("w", builders.build_swarm("swarm", builders.build_add("a"))), 0).output == 3
    )
    assert [len(entries) for entries in calls] == [1, 2, 1, 1]


def test_interrupted_download_does_not_fail_the_step(aws_engine, monkeypatch):
    def generate_texts(n: int) -> dict[str, str]:
        rng = create_rng("noise")
        return {str(index): rng.randbytes(4000).hex() for index in range(5)}  # a large field would be cached

    @step(memory=1024)
    def measure(texts: dict[str, str]) -> int:
        return sum(map(len, texts.values()))

    def fail_first_read(body, amt=None):
        if hasattr(body._raw_stream, "stream"):  # S3's, and not a function's reply
            monkeypatch.undo()
            failed_bodies.append(body)
            raise ResponseStreamingError(error="connection reset")
        return read(body, amt)

    read, failed_bodies = StreamingBody.read, []
    aws_engine.lambdas.retry_speed = 1000
    monkeypatch.setattr(StreamingBody, "read", fail_first_read)

    assert aws_engine.run(Workflow("w", Chain(generate_texts, measure)), 0).output == 40_000
    assert failed_bodies


def test_throttled_control_function_raises_a_clear_error(aws_engine):
    def raise_throttling_error(call):
        if call.operation == "Invoke":
            skip_time(10)
            raise ClientError({"Error": {"Code": "TooManyRequestsException"}}, "Invoke")

    aws_engine.lambdas.before.append(raise_throttling_error)

    with pytest.raises(StoreError, match=r"TooManyRequestsException.*Nothing was recorded"):
        aws_engine.run(Workflow("w", builders.build_add("a")), 0)


def test_step_can_send_an_event_to_its_own_run(local_engine):
    pause = threading.Event()

    def send_event(n: int, ctx: Context) -> int:
        while not local_engine.legal_events(ctx.run_id):
            pause.wait(0.01)
        local_engine.send(ctx.run_id, "go", 40)
        return n

    work = Router(
        parity, routes={"even": Chain(WaitFor("go", payload=int), builders.build_add("a")), "odd": send_event}
    )

    assert local_engine.run(Workflow("w", builders.build_swarm("swarm", work)), 0).output == 42


def test_cancelled_task_inside_a_step_fails_the_step(local_engine):
    async def cancel_itself():
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    def fetch(n: int) -> int:
        return asyncio.run(cancel_itself())

    assert local_engine.run(Workflow("w", fetch), 0).error.type == "CancelledError"


def test_once_step_stays_in_doubt_when_the_sweeper_stops_retrying(local_engine):
    @step(once=True)
    def raise_killed(n: int) -> int:
        execution_log.record_execution("step")
        raise Killed

    workflow = Workflow("w", raise_killed)
    with pytest.raises(Killed):
        local_engine.run(workflow, 0, run_id="r")
    for _ in range(lifecycle.MAX_CRASHES):  # each worker died as soon as it had taken over
        lifecycle.recover(workflow.plan, Lane.load(local_engine.store, "r"), None)
    skip_time(100)
    local_engine.sweep()
    assert local_engine.get("r").error.type == "WorkerDiedError"

    assert local_engine.resume("r").error.type == "StepInterruptedError"
    assert len(execution_log.executions) == 1
