"""Request times of `handrail serve` when idle, and with 1,000 sleeping runs and 200 waiting clients."""

import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from server_process import start_server

from handrail import Chain, Sleep, Workflow

SLEEPING_RUN_COUNT, WAITING_CLIENT_COUNT, SAMPLE_COUNT = 1000, 200, 100
REQUESTS = {
    "Empty route": ("GET", "/me"),
    "Read a run": ("GET", "/runs/one"),
    "Run one step": ("POST", "/workflows/doubling/runs?wait=5", "2"),
}


def double_number(number: int) -> int:
    return number * 2


doubling = Workflow("doubling", double_number)
sleeping = Workflow("sleeping", Chain(Sleep(59), double_number))


def time_request(http: Callable[..., Any], request: tuple[str, ...]) -> float:
    start = time.perf_counter()
    http(*request)
    return (time.perf_counter() - start) * 1000


def wait_for_end(http: Callable[..., Any], path: str) -> str:
    while (status := http("GET", f"{path}?wait=25")["status"]) in ("running", "waiting"):
        pass
    return status


def main() -> None:
    workflows = [f"{__file__}:doubling", f"{__file__}:sleeping"]
    with (
        tempfile.TemporaryDirectory() as directory,
        start_server(Path(directory, "idle.db"), *workflows) as idle,
        start_server(Path(directory, "loaded.db"), *workflows) as loaded,
        ThreadPoolExecutor(WAITING_CLIENT_COUNT) as pool,
    ):
        for http in (idle, loaded):
            http("POST", "/workflows/doubling/runs?id=one&wait=5", "1")
        for index in range(SLEEPING_RUN_COUNT):
            loaded("POST", f"/workflows/sleeping/runs?id=sleeping-{index}", "1")
        paths = [f"/runs/sleeping-{index}" for index in range(WAITING_CLIENT_COUNT)]
        clients = [pool.submit(wait_for_end, loaded, path) for path in paths]
        time.sleep(1)  # for the clients to connect
        for title, request in REQUESTS.items():
            # Alternating between two servers exposes both to the same noise.
            samples = [
                (time_request(idle, request), time_request(loaded, request)) for _ in range(SAMPLE_COUNT)
            ]
            idle_ms, loaded_ms = map(statistics.median, zip(*samples, strict=True))
            ratio = loaded_ms / idle_ms
            print(f"{title}: {idle_ms:.2f} ms idle, {loaded_ms:.2f} ms loaded, {ratio:.2f}x")
        assert not any(client.done() for client in clients), "the waits ended before the measurement did"
        assert len(loaded("GET", "/runs?status=waiting&limit=1000")["items"]) == SLEEPING_RUN_COUNT
        for path in paths:
            loaded("POST", f"{path}/cancel")
        assert {client.result() for client in clients} == {"cancelled"}


if __name__ == "__main__":
    main()
