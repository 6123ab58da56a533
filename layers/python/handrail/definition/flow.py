"""`Flow`, and the flows that its methods create.

These classes refer to each other, so they share a module. Their lowering is in the modules of their bases.
"""

import inspect
from collections.abc import Callable, Coroutine, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Concatenate, Generic, TypeVar, Unpack, overload

from handrail.definition.base import Lowerable
from handrail.definition.base_step import BaseStep, StepOptions
from handrail.definition.into import BaseInto
from handrail.definition.on_error import BaseOnError
from handrail.definition.scope import OpenEdges, Scope
from handrail.errors import DefinitionError, Problem
from handrail.runtime.context import Context
from handrail.runtime.frame import get_step_name
from handrail.source_locations import locate_definition

# The variance is declared, because a flow has no member from which a type checker could infer it.
Input = TypeVar("Input", contravariant=True, default=Any)
Output = TypeVar("Output", covariant=True, default=Any)
In = TypeVar("In", default=Any)
Out = TypeVar("Out", default=Any)

# Function types for overloads. mypy infers nothing from their union, so each needs an overload of its own.
type Taking[In, Result = Any] = Callable[Concatenate[In, ...], Result]
type TakingNothing[Result = Any] = Callable[[Context], Result] | Callable[[], Result]
type Async[Out] = Coroutine[Any, Any, Out]
type Returning[Out] = Callable[..., Out]
type AsyncReturning[Out] = Callable[..., Async[Out]]
type _Parts[First, Last] = tuple[First, *tuple[FlowLike, ...], Last]


class Flow(Lowerable, Generic[Input, Output]):
    """An immutable part of a workflow, and the base class of every pattern. It can replace any step.

    Its type parameters are for type checkers, and are `Any` unless the pattern declares them.
    """

    @overload
    def then(self, following: AsyncReturning[Out]) -> Flow[Input, Out]: ...
    @overload
    def then(self, following: Returning[Out]) -> Flow[Input, Out]: ...
    @overload
    def then(self, following: Flow[Any, Out]) -> Flow[Input, Out]: ...
    def then(self, following: FlowLike) -> Flow:
        """Append a flow to this one.

        Args:
            following: The flow or function that receives this flow's output.

        Returns:
            A `Chain` of the two.

        Raises:
            DefinitionError: `following` is neither a flow nor a function.
        """
        return Chain(self, following)

    def into(self, field: str) -> Flow:
        """Attach this flow's result to its input.

        Args:
            field: The field that receives the result. The input's class need not declare it.

        Returns:
            A flow whose output is its input with `field` set.
        """
        return Into(self, field)

    def on_error(self, errors: type[Exception] | Sequence[type[Exception]], handler: FlowLike) -> Flow:
        """Add a failure branch.

        As with `except` clauses, the first matching branch is taken, and none catches another's error.

        Args:
            errors: The exception class or classes to catch.
            handler: Runs on this flow's input. Its steps get the error in a parameter annotated `Failure`.

        Returns:
            A flow whose output is that of this flow or of `handler`.

        Raises:
            DefinitionError: `handler` is neither a flow nor a function.
        """
        flow, branches = (self.flow, self.branches) if isinstance(self, OnError) else (self, ())
        return OnError(flow, (*branches, (errors, as_flow(handler))))


FlowLike = Flow | Callable[..., Any]


class Step[**P, R](BaseStep[P, R], Flow):
    """A typed function as a flow; see `step`. It stays callable as the function, for unit tests."""

    def __init__(self, function: Callable[P, R], **options: Unpack[StepOptions]) -> None:
        if not isinstance(function, Hashable):
            raise make_definition_error(
                f"a {type(function).__name__} is not hashable, as a step must be. Give its method instead, "
                "or make the class frozen."
            )
        if isinstance(inner := inspect.unwrap(function), Step):
            raise make_definition_error(
                f'a decorator hides the step "{get_step_name(inner)}" and its options. Put @step above it.'
            )
        super().__init__(function, **options)

    if TYPE_CHECKING:  # a step's input type is that of its function

        @overload
        def then(self: TakingNothing, following: AsyncReturning[Out]) -> Flow[Any, Out]: ...
        @overload
        def then(self: TakingNothing, following: Returning[Out]) -> Flow[Any, Out]: ...
        @overload
        def then(self: TakingNothing, following: Flow[Any, Out]) -> Flow[Any, Out]: ...
        @overload
        def then(self: Taking[In], following: AsyncReturning[Out]) -> Flow[In, Out]: ...
        @overload
        def then(self: Taking[In], following: Returning[Out]) -> Flow[In, Out]: ...
        @overload
        def then(self: Taking[In], following: Flow[Any, Out]) -> Flow[In, Out]: ...
        def then(self, following: FlowLike) -> Flow: ...


class Into(BaseInto, Flow):
    """The result of `Flow.into`."""


class OnError(BaseOnError, Flow):
    """The result of `Flow.on_error`."""


class Chain(Flow[Input, Output]):
    """Runs flows in sequence. Each flow's output is the next one's input.

    A type checker infers the input of the first flow and the output of the last. The values in between are
    compared by their fields, when the workflow is defined.

    Args:
        *flows: Flows or functions, at least one.

    Raises:
        DefinitionError: An argument is neither a flow nor a function.
    """

    @overload
    def __init__(self: Chain[Any, Out], *flows: *_Parts[TakingNothing, AsyncReturning[Out]]) -> None: ...
    @overload
    def __init__(self: Chain[Any, Out], *flows: *_Parts[TakingNothing, Returning[Out]]) -> None: ...
    @overload
    def __init__(self: Chain[Any, Out], *flows: *_Parts[TakingNothing, Flow[Any, Out]]) -> None: ...
    @overload
    def __init__(self: Chain[In, Out], *flows: *_Parts[Taking[In], AsyncReturning[Out]]) -> None: ...
    @overload
    def __init__(self: Chain[In, Out], *flows: *_Parts[Taking[In], Returning[Out]]) -> None: ...
    @overload
    def __init__(self: Chain[In, Out], *flows: *_Parts[Taking[In], Flow[Any, Out]]) -> None: ...
    @overload
    def __init__(self: Chain[In, Out], *flows: *_Parts[Flow[In, Any], AsyncReturning[Out]]) -> None: ...
    @overload
    def __init__(self: Chain[In, Out], *flows: *_Parts[Flow[In, Any], Returning[Out]]) -> None: ...
    @overload
    def __init__(self: Chain[In, Out], *flows: *_Parts[Flow[In, Any], Flow[Any, Out]]) -> None: ...
    @overload
    def __init__(self: Chain, flow: FlowLike, /) -> None: ...
    def __init__(self, *flows: FlowLike) -> None:  # type: ignore[misc]  # mypy cannot match `_Parts` to this
        super().__init__()
        self.flows: tuple[Flow, ...] = tuple(
            part
            for flow in map(as_flow, flows)
            for part in (flow.flows if isinstance(flow, Chain) else [flow])
        )

    @property
    def input_type(self) -> Any:
        return next((annotation for flow in self.flows if (annotation := flow.input_type) is not None), None)

    def lower(self, scope: Scope, entry: OpenEdges) -> OpenEdges:
        if not self.flows:
            scope.report_problem(self.source, "this Chain is empty. Give it at least one step.")
        for position, flow in enumerate(self.flows, 1):
            if not entry:
                scope.report_problem(self.source, f"part {position} of this Chain can never run. Remove it.")
                break
            entry = flow.lower(replace(scope, position=position), entry)
        return entry


class Marker(Flow):
    """A flow without arguments, whose class may be used in place of an instance."""

    @property
    def input_type(self) -> Any:
        return None


def as_flow(candidate: FlowLike) -> Flow:
    """Convert a function or a `Marker` class to a flow. Raises DefinitionError for any other non-flow."""
    if isinstance(candidate, Flow):
        return candidate
    if isinstance(candidate, type) and issubclass(candidate, Marker):
        return candidate()
    if callable(candidate) and not isinstance(candidate, type):
        return Step.create(candidate)
    if isinstance(candidate, type) and issubclass(candidate, Flow):
        raise make_definition_error(f"{candidate.__name__} is a class. Write {candidate.__name__}(...).")
    if isinstance(candidate, list | tuple):
        raise make_definition_error(
            f"a {type(candidate).__name__} is not a flow. Write Chain(first, second), or Chain(*flows)."
        )
    raise make_definition_error(
        f"{candidate!r:.80} is not a flow. Give a pattern, or a function without calling it."
    )


def as_validator(candidate: FlowLike) -> Flow:
    """Like `as_flow`, for a flow that checks a value. A single function is then pure by default."""
    flow = as_flow(candidate)
    return flow.assume_pure() if isinstance(flow, Step) else flow


def make_definition_error(message: str) -> DefinitionError:
    """Create the error for an invalid argument, located at the user's call."""
    return DefinitionError([Problem(locate_definition(), message)])
