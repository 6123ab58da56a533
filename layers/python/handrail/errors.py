"""The errors that Handrail raises, and the structured form in which a run stores one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class HandrailError(Exception):
    """The base class of Handrail's errors.

    Args:
        message: What failed and why.
        **details: Structured data, stored with the run if the error stops it.
    """

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.details = details


class RefusedError(HandrailError):
    """A request was rejected and changed nothing."""


class Problem(NamedTuple):
    """One fault in a definition: its `source` as `file:line`, and a `message`."""

    source: str
    message: str

    def __str__(self) -> str:
        return f"{self.source}: {self.message}"


class DefinitionError(RefusedError):
    """A workflow, or a file that it reads, is invalid.

    Args:
        problems: Every problem found. Duplicates are dropped.
    """

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__("\n".join(map(str, self.problems)))


class InvalidInputError(RefusedError):
    """External input is invalid. `details["errors"]` has pydantic's errors, if there are any."""


class LimitExceededError(InvalidInputError):
    """Input exceeds a documented limit."""


class NotFoundError(RefusedError):
    """The run, task, step or workflow does not exist."""


class NotAllowedError(RefusedError):
    """The actor is not authorized for the request."""


class ConflictError(RefusedError):
    """The run's state does not permit the request, or a concurrent request was committed first."""


class StoreError(HandrailError):
    """The store could not be read or written. The run stays as last recorded."""


class ContractError(HandrailError):
    """A value is invalid for a step's annotation. `details["errors"]` has pydantic's errors."""


class StepTimeoutError(HandrailError, TimeoutError):
    """A step exceeded its timeout. Whatever it returns later is recorded as a late result."""


class ResultTimeoutError(HandrailError, TimeoutError):
    """A run had no result within the `timeout` of `RunHandle.result`. The run continues."""


class RunCancelledError(HandrailError):
    """A run has no result, because it was cancelled."""


class WorkflowTimeoutError(HandrailError):
    """A run exceeded its workflow's limit on working time."""


class WorkerDiedError(HandrailError):
    """Workers crashed repeatedly on the same step."""


class NeedsHumanError(HandrailError):
    """Raise this to escalate the run to a human instead of failing it."""


class StepInterruptedError(NeedsHumanError):
    """A step did not finish in time, and running it again could repeat its effect."""


class UnroutableContextError(NeedsHumanError):
    """A value cannot be compared with the rules that test it."""


class BudgetExceededError(HandrailError):
    """A budget is exhausted. `details` has the `budget`, the `measure`, its `limit` and what was `spent`."""


class LoopExhaustedError(HandrailError):
    """A fix loop stopped without a passing draft. `details` has the draft and its violations."""


@dataclass(frozen=True)
class Failure:
    """Where and why a run stopped.

    Attributes:
        type: The name of the error's class.
        message: The error's message.
        step: The name of the step that failed.
        path: The path of that step's node.
        position: The step's position in its Chain, from 1.
        source: The step's definition, as `file:line`.
        details: The error's structured data.
        kinds: The names of the error's class and of its bases, and "ApprovalFailure" if an approval failed.
        traceback: The formatted traceback, if one was recorded.
    """

    type: str
    message: str
    step: str | None = None
    path: str | None = None
    position: int | None = None
    source: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    kinds: list[str] = field(default_factory=list)
    traceback: str | None = None

    def __str__(self) -> str:
        location = f' in step "{self.step}"' if self.step else ""
        if self.position:
            location += f" (position {self.position})"
        return f"{self.type}{location}: {self.message}"


class BranchFailedError(HandrailError):
    """Propagates a child lane's `failure` to its parent, unchanged."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure
