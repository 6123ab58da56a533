"""Operations on a workflow rather than on a run. Each imports its implementation on first use."""

from typing import Any

from handrail.definition.documents import File, upload_file
from handrail.definition.workflow import Workflow
from handrail.engines.core import EngineCore
from handrail.engines.operations import Operation, register_operation
from handrail.journal.records import Actor


class WorkflowOperations(EngineCore):
    def upload(self, workflow: Workflow | str, data: bytes, name: str) -> File:
        """Store a file for use as input to runs of `workflow`.

        Args:
            workflow: The workflow, or its name.
            data: The file's content.
            name: The file's name.

        Returns:
            A reference to the file, to pass in a run's input.

        Raises:
            InvalidInputError: The file is rejected.
        """
        return upload_file(self.store, workflow if isinstance(workflow, str) else workflow.name, data, name)

    def describe_workflow(self, name: str) -> dict[str, Any]:
        """Return the current definition of workflow `name` as JSON data."""
        return dict(self._dispatch_workflow_operation(Operation.DESCRIBE_WORKFLOW, name))

    def call_tables(self, name: str, operation: str, arguments: dict[str, Any], actor: Actor) -> Any:
        """Call a `LiveTables` method on the current code of a workflow.

        Args:
            name: The name of the workflow.
            operation: The name of the method.
            arguments: The method's arguments as JSON data, and optionally the `router`.
            actor: Who is recorded in the table's history.

        Returns:
            The method's result as JSON data.

        Raises:
            RefusedError: The workflow or `operation` is unknown, or the method rejects the request.
        """
        if arguments.get("revision") is None:  # an earlier release has no such parameter
            arguments = {key: value for key, value in arguments.items() if key != "revision"}
        return self._dispatch_workflow_operation(Operation.CALL_TABLES, name, operation, arguments, actor)

    @register_operation(Operation.DESCRIBE_WORKFLOW)
    def _describe_workflow(self, name: str) -> dict[str, Any]:
        from handrail.engines import descriptions

        return descriptions.describe_workflow(self._load_workflow(name))

    @register_operation(Operation.CALL_TABLES)
    def _call_tables(self, name: str, operation: str, arguments: dict[str, Any], actor: Actor) -> Any:
        from handrail.engines.table_calls import call_table_method

        return call_table_method(self.store, self._load_workflow(name), operation, arguments, actor)
