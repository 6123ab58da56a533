"""The local branch pool, with real threads and processes."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from handrail import Actor, Approval, Chain, Gathered, LocalEngine, Parallel, Swarm, Workflow
from handrail.definition.discovery import find_workflow
from handrail.testing import skip_time
from tests.support.polling import wait_until
from tests.support.swarms import (
    Count,
    Counting,
    Job,
    build_census_workflow,
    get_missing_reasons,
    list_record_kinds,
    merge,
    split,
)

REGIONS = ["emea", "apac", "amer"]


@pytest.fixture
def work():
    hanging = Counting(hung=["apac"])
    yield hanging
    hanging.release.set()


@pytest.fixture
def start(local_engine, work):
    with ThreadPoolExecutor() as pool:
        yield lambda workflow, regions=REGIONS: pool.submit(local_engine.run, workflow, regions, run_id="r")
        work.release.set()


def test_deadline_drops_a_hung_branch_and_ignores_its_late_result(local_engine, work, start):
    running = start(build_census_workflow(work, timeout=30, minimum=1))
    wait_until(lambda: work.hanging.is_set() and list_record_kinds(local_engine, "r").count("step") == 3)
    skip_time(31)
    assert get_missing_reasons(running.result()) == {"apac": "timeout"}

    work.release.set()

    wait_until(lambda: "late" in list_record_kinds(local_engine, "r"))
    assert get_missing_reasons(local_engine.resume("r")) == {"apac": "timeout"}


def test_resumed_merge_ignores_a_late_result(local_engine, work):
    seen = []

    def merge(gathered: Gathered[Count]) -> int:
        seen.append(gathered.partitions)
        return 1 // (len(seen) - 1)

    def wait_for_apac(job: Job) -> Count:
        assert job.region == "apac" or work.hanging.wait(20)
        return work(job)

    swarm = Swarm(split, wait_for_apac, merge, partition="region", quorum=2)
    assert local_engine.run(Workflow("w", swarm), REGIONS, run_id="r").status == "failed"
    work.release.set()
    wait_until(lambda: "late" in list_record_kinds(local_engine, "r"))

    assert local_engine.resume("r").status == "completed"
    assert seen == [["emea", "amer"]] * 2


def test_pool_is_bounded(local_engine):
    work = Counting(seconds=0.02)

    assert (
        local_engine.run(build_census_workflow(work, concurrency=3), ["emea"] * 12).output.status
        == "complete"
    )
    assert work.max_concurrency <= 3


def test_nested_swarms_share_the_engines_concurrency(tmp_path):
    def split_teams(count: int) -> list[list[str]]:
        return [["emea"] * 12] * count

    def count_results(teams: Gathered[Gathered[Count]]) -> int:
        return sum(len(team.results) for team in teams.results)

    work = Counting(seconds=0.05)
    with LocalEngine(tmp_path / "runs.db", concurrency=12) as engine:
        assert (
            engine.run(Workflow("w", Swarm(split_teams, Swarm(split, work, merge), count_results)), 3).output
            == 36
        )
    assert work.max_concurrency <= 12


def test_sources_never_queue_behind_each_other(tmp_path):
    together = threading.Barrier(3, timeout=10)

    def wait_at_barrier(topic: str) -> int:
        return together.wait()

    with LocalEngine(tmp_path / "runs.db", concurrency=1) as engine:
        assert (
            engine.run(Workflow("w", Parallel(dict.fromkeys("abc", wait_at_barrier))), "x").output.status
            == "complete"
        )


def test_pause_lets_steps_finish_and_starts_no_more(local_engine, work, start):
    running = start(build_census_workflow(work, concurrency=1))
    work.hanging.wait(20)
    local_engine.pause("r")
    work.release.set()

    assert running.result().status == "paused"
    assert work.calls == {"emea": 1, "apac": 1}
    assert local_engine.resume("r").output.partitions == REGIONS
    assert set(work.calls.values()) == {1}


def test_cancel_does_not_wait_for_a_hung_branch(local_engine, work, start):
    running = start(build_census_workflow(work, concurrency=1))
    work.hanging.wait(20)
    local_engine.cancel("r")

    assert running.result(10).status == "cancelled"
    assert "amer" not in work.calls


def test_approved_branch_continues_while_another_hangs(local_engine, work, start):
    def is_emea(job: Job) -> bool:
        return job.region == "emea"

    approval = Approval("sign_off", roles=["manager"], timeout=600, when=is_emea)
    running = start(build_census_workflow(Chain(approval, work), quorum=2))
    [task] = wait_until(local_engine.tasks)

    local_engine.approve(task.id, actor=Actor("boss", ("manager",)))

    assert running.result().output.partitions == ["emea", "amer"]


KILLED = """
import os, pathlib, signal
from handrail import Gathered, LocalEngine, Swarm, SwarmAgent, Workflow

calls = pathlib.Path(__file__).with_name("calls")

def split(count: int) -> list[int]:
    return list(range(count))

def work(number: int) -> int:
    with calls.open("a") as file:
        file.write(str(number))
    if number == 2 and __name__ == "__main__":
        os.kill(os.getpid(), signal.SIGKILL)
    return number * 10

def merge(gathered: Gathered[int]) -> list[int]:
    return gathered.results

agents = [SwarmAgent("solo", max_concurrent=1)]
killed = Workflow("killed", Swarm(split, work, merge, agents=agents, timeout=30))
if __name__ == "__main__":
    LocalEngine(calls.with_name("runs.db")).run(killed, 5, run_id="r")
"""


def test_killed_run_blocks_no_other_and_resumes_with_its_unfinished_branches(tmp_path):
    script = tmp_path / "killed_swarm.py"
    script.write_text(KILLED)
    assert subprocess.run([sys.executable, script], check=False).returncode == -9

    killed = find_workflow(f"{script}:killed")
    with LocalEngine(tmp_path / "runs.db") as engine:
        assert engine.run(killed, 1).output == [0]
        assert engine.get("r").interrupted
        skip_time(3600)  # the deadline does not count the time without a worker
        assert engine.resume("r").output == [0, 10, 20, 30, 40]
    assert (tmp_path / "calls").read_text() == "012" + "0" + "234"
