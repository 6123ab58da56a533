"""Four processes on one store, killed at random moments."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from handrail import LocalEngine
from handrail.engines.verification import verify_run
from handrail.journal.records import ENDED
from handrail.testing import skip_time
from tests.chaos import execution_log
from tests.chaos.driver import list_steps
from tests.chaos.killed_workers import NAMES, WORKFLOWS, advance_run, get_name
from tests.chaos.sampling import SEED, select_size

KILLS = select_size(20, 500)


def get_outcome(engine, run_id):
    for _ in range(10):
        advance_run(engine, run_id)
    run = engine.get(run_id)
    return run.status, run.output, run.error and run.error.type, list_steps(engine, run_id)


def test_killed_runs_end_like_uninterrupted_runs(tmp_path, local_engine, record_property):
    clean = {name: get_outcome(local_engine, name) for name in NAMES}
    directory, seen = tmp_path / "shared", defaultdict(list)
    directory.mkdir()
    command = [sys.executable, "-m", "tests.chaos.killed_workers", directory, str(KILLS), str(SEED)]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=400)

    with LocalEngine(directory / "runs.db", WORKFLOWS.values()) as engine:
        assert engine.store._database.query("PRAGMA integrity_check") == [("ok",)]
        skip_time(100)
        engine.sweep()
        runs = engine.runs(limit=10**6)
        assert "running" not in {run.status for run in runs}
        for run in runs:
            assert get_outcome(engine, run.id) == clean[get_name(run.id)], run.id

        logged = [json.loads(line) for line in (directory / "executions").read_text().splitlines() if line]
        for each in [*map(execution_log.Execution._make, logged), *execution_log.executions]:
            seen[each.run_id].append(each)
        recovered = 0
        for run in runs:
            journal = list(engine.journal(run.id))
            execution_log.check_finished_steps_not_repeated(journal, seen[run.id])
            assert verify_run(engine.store, run.id).ok
            assert {row.status for row in engine.store.list_lanes(run.id)} <= ENDED
            recovered += any(record.kind == "recovered" for record in journal)
        assert engine.tasks() == []

    assert recovered
    record_property("kill -9", KILLS)
    record_property("kill -9: runs", len(runs))
    record_property("kill -9: runs taken over from a dead worker", recovered)
