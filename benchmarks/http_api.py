"""Starting, reading and listing runs over HTTP, beside the same operations in process and an empty route."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import measure_medians, print_report
from server_process import start_server

from handrail import LocalEngine, Workflow
from handrail.journal.records import ROOT, LaneRow

CALL_COUNT, STORED_RUN_COUNT = 20, 100_000


def double(number: int) -> int:
    return number * 2


doubling = Workflow("doubling", double)


def fill_index(engine: LocalEngine) -> None:
    """A listing reads only the index, so fill only the index. One run in 1,000 is failed."""
    start = time.time() - STORED_RUN_COUNT
    rows = (
        LaneRow(f"old{n}", ROOT, f"w{n % 5}", "completed" if n % 1000 else "failed", 1, start + n, start + n)
        for n in range(STORED_RUN_COUNT)
    )
    engine.store.append_many([([], row) for row in rows])


def compare(engine: LocalEngine, http: Callable[..., Any]) -> None:
    def time_calls(title: str, calls: int = CALL_COUNT, **contenders: object) -> None:
        repeated = {
            name.replace("_", " "): lambda call=call: [call() for _ in range(calls)]
            for name, call in contenders.items()
        }
        print_report(title, measure_medians(repeated, rounds=5, per=calls), against=next(iter(repeated)))

    engine.run(doubling, 1, run_id="one")
    assert http("POST", "/workflows/doubling/runs?wait=5", "2")["output"] == 4
    time_calls(
        "Start a run of one step",
        in_process=lambda: engine.run(doubling, 2),
        HTTP_with_result=lambda: http("POST", "/workflows/doubling/runs?wait=5", "2"),
        HTTP_accepted=lambda: http("POST", "/workflows/doubling/runs", "2"),
    )
    time_calls(
        "Read a run",
        empty_route=lambda: http("GET", "/config"),
        in_process=lambda: engine.get("one").as_json(),
        HTTP=lambda: http("GET", "/runs/one"),
    )
    time_calls("List 50 of some 360 runs", HTTP=lambda: http("GET", "/runs"))
    fill_index(engine)
    assert len(http("GET", "/runs?workflow=w1")["items"]) == 50
    old_timestamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(time.time() - STORED_RUN_COUNT * 0.99))
    time_calls(
        f"List 50 of {STORED_RUN_COUNT:,} runs over HTTP",
        calls=5,
        newest=lambda: http("GET", "/runs"),
        oldest=lambda: http("GET", f"/runs?until={old_timestamp}"),
        one_workflow=lambda: http("GET", "/runs?workflow=w1"),
        a_rare_status=lambda: http("GET", "/runs?status=failed"),
        no_match=lambda: http("GET", "/runs?workflow=w1&status=failed"),
        no_match_among_many=lambda: http("GET", "/runs?workflow=none&status=completed"),
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory) / "runs.db"
        with LocalEngine(store) as engine, start_server(store, f"{__file__}:doubling") as http:
            compare(engine, http)


if __name__ == "__main__":
    main()
