"""Lowers a `WaitFor`, which waits for an external event."""

import math
from collections.abc import Sequence
from typing import Any

from handrail.clock import Duration, is_valid_timeout, to_seconds
from handrail.definition.flow import Flow, FlowLike, as_flow
from handrail.definition.scope import OpenEdges, Scope, make_output_edge, make_passthrough_edges
from handrail.patterns.approval.models import DEFAULT_TIMEOUT, normalize_names
from handrail.patterns.wait_for.actions import WaitForActions
from handrail.runtime import events


class WaitFor(Flow):
    """Waits for an external event, and returns its payload.

    Args:
        name: The event's name.
        payload: The payload's type. Without it, the event carries no payload and the input passes on.
        timeout: The maximum wait, or None for no deadline.
        on_timeout: A flow that takes the input at the deadline. Its result replaces the event's.
        roles: If given, only users with one of these roles may send the event.
    """

    def __init__(
        self,
        name: str,
        *,
        payload: Any = None,
        timeout: Duration | None = DEFAULT_TIMEOUT,
        on_timeout: FlowLike | None = None,
        roles: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.name, self.payload, self.roles = name, payload, normalize_names(roles)
        self.timeout = None if timeout is None else to_seconds(timeout)
        self.on_timeout = as_flow(on_timeout) if on_timeout else None

    @property
    def input_type(self) -> Any:
        if self.payload is None:
            return None
        return (self.on_timeout and self.on_timeout.input_type) or Any

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        description = f'WaitFor "{self.name}"'
        if not is_valid_timeout(self.timeout):
            message = f"{description} needs a timeout above zero and under 95 years, or None for no deadline."
            scope.report_problem(self.source, message)
        if self.timeout is None and self.on_timeout:
            scope.report_problem(self.source, f"{description} has on_timeout but no timeout.")
        contract = (
            None if self.payload is None else scope.build_contract(self.payload, description, self.source)
        )

        actions = WaitForActions(self.name, contract, self.roles, self.timeout, self.on_timeout is not None)
        node = events.EventWait(
            name=self.name,
            source=self.source,
            open=actions.open,
            answer=actions.answer,
            payload=self.payload,
            check=actions.validate_event,
            max_seconds=self.timeout or math.inf,
        )
        scope.add(node, entry)
        received = (
            make_output_edge(node, entry, self.payload) if contract else make_passthrough_edges(node, entry)
        )
        if not self.on_timeout:
            return received
        routes = scope.add_branch(
            f"{self.name}?", node, {"received": received, "timeout": make_passthrough_edges(node, entry)}
        )
        return routes["received"] + self.on_timeout.lower(
            scope.enter(f"{self.name}.timeout"), routes["timeout"]
        )
