"""The `step` decorator."""

from collections.abc import Callable
from typing import Any, Protocol, Unpack, overload

from handrail.definition.base_step import StepOptions
from handrail.definition.flow import Step, make_definition_error


class _Decorator(Protocol):
    def __call__[**P, R](self, function: Callable[P, R], /) -> Step[P, R]: ...


@overload
def step[**P, R](function: Callable[P, R], /, **options: Unpack[StepOptions]) -> Step[P, R]: ...
@overload
def step(**options: Unpack[StepOptions]) -> _Decorator: ...
def step(function: Callable[..., Any] | None = None, /, **options: Unpack[StepOptions]) -> Any:
    """Make a function a step, whose annotations are its input and output contracts.

    Args:
        function: A sync or async function of at most one input value. Omit it to get a decorator.
        **options: See `StepOptions`. Invalid options are reported when the workflow is defined.

    Returns:
        The step, which is still callable as `function`; or a decorator that creates it.

    Raises:
        DefinitionError: `function` is not callable or not hashable, or is a step under another decorator.
    """
    if function is None:
        return lambda function: step(function, **options)
    if not callable(function):
        raise make_definition_error(
            f"{function!r:.80} is not a function. Pass a function, and any options by keyword."
        )
    return Step.create(function, **options)
