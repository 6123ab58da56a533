"""The engine methods that the routes need in addition to those of `Engine`."""

from abc import abstractmethod
from typing import Any

from handrail.engines.base import Engine
from handrail.engines.views import Run
from handrail.runtime.lane import Lane


class Backend(Engine):
    """An engine whose operations return as soon as they are recorded."""

    @abstractmethod
    def list_workflow_names(self) -> list[str]:
        """Return the names of the workflows that can be started."""

    def build_run_view(self, root: Lane) -> Run:
        """Return the `Run` that the `root` lane describes."""
        return self._build_run_view(root)

    def describe(self, workflow: str, run: Lane | None = None) -> dict[str, Any]:
        """Describe the current definition of `workflow` or, with `run`, the one that the run uses."""
        return self.describe_workflow(workflow)
