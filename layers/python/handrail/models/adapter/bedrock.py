"""The client of Amazon Bedrock's Converse API."""

import time
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from typing import Any

import boto3
from botocore import exceptions
from botocore.awsrequest import AWSResponse
from botocore.config import Config
from pydantic_ai.exceptions import UserError
from pydantic_ai.models.bedrock import BedrockConverseModel, BedrockModelSettings
from pydantic_ai.providers.bedrock import BedrockProvider
from pydantic_core import to_json
from urllib3 import HTTPResponse

from handrail.models.adapter.client import ModelClient
from handrail.models.adapter.event_loop import get_send_delay, report_request_sent
from handrail.models.adapter.http_client import CONNECT_SECONDS, MAX_CALL_SECONDS
from handrail.models.adapter.metadata import keep_keys, repair_usage
from handrail.models.adapter.streams import EXCHANGE
from handrail.models.base import (
    Block,
    Message,
    ModelError,
    ModelNotConfiguredError,
    Reply,
    Request,
    Text,
    ToolCall,
    ToolResult,
)
from handrail.models.faults import classify_http_error
from handrail.models.repair import parse_json

_ANSWER_INSTRUCTION = "No more tools can be called. Give your final answer now."
# The HTTP statuses that botocore's service model gives the errors inside a stream.
_STREAM_ERROR_STATUSES = {"throttlingException": 429, "validationException": 400}
_CREDENTIAL_ERRORS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.TokenRetrievalError,
    exceptions.SSOError,
)


class BedrockClient(ModelClient):
    settings_type = BedrockModelSettings

    def __init__(self, name: str, model_id: str, session: Any) -> None:
        session = session or boto3.Session()
        if not session.region_name:
            raise ModelNotConfiguredError(f'"{name}" needs a region: set AWS_DEFAULT_REGION')
        config = Config(
            connect_timeout=CONNECT_SECONDS,
            read_timeout=MAX_CALL_SECONDS,
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=100,
        )
        client = session.client("bedrock-runtime", config=config)
        client.meta.events.register("before-parse.bedrock-runtime.Converse", _repair_response)
        client.meta.events.register("before-parse.bedrock-runtime.ConverseStream", _detect_buffered_response)
        client.meta.events.register("before-send.bedrock-runtime.Converse", _replay_buffered_response)
        client.meta.events.register("before-send.bedrock-runtime", _follow_permit)
        try:
            model = BedrockConverseModel(model_id, provider=BedrockProvider(bedrock_client=client))
        except UserError as error:
            raise ModelNotConfiguredError(str(error)) from None
        super().__init__(name, model)

    def complete(self, request: Request) -> Reply:
        return super().complete(_remove_forbidden_tools(request))

    def count_input_tokens(self, request: Request) -> int | None:
        return super().count_input_tokens(_remove_forbidden_tools(request))

    def convert_error(self, error: BaseException) -> ModelError | None:
        if isinstance(error, exceptions.EventStreamError):
            status = _STREAM_ERROR_STATUSES.get(error.response["Error"]["Code"], 500)
            converted = classify_http_error(status, str(error), {})
            converted.billed = status >= 500
            return converted
        if isinstance(error, exceptions.ClientError):
            http = error.response["ResponseMetadata"]
            return classify_http_error(http["HTTPStatusCode"], str(error), http["HTTPHeaders"])
        if isinstance(error, _CREDENTIAL_ERRORS):
            return ModelError("credentials", str(error))
        if isinstance(error, exceptions.ParamValidationError):
            return ModelError("rejected", str(error))
        if isinstance(error, exceptions.BotoCoreError):
            was_sent = not isinstance(
                error, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError
            )
            return ModelError("unavailable", str(error), billed=was_sent)
        return super().convert_error(error)


class _RequestBody(BytesIO):
    """Reports the request as sent when urllib3, having written every block, reads past the last one."""

    def read(self, size: int | None = -1, /) -> bytes:
        if not (block := super().read(size)):
            report_request_sent()
        return block


def _follow_permit(request: Any, **_: Any) -> None:
    time.sleep(get_send_delay())
    request.body = _RequestBody(request.body)


def _detect_buffered_response(response_dict: dict[str, Any], **_: Any) -> None:
    is_json = "json" in response_dict["headers"].get("content-type", "")
    if is_json and response_dict["status_code"] < 300 and (exchange := EXCHANGE.get()):
        raise exchange.keep_buffered_body(response_dict["body"].read())


def _replay_buffered_response(request: Any, **_: Any) -> AWSResponse | None:
    if not (exchange := EXCHANGE.get()) or exchange.buffered_body is None:
        return None
    body = HTTPResponse(BytesIO(exchange.buffered_body), preload_content=False)
    return AWSResponse(request.url, 200, {}, body)


def _repair_response(response_dict: dict[str, Any], **_: Any) -> None:
    with suppress(ValueError):
        body, _text = parse_json(response_dict["body"].decode(errors="replace"))
        if isinstance(body, dict) and "output" in body:
            keep_keys(body, "output", "stopReason", "usage")
            body["usage"] = repair_usage(body.get("usage"), "inputTokens", "outputTokens")
            body["stopReason"] = body.get("stopReason") or "end_turn"
            response_dict["body"] = to_json(body)


def _remove_forbidden_tools(request: Request) -> Request:
    """Rewrite tool blocks as text if no tool may be called.

    Converse has no tool choice "none", and rejects tool blocks in a request that offers no tools.
    """
    if request.may_call or not request.tools:
        return request

    def convert_block(block: Block) -> Block:
        if isinstance(block, ToolCall):
            return Text(f"I called {block.name} with {block.arguments} (call {block.id}).")
        if isinstance(block, ToolResult):
            return Text(f"Call {block.call_id} returned {to_json(block.labelled).decode()}")
        return block

    messages = [Message(m.role, tuple(map(convert_block, m.content))) for m in request.messages]
    return replace(
        request, messages=[*messages, Message.user(_ANSWER_INSTRUCTION)], tools=(), cache_system=False
    )
