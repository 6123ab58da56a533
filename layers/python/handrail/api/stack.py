"""The backend for a deployed stack. It does not import the workflows' code."""

from typing import Any

from handrail.api.backend import Backend
from handrail.definition.workflow import Workflow
from handrail.engines.aws import doctor
from handrail.engines.aws.engine import AwsEngine
from handrail.engines.operations import Operation
from handrail.errors import NotFoundError
from handrail.runtime.lane import Lane
from handrail.schedulers.aws.settings import Settings

_descriptions: dict[tuple[str, str], dict[str, Any]] = {}  # by control function version and workflow


class StackEngine(AwsEngine, Backend):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, _raise_code_unavailable)

    def list_workflow_names(self) -> list[str]:
        return sorted(
            {release.workflow for release, _ in self.releases.list_published()} - {doctor.WORKFLOW_NAME}
        )

    def describe(self, workflow: str, run: Lane | None = None) -> dict[str, Any]:
        releases = self.releases
        release = releases.get(run.version.release, workflow) if run else releases.get_current(workflow)
        if (key := (release.control, workflow)) not in _descriptions:
            _descriptions[key] = self._call_release(release, Operation.DESCRIBE_WORKFLOW, workflow)
        return _descriptions[key]


def _raise_code_unavailable(name: str) -> Workflow:
    raise NotFoundError(f'the code of workflow "{name}" is in its release')
