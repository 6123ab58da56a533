"""Actors, and helpers for tests of tasks."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from handrail import Actor
from handrail.errors import RefusedError

CLERK = Actor("clerk", ("clerk",))
MANAGER = Actor("manager-1", ("manager",), ip="192.0.2.7")
MANAGER_2 = Actor("manager-2", ("manager",))
MANAGER_3 = Actor("manager-3", ("manager",))
DIRECTOR = Actor("director-1", ("director",))


def get_only_task(engine, run):
    [task] = engine.tasks(run_id=run.id)
    return task


def list_refusal_causes(engine, run):
    return [record.info["cause"] for record in engine.journal(run.id) if record.kind == "refused"]


def run_concurrently(calls):
    """Run `calls` concurrently, and return the result or `RefusedError` of each."""
    barrier = Barrier(len(calls))

    def call_or_return_error(call):
        barrier.wait()
        try:
            return call()
        except RefusedError as refusal:
            return refusal

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(call_or_return_error, calls))
