"""Exceeding a limit raises an error that names it. Below the limits, memory use is constant."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.oversize import LIMITS
from tests.chaos.sampling import select_size

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="other systems cap and count memory differently"
)


def run_module(module, *arguments):
    command = [sys.executable, "-m", f"tests.chaos.{module}", *map(str, arguments)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=900)
    return [json.loads(line) for line in output.splitlines()]


def test_limit_errors_name_the_limit(tmp_path, record_property):
    messages = dict(run_module("oversize", tmp_path))

    actual = {case.__name__: (limit, messages.get(case.__name__)) for case, limit in LIMITS.items()}
    assert not {name: message for name, (limit, message) in actual.items() if limit not in str(message)}
    record_property("inputs past a limit", len(LIMITS))


def test_memory_stays_constant_across_runs(tmp_path, record_property):
    runs = select_size(300, 100_000)

    (_, blocks, resident), *_, (_, last_blocks, last_resident) = run_module("soak", tmp_path, runs)

    # Bounded caches, such as that of journal searches, still fill. A leak of one object per run adds 80,000.
    assert last_blocks - blocks < 2000 + runs // 50
    assert last_resident - resident < 8 * 1024
    record_property("runs in one process", runs)
    record_property("runs in one process: KB resident after a fifth", resident)
    record_property("runs in one process: KB resident at the end", last_resident)
