"""Flows that do no work: an empty branch, an early exit, and the end of a failure branch."""

from handrail.definition.flow import Marker
from handrail.definition.scope import OpenEdges, Scope, get_guaranteed_steps
from handrail.definition.signature import get_caught_failure
from handrail.errors import BranchFailedError, Failure
from handrail.runtime.frame import Frame
from handrail.runtime.plan import Outcome, StepNode


class Pass(Marker):
    """Outputs its input unchanged."""

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        return entry


class Finish(Marker):
    """Completes the workflow with its input as the output. Inside a fan-out, completes only that branch."""

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        if scope.finish:
            scope.finish(scope, entry)
        else:
            scope.exits.extend(entry)
        return ()


class Fail(Marker):
    """Re-raises the caught error. Valid only in the handler of an `on_error`."""

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        if Failure not in get_guaranteed_steps(entry):
            scope.report_problem(
                self.source, "Fail belongs in the handler of an on_error. Elsewhere, raise an error."
            )
        scope.add(StepNode(name="fail", source=self.source, action=_raise_caught_failure), entry)
        return ()


def _raise_caught_failure(frame: Frame) -> Outcome:
    raise BranchFailedError(get_caught_failure(frame))
