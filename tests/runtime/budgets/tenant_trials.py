"""Runs seeded trials in which several processes, some of which kill themselves, spend tenants' budgets."""

import gc
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from random import Random

from handrail import Agent, Budget, LocalEngine, Workflow, clock
from handrail.models.openai import OpenAIModel
from handrail.runtime.budgets.windows import compute_window_end
from handrail.stores.sqlite.documents import SqliteDocuments

TENANTS = ("acme", "globex")
PROCESS_COUNT = 3
PRICES = (3, 15)


def choose_limit(seed):
    random = Random(seed)
    choices = (
        ("tokens", random.randint(3000, 6000)),
        ("calls", random.randint(3, 9)),
        ("dollars", random.uniform(0.015, 0.035)),
    )
    return choices[seed % 3]


class CrashingModel(OpenAIModel):
    """Kills its process at crash point `fatal_index`: around a model call, or around a document's write."""

    fatal_index, counter = -1, count()

    def pass_crash_point(self):
        if next(self.counter) == self.fatal_index:
            os.kill(os.getpid(), signal.SIGKILL)

    def complete(self, request):
        self.pass_crash_point()
        reply = super().complete(request)
        self.pass_crash_point()
        return reply


def build_workflow(seed, model):
    def work(value: int) -> int:
        return value

    options = {"max_turns": 1000, "max_tokens": 300, "attempts": 20, "backoff": 0}
    agent = Agent("spender", prompt="{input}", input=str, tools=[work], model=model, **options)
    measure, limit = choose_limit(seed)
    budget = Budget(
        **{measure: limit},
        window="month",
        key=str,
        name="tenant",
        wait=seed % 2 == 1,
        prices={model.name: PRICES},
    )
    return Workflow("trial", agent, budget=budget)


def print_outcome(seed, stop):
    """Write the line in one call, so that lines of different processes do not interleave."""
    os.write(1, f"{json.dumps({'seed': seed, 'stop': stop})}\n".encode())


def run_worker(path, seed, model, worker_index):
    """Run an agent that never stops for each tenant, in parallel, and print how each run stopped."""
    workflow = build_workflow(seed, model)
    with LocalEngine(path) as engine, ThreadPoolExecutor() as pool:

        def run_agent(tenant):
            return engine.run(workflow, f"{seed} {tenant}", run_id=f"{seed}-{tenant}-{worker_index}")

        for run in pool.map(run_agent, TENANTS):
            print_outcome(seed, run.error.type if run.error else run.status)


def run_trial(path, seed, model):
    random, workers = Random(seed), {}

    def start_worker(worker_index, crash_probability):
        fatal_index = random.randint(0, 20) if random.random() < crash_probability else -1
        if not (process_id := os.fork()):
            model.fatal_index, model.counter = fatal_index, count()
            run_worker(path, seed, model, worker_index)
            os._exit(0)
        workers[process_id] = worker_index

    for worker_index in range(PROCESS_COUNT):
        start_worker(worker_index, 0.8)
    while workers:
        process_id, status = os.wait()
        worker_index, code = workers.pop(process_id), os.waitstatus_to_exitcode(status)
        assert code in (0, -signal.SIGKILL), f"a worker of trial {seed} exited with {code}"
        if code:
            print_outcome(seed, "killed")
            start_worker(worker_index, 0.3)


def main(path, seeds):
    clock.skip(compute_window_end("month", clock.now()) - clock.now())  # all trials are in one window
    model, compare_and_swap = CrashingModel("trial"), SqliteDocuments.compare_and_swap

    def swap_between_crash_points(*arguments):
        model.pass_crash_point()
        is_swapped = compare_and_swap(*arguments)
        model.pass_crash_point()
        return is_swapped

    SqliteDocuments.compare_and_swap = swap_between_crash_points
    with LocalEngine(path) as engine:  # so that no worker has to import anything
        engine.run(build_workflow(1, model), "0 warm-up")
    gc.freeze()
    for seed in seeds:
        run_trial(path, seed, model)


if __name__ == "__main__":
    main(sys.argv[1], map(int, sys.argv[2:]))
