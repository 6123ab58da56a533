"""Public types of `StateMachine`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from handrail.clock import Duration
from handrail.definition.flow import FlowLike

Functions = Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]]


class Code(TypedDict, total=False):
    """The keyword options of `StateMachine.load`."""

    data: Any  # the type of the entity's data
    guards: Functions  # each takes (data) or (data, ctx); the file refers to it by name
    actions: Functions  # like guards, but each returns the new data
    flows: Mapping[str, FlowLike]  # what states run on entry, from data to data
    payloads: Mapping[str, Any]  # the type of an event's payload, by event
    guard_timeout: Duration
