"""`handrail run --each` against a loopback Chat Completions server that allows 20 requests in any second."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

ALLOWED_RATE = 20
FLOW = """
from pydantic import BaseModel

import handrail

class Document(BaseModel):
    text: str

summarize = handrail.Agent(
    "summarize", prompt="Summarize: {{text}}", input=Document, output=str, model="openai:loopback", {options}
)
flow = handrail.Workflow("summaries", summarize)
"""
RATE_LIMIT = f'limits=[handrail.RateLimit("model", {ALLOWED_RATE}, per=1)]'
EVENTS = [
    {"choices": [{"index": 0, "delta": {"content": "A summary."}, "finish_reason": "stop"}]},
    {"choices": [], "usage": {"prompt_tokens": 20, "completion_tokens": 2}},
]
REPLY = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, EVENTS), "[DONE]"]).encode()
REJECTION = json.dumps({"error": {"code": "rate_limit_exceeded", "message": "Too many requests"}}).encode()


class LimitedServer(ThreadingHTTPServer):
    """Enforces a sliding window, which tolerates no burst above the rate."""

    request_queue_size = 256

    def __init__(self, retry_after: int | None, reply_seconds: float) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.retry_after, self.reply_seconds = retry_after, reply_seconds
        self.admission_times: list[float] = []
        self.throttled_count = 0
        self._window: deque[float] = deque(maxlen=ALLOWED_RATE)
        self._lock = threading.Lock()

    def try_admit(self) -> bool:
        with self._lock:
            now = time.monotonic()
            if len(self._window) == ALLOWED_RATE and now - self._window[0] < 1:
                self.throttled_count += 1
                return False
            self._window.append(now)
            self.admission_times.append(now)
            return True


class Handler(BaseHTTPRequestHandler):
    server: LimitedServer
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        is_admitted = self.server.try_admit()
        body = REPLY if is_admitted else REJECTION
        time.sleep(self.server.reply_seconds if is_admitted else 0)
        self.send_response(200 if is_admitted else 429)
        self.send_header("Content-Type", "text/event-stream" if is_admitted else "application/json")
        if not is_admitted and self.server.retry_after:
            self.send_header("Retry-After", str(self.server.retry_after))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        pass


class Measurement(NamedTuple):
    statuses: Counter[str]
    request_count: int
    throttled_count: int
    rate: float  # admitted requests per second


def measure_batch(
    document_count: int,
    *,
    process_count: int = 1,
    has_limit: bool = False,
    retry_after: int | None = None,
    reply_seconds: float = 0,
) -> Measurement:
    """Divide the documents among `process_count` commands that share one store."""
    with tempfile.TemporaryDirectory() as directory, LimitedServer(retry_after, reply_seconds) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flow = FLOW.format(options=RATE_LIMIT if has_limit else "")
        Path(directory, "flow.py").write_text(flow)
        url = f"http://127.0.0.1:{server.server_port}/v1"
        environment = os.environ | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
        # The default of 8 rows, plus those that wait for a reply or for the next window.
        concurrency = 8 + math.ceil(ALLOWED_RATE * 1.25 * reply_seconds / process_count)
        processes = []
        for part in range(process_count):
            rows = (f"Document {number}\n" for number in range(part, document_count, process_count))
            Path(directory, f"{part}.csv").write_text("text\n" + "".join(rows))
            arguments = [
                "run",
                "flow.py:flow",
                "--each",
                f"{part}.csv",
                "--json",
                f"--concurrency={concurrency}",
            ]
            with Path(directory, f"{part}.out").open("w") as output:
                command = [sys.executable, "-m", "handrail.cli", *arguments]
                processes.append(subprocess.Popen(command, cwd=directory, env=environment, stdout=output))
        for process in processes:
            process.wait()
        server.shutdown()
        lines = (line for path in Path(directory).glob("*.out") for line in path.read_text().splitlines())
        times = server.admission_times
        return Measurement(
            Counter(json.loads(line)["status"] for line in lines),
            len(times) + server.throttled_count,
            server.throttled_count,
            # The first window's requests may all start at once, which would overstate a short run's rate.
            (len(times) - ALLOWED_RATE) / (times[-1] - times[ALLOWED_RATE - 1]),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=600)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rate-limit", action="store_true", help="declare the server's limit as a RateLimit")
    parser.add_argument("--retry-after", type=int, help="the Retry-After of a 429, in seconds")
    parser.add_argument("--reply-seconds", type=float, default=0, help="the latency of a reply")
    options = parser.parse_args()
    result = measure_batch(
        options.documents,
        process_count=options.processes,
        has_limit=options.rate_limit,
        retry_after=options.retry_after,
        reply_seconds=options.reply_seconds,
    )
    throttled_share, rate_share = result.throttled_count / result.request_count, result.rate / ALLOWED_RATE
    print(
        f"  {dict(result.statuses)}; {result.throttled_count} of {result.request_count:,} requests were "
        f"throttled ({throttled_share:.1%}); {rate_share:.1%} of the allowed rate"
    )
