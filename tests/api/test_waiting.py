"""Waiting holds none of a server's workers. The clock is frozen, so a wait ends only when a test ends it."""

import json
import socket
import threading
import time
from contextlib import ExitStack
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

from handrail import (
    Chain,
    Context,
    Gathered,
    LocalEngine,
    Parallel,
    Sleep,
    Swarm,
    SwarmAgent,
    WaitFor,
    Workflow,
    clock,
    step,
)
from handrail.api.local import ServingEngine
from handrail.api.server import Server
from handrail.runtime.backoff import sleep_in_step
from tests.api.clients import create_client
from tests.support.polling import wait_until

TIMEOUT = 60


@pytest.fixture
def advance_clock(monkeypatch):
    current_time = [time.time()]
    monkeypatch.setattr(clock, "now", lambda: current_time[0])

    def advance(seconds):
        current_time[0] += seconds

    return advance


@pytest.fixture
def create_engine(tmp_path, advance_clock):
    """Serves a flow as "waiting", beside "quick", with a single worker."""
    with ExitStack() as cleanup:

        def create(flow):
            workflows = [Workflow("waiting", flow), Workflow("quick", double_number)]
            return cleanup.enter_context(ServingEngine(tmp_path / "runs.db", workflows, workers=1))

        yield create


def double_number(number: int) -> int:
    return number * 2


def repeat_number(number: int) -> list[int]:
    return [number] * 3


def sum_numbers(numbers: Gathered[int]) -> int:
    return sum(numbers.results)


def create_swarm(flow, **options):
    return Swarm(repeat_number, flow, sum_numbers, timeout=None, **options)


def create_flaky_step(attempts):
    @step(retries=1, backoff=20)
    def fail_once(number: int, ctx: Context) -> int:
        attempts.append(ctx.attempt)
        if ctx.attempt == 1:
            raise ConnectionError("unavailable")
        return number * 2

    return fail_once


def run_quick_workflow(engine):
    assert engine.wait(engine.start("quick", 4).id, TIMEOUT).output == 8


def create_sleep():
    return Chain(Sleep(30), double_number)


@pytest.mark.parametrize(
    ("create_flow", "expected_output"),
    [
        (create_sleep, 2),
        (lambda: create_flaky_step([]), 2),
        (lambda: create_swarm(create_sleep()), 6),
        (lambda: create_swarm(create_flaky_step([])), 6),
        (lambda: create_swarm(create_swarm(create_sleep(), name="inner")), 18),
    ],
    ids=["sleep", "backoff", "swarm sleep", "swarm backoff", "nested swarm"],
)
def test_waiting_run_frees_its_worker_and_continues(
    create_engine, advance_clock, create_flow, expected_output
):
    engine = create_engine(create_flow())
    run_ids = [engine.start("waiting", 1).id for _ in range(3)]
    run_quick_workflow(engine)
    for run in map(LocalEngine(engine.store.path).get, run_ids):
        assert run.status in ("running", "waiting")
        assert not run.interrupted

    advance_clock(31)
    assert [engine.wait(run_id, TIMEOUT).output for run_id in run_ids] == [expected_output] * 3
    assert "recovered" not in {record.kind for record in engine.journal(run_ids[0])}


def test_backoff_outlasts_an_early_wake(create_engine, advance_clock):
    attempts = []
    engine = create_engine(create_flaky_step(attempts))
    run_id = engine.start("waiting", 1).id
    run_quick_workflow(engine)
    advance_clock(9)
    engine.dispatcher.wake_run(run_id)
    run_quick_workflow(engine)
    assert attempts == [1]


def test_sleep_inside_a_step_admits_another_run(create_engine):
    finished = threading.Event()

    def poll_until_finished(number: int) -> int:
        while not finished.is_set():
            sleep_in_step(0.01)
        return number

    engine = create_engine(poll_until_finished)
    run_id = engine.start("waiting", 1).id
    try:
        run_quick_workflow(engine)
    finally:
        finished.set()
    assert engine.wait(run_id, TIMEOUT).output == 1


def test_suspended_branch_counts_towards_swarm_concurrency(create_engine, advance_clock):
    started = []

    def record_start(number: int) -> int:
        started.append(number)
        return number

    engine = create_engine(create_swarm(Chain(record_start, Sleep(30)), concurrency=2))
    run_id = engine.start("waiting", 1).id
    run_quick_workflow(engine)
    engine.dispatcher.wake_run(run_id)
    run_quick_workflow(engine)
    assert len(started) == 2
    wait_until(lambda: advance_clock(10) or engine.get(run_id).status == "completed")
    assert engine.get(run_id).output == 3


def test_swarm_waiting_for_a_concurrency_slot_frees_its_worker(create_engine, advance_clock):
    engine = create_engine(create_swarm(create_flaky_step([]), agents=[SwarmAgent("only", max_concurrent=1)]))
    run_ids = [engine.start("waiting", 1).id for _ in range(2)]
    run_quick_workflow(engine)
    wait_until(lambda: advance_clock(10) or all(engine.get(run_id).output for run_id in run_ids))
    assert [engine.get(run_id).output for run_id in run_ids] == [6, 6]


def test_branch_deadline_fires_while_its_sibling_sleeps(create_engine, advance_clock):
    expired = threading.Event()

    def record_expiry(value: object) -> int:
        expired.set()
        return 0

    listener = WaitFor("go", payload=int, timeout=5, on_timeout=record_expiry)
    engine = create_engine(Parallel({"sleeper": create_sleep(), "listener": listener}))
    engine.start("waiting", 1)
    run_quick_workflow(engine)
    advance_clock(6)
    engine.sweep()
    assert expired.wait(TIMEOUT)


def test_event_reaches_a_branch_while_its_sibling_sleeps(create_engine):
    received = threading.Event()

    def record_event(value: object) -> int:
        received.set()
        return 0

    listener = Chain(WaitFor("go", payload=int, timeout=3600), record_event)
    engine = create_engine(Parallel({"sleeper": create_sleep(), "listener": listener}))
    run_id = engine.start("waiting", 1).id
    run_quick_workflow(engine)
    engine.send(run_id, "go", 1)
    assert received.wait(TIMEOUT)


def test_cancel_from_another_engine_ends_a_suspended_run(create_engine, advance_clock):
    engine = create_engine(create_sleep())
    run_id = engine.start("waiting", 1).id
    run_quick_workflow(engine)
    LocalEngine(engine.store.path).cancel(run_id)
    advance_clock(1)
    wait_until(lambda: not engine.dispatcher.is_busy(run_id))
    assert engine.get(run_id).status == "cancelled"


def test_suspended_run_continues_after_a_restart(create_engine, advance_clock):
    with create_engine(create_swarm(create_sleep())) as engine:
        run_id = engine.start("waiting", 1).id
        run_quick_workflow(engine)
    advance_clock(31)
    engine = create_engine(create_swarm(create_sleep()))
    engine.sweep()
    assert engine.wait(run_id, TIMEOUT).output == 6


def test_waiting_clients_and_sleeping_runs_hold_no_threads(create_engine, advance_clock):
    engine = create_engine(create_sleep())
    with Server(engine) as server, ExitStack() as cleanup:
        address, initial_thread_count, responses = urlsplit(server.url), threading.active_count(), []
        for number in range(100):
            connection = cleanup.enter_context(socket.create_connection((address.hostname, address.port)))
            connection.sendall(
                f"POST /workflows/waiting/runs?wait=25 HTTP/1.1\r\nHost: {address.netloc}\r\n"
                f"Authorization: Bearer {server.token}\r\nContent-Length: 3\r\n\r\n{number:3}".encode()
            )
            responses.append(cleanup.enter_context(HTTPResponse(connection)))
        wait_until(lambda: len(engine.runs(status="waiting", limit=100)) == 100)
        api = create_client(server.url, server.token)
        assert api.post("/workflows/quick/runs", 4, wait=25).json["output"] == 8
        assert threading.active_count() - initial_thread_count < 50

        advance_clock(31)
        for number, response in enumerate(responses):
            response.begin()
            run = json.load(response)
            assert (response.status, run["output"]) == (202, number * 2)
            assert response.headers["location"] == f"/runs/{run['id']}"
