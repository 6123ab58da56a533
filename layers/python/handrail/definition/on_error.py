"""`flow.on_error(ErrorType, handler)`: a failure branch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from handrail.definition.base import Lowerable
from handrail.definition.scope import OpenEdges, Scope, make_passthrough_edges
from handrail.errors import Failure
from handrail.journal.records import VALUE
from handrail.runtime.plan import Outcome, StepNode
from handrail.runtime.transitions import RestoringCatch

ErrorTypes = type[BaseException] | Sequence[type[BaseException]]


class BaseOnError(Lowerable):
    """Runs `flow` and, if it fails, the handler of the first branch that matches the error."""

    def __init__(self, flow: Lowerable, branches: Sequence[tuple[ErrorTypes, Lowerable]]) -> None:
        super().__init__()
        self.flow, self.branches = flow, branches
        self.name = getattr(flow, "name", "flow")

    @property
    def input_type(self) -> Any:
        return self.flow.input_type

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        # The parts stay in the outer scope, so that adding a failure branch renames no step.
        own_scope = scope.enter(f"{self.name}_on_error")
        slot = f"{own_scope.path}:input"
        save_input = own_scope.add(
            StepNode(name="try", source=self.source, action=lambda _: Outcome(copy={slot: VALUE})), entry
        )
        inputs = make_passthrough_edges(save_input, entry)
        catches = [
            RestoringCatch(self._get_error_names(scope, errors), input=slot) for errors, _ in self.branches
        ]
        outer_paths = set(scope.draft.names)
        edges = self.flow.lower(replace(scope, catches=(*catches, *scope.catches)), inputs)
        inner = frozenset(scope.draft.names.keys() - outer_paths)
        for catch, (_, handler) in zip(catches, self.branches, strict=True):
            catch.inner, link = inner, partial(setattr, catch, "target")
            # A step may declare a `Failure` parameter only if `Failure` is in `earlier`.
            edges += handler.lower(
                scope, tuple(replace(edge, link=link, earlier=edge.earlier | {Failure}) for edge in inputs)
            )
        return edges

    def _get_error_names(self, scope: Scope, errors: ErrorTypes) -> frozenset[str]:
        error_types: Sequence[Any] = errors if isinstance(errors, list | tuple) else [errors]
        if error_types and all(
            isinstance(error_type, type) and issubclass(error_type, Exception) for error_type in error_types
        ):
            return frozenset(error_type.__name__ for error_type in error_types)
        scope.report_problem(
            self.source, f"on_error needs a subclass of Exception, or several, not {errors!r:.80}."
        )
        return frozenset()
