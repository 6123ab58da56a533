"""Adapts `LiveTables` and `LiveExamples` to JSON requests from another process."""

from base64 import b64decode
from collections.abc import Mapping
from typing import Any

from handrail.definition.workflow import Workflow
from handrail.engines.tables import LiveTables
from handrail.errors import InvalidInputError
from handrail.journal.records import Actor
from handrail.rules.io.document import as_json
from handrail.rules.table import DecisionTable
from handrail.serialization import codec
from handrail.stores.base import Store

_SHARED_OPERATIONS = ("status", "history", "compare", "review", "publish", "promote", "rollback")


def call_table_method(
    store: Store, workflow: Workflow, operation: str, arguments: Mapping[str, Any], actor: Actor
) -> Any:
    """Call a method of `LiveTables` with JSON arguments, and return its result as JSON data.

    A table is passed as the arguments of `DecisionTable.loads`, with its content in base64. With the argument
    `subject="examples"`, the method is one of `LiveExamples`.
    """
    parameters = dict(arguments)
    if operation in ("publish", "promote", "rollback"):
        parameters["actor"] = actor
    if parameters.pop("subject", None) == "examples":
        return _call_examples_method(store, workflow, operation, parameters)
    tables = LiveTables(store, workflow, parameters.pop("router", None))
    for name in parameters.keys() & {"table", "old", "new"}:
        parameters[name] = DecisionTable.loads(
            **parameters[name] | {"content": b64decode(parameters[name]["content"])}
        )
    if operation == "table":
        return as_json(tables.table(**parameters).as_data())
    if operation == "check":
        return [finding.as_json() for finding in tables.check(**parameters)]
    if operation not in (*_SHARED_OPERATIONS, "replay", "try_input"):
        raise InvalidInputError(f'"{operation:.40}" is not an operation on tables')
    return codec.to_jsonable(getattr(tables, operation)(**parameters))


def _call_examples_method(
    store: Store, workflow: Workflow, operation: str, parameters: dict[str, Any]
) -> Any:
    from handrail.engines.examples import LiveExamples

    if operation not in _SHARED_OPERATIONS:
        raise InvalidInputError(f'"{operation:.40}" is not an operation on examples')
    examples = LiveExamples(store, workflow, parameters.pop("router", None))
    return codec.to_jsonable(getattr(examples, operation)(**parameters))
