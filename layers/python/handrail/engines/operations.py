"""The registry of operations that need a workflow's code, and so may run in another release.

On AWS, a new API function calls the control function of the release that a run started on. The values of
`Operation` and the parameter names of each handler are that protocol, and must never change. A handler's
parameters and result must be annotated and serializable.
"""

from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from typing import Any, Concatenate, Protocol, cast

from handrail.journal.records import expect_actor
from handrail.runtime.lane import expect_id


class Operation(StrEnum):
    """Each value is the operation's name on the wire."""

    START_RUN = "_open"
    RESUME = "resume"
    BACKFILL = "backfill"
    FORK = "_fork"
    COMPENSATE = "_undo"
    SEND_EVENT = "_send"
    LIST_LEGAL_EVENTS = "legal_events"
    GET_TASK_FORM = "task_form"
    ANSWER_TASK = "answer"
    SUBMIT_EXTERNAL_RESULT = "hand_in"
    REPAIR_LANE = "repair"
    FIRE_TIMER = "fire_timer"
    FAIL_BRANCH = "give_up"
    DESCRIBE_WORKFLOW = "descriptions"
    CALL_TABLES = "tables"


HANDLERS: dict[Operation, Callable[..., Any]] = {}  # each takes the engine as its first argument


class Dispatcher(Protocol):
    """Chooses the process in which an operation runs."""

    def _dispatch_run_operation(self, operation: Operation, /, *args: Any, **kwargs: Any) -> Any: ...


def register_operation[F: Callable[..., Any]](operation: Operation) -> Callable[[F], F]:
    """Register the decorated method as the handler of `operation`. Its caller chooses the release."""

    def register(handler: F) -> F:
        HANDLERS[operation] = handler
        return handler

    return register


def register_run_operation[E: Dispatcher, **P, R](
    operation: Operation,
) -> Callable[[Callable[Concatenate[E, P], R]], Callable[Concatenate[E, P], R]]:
    """Register a handler whose first argument is a run or task id, and route calls to that run's release."""

    def register(handler: Callable[Concatenate[E, P], R]) -> Callable[Concatenate[E, P], R]:
        @wraps(register_operation(operation)(handler))
        def dispatch(engine: E, /, *args: P.args, **kwargs: P.kwargs) -> R:
            if args:
                expect_id(args[0])
            expect_actor(kwargs.get("actor"))
            return cast("R", engine._dispatch_run_operation(operation, *args, **kwargs))

        return dispatch

    return register
