"""Every workaround for moto, and the hooks through which tests observe AWS calls and inject faults."""

import gc
import io
import json
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, Protocol
from unittest.mock import patch

from botocore.awsrequest import AWSResponse
from botocore.handlers import BUILTIN_HANDLERS
from botocore.response import StreamingBody
from moto import mock_aws
from moto.core import responses
from moto.core.botocore_stubber import BotocoreStubber
from moto.core.exceptions import JsonRESTError, ServiceException
from moto.core.utils import camelcase_to_underscores
from moto.dynamodb.responses import DynamoHandler
from moto.stepfunctions.parser.asl.component.common.retry import retrier_decl
from moto.stepfunctions.parser.asl.component.state.exec.state_task import lambda_eval_utils
from moto.stepfunctions.parser.asl.component.state.exec.state_task.service import state_task_service_sqs
from moto.stepfunctions.parser.asl.parse.asl_parser import AmazonStateLanguageParser
from moto.stepfunctions.parser.asl.utils import json_path
from moto.stepfunctions.parser.models import stepfunctions_parser_backends

from handrail import aws_clients
from handrail.testing.aws_template import ACCOUNT


class Cloud(Protocol):
    retry_speed: float

    def invoke(self, function: str, event: Any) -> tuple[Any, bool]:
        """Return the function's result, and whether it is an error."""

    def invoke_async(self, function: str, event: Any) -> None: ...

    def before_call(self, service: str, operation: str, parameters: dict[str, Any]) -> None: ...

    def after_call(self, service: str, operation: str, parameters: dict[str, Any], reply: Any) -> None: ...


class StaleThreadError(BaseException):
    """A thread left over from a finished test tried to call AWS."""


_ITEM_OPERATIONS = ("GetItem", "PutItem", "UpdateItem", "DeleteItem", "Query")
_active_clouds: list[Cloud] = []
_backend_lock = threading.RLock()  # moto's conditional writes and queues are not atomic under threads


@contextmanager
def start_emulator(cloud: Cloud) -> Iterator[None]:
    _install_hooks()
    _cache_pure_functions()
    config: Any = {"stepfunctions": {"execute_state_machine": True}, "core": {"reset_boto3_session": False}}
    process_request = BotocoreStubber.process_request

    def process_atomically(stubber: BotocoreStubber, request: Any) -> Any:
        with _backend_lock:
            return process_request(stubber, request)

    with (
        mock_aws(config=config),
        patch.object(BotocoreStubber, "process_request", process_atomically),
        # Moto would build a client for each state, on a session that is not thread-safe.
        patch.object(lambda_eval_utils, "boto_client_for", lambda **_: _get_lambda_client()),
        patch.object(state_task_service_sqs, "boto_client_for", lambda **_: aws_clients.get_client("sqs")),
        patch.object(
            retrier_decl, "time", SimpleNamespace(sleep=lambda s: time.sleep(s / cloud.retry_speed))
        ),
    ):
        _active_clouds.append(cloud)
        try:
            yield
        finally:
            _active_clouds.remove(cloud)


def list_executions() -> list[Any]:
    backend = stepfunctions_parser_backends[ACCOUNT][aws_clients.get_session().region_name]
    return [execution for machine in list(backend.state_machines) for execution in list(machine.executions)]


def is_running(execution: Any) -> bool:
    return execution.exec_status is None or execution.status == "RUNNING"


def get_machine_type(execution: Any) -> str:
    backend = stepfunctions_parser_backends[ACCOUNT][aws_clients.get_session().region_name]
    return str(backend.describe_state_machine(execution.state_machine_arn).type)


def get_run_id(execution: Any) -> str:
    return str(execution.input_data.get("run") or execution.name)


@cache
def _get_lambda_client() -> Any:
    from botocore.config import Config

    with aws_clients._session_lock:
        return aws_clients.get_session().client("lambda", config=Config(parameter_validation=False))


@cache
def _install_hooks() -> None:
    """Register the botocore hooks, and discard the cached session and clients, which lack them."""
    BUILTIN_HANDLERS.append(("before-parameter-build", _notify_before_call))
    BUILTIN_HANDLERS.append(("after-call", _notify_after_call))
    BUILTIN_HANDLERS.append(("before-call.lambda.Invoke", _invoke_function))
    for operation in _ITEM_OPERATIONS:
        BUILTIN_HANDLERS.append((f"before-call.dynamodb.{operation}", _call_dynamodb_handler))
    aws_clients.get_session.cache_clear()
    aws_clients.get_client.cache_clear()


@cache
def _cache_pure_functions() -> None:
    """Memoize what moto recomputes for every request, execution and state."""
    for owner, name in (
        (responses, "method_names_from_class"),
        (json_path, "parse"),
        (AmazonStateLanguageParser, "parse"),  # a parsed program keeps its state in the execution
    ):
        setattr(owner, name, lru_cache(maxsize=64)(getattr(owner, name)))
    gc.freeze()  # or each full collection traverses all the modules of moto and the CDK


def _call_dynamodb_handler(
    params: dict[str, Any], model: Any, context: dict[str, Any], **_: Any
) -> tuple[AWSResponse, dict[str, Any]] | None:
    """Pass an item operation straight to moto's handler: signing and HTTP emulation cost more than it does.

    Returning None sends the request the ordinary way.
    """
    if not _active_clouds or not params["url"].endswith(".amazonaws.com/"):
        return None
    handler = DynamoHandler()
    handler.current_account, handler.region = ACCOUNT, context["client_region"]
    handler.body = handler.params = json.loads(params["body"], object_hook=_decode_binary)
    with _backend_lock:
        try:
            result = getattr(handler, camelcase_to_underscores(model.name))().result
        except JsonRESTError, ServiceException:
            return None  # the request had no effect, and the ordinary way formats the error
        members = {name: result[name] for name in model.output_shape.members if name in result}
        body = json.dumps(members, default=_encode_attribute)
    reply = json.loads(body, object_hook=_decode_binary)
    reply["ResponseMetadata"] = {"HTTPStatusCode": 200, "RetryAttempts": 0}
    return AWSResponse("", 200, {}, None), reply


def _encode_attribute(value: Any) -> Any:
    return b64encode(value).decode() if isinstance(value, bytes) else value.to_json()


def _decode_binary(attribute: dict[str, Any]) -> dict[str, Any]:
    if isinstance(attribute.get("B"), str):
        return {"B": b64decode(attribute["B"])}
    if isinstance(attribute.get("BS"), list):
        return {"BS": [b64decode(member) for member in attribute["BS"]]}
    return attribute


def _notify_before_call(params: dict[str, Any], model: Any, context: dict[str, Any], **_: Any) -> None:
    from handrail.testing.aws_lambda import CALLER

    caller = CALLER.get(None)
    if caller and caller.cloud not in _active_clouds:
        raise StaleThreadError
    if _active_clouds:
        context["handrail"] = dict(params)
        _active_clouds[-1].before_call(model.service_model.service_name, model.name, params)


def _notify_after_call(parsed: Any, model: Any, context: dict[str, Any], **_: Any) -> None:
    if _active_clouds and "handrail" in context:
        _active_clouds[-1].after_call(
            model.service_model.service_name, model.name, context["handrail"], parsed
        )


def _invoke_function(context: dict[str, Any], **_: Any) -> tuple[AWSResponse, dict[str, Any]] | None:
    if "handrail" not in context or not _active_clouds:
        if threading.current_thread().daemon:
            raise StaleThreadError
        return None
    parameters = context["handrail"]
    if parameters.get("InvocationType") == "Event":
        _active_clouds[-1].invoke_async(parameters["FunctionName"], json.loads(parameters["Payload"]))
        return AWSResponse("", 202, {}, None), {"StatusCode": 202, "ResponseMetadata": {}}
    result, failed = _active_clouds[-1].invoke(parameters["FunctionName"], json.loads(parameters["Payload"]))
    body = json.dumps(result).encode()
    reply = {"StatusCode": 200, "Payload": StreamingBody(io.BytesIO(body), len(body)), "ResponseMetadata": {}}
    return AWSResponse("", 200, {}, None), reply | ({"FunctionError": "Unhandled"} if failed else {})
