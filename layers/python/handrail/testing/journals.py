"""Compares what two engines recorded."""

import re
from typing import Any, NamedTuple

from handrail.definition.workflow import Workflow
from handrail.engines.base import Engine
from handrail.engines.views import Run
from handrail.journal.kinds import RecordKind
from handrail.serialization import codec

_CALL_DIGEST = re.compile(r"\.[0-9a-f]{16}(?=\.\d)")  # in the lane name of a durable function's call


class Line(NamedTuple):
    lane: str
    kind: str
    step: str | None
    label: str | None
    output: Any


def outline(engine: Engine, run_id: str, *, outputs: bool = True) -> list[Line]:
    """Return a run's journal without timestamps, hashes and releases, which differ between runs.

    Args:
        engine: The engine that stores the run.
        run_id: The run to read.
        outputs: Whether to include each step's output.

    Returns:
        One `Line` per record.

    Raises:
        NotFoundError: The run does not exist.
    """
    lines = []
    for record in engine.journal(run_id):
        payload = engine.store.get_payload(record) if outputs and record.kind == RecordKind.STEP else None
        output = codec.decode(payload) if payload else None
        lane = _CALL_DIGEST.sub("", record.lane)
        lines.append(Line(lane, str(record.kind), record.node, record.fields.label, output))
    return lines


def run_alike(first: Engine, second: Engine, workflow: Workflow, input: Any, *, outputs: bool = True) -> Run:
    """Run a workflow on two engines and assert that actual journals are equal.

    Args:
        first: The engine whose journal is the expected first_run.
        second: The engine to compare with it.
        workflow: The workflow to run.
        input: The input of both runs.
        outputs: Whether to compare the outputs of the steps and the runs too.

    Returns:
        The run on `second`.

    Raises:
        AssertionError: The journals, statuses or outputs differ.
    """
    first_run = first.run(workflow, input)
    second_run = second.run(workflow, input, run_id=first_run.id)
    expected_lines, actual_lines = (
        outline(engine, first_run.id, outputs=outputs) for engine in (first, second)
    )
    for index, (expected, actual) in enumerate(
        zip([*expected_lines, None], [*actual_lines, None], strict=False)
    ):
        assert expected == actual, f"the journals differ at line {index}:\n  {expected}\n  {actual}"
    assert first_run.status == second_run.status
    assert not outputs or first_run.output == second_run.output
    return second_run
