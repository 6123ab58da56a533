"""Stores that earlier versions wrote still open, verify and finish."""

import shutil

import pytest

from handrail import LocalEngine
from handrail.engines.verification import verify_run
from tests.chaos.release_workflows import MANAGER, OUTPUTS, STORE_DIRECTORY, WORKFLOWS, finish
from tests.chaos.samples import restore_aws_store


def check(engine, adopt=lambda run_id: None):
    statuses = {"finished": "completed", "waiting": "waiting"}
    listed = {f"{name}-{state}": status for name in WORKFLOWS for state, status in statuses.items()}
    assert {run.id: run.status for run in engine.runs()} == listed
    assert len(engine.tasks()) == 4
    assert all(verify_run(engine.store, run_id).ok for run_id in listed)

    for name, output in OUTPUTS.items():
        assert engine.get(f"{name}-finished").output == output
        adopt(f"{name}-waiting")
        assert finish(engine, f"{name}-waiting").output == output
        assert verify_run(engine.store, f"{name}-waiting").ok


@pytest.mark.parametrize("file", sorted(STORE_DIRECTORY.glob("*.sqlite")), ids=lambda file: file.stem)
def test_released_sqlite_store_opens_and_finishes(file, tmp_path):
    with LocalEngine(shutil.copy(file, tmp_path), WORKFLOWS.values()) as engine:
        check(engine)


@pytest.mark.parametrize("file", sorted(STORE_DIRECTORY.glob("*.json")), ids=lambda file: file.stem)
def test_released_aws_store_opens_and_finishes(file, aws_engine):
    aws_engine.deploy(*WORKFLOWS.values())
    restore_aws_store(aws_engine, file.read_text())

    check(aws_engine, lambda run_id: aws_engine.resume(run_id, upgrade=True, actor=MANAGER))
