"""Records `triage` on Banking77's test messages, changes one rule, and evaluates the change.

Both phases are the `handrail` command, in a copy of the reference application. Usage:

    python benchmarks/evaluation.py --data DIRECTORY    # which has banking77/test.csv
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).parents[1]
OLD_RULE, NEW_RULE, NEW_WORD = "[stolen,", "[declined, stolen,", "declined"


class Measurement(NamedTuple):
    output: str
    seconds: float
    cpu_seconds: float
    peak_megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:5.1f} s, {self.cpu_seconds:5.1f} s of CPU, {self.peak_megabytes:.0f} MB"


def measure_command(directory: Path, *arguments: str) -> Measurement:
    command, started = [sys.executable, "-m", "handrail.cli", *arguments, "--json"], time.perf_counter()
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, encoding="utf-8") as process:
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Measurement(output, time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak)


def write_messages(path: Path, data_directory: Path | None) -> int:
    if data_directory:
        with (data_directory / "banking77/test.csv").open(encoding="utf-8", newline="") as file:
            texts = [row["text"] for row in csv.DictReader(file)]
    else:
        print("Without --data, the messages are generated.")
        topics = "card was declined", "card was stolen", "transfer is late", "address has changed"
        texts = [f"My {topics[index % len(topics)]} ({index})" for index in range(1000)]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
    return len(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIRECTORY")
    data_directory = parser.parse_args().data
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for package in ("functions", "statemachines"):
            shutil.copytree(PROJECT / package, directory / package)
        count = write_messages(directory / "messages.jsonl", data_directory)
        recording = measure_command(directory, "run", "triage", "--each", "messages.jsonl")
        rules = directory / "statemachines/triage_routes.yaml"
        rules.write_text(rules.read_text().replace(OLD_RULE, NEW_RULE))
        tenth = measure_command(directory, "eval", "triage", "--limit", str(count // 10))
        evaluation = measure_command(directory, "eval", "triage")
    runs = [json.loads(line) for line in recording.output.split("\n") if line]
    expected = {
        run["id"]
        for run in runs
        if NEW_WORD in run["output"]["text"].lower() and run["output"]["team"] != "security"
    }
    report = json.loads(evaluation.output)
    reported = {case["id"] for case in report["cases"]}
    assert (len(runs), report["total"], reported) == (count, count, expected)
    print(f"  recording {count:>5,} runs:  {recording}")
    print(f"  evaluating {count:>5,} runs: {evaluation}")
    print(f"  evaluating {count // 10:>5,} runs: {tenth}")
    print(f"  reported exactly the {len(expected):,} runs that the changed rule moves")
    print(f"  evaluation to recording: {evaluation.seconds / recording.seconds:.2f}x the time, ", end="")
    print(f"{evaluation.cpu_seconds / recording.cpu_seconds:.2f}x the CPU")


if __name__ == "__main__":
    main()
