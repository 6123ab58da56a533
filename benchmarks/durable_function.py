"""One call of a durable function, with 1 KB of state: against its peers, and in a run of 10,000 calls.

All write to SQLite in WAL mode with synchronous=FULL, and commit each call before the next starts.
LangGraph does not do that by itself: `durability="sync"` waits for a checkpoint, but a task's result is
written in the background. So its tasks wait for the previous commit here, and a last row shows it without.
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from dbos import DBOS
from harness import measure_medians, print_report
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.func import entrypoint, task
from steps import TEXT, State, connect, make_dbos_runner

from handrail import LocalEngine, WorkflowContext, workflow

SHORT_RUN_CALLS, LONG_RUN_CALLS = 100, 10_000


def increment(state: State) -> State:
    return State(count=state.count + 1, text=state.text)


@workflow
async def count_up(call_count: int, ctx: WorkflowContext) -> int:
    state = State(count=0, text=TEXT)
    for _ in range(call_count):
        state = await ctx.call(increment, state)
    return state.count


def make_handrail_runner(path: Path, call_count: int) -> Callable[[], int]:
    engine = LocalEngine(path)
    return lambda: engine.run(count_up, call_count).output


class SignallingSaver(SqliteSaver):
    """Releases `commits` once for each task whose result it has committed."""

    commits: threading.Semaphore

    def put_writes(self, *args: Any, **kwargs: Any) -> None:
        super().put_writes(*args, **kwargs)
        self.commits.release()


def make_langgraph_runner(path: Path, call_count: int, *, waits_for_commit: bool = True) -> Callable[[], int]:
    saver = SignallingSaver(connect(path))

    @task
    def work(state: dict[str, Any]) -> dict[str, Any]:
        if waits_for_commit:  # as late as possible, so that scheduling this task overlaps the commit
            saver.commits.acquire()
        return {"count": state["count"] + 1, "text": state["text"]}

    @entrypoint(checkpointer=saver)
    def count(state: dict[str, Any]) -> int:
        for _ in range(call_count):
            state = work(state).result()
        return state["count"]

    def run() -> int:
        saver.commits = threading.Semaphore(1)
        config = {"configurable": {"thread_id": uuid4().hex}}
        return count.invoke({"count": 0, "text": TEXT}, config, durability="sync")

    return run


CONTENDERS: dict[str, Callable[[Path, int], Callable[[], int]]] = {
    "Handrail": make_handrail_runner,
    "LangGraph": make_langgraph_runner,
    "DBOS": make_dbos_runner,
    "LangGraph, less durable": partial(make_langgraph_runner, waits_for_commit=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", help="directory for the stores, on the disk to measure")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--calls", type=int, default=SHORT_RUN_CALLS, help="in a run beside the peers")
    parser.add_argument("--cpu", action="store_true", help="measure processor time")
    options = parser.parse_args()
    measure = partial(measure_medians, clock=time.process_time if options.cpu else time.perf_counter)
    with tempfile.TemporaryDirectory(dir=options.directory) as name:
        directory = Path(name)
        runs = {name: make(directory / f"{name}.db", options.calls) for name, make in CONTENDERS.items()}
        assert {run() for run in runs.values()} == {options.calls}
        seconds = measure(runs, rounds=options.rounds, per=options.calls)
        DBOS.destroy()
        print_report(f"One call of {options.calls:,}", seconds)

        run_short = make_handrail_runner(directory / "short.db", SHORT_RUN_CALLS)
        lengths = {
            "100 runs of 100": lambda: [run_short() for _ in range(LONG_RUN_CALLS // SHORT_RUN_CALLS)],
            "1 run of 10,000": make_handrail_runner(directory / "long.db", LONG_RUN_CALLS),
        }
        seconds = measure(lengths, rounds=max(options.rounds // 5, 1), per=LONG_RUN_CALLS)
        print_report("One call, by the length of its run", seconds, against="100 runs of 100")


if __name__ == "__main__":
    main()
