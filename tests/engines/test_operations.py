"""The operation and parameter names of the protocol between releases do not change."""

import inspect

import pytest

import handrail.engines.aws.engine  # noqa: F401  (registers the operations that only AWS has)
from handrail.engines.operations import HANDLERS, Operation

RELEASED_PARAMETERS = {
    "_open": "run_id release input kind actor",
    "resume": "run_id upgrade actor",
    "backfill": "run_id swarm actor",
    "_fork": "run_id step edit new_id actor",
    "_undo": "run_id",
    "_send": "run_id signal",
    "legal_events": "run_id actor at",
    "task_form": "task_id",
    "answer": "task_id signal",
    "hand_in": "run_id agent result",
    "repair": "run_id row",
    "give_up": "run_id branch",
    "descriptions": "name",
    "tables": "name operation arguments actor",
}


@pytest.mark.parametrize(("name", "expected"), RELEASED_PARAMETERS.items())
def test_operation_keeps_its_released_name_and_parameters(name, expected):
    assert list(inspect.signature(HANDLERS[Operation(name)]).parameters) == ["self", *expected.split()]
