"""`RunHandle`, and the engine operations that start a run without blocking and wait for it."""

import math
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from handrail.clock import Duration, to_seconds
from handrail.definition.workflow import NO_INPUT, InputLike, Workflow
from handrail.engines.core import EngineCore
from handrail.engines.streaming.event import StreamEvent
from handrail.engines.views import Run
from handrail.errors import (
    ConflictError,
    Failure,
    InvalidInputError,
    NotFoundError,
    ResultTimeoutError,
    RunCancelledError,
)
from handrail.journal.records import Actor, Status
from handrail.runtime import transitions
from handrail.runtime.lane import Lane
from handrail.serialization.exception_state import ExceptionState
from handrail.serialization.masking import MASK

_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.05, 2.0


def has_stopped(run: Run) -> bool:
    return run.status != "running"


def has_result(run: Run) -> bool:
    """Return whether the run has an output or an error."""
    return run.status in ("completed", "failed", "cancelled", "needs_human")


def get_result[Output](run: Run[Output], timeout: Duration | None) -> Output:
    """Return the output of `run`, or raise as `RunHandle.result` documents."""
    if not has_result(run):
        raise ResultTimeoutError(f'run "{run.id}" is still {run.status} after timeout={timeout}')
    if run.status == "cancelled":
        raise RunCancelledError(f'run "{run.id}" was cancelled')
    if run.erased:
        raise NotFoundError(f'the result of run "{run.id}" was erased')
    if failure := run.error:
        from handrail.patterns.durable_function.exceptions import rebuild_exception

        error = rebuild_exception(failure, _load_exception_state(run, failure))
        # Not `add_note`, which a frozen dataclass refuses.
        vars(error)["__notes__"] = [f'Run "{run.id}" has status {run.status}: {failure}']
        raise error
    return run.output


def _load_exception_state(run: Run, failure: Failure) -> ExceptionState:
    payload = transitions.get_failure_payload(run._lane)
    state = transitions.load_exception_state(payload) if payload else {}
    # The arguments would reveal the sensitive values that the message masks.
    return ExceptionState(cls=state.get("cls", "")) if MASK in failure.message else state


def iter_poll_delays(timeout: Duration | None) -> Iterator[float]:
    """Yield growing delays in seconds, until `timeout` has elapsed."""
    deadline = time.monotonic() + (math.inf if timeout is None else to_seconds(timeout))
    delay = _FIRST_POLL_SECONDS
    while (remaining := deadline - time.monotonic()) > 0:
        yield min(delay, remaining)
        delay = min(delay * 1.5, _MAX_POLL_SECONDS)


class RunHandle[Output = Any]:
    """A reference to a run. Unlike a `Run`, which is a snapshot, it reads the store on each use.

    Attributes:
        id: The id of the run.
    """

    def __init__(self, engine: RunHandles, run_id: str) -> None:
        self._engine, self.id = engine, run_id

    @property
    def status(self) -> Status:
        """The run's current status."""
        return self._engine.get(self.id).status

    def wait(self, timeout: Duration | None = None) -> Run[Output]:
        """Block until the run ends, waits, is paused or needs a human.

        Args:
            timeout: The longest time to block. By default there is no limit.

        Returns:
            The run, which is still `running` if `timeout` elapsed.
        """
        return self._engine._wait_until(self.id, has_stopped, timeout)

    def result(self, timeout: Duration | None = None) -> Output:
        """Block until the run has an output or an error, through any approvals, timers and pauses.

        Args:
            timeout: The longest time to block. By default there is no limit.

        Returns:
            The run's output.

        Raises:
            Exception: The error of a run that failed or needs a human, with its own class and message.
            ResultTimeoutError: `timeout` elapsed. It is a `TimeoutError`, and the run continues.
            RunCancelledError: The run was cancelled.
            NotFoundError: The run was erased.
        """
        run: Run[Output] = self._engine._wait_until(self.id, has_result, timeout)
        return get_result(run, timeout)

    def stream(self, after: str | None = None, *, wait: Duration = 0) -> Iterator[StreamEvent]:
        """Iterate over the run's events until its next stop; see `Engine.stream`."""
        return self._engine.stream(self.id, after=after, wait=wait)

    def __repr__(self) -> str:
        return f"<RunHandle {self.id}>"


class RunHandles(EngineCore):
    @abstractmethod
    def submit_run(self, name: str, input: Any, run_id: str | None, actor: Actor | None) -> Run:
        """Record a run of workflow `name`, hand it to a background worker, and return it as recorded."""

    @abstractmethod
    def _register_workflow(self, workflow: Workflow) -> None:
        """Use `workflow` as this process's code for runs of its name."""

    def start[Input = Any, Output = Any](
        self,
        workflow: Workflow[Input, Output] | str,
        input: InputLike[Input] = NO_INPUT,
        *,
        run_id: str | None = None,
        actor: Actor | None = None,
    ) -> RunHandle[Output]:
        """Start a run in the background, and return as soon as it is recorded.

        Repeating a call with the same `run_id` and `input` returns a handle of that run, and recovers it if
        its worker died.

        Args:
            workflow: The workflow, or its name.
            input: The workflow's input, validated against its input type.
            run_id: The id of the run. Generated by default.
            actor: Who is recorded in the journal. Defaults to `caller()`.

        Returns:
            The run's handle.

        Raises:
            NotFoundError: There is no workflow of that name.
            InvalidInputError: `workflow`, `input` or `run_id` is invalid.
            ConflictError: `run_id` belongs to a run with another input.
        """
        if not isinstance(workflow, str):
            self._register_workflow(expect_workflow(workflow))
            workflow = workflow.name
        return RunHandle(self, self.submit_run(workflow, input, run_id, actor).id)

    def get_handle[Output = Any](
        self, run_id: str, workflow: Workflow[Any, Output] | None = None
    ) -> RunHandle[Output]:
        """Return a handle of an existing run, which any process may have started.

        Args:
            run_id: The id of the run.
            workflow: The run's workflow, which gives the handle its output type.

        Raises:
            NotFoundError: The run does not exist.
            ConflictError: The run belongs to another workflow.
        """
        actual_name = Lane.load(self.store, run_id).workflow
        if workflow is not None:
            if expect_workflow(workflow).name != actual_name:
                raise ConflictError(f'run "{run_id}" is of workflow "{actual_name}", not "{workflow.name}"')
            self._register_workflow(workflow)
        return RunHandle(self, run_id)

    def wait(self, run_id: str, seconds: float = math.inf) -> Run:
        """Block until a run's status is not `running`.

        Args:
            run_id: The id of the run.
            seconds: The timeout.

        Returns:
            The run, which is still `running` if the timeout elapsed.

        Raises:
            NotFoundError: The run does not exist.
        """
        return self._wait_until(run_id, has_stopped, seconds)

    def stream(self, run_id: str, after: str | None = None, *, wait: Duration = 0) -> Iterator[StreamEvent]:
        """Iterate over a run's progress as it happens, until it ends, waits, is paused or needs a human.

        Args:
            run_id: The id of the run, which any process may be driving.
            after: The `cursor` of the last event received, or "now". By default, all events are returned.
            wait: How long to wait for the run to continue, if it is stopped and has no new event.

        Returns:
            AG-UI events, each with a `cursor`. Sensitive values and secrets are masked.

        Raises:
            NotFoundError: The run does not exist.
            InvalidInputError: `after` is not a cursor of this run.
        """
        from handrail.engines.streaming.following import iter_batches
        from handrail.engines.streaming.run_reader import open_reader

        batches = iter_batches(open_reader(self, Lane.load(self.store, run_id), after), to_seconds(wait))
        return (event for batch in batches for event in batch)

    def _is_driven_here(self, run_id: str) -> bool:
        """Return whether a background worker of this process drives the run."""
        return False

    def _wait_until(self, run_id: str, condition: Callable[[Run], bool], timeout: Duration | None) -> Run:
        """Return the run once it meets `condition`, or as it is after `timeout`."""
        changed = threading.Event()
        with self._watch_run(run_id, changed.set):
            for delay in iter_poll_delays(timeout):
                changed.clear()
                if (run := self._poll_run(run_id)) and condition(run):
                    return run
                changed.wait(delay)
        return self._poll_run(run_id) or self.get(run_id)

    def _poll_run(self, run_id: str) -> Run | None:
        """Return the run for a caller that waits for it, or None while this process is changing it."""
        return self.get(run_id)

    def _watch_run(self, run_id: str, listener: Callable[[], object]) -> AbstractContextManager[None]:
        """Call `listener` when the run changes, if the engine can tell without polling."""
        return nullcontext()


def expect_workflow(workflow: object) -> Workflow:
    if not isinstance(workflow, Workflow):
        raise InvalidInputError(
            f'workflow must be a Workflow, as in Workflow("name", flow), got {workflow!r:.80}'
        )
    return workflow
