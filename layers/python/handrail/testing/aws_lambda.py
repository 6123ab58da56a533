"""Emulates Lambda: calls the template's real handlers in this process, each under its own role."""

import json
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, NamedTuple
from uuid import uuid4

from botocore.exceptions import ClientError

from handrail.aws_clients import get_client, get_session
from handrail.definition.workflow import Workflow
from handrail.errors import NotFoundError
from handrail.runtime.thread_pool import spawn
from handrail.schedulers.aws.settings import PROCESS, Process
from handrail.testing.aws_permissions import Access, derive_access, is_permitted
from handrail.testing.aws_template import Deployment, Function


class Killed(BaseException):
    """Raise this from a step or a hook to end the invocation as a crash would: nothing more reaches AWS."""


@dataclass(eq=False)
class Invocation:
    """One call of a function. It is also the handler's Lambda context."""

    cloud: LambdaService
    function: Function
    event: Any
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    dead: bool = False
    error: BaseException | None = None
    aws_request_id: str = field(default_factory=lambda: str(uuid4()))

    @property
    def profile(self) -> str:
        return self.function.environment.get("HANDRAIL_FUNCTION", "")

    def get_remaining_time_in_millis(self) -> int:
        return int((self.started + self.function.seconds - time.monotonic()) * 1000)


class Call(NamedTuple):
    service: str
    operation: str
    parameters: dict[str, Any]
    caller: Invocation | None  # None if the test made the call
    reply: Any = None


CALLER: ContextVar[Invocation] = ContextVar("handrail_caller")


class LambdaService:
    """`before` and `after` are called around every AWS call, and may raise to inject a fault."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.workflows: dict[str, dict[str, Workflow]] = {}  # by release
        self.invocations: list[Invocation] = []
        self.calls: list[Call] = []
        self.denied: list[tuple[str, Access]] = []
        self.before: list[Callable[[Call], None]] = []
        self.after: list[Callable[[Call], None]] = []
        self.tokens: dict[str, str] = {}  # execution: the token on which it waits
        self.async_events: list[Any] = []  # of the asynchronous invocations that have not ended
        self.retry_speed = 1.0  # how much faster than real time Step Functions' retry intervals pass
        # The CPU time of this process includes the emulator's, so by default no function appears busy.
        self.get_busy_seconds: Callable[[], float] = lambda: 0.0
        self.closing = False
        self._used_tokens: set[str] = set()
        self._lock = threading.Lock()

    def invoke(self, function: str, event: Any) -> tuple[Any, bool]:
        if self.closing or function not in self.deployment.functions:
            return {"errorType": "RunFailed", "errorMessage": f"{function} does not exist"}, True
        invocation = Invocation(self, self.deployment.functions[function], event)
        execution = event.get("execution") if "token" in event else None
        self.tokens.pop(execution or "", None)
        self.invocations.append(invocation)
        try:
            result = json.loads(json.dumps(Context().run(self._handle, invocation)))
            with self._lock:
                if execution and event["token"] not in self._used_tokens:
                    self.tokens[execution] = event["token"]
            return result, False
        except BaseException as error:
            invocation.error = error
            if invocation.dead or isinstance(error, Killed):
                return {"errorType": "Runtime.ExitError", "errorMessage": "the process exited"}, True
            if type(error).__name__ not in ("RunFailed", "LaneBusy"):
                traceback.print_exc()
            return {"errorType": type(error).__name__, "errorMessage": str(error)}, True
        finally:
            invocation.ended = time.monotonic()

    def invoke_async(self, function: str, event: Any) -> None:
        """Invoke `function` once, on another thread, and report an error to its failure destination."""

        def deliver_event() -> None:
            try:
                result, failed = self.invoke(function, event)
                if failed and not self.closing and (url := self.deployment.failure_queues.get(function)):
                    record = json.dumps({"requestPayload": event, "responsePayload": result})
                    get_client("sqs").send_message(QueueUrl=url, MessageBody=record)
            finally:
                self.async_events.remove(event)

        self.async_events.append(event)
        Context().run(spawn, deliver_event)  # without the caller's role

    def before_call(self, service: str, operation: str, parameters: dict[str, Any]) -> None:
        caller = CALLER.get(None)
        if caller:
            # Clean-up code runs while `Killed` unwinds, which a real crash would not allow.
            if caller.dead or isinstance(sys.exception(), Killed):
                raise Killed
            access = derive_access(service, operation, parameters, get_session().region_name)
            policies = self.deployment.policies[caller.function.role].values()
            if not is_permitted((statement for policy in policies for statement in policy), access):
                self.denied.append((caller.profile, access))
                message = f"{caller.profile} may not {access.action} on {access.resource}"
                raise ClientError({"Error": {"Code": "AccessDeniedException", "Message": message}}, operation)
        self._notify(self.before, Call(service, operation, parameters, caller))
        if operation == "SendTaskSuccess":
            with self._lock:
                token = parameters["taskToken"]
                self._used_tokens.add(token)
                self.tokens = {arn: other for arn, other in self.tokens.items() if other != token}

    def after_call(self, service: str, operation: str, parameters: dict[str, Any], reply: Any) -> None:
        call = Call(service, operation, parameters, CALLER.get(None), reply)
        self.calls.append(call)
        self._notify(self.after, call)

    def _notify(self, hooks: list[Callable[[Call], None]], call: Call) -> None:
        try:
            for hook in hooks:
                hook(call)
        except Killed:
            if call.caller:
                call.caller.dead = True
            raise

    def _handle(self, invocation: Invocation) -> Any:
        environment = invocation.function.environment

        def get_workflow(name: str) -> Workflow:
            if workflow := self.workflows[environment["HANDRAIL_RELEASE"]].get(name):
                return workflow
            raise NotFoundError(f'this release has no workflow "{name}"')

        def exit_process(code: int) -> None:
            invocation.dead = True
            raise Killed

        CALLER.set(invocation)
        PROCESS.set(Process(environment, get_workflow, exit_process, self.get_busy_seconds))
        module, _, name = invocation.function.handler.rpartition(".")
        return resolve_name(f"{module}:{name}")(invocation.event, invocation)
