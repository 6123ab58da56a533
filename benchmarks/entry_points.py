"""A whole run of every pattern through each entry point, at three input sizes.

Usage: python benchmarks/entry_points.py [NAME ...]

A run that waits is answered, which takes further commands. A Lambda handler is timed on moto without the
time that it spends in AWS calls, since the emulator's speed is not representative; the calls are counted.
"""

import io
import json
import logging
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import workloads
from harness import format_duration, measure_medians
from server_process import start_server

from handrail import LocalEngine, Workflow
from handrail.testing.aws import MotoEngine

LINES = {"1 KB": 10, "10 KB": 100, "1 MB": 10_000}
AS_MANAGER = ["--as", workloads.MANAGER.id, "--role", "manager"]


def run_via_cli(store: Path, workflow: Workflow, file: Path) -> None:
    def run_command(*arguments: object) -> Any:
        command = [sys.executable, "-m", "handrail.cli", *map(str, arguments), "--json", "--store", store]
        return json.loads(subprocess.run(command, capture_output=True).stdout)

    run = run_command("run", f"{workloads.__file__}:{workflow.name}", file)
    if workflow is workloads.approval:
        run = run_command("approve", run_command("tasks")[0]["id"], *AS_MANAGER)
    elif workflow is workloads.machine:
        run = run_command("send", run["id"], "ship", *AS_MANAGER)
    assert run["output"], run


def run_via_http(http: Callable[..., Any], workflow: Workflow, body: str) -> None:
    run = http("POST", f"/workflows/{workflow.name}/runs?wait=20", body)
    if workflow is workloads.approval:
        [task] = http("GET", "/tasks")["items"]
        run = http("POST", f"/tasks/{task['id']}/approve?wait=20", "{}")
    elif workflow is workloads.machine:
        run = http("POST", f"/runs/{run['id']}/events?wait=20", '{"event": "ship"}')
    assert run["output"], run


def time_lambda_handlers(engine: MotoEngine, workflow: Workflow, value: Any) -> str:
    """Return the median time spent in handlers, excluding their AWS calls, and the call count."""
    lambdas, spans, call_start_times = engine.lambdas, [], {}
    lambdas.before[:] = [lambda call: call_start_times.update({threading.get_ident(): time.monotonic()})]
    lambdas.after.append(
        lambda c: spans.append((call_start_times[threading.get_ident()], time.monotonic(), c.caller))
    )
    samples = []
    for _ in range(3):
        del spans[:], lambdas.invocations[:]
        with redirect_stdout(io.StringIO()):
            workloads.run_to_completion(engine, workflow, value)
        own_seconds = 0.0
        for invocation in lambdas.invocations:
            now = invocation.started
            for start, end in sorted(span[:2] for span in spans if span[2] is invocation):
                own_seconds, now = own_seconds + max(start - now, 0), max(now, end)
            own_seconds += max((invocation.ended or now) - now, 0)
        samples.append(own_seconds)
    lambdas.after.pop()
    return f"{format_duration(median(samples))}, {sum(bool(span[2]) for span in spans)} calls"


def main(names: list[str]) -> None:
    workflows = [item for item in workloads.WORKFLOWS if item.name in names or not names]
    rows = {}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        engine, file = LocalEngine(directory / "python.db"), directory / "order.json"
        served = [f"{workloads.__file__}:{item.name}" for item in workflows]
        with start_server(directory / "http.db", *served, *AS_MANAGER) as http:
            for workflow in workflows:
                for size, lines in LINES.items():
                    file.write_text(body := json.dumps(value := workloads.make_order(lines)))
                    entry_points = {
                        "Python": partial(workloads.run_to_completion, engine, workflow, value),
                        "HTTP": partial(run_via_http, http, workflow, body),
                    }
                    seconds = measure_medians(entry_points, rounds=15 if lines < 1000 else 3)
                    seconds |= measure_medians(
                        {"": partial(run_via_cli, directory / "cli.db", workflow, file)}, rounds=3
                    )
                    rows[workflow, size] = list(map(format_duration, seconds.values()))
    with MotoEngine() as aws:
        aws.deploy(*workflows)
        print(f"{'':<16}{'Python':>11}{'HTTP':>11}{'Command':>11}  Lambda handlers")
        for (workflow, size), times in rows.items():
            handlers = time_lambda_handlers(aws, workflow, workloads.make_order(LINES[size]))
            print(f"{workflow.name:<10}{size:>6}{''.join(f'{item:>11}' for item in times)}  {handlers}")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    main(sys.argv[1:])
