"""Lambda's Runtime API on loopback, with AWS's own runtime client as its only function instance."""

import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from uuid import uuid4

from tests.support.json_handler import JsonHandler
from tests.support.polling import wait_until

_CLIENT_MODULES = ("awslambdaric", "runtime_client", "simplejson", "snapshot_restore_py")
_FUNCTION_TIMEOUT_SECONDS = 300


class RuntimeApi(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.events, self.results, self.process = SimpleQueue(), SimpleQueue(), None

    def invoke(self, event):
        """Return ("response", body), ("error", body) or ("exit", exit code)."""
        self.events.put(event)
        wait_until(lambda: not self.results.empty() or self.process.poll() is not None)
        return ("exit", self.process.returncode) if self.results.empty() else self.results.get()


class Handler(JsonHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        event = self.server.events.get()
        headers = {
            "Lambda-Runtime-Aws-Request-Id": uuid4(),
            "Lambda-Runtime-Deadline-Ms": int((time.time() + _FUNCTION_TIMEOUT_SECONDS) * 1000),
            "Lambda-Runtime-Invoked-Function-Arn": "arn:aws:lambda:us-east-1:000000000000:function:steps",
        }
        self.send_json(200, event, headers)

    def do_POST(self):
        body = self.read_json()
        self.send_json(202, {}, {})
        self.server.results.put((self.path.rpartition("/")[2], body))


@contextmanager
def start_function(handler, code, layer, environment, directory):
    """Run `handler` with only the standard library, the bundle and the client. Logs go to `directory`/log."""
    for module in map(find_spec, _CLIENT_MODULES):
        path = Path(module.origin).parent if module.submodule_search_locations else Path(module.origin)
        (directory / path.name).symlink_to(path)
    search_path = [str(code), str(layer / "python"), str(directory)]
    program = f"import sys; sys.path[:0] = {search_path}; from awslambdaric.__main__ import *; main(sys.argv)"
    with RuntimeApi() as api, (directory / "log").open("w") as log:
        threading.Thread(target=api.serve_forever, args=(0.01,), daemon=True).start()
        runtime = {"AWS_LAMBDA_RUNTIME_API": f"127.0.0.1:{api.server_port}", "LAMBDA_TASK_ROOT": str(code)}
        api.process = subprocess.Popen(
            [sys.executable, "-ISB", "-c", program, handler],
            cwd=code,
            env=environment | runtime,
            stdout=log,
            stderr=log,
        )
        try:
            yield api
        finally:
            api.process.kill()
            api.process.wait()
            api.events.put(None)  # ends the pending long poll
            api.shutdown()
