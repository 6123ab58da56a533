"""The `workflow` decorator."""

import inspect
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol, TypedDict, Unpack, overload

from handrail.clock import Duration
from handrail.definition.budget import Budget
from handrail.definition.flow import FlowLike, make_definition_error
from handrail.definition.workflow import Workflow
from handrail.patterns.durable_function.context import WorkflowContext
from handrail.patterns.durable_function.flow import DurableFunction
from handrail.runtime.plan import ExecutionType

DEFAULT_MAX_CALLS = 10_000

type _WithInput[I, O] = Callable[[I, WorkflowContext], Coroutine[Any, Any, O]]
type _WithoutInput[O] = Callable[[WorkflowContext], Coroutine[Any, Any, O]]


class WorkflowOptions(TypedDict, total=False):
    """The keyword options of `workflow`."""

    name: str  # by default the function's name
    uses: Sequence[FlowLike]  # callees, and events as `WaitFor`s, that the code chooses at run time
    budget: Budget  # the limits of each run
    timeout: Duration  # on working time; waits do not count
    execution: ExecutionType  # on AWS; see `Workflow`
    search_fields: Sequence[str]  # the input fields by which runs are found, such as "customer.name"
    max_calls: int  # in one run, waits and timers included; 10,000 by default


class _Decorator(Protocol):
    @overload
    def __call__[I, O](self, function: _WithInput[I, O], /) -> Workflow[I, O]: ...
    @overload
    def __call__[O](self, function: _WithoutInput[O], /) -> Workflow[None, O]: ...


@overload
def workflow[I, O](function: _WithInput[I, O], /, **options: Unpack[WorkflowOptions]) -> Workflow[I, O]: ...
@overload
def workflow[O](function: _WithoutInput[O], /, **options: Unpack[WorkflowOptions]) -> Workflow[None, O]: ...
@overload
def workflow(**options: Unpack[WorkflowOptions]) -> _Decorator: ...
def workflow(function: Callable[..., Any] | None = None, /, **options: Unpack[WorkflowOptions]) -> Any:
    """Make an async function a durable workflow.

    The function is replayed against its recorded calls whenever its run continues in another process. So it
    must be deterministic, and have effects only through its `WorkflowContext`.

    Args:
        function: An async function of at most one input value and a `WorkflowContext`. Omit it to get a
            decorator.
        **options: See `WorkflowOptions`.

    Returns:
        The workflow, or a decorator that creates it.

    Raises:
        DefinitionError: The function, an option or a callee is invalid. The error lists every problem.
    """
    if function is None:
        return lambda function: workflow(function, **options)
    if not inspect.isroutine(function):
        raise make_definition_error(f"{function!r:.80} is not a function. Pass any options by keyword.")
    if unknown := options.keys() - WorkflowOptions.__annotations__.keys():
        known = ", ".join(WorkflowOptions.__annotations__)
        raise make_definition_error(f'@workflow has no option "{min(unknown)}". Known: {known}.')
    name = options.get("name", function.__name__)
    flow = DurableFunction(
        function, name, options.get("uses", ()), options.get("max_calls", DEFAULT_MAX_CALLS)
    )
    result: Workflow[Any, Any] = Workflow(
        name,
        flow,
        timeout=options.get("timeout"),
        budget=options.get("budget"),
        search_fields=options.get("search_fields", ()),
        execution=options.get("execution", "express"),
    )
    flow.workflow = result
    result.__doc__ = inspect.getdoc(function)
    return result
