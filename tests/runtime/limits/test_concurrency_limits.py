"""`ConcurrencyLimit` across runs, processes and crashes."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from handrail import ConcurrencyLimit, Context, Parallel, Workflow, clock, step
from handrail.runtime.limits.usage import list_limit_usage
from tests.support.polling import wait_until

HOLD_PERMIT_SCRIPT = """
import sys
from handrail import ConcurrencyLimit, LocalEngine, Workflow, step

@step(limits=[ConcurrencyLimit("database", 1)])
def hold_permit() -> None:
    print("holding", flush=True)
    sys.stdin.readline()

LocalEngine(sys.argv[1]).run(Workflow("holder", hold_permit))
"""


def create_workflow(calls, release, **options):
    @step(limits=[ConcurrencyLimit("database", 1)], **options)
    def query(is_slow: bool, ctx: Context) -> None:
        calls.append(ctx.run_id)
        assert not is_slow or release.wait(60)

    return Workflow("query", query)


def wait_for_usage(engine, used, waiting):
    wait_until(
        lambda: (
            [(usage.used, usage.waiting) for usage in list_limit_usage(engine.store)] == [(used, waiting)]
        ),
        interval_seconds=0.05,
    )


def test_concurrency_limit_admits_in_arrival_order_and_skips_cancelled_runs(engine):
    calls, release = [], threading.Event()
    workflow, run_ids = create_workflow(calls, release), ["d", "cancelled", "b", "a"]
    with ThreadPoolExecutor(len(run_ids)) as pool:
        for index, run_id in enumerate(run_ids):
            pool.submit(engine.run, workflow, index == 0, run_id=run_id)
            wait_until(lambda: calls)
            wait_for_usage(engine, 1, index)
        engine.cancel("cancelled")
        release.set()

    wait_until(lambda: engine.get("a").status == "completed")
    assert calls == ["d", "b", "a"]
    wait_for_usage(engine, 0, 0)


def test_concurrency_limits_in_opposite_orders_hold_without_deadlock(engine):
    limits, active, peaks = [ConcurrencyLimit("a", 2), ConcurrencyLimit("b", 2)], [], []
    barrier = threading.Barrier(2, timeout=60)

    def query(ctx: Context) -> int:
        active.append(ctx)
        barrier.wait()
        peaks.append(len(active))
        active.remove(ctx)
        return 1

    sources = {f"s{index}": step(query, limits=limits[:: (-1) ** index]) for index in range(4)}
    run = engine.run(Workflow("both", Parallel(sources)))

    assert (run.status, len(peaks), max(peaks)) == ("completed", 4, 2)


def test_concurrency_limit_reclaims_the_permit_of_a_killed_process(local_engine, tmp_path):
    calls = []
    command = [sys.executable, "-c", HOLD_PERMIT_SCRIPT, str(tmp_path / "runs.db")]
    with (
        ThreadPoolExecutor(1) as pool,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
    ):
        assert holder.stdout.readline() == b"holding\n"
        waiter = pool.submit(local_engine.run, create_workflow(calls, None), False)
        wait_for_usage(local_engine, 1, 1)
        assert not calls
        holder.kill()
        assert waiter.result(60).status == "completed"


def test_concurrency_limit_counts_a_timed_out_attempt_until_it_ends(local_engine, expire_timeout):
    started, release = threading.Event(), threading.Event()

    @step(limits=[ConcurrencyLimit("database", 1)])
    def query() -> None:
        started.set()
        release.wait(60)

    expire_timeout(started)
    assert local_engine.run(Workflow("slow", query)).status == "failed"
    clock.skip(3600)
    wait_for_usage(local_engine, 1, 0)
    release.set()
    wait_for_usage(local_engine, 0, 0)
