"""Makes one model request through Pydantic AI, and converts its response or its error."""

import re
from collections.abc import Callable, Coroutine, Mapping
from difflib import get_close_matches
from typing import Any, ClassVar, cast

from pydantic_ai import exceptions
from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.usage import RequestUsage

from handrail.models.adapter.event_loop import run_with_timeout
from handrail.models.adapter.http_client import MAX_CALL_SECONDS, HttpClient
from handrail.models.adapter.messages import convert_messages, extract_reasoning, select_reasoning
from handrail.models.adapter.reasoning_tokens import estimate_reasoning_tokens
from handrail.models.adapter.streams import EXCHANGE, StreamExchange
from handrail.models.adapter.tool_schemas import encode_tool_name, normalize_tool_schema
from handrail.models.base import (
    CacheUsage,
    ModelError,
    ReasoningTokens,
    Reply,
    Request,
    SendPermit,
    Stop,
    StreamRejectedError,
    ToolCall,
)
from handrail.models.prompts import as_text

_COUNT_TIMEOUT_SECONDS = 30
_MAX_AMBIGUOUS_ENDS = 2  # in a row, after which the server is assumed never to mark the end of a stream
_PROVIDER_PREFIXES = ("anthropic_", "bedrock_", "google_", "openai_")
# By the provider's own finish reason, in lower case, or else by Pydantic AI's.
_STOPS: dict[str | None, Stop] = {
    **dict.fromkeys(("length", "max_tokens"), "cut_off"),
    **dict.fromkeys(("error", "abort", "malformed_model_output", "malformed_tool_use"), "malformed"),
    **dict.fromkeys(("model_length", "model_context_window_exceeded"), "context"),
    **dict.fromkeys(("content_filter", "content_filtered", "guardrail_intervened"), "filtered"),
    "refusal": "refused",
}
# A server, a model or an IAM policy that does not allow streaming, or a proxy without the route.
_STREAM_REJECTION = re.compile(r"\bstream|WithResponseStream|^HTTP 40[45]", re.IGNORECASE)

type _Arguments = tuple[list[ai.ModelMessage], ModelSettings, ModelRequestParameters]


class ModelClient:
    """Calls `model`, whose name in the journal is `name`. Each provider has a subclass."""

    settings_type: ClassVar[Any]  # the TypedDict of the provider's settings
    default_settings: Mapping[str, Any] = {}

    def __init__(self, name: str, model: Model, http_client: HttpClient | None = None) -> None:
        self.name, self.model, self.http_client = name, model, http_client
        self._has_reasoned = False
        self._can_stream = True  # False once a request has succeeded only without streaming
        self._was_stream_rejected = False
        self._ambiguous_end_count = 0  # since the last complete stream

    def complete(self, request: Request) -> Reply:
        arguments, digest = self._build_arguments(request)
        if request.on_text and self._can_stream:
            response = self._try_streaming(arguments, request, request.on_text)
        else:
            response = self._run(lambda: self._request_buffered(arguments), request.timeout, request.permit)
            self._can_stream &= not self._was_stream_rejected
        reply = self._convert_response(response, request, digest)
        if reply.stop == "cut_off" and (response.thinking or response.usage.output_reasoning_tokens):
            self._has_reasoned = True
        return reply

    def count_input_tokens(self, request: Request) -> int | None:
        try:
            (messages, settings, parameters), _ = self._build_arguments(request)
            usage = self._run(
                lambda: self.model.count_tokens(
                    self.model.prepare_messages(messages, parameters), settings, parameters
                ),
                _COUNT_TIMEOUT_SECONDS,
            )
        except ModelError:  # not every model has a count, and the bound without one is safe
            return None
        return usage.input_tokens or None

    def estimate_reasoning_tokens(self, request: Request) -> ReasoningTokens:
        known_keys = self.settings_type.__optional_keys__
        settings = {key: value for key, value in request.settings.items() if key in known_keys}
        return estimate_reasoning_tokens(settings, self.model.profile, has_reasoned=self._has_reasoned)

    def enforces_schema(self, request: Request) -> bool:
        """Whether to send the answer's schema as a parameter. The system prompt has it in any case."""
        return False

    def convert_error(self, error: BaseException) -> ModelError | None:
        """Return the ModelError for one exception in a chain of causes, or None to try its cause."""
        return error if isinstance(error, ModelError) else None

    def _try_streaming(
        self, arguments: _Arguments, request: Request, on_text: Callable[[str], None]
    ) -> ai.ModelResponse:
        """Make one request for a stream, and accept a buffered response to it too."""
        exchange = StreamExchange()
        try:
            response = self._run(
                lambda: self._request_streamed(arguments, on_text, exchange), request.timeout, request.permit
            )
        except ModelError as error:
            error.billed |= exchange.has_output
            if exchange.is_end_ambiguous:
                self._ambiguous_end_count += 1
                self._was_stream_rejected |= self._ambiguous_end_count >= _MAX_AMBIGUOUS_ENDS
                raise StreamRejectedError(error.fault, str(error), billed=True) from None
            if exchange.buffered_body is None:
                if exchange.has_output or not _is_stream_rejection(error):
                    raise
                self._was_stream_rejected = True
                raise StreamRejectedError(error.fault, str(error), billed=error.billed) from None
        else:
            self._ambiguous_end_count = 0
            return response
        response = self._run(lambda: self._request_buffered(arguments, exchange), request.timeout)
        self._can_stream = False
        return response

    async def _request_buffered(
        self, arguments: _Arguments, replayed: StreamExchange | None = None
    ) -> ai.ModelResponse:
        messages, settings, parameters = arguments
        EXCHANGE.set(replayed)
        return await model_request(
            self.model,
            messages,
            model_settings=settings,
            model_request_parameters=parameters,
            instrument=False,
        )

    async def _request_streamed(
        self, arguments: _Arguments, on_text: Callable[[str], None], exchange: StreamExchange
    ) -> ai.ModelResponse:
        messages, settings, parameters = arguments
        EXCHANGE.set(exchange)
        async with model_request_stream(
            self.model,
            messages,
            model_settings=settings,
            model_request_parameters=parameters,
            instrument=False,
        ) as stream:
            async for event in stream:
                exchange.has_output = True
                match event:
                    case (
                        ai.PartStartEvent(part=ai.TextPart(content=text))
                        | ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text))
                    ) if text:
                        on_text(text)
        response = stream.get()
        # `HttpClient` checks its own streams.
        if not self.http_client and "finish_reason" not in (response.provider_details or {}):
            raise ModelError("unavailable", "the stream ended before the reply did", billed=True)
        if not exchange.has_usage:
            response.usage = RequestUsage()
        return response

    def _run[T](
        self,
        start: Callable[[], Coroutine[Any, Any, T]],
        timeout: float,
        permit: SendPermit | None = None,
    ) -> T:
        if self.http_client:
            self.http_client.refresh_api_key()
        try:
            return run_with_timeout(start(), timeout, permit)
        except TimeoutError:
            raise ModelError("timeout", f"no reply within {timeout:.3g} s", billed=True) from None
        except Exception as error:  # the SDKs raise arbitrary exceptions for a response of the wrong shape
            cause: BaseException | None = error
            while cause:
                if converted := self.convert_error(cause):
                    raise converted from None
                cause = cause.__cause__
            if isinstance(error, exceptions.UserError | exceptions.ModelRequestRejectedError):
                raise ModelError("rejected", str(error)) from None
            raise ModelError("unavailable", f"{type(error).__name__}: {error}"[:1000], billed=True) from error

    def _build_arguments(self, request: Request) -> tuple[_Arguments, str]:
        """Return the arguments of a Pydantic AI request, and the digest that its reasoning is bound to."""
        is_bound = bool(self.model.profile.get("anthropic_binds_thinking_blocks"))
        messages, digest = select_reasoning(request, self.name, is_bound=is_bound)
        settings = self._build_settings(request)
        transformer = self.model.profile.get("json_schema_transformer")
        allows_recursion = not (transformer and transformer({}).prefer_inlined_defs)
        parameters = ModelRequestParameters(
            function_tools=[
                ToolDefinition(
                    name=encode_tool_name(tool.name),
                    description=tool.description.strip() or tool.name,
                    parameters_json_schema=normalize_tool_schema(
                        tool.schema, allows_recursion=allows_recursion
                    ),
                    strict=False,
                )
                for tool in request.tools
            ],
            instruction_parts=[ai.InstructionPart(request.system)] if request.system.strip() else [],
        )
        if request.schema and self.enforces_schema(request):
            parameters.output_mode, parameters.prompted_output_template = "native", False
            parameters.output_object = OutputObjectDefinition(
                dict(request.schema), name="answer", strict=False
            )
        cache_point_index = None
        if (cache := request.settings.get("cache", True)) and request.cache_system:
            # Forbidding tool calls changes the prefix of the messages, so their cache is not readable.
            message_count = request.cache_message_count if request.may_call else 0
            config = (
                dict(cache) if isinstance(cache, Mapping) else {} if cache is True else {"retention": cache}
            )
            if config.get("messages", True) and 0 < message_count < len(messages):
                cache_point_index = message_count - 1
            settings["cache"] = config if message_count == len(messages) else {**config, "messages": False}
        if not self.model.profile.get("supports_cache"):
            cache_point_index = None
        return (
            convert_messages(messages, cache_point_index),
            cast(ModelSettings, settings),
            parameters,
        ), digest

    def _build_settings(self, request: Request) -> dict[str, Any]:
        known_keys = self.settings_type.__optional_keys__
        own_prefixes = tuple(p for p in _PROVIDER_PREFIXES if any(key.startswith(p) for key in known_keys))
        for key in request.settings.keys() - known_keys:
            # Another provider's setting is meant for a fallback model.
            if key.startswith(own_prefixes) or not key.startswith(_PROVIDER_PREFIXES):
                suggestion = "".join(
                    f' Did you mean "{k}"?' for k in get_close_matches(key, known_keys, 1, 0.5)
                )
                raise ModelError("rejected", f'model_settings has the unknown key "{key}".{suggestion}')
        settings = {**self.default_settings, **request.settings, "cache": False}
        settings["max_tokens"] = request.max_tokens
        if self.http_client:  # an SDK streams, or refuses, a long request under its default timeout
            settings["timeout"] = MAX_CALL_SECONDS
        if request.temperature is not None:
            settings["temperature"] = request.temperature
        if request.tools and not request.may_call:
            settings["tool_choice"] = "none"
        return settings

    def _convert_response(self, response: ai.ModelResponse, request: Request, digest: str) -> Reply:
        details, usage = response.provider_details or {}, response.usage
        tool_names = {encode_tool_name(tool.name): tool.name for tool in request.tools}
        calls = tuple(
            ToolCall(
                call.tool_call_id, tool_names.get(call.tool_name, call.tool_name), as_text(call.args or {})
            )
            for call in response.tool_calls
        )
        text = "".join(part.content for part in response.parts if isinstance(part, ai.TextPart))
        stop = _STOPS.get(str(details.get("finish_reason")).lower()) or _STOPS.get(
            response.finish_reason, "end"
        )
        if stop == "end" and not details.get("finish_reason") and usage.output_tokens >= request.max_tokens:
            stop = "cut_off"
        if refusal := details.get("refusal"):
            text, stop = str(refusal), "refused"
        reasoning = extract_reasoning(response, self.name, digest)
        # A count of 0 for something that exists is a missing count.
        if usage.input_tokens <= 0 or usage.output_tokens < (1 if text or calls else 0):
            return Reply(text, calls, stop, reasoning=reasoning)
        cache = CacheUsage(usage.cache_read_tokens, usage.cache_write_tokens, usage.cache_write_1h_tokens)
        if (
            min(cache) < 0
            or cache.read_tokens + cache.write_tokens > usage.input_tokens
            or cache.long_write_tokens > cache.write_tokens
        ):
            cache = CacheUsage()
        return Reply(text, calls, stop, usage.input_tokens, usage.output_tokens, cache, reasoning)


def _is_stream_rejection(error: ModelError) -> bool:
    message = str(error)
    # Some servers report an unsupported feature as a server error.
    is_rejected = error.fault in ("rejected", "credentials", "schema") or message.startswith(
        ("HTTP 500", "HTTP 501")
    )
    return is_rejected and bool(_STREAM_REJECTION.search(message))
