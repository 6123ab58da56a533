"""Joins branches that each return 10 or 20 KB on moto, and counts the requests.

The emulator's speed is not representative of AWS, so only counts are reported.
"""

import io
import logging
import random
import sys
from collections import Counter
from contextlib import redirect_stdout

from handrail import Gathered, Swarm, Workflow
from handrail.testing.aws import MotoEngine

RESULT_SIZES = (10_000, 20_000)  # in bytes; the second is stored in S3


def split(count: int) -> list[int]:
    return list(range(count))


def merge(gathered: Gathered[bytes]) -> int:
    return sum(map(len, gathered.results))


def print_request_counts(count: int, result_bytes: int) -> None:
    def work(number: int) -> bytes:
        return random.Random(number).randbytes(result_bytes)  # so that compression does not hide it

    with MotoEngine() as engine, redirect_stdout(io.StringIO()):
        engine.timeout_seconds = 3600
        run = engine.run(Workflow("fan_out", Swarm(split, work, merge)), count)
        assert run.output == count * result_bytes, run
        services = Counter(call.service for call in engine.lambdas.calls if call.caller)
    per_branch = (services["dynamodb"] + services["s3"]) / count
    print(f"{count:,} branches of {result_bytes:,} bytes: {per_branch:.1f} store requests a branch")
    print(f"  All requests: {dict(services)}")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    branch_count = int(sys.argv[1]) if len(sys.argv) > 1 else 160
    for size in RESULT_SIZES:
        print_request_counts(branch_count, size)
