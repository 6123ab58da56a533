"""Async steps share an event loop, and none of them can stall it."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import pytest

from handrail import Workflow, resource, step


def count_descriptors():
    return len(list(Path("/dev/fd").iterdir()))


async def increment(number: int) -> int:
    await asyncio.sleep(0.001)
    return await asyncio.to_thread(lambda: number + 1)


@pytest.mark.parametrize("blocks_executor", [False, True])
def test_blocking_steps_do_not_stall_another_run(local_engine, blocks_executor):
    barrier = threading.Barrier(9, timeout=60)

    def block_twice():
        barrier.wait()
        barrier.wait()

    async def run_blocking_call(number: int) -> int:
        await asyncio.sleep(0)
        if blocks_executor:
            await asyncio.to_thread(block_twice)
        else:
            block_twice()
        return await increment(number)

    workflow = Workflow("blocking", run_blocking_call)
    with ThreadPoolExecutor(8) as pool:
        runs = pool.map(lambda number: local_engine.run(workflow, number), range(8))
        barrier.wait()
        assert local_engine.run(Workflow("other", increment), 1).output == 2
        barrier.wait()
        assert [run.output for run in runs] == list(range(1, 9))


def test_async_step_can_run_a_nested_async_workflow(local_engine):
    inner = Workflow("inner", increment)

    async def run_inner(number: int) -> int:
        return await increment(local_engine.run(inner, number).output)

    assert local_engine.run(Workflow("outer", run_inner), 1).output == 3


def test_async_resource_can_be_built_inside_an_async_step(engine):
    @resource
    async def offset() -> int:
        return await increment(4)

    async def add_offset(number: int) -> int:
        return number + offset()

    assert engine.run(Workflow("w", add_offset), 1).output == 6


def test_loop_bound_objects_are_shared_by_concurrent_runs(local_engine):
    barrier, lock, connections = asyncio.Barrier(4), asyncio.Lock(), []

    async def echo_lines(reader, writer):
        while line := await reader.readline():
            writer.write(line)
        writer.close()

    @resource
    async def connection() -> tuple:
        server = await asyncio.start_server(echo_lines, "127.0.0.1", 0)
        connections.append((server, *await asyncio.open_connection(*server.sockets[0].getsockname())))
        return connections[-1]

    async def send_number(number: int, streams: Annotated[tuple, connection]) -> int:
        _, reader, writer = streams
        await barrier.wait()
        async with lock:
            writer.write(b"%d\n" % number)
            return int(await reader.readline())

    async def close_streams(streams: Annotated[tuple, connection]) -> None:
        streams[2].close()
        streams[0].close()
        await streams[0].wait_closed()

    workflow = Workflow("echo", send_number)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda number: local_engine.run(workflow, number).output, range(4)))

    assert (outputs, len(connections)) == ([0, 1, 2, 3], 1)
    assert local_engine.run(Workflow("close", close_streams)).status == "completed"


def test_tasks_of_a_blocked_step_do_not_run_beside_it(local_engine):
    events = []

    async def run_blocking_call():
        events.append("blocked")
        local_engine.run(Workflow("other", increment), 1)  # returns only after the loop has moved on
        events.append("unblocked")

    async def log_sibling():
        events.append("sibling")

    async def gather_tasks() -> None:
        await asyncio.gather(run_blocking_call(), log_sibling())

    assert local_engine.run(Workflow("w", gather_tasks)).status == "completed"
    assert events == ["blocked", "unblocked", "sibling"]


def test_timeouts_of_blocking_steps_leak_no_descriptors(local_engine):
    unblock = threading.Event()

    @step(timeout=0.01)
    async def run_blocking_call() -> None:
        unblock.wait()

    local_engine.run(Workflow("first", increment), 1)
    descriptor_count = count_descriptors()
    errors = {local_engine.run(Workflow("w", run_blocking_call)).error.type for _ in range(10)}

    assert count_descriptors() - descriptor_count < 10
    assert errors == {"StepTimeoutError"}
    unblock.set()


def test_system_exit_in_an_async_step_fails_only_its_run(local_engine):
    async def exit_process() -> None:
        sys.exit(1)

    assert local_engine.run(Workflow("w", exit_process)).error.type == "SystemExit"
    assert local_engine.run(Workflow("other", increment), 1).output == 2


def test_callbacks_that_are_ready_run_before_an_async_step_returns(local_engine):
    threads = []

    async def resolve_future(number: int) -> int:
        future = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda _: threads.append(threading.current_thread()))
        future.set_result(None)
        threads.append(threading.current_thread())
        return number

    assert local_engine.run(Workflow("resolving", resolve_future), 1).output == 1
    assert threads == [threads[0]] * 2
