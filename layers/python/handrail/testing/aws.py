"""An engine on moto: the synthesized template, the generated definitions and the real handlers."""

import json
import os
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any, Self
from unittest.mock import patch

from botocore.exceptions import ClientError

from handrail import clock
from handrail.aws_clients import get_client
from handrail.definition.workflow import Workflow
from handrail.engines.aws.client import SETTINGS_OUTPUT
from handrail.engines.aws.engine import AwsEngine
from handrail.engines.operations import Operation
from handrail.engines.views import Run
from handrail.errors import NotFoundError
from handrail.journal.kinds import WaitKind
from handrail.journal.records import ENDED, SHORT_WAIT_SECONDS
from handrail.runtime.lane import Lane
from handrail.schedulers.aws import releases
from handrail.schedulers.aws.compiler.machine import STOPPED
from handrail.schedulers.aws.settings import Settings
from handrail.testing import aws_moto
from handrail.testing.aws_lambda import CALLER, LambdaService
from handrail.testing.aws_queues import Pump
from handrail.testing.aws_synthesis import OptionsFactory, StackExtension, synthesize_template
from handrail.testing.aws_template import Deployment

_DUMMY_CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_ABANDONED_BRANCH_GRACE_SECONDS = 0.5
_HAND_OFF_OPERATIONS = ("StartExecution", "SendTaskSuccess", "PutEvents", "SendMessage", "Invoke")
_synthesis_lock = threading.Lock()  # jsii is not thread-safe


class MotoEngine(AwsEngine):
    """The AWS engine on moto, as a context manager. Operations but `start` block until the run stops.

    Starting deploys an unknown workflow as a new release. On exit, raises `AssertionError` if a handler made
    a call that its role does not permit.
    """

    timeout_seconds = 120.0  # the limit of `wait`

    def __init__(self) -> None:
        self.deployment = Deployment()
        self.lambdas = LambdaService(self.deployment)
        self.pump = Pump(self.lambdas)
        self.workflows: dict[str, Workflow] = {}
        self.options: OptionsFactory | None = None
        self.extras: StackExtension | None = None  # adds constructs, such as triggers
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        region = {"AWS_DEFAULT_REGION": os.environ.get("AWS_DEFAULT_REGION", "us-east-1")}
        self._exit_stack.enter_context(patch.dict(os.environ, _DUMMY_CREDENTIALS | region))
        self._exit_stack.enter_context(aws_moto.start_emulator(self.lambdas))
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exit_stack:
            self._stop_executions()
        assert not self.lambdas.denied, f"handlers made calls that their roles forbid: {self.lambdas.denied}"

    def __getattr__(self, name: str) -> Any:
        """Deploy a no-op workflow if the engine is used before the first deployment."""
        if name not in ("settings", "store", "releases", "executions", "workflow"):
            raise AttributeError(name)

        def do_nothing() -> None: ...

        self.deploy(Workflow("nothing", do_nothing))
        return getattr(self, name)

    def deploy(self, *workflows: Workflow, options: OptionsFactory | None = None) -> None:
        """Deploy a new release that has `workflows` and those deployed before.

        Args:
            *workflows: The workflows to add, or to replace by name.
            options: Takes the stack and returns further arguments for the `Workflows` construct.

        Raises:
            DefinitionError: The construct rejects a workflow or an option.
        """
        with _synthesis_lock:
            self._deploy(workflows, options)

    def wait(self, run_id: str, seconds: float = float("inf")) -> Run:
        """Block until the run cannot advance without a signal or the sweeper.

        Args:
            run_id: The run to wait for.
            seconds: The time after which to return although the run is still active.

        Returns:
            The run's current state.

        Raises:
            TimeoutError: The run is still active after `timeout_seconds`.
        """
        start = time.monotonic()
        ended_at = None
        while time.monotonic() - start < seconds:
            if not self._is_busy(run_id) and not self._has_imminent_timer(run_id):
                break
            if time.monotonic() - start > self.timeout_seconds:
                raise TimeoutError(
                    f"{self.get(run_id)} is still active after timeout_seconds={self.timeout_seconds:g}"
                )
            if ended_at and time.monotonic() > ended_at + _ABANDONED_BRANCH_GRACE_SECONDS:
                break
            if not ended_at and self._has_published_end(run_id):
                ended_at = time.monotonic()
            time.sleep(0.005)
        return self.get(run_id)

    def sweep(self) -> int:
        """Invoke the sweeper once, wait for the due runs, and return the number of due lanes."""
        due = {row.run_id for row in self.store.list_due(clock.now())}
        result, failed = self.lambdas.invoke(self.get_function_arn("control"), {"operation": "sweep"})
        for run_id in due:
            with suppress(NotFoundError):
                self.wait(run_id)
        return 0 if failed else int(result["due"])

    def get_function_arn(self, profile: str) -> str:
        functions = self.deployment.functions.values()
        return next(f.arn for f in functions if f.environment.get("HANDRAIL_FUNCTION") == profile)

    def _register_workflow(self, workflow: Workflow) -> None:
        with _synthesis_lock:
            if self.workflows.get(workflow.name) is not workflow:
                self._deploy([workflow], None)

    def _poll_run(self, run_id: str) -> Run | None:
        return None if self._is_busy(run_id) and not self._has_published_end(run_id) else self.get(run_id)

    def _dispatch_run_operation(self, operation: Operation, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = super()._dispatch_run_operation(operation, *args, **kwargs)
        except Exception:
            if args and not CALLER.get(None):  # a rejected operation may have fired a deadline
                with suppress(NotFoundError):
                    self.wait(args[0].partition("~")[0], 5)
            raise
        # A step that operates on its own run must not wait for itself.
        return self.wait(result.id) if isinstance(result, Run) and not CALLER.get(None) else result

    def _deploy(self, workflows: Iterable[Workflow], options: OptionsFactory | None) -> None:
        self.workflows |= {workflow.name: workflow for workflow in workflows}
        self.options = options or self.options
        template, release = synthesize_template(
            self.deployment.name,
            len(self.lambdas.workflows),
            list(self.workflows.values()),
            self.options,
            self.extras,
        )
        self.deployment.deploy(template)
        self.lambdas.workflows[release] = dict(self.workflows)
        environment = self.deployment.functions[self.get_function_arn("control")].environment
        os.environ.update(environment)  # for users' code; the handlers get each function's own
        releases.clear_release_cache()
        super().__init__(
            Settings.read(json.loads(self.deployment.get_outputs()[SETTINGS_OUTPUT])), self._get_workflow
        )

    def _get_workflow(self, name: str) -> Workflow:
        return self.workflows[name]

    def _is_busy(self, run_id: str) -> bool:
        call_count = len(self.lambdas.calls)
        if self.pump.deliver_pending() or self.pump.has_message_for(run_id):
            return True
        if any(event["cursor"]["run"] == run_id for event in list(self.lambdas.async_events)):
            return True
        for execution in aws_moto.list_executions():
            is_waiting = execution.exec_arn in self.lambdas.tokens
            if aws_moto.is_running(execution) and not is_waiting and aws_moto.get_run_id(execution) == run_id:
                return True
        # These checks are not atomic: work may have moved to a component that was already checked.
        recent = self.lambdas.calls[call_count:]
        return any(call.operation in _HAND_OFF_OPERATIONS for call in recent)

    def _has_imminent_timer(self, run_id: str) -> bool:
        """Return whether a timer is due so soon that the local engine would wait for it."""
        rows = self.store.list_lanes(run_id)
        is_blocked = any(row.status in ("waiting", "needs_human", "paused") for row in rows)
        for row in rows:
            if row.deadline and row.deadline - clock.now() <= SHORT_WAIT_SECONDS and row.status != "paused":
                lane = Lane.load(self.store, run_id, row.lane)
                kind = lane.cursor.wait_kind
                is_timer = kind == WaitKind.SLEEP or (kind == WaitKind.JOIN and not is_blocked)
                if (is_timer or kind == WaitKind.DEFERRAL) and row.deadline > clock.now() - 2:
                    time.sleep(0.05)
                    return True
        return self._is_busy(run_id)

    def _has_published_end(self, run_id: str) -> bool:
        """Return whether the run's terminal event was published. Abandoned branches may still be running."""
        for call in self.lambdas.calls[-50:]:
            for entry in call.parameters["Entries"] if call.operation == "PutEvents" else []:
                if (
                    entry["DetailType"].removeprefix("Run ") in ENDED
                    and json.dumps(run_id) in entry["Detail"]
                ):
                    return self.get(run_id).status in ENDED
        return False

    def _stop_executions(self) -> None:
        """Stop all executions, so that none sends a request after the mock has been removed."""
        self.lambdas.before.clear()
        self.lambdas.after.clear()
        self.lambdas.closing = True
        deadline = time.monotonic() + 1
        while running := [
            execution for execution in aws_moto.list_executions() if aws_moto.is_running(execution)
        ]:
            for token in list(self.lambdas.tokens.values()):
                with suppress(ClientError):
                    get_client("stepfunctions").send_task_success(
                        taskToken=token, output=json.dumps({"at": STOPPED})
                    )
            if time.monotonic() > deadline:
                for execution in running:
                    get_client("stepfunctions").stop_execution(executionArn=execution.exec_arn)
                return
            time.sleep(0.005)
