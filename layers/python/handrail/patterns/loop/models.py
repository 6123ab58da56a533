"""The public types of a `Loop`."""

from typing import Any, Literal

from pydantic import BaseModel

from handrail.errors import LoopExhaustedError, NeedsHumanError
from handrail.serialization.lazy_fields import LazyModel

Stop = Literal["unfixable", "no_progress", "oscillation", "max_iterations"]


class Violation(BaseModel):
    """One thing that is wrong. `field_path`, a JSONPath or JSON Pointer, names what a fix may change."""

    error_code: str
    field_path: str
    expected: Any = None
    actual: Any = None
    reference: str | None = None
    fixable: bool = True


class FixRequest[T](LazyModel):
    """The input of a fixer: the loop's first draft, its latest draft, and that draft's violations."""

    __lazy_fields__ = ("original",)

    original: T
    current: T
    violations: list[Violation]


class Exhausted[T](FixRequest[T]):
    """What `on_exhausted` is given."""

    stopped: Stop
    iterations: int


class LoopHandedOverError(NeedsHumanError, LoopExhaustedError):
    """An exhausted loop needs a human to supply a draft, allow more fixes, or fail the run."""
