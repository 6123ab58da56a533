"""`handrail serve` in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import urllib3


@contextmanager
def start_server_process(store: Path, *arguments: str) -> Iterator[str]:
    """Yield the server's URL. Its bearer token is "token"."""
    serve = ["serve", *arguments, "--port", "0", "--json", "--store", str(store)]
    import_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"HANDRAIL_TOKEN": "token", "PYTHONPATH": import_path}
    command = [sys.executable, "-m", "handrail.cli", *serve]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as server:
        try:
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()


@contextmanager
def start_server(store: Path, *arguments: str) -> Iterator[Callable[..., Any]]:
    """Yield a function that sends a request on a persistent connection and returns the response JSON."""
    pool = urllib3.PoolManager(headers={"Authorization": "Bearer token"})

    def send_request(method: str, path: str, body: str | None = None) -> Any:
        response = pool.request(method, url + path, body)
        assert response.status < 300, response.data
        return response.json()

    with start_server_process(store, *arguments) as url:
        yield send_request
