"""Lowers a `Sleep`, a durable timer."""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

from handrail.clock import Duration, to_seconds
from handrail.definition.flow import Flow
from handrail.definition.scope import OpenEdges, Scope, get_edge_type, make_passthrough_edges
from handrail.definition.steps import step
from handrail.errors import ContractError
from handrail.patterns.sleep.actions import compute_wake_time, open_sleep, save_wake_time
from handrail.runtime.plan import Outcome, StepNode, Wait


class Sleep(Flow):
    """Passes its input on after a delay that survives restarts.

    Args:
        duration: Seconds, a timedelta, an aware datetime, or a function of the input that returns one.
        name: The node's name.
    """

    def __init__(self, duration: Duration | datetime | Callable[..., Any], *, name: str = "sleep") -> None:
        super().__init__()
        self.name, self.duration = name, duration
        self.function = step(duration) if callable(duration) else None

    @property
    def input_type(self) -> Any:
        return self.function.input_type if self.function and self.function.input_type is not Any else None

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        description, function = f'Sleep "{self.name}"', self.function
        max_seconds = 0.0
        if function:
            scope.expect(entry, function.input_type, description, self.source)
            input_contract = scope.build_contract(
                self.input_type or get_edge_type(entry), description, self.source
            )

            node = StepNode(
                name=f"{self.name}.until",
                source=function.source,
                action=partial(save_wake_time, function.signature, input_contract),
                profile=function.profile,
                policy=function.assume_pure().policy,
            )
            entry = make_passthrough_edges(scope.add(node, entry), entry)
        else:
            try:
                compute_wake_time(self.duration)
                if not isinstance(self.duration, datetime) and not callable(self.duration):
                    max_seconds = to_seconds(self.duration)
            except ContractError as error:
                scope.report_problem(self.source, f"{description}: {error}.")

        wait = Wait(
            name=self.name,
            source=self.source,
            open=partial(open_sleep, None if function else self.duration),
            answer=lambda *_: Outcome(),
            max_seconds=max_seconds,
        )
        return make_passthrough_edges(scope.add(wait, entry), entry)
