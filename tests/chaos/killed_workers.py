"""A process that works through a list of runs on a shared store, until it is killed."""

import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from handrail import LocalEngine
from handrail.errors import ConflictError
from tests.chaos import execution_log, scenarios
from tests.chaos.scenarios import SCENARIOS

# The scenarios that need no clock skip, and whose result is the same after a lost call.
NAMES = [
    name for name in SCENARIOS if name not in ("waits", "state_machine", "agent_over_budget", "paused_swarm")
]
WORKFLOWS = {name: SCENARIOS[name].workflow(name) for name in NAMES}
PROCESSES = 4


def get_name(run_id):
    return run_id.partition(".")[0]


def advance_run(engine, run_id):
    """Start, recover or signal the run. This races with the other processes."""
    with suppress(ConflictError):
        run = engine.run(WORKFLOWS[get_name(run_id)], 0, run_id=run_id)
        if run.status not in ("running", "completed"):
            SCENARIOS[get_name(run_id)].send_signal(engine, run)


def run_worker(directory, first, seed, ready):
    log = os.open(directory / "executions", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    execution_log.record_execution = lambda action: os.write(
        log, f"\n{json.dumps(execution_log.describe_execution(action))}".encode()
    )
    # A run can seem to wait for its timer while another process drives a branch. The clocks must agree.
    scenarios.skip_time = lambda seconds: None
    engine, rng = LocalEngine(directory / "runs.db", WORKFLOWS.values()), random.Random(seed)
    ready.send(True)
    for step in itertools.count():
        number = first + step // 4 + rng.randrange(4)  # a narrow window, so that the processes collide
        advance_run(engine, f"{NAMES[number % len(NAMES)]}.{number}")


def kill_repeatedly(directory, kills, seed):
    """Forks, since starting an interpreter takes far longer than a worker survives."""
    rng, forking = random.Random(seed), multiprocessing.get_context("fork")

    def start(number):
        listening, ready = forking.Pipe()
        worker = forking.Process(
            target=run_worker, args=(directory, number, rng.random(), ready), daemon=True
        )
        worker.start()
        ready.close()
        listening.recv()
        return worker

    def stop_worker(worker):
        worker.kill()
        worker.join()
        assert worker.exitcode == -signal.SIGKILL, "a worker died of something else"

    workers = [start(0) for _ in range(PROCESSES)]
    for count in range(kills - PROCESSES):
        time.sleep(rng.uniform(0, 0.05))
        stop_worker(workers.pop(rng.randrange(PROCESSES)))
        workers.append(start(3 * count))
    for worker in workers:
        stop_worker(worker)


if __name__ == "__main__":
    kill_repeatedly(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
