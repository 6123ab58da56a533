import pytest

from handrail import LocalEngine
from handrail.engines.timeline import build_timeline
from handrail.testing import skip_time
from handrail.testing.aws_lambda import Killed


@pytest.fixture
def kill_worker_once():
    """A function whose first call ends the worker without a record, as a kill does."""
    pending = [Killed()]

    def kill_worker():
        if pending:
            skip_time(1000)  # expires the dead worker's lease
            raise pending.pop()

    return kill_worker


@pytest.fixture
def run_with_recovery(engine):
    """Run a workflow whose worker is killed once. AWS retries by itself; a local run is resumed."""

    def run_workflow(workflow, value):
        if not isinstance(engine, LocalEngine):
            return engine.run(workflow, value, run_id="run")
        with pytest.raises(Killed):
            engine.run(workflow, value, run_id="run")
        return engine.resume("run")

    return run_workflow


@pytest.fixture
def list_checkpoints(engine):
    """List the checkpoints in a run's timeline, with their masked data."""

    def list_for_run(run_id):
        return [
            note for event in build_timeline(engine, run_id, data=True) for note in event.get("notes", [])
        ]

    return list_for_run
