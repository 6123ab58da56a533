"""Reserves the cost of a Pydantic AI model request before it is sent, and settles it afterwards."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import BinaryContent, FileUrl, ModelMessage, ModelResponse, UploadedFile
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_core import to_json

from handrail.journal.header import RecordedUsage
from handrail.journal.info import ModelCallInfo
from handrail.models.base import NO_CACHE_USAGE, CacheUsage
from handrail.runtime.backoff import SLEEP_FUNCTION
from handrail.runtime.budgets import accounting, pricing, reservations, time_limits
from handrail.runtime.budgets.ledger import Amount
from handrail.runtime.frame import Frame
from handrail.runtime.timeouts import Abandoned

_DEFAULT_MAX_TOKENS = 4096
_MIN_OUTPUT_TOKENS = 16
_TOKENS_PER_REQUEST = 64
_TOOL_PREAMBLE_TOKENS = 600  # the instructions that a provider adds to a request with tools
_TOKENS_PER_PART = 16
_TOKENS_PER_FILE = 20_000  # an estimate, for providers that do not count tokens


class CallMeter:
    """The reservation and the usage of one model request."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._reservation: reservations.Reservation | None = None
        self.info: dict[str, Any] = {}  # for the header of the request's record

    async def reserve(
        self,
        model: Model,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> ModelSettings:
        """Return `settings` with the `max_tokens` that is reserved. Raises BudgetExceededError."""
        frame, self._model_name = self._frame, f"{model.system}:{model.model_name}"
        time_limits.check_time(frame)
        self._price = pricing.get_pricing(frame, self._model_name)
        max_price = self._price and partial(self._price.compute_max_cost, long_retention=True)
        merged: ModelSettings = {**(model.settings or {}), **(settings or {})}
        max_tokens = merged.get("max_tokens") or _DEFAULT_MAX_TOKENS
        bound = await _bound_input_tokens(model, messages, settings, parameters)

        def reserve_tokens() -> reservations.Reservation:
            SLEEP_FUNCTION.set(None)  # a server's sleep function belongs to the step's own thread
            min_tokens = min(_MIN_OUTPUT_TOKENS, max_tokens)
            return reservations.reserve(frame, bound, min_tokens, max_tokens, max_price, frame.seconds_left)

        # In a thread, because it may wait for a concurrent request on this event loop to settle.
        reservation = await asyncio.to_thread(reserve_tokens)
        if frame.closed:
            reservation.settle()
            raise Abandoned
        self._reservation, cap = reservation, reservation.output_tokens
        # The request is charged in full unless its response reports its usage.
        self._set_usage(bound, cap, max_price(bound, cap) if max_price else None)
        return {**(settings or {}), "max_tokens": cap}

    def record_response(self, response: ModelResponse) -> None:
        usage = response.usage
        if usage.input_tokens or usage.output_tokens:
            cache = CacheUsage(usage.cache_read_tokens, usage.cache_write_tokens)
            cost = self._price(usage.input_tokens, usage.output_tokens, cache) if self._price else None
            self._set_usage(usage.input_tokens, usage.output_tokens, cost, cache)

    def record_error(self, error: Exception) -> None:
        if self._reservation and isinstance(error, ModelHTTPError):  # the provider refused the request
            self._set_usage(0, 0, 0.0)

    def settle(self) -> None:
        if self._reservation and (usage := RecordedUsage.from_info(self.info)):
            self._reservation.used = Amount.from_usage(usage)
            self._reservation.settle()

    def _set_usage(
        self, input_tokens: int, output_tokens: int, cost: float | None, cache: CacheUsage = NO_CACHE_USAGE
    ) -> None:
        assert self._reservation
        usage = accounting.build_usage(self._model_name, input_tokens, output_tokens, cost, cache)
        self.info = usage.to_info() | ModelCallInfo(reservation_key=self._reservation.key).stored


CURRENT_METER: ContextVar[CallMeter | None] = ContextVar("call_meter", default=None)


class MeteredModel(WrapperModel):
    """Passes each request through `CURRENT_METER`, if that is set."""

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        if meter := CURRENT_METER.get():
            model_settings = await meter.reserve(
                self.wrapped, messages, model_settings, model_request_parameters
            )
        response = await self.wrapped.request(messages, model_settings, model_request_parameters)
        if meter:
            meter.record_response(response)
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        if meter := CURRENT_METER.get():
            model_settings = await meter.reserve(
                self.wrapped, messages, model_settings, model_request_parameters
            )
        async with self.wrapped.request_stream(
            messages, model_settings, model_request_parameters, run_context
        ) as stream:
            yield stream
        if meter:
            meter.record_response(stream.get())


async def _bound_input_tokens(
    model: Model,
    messages: list[ModelMessage],
    settings: ModelSettings | None,
    parameters: ModelRequestParameters,
) -> int:
    """Return one token for each byte of text, or the provider's count if the request has files."""
    values = list(_iter_sent_values(messages, parameters))
    texts = [value for value in values if not isinstance(value, BinaryContent | FileUrl | UploadedFile)]
    if file_count := len(values) - len(texts):
        with suppress(NotImplementedError):
            return (await model.count_tokens(messages, settings, parameters)).input_tokens
    has_tools = parameters.function_tools or parameters.output_tools
    return (
        _TOKENS_PER_REQUEST
        + (_TOOL_PREAMBLE_TOKENS if has_tools else 0)
        + file_count * _TOKENS_PER_FILE
        + sum(_TOKENS_PER_PART + len(to_json(text, bytes_mode="base64", fallback=str)) for text in texts)
    )


def _iter_sent_values(messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> Iterator[Any]:
    for tool in (*parameters.function_tools, *parameters.output_tools):
        yield tool.name, tool.description, tool.parameters_json_schema
    if parameters.output_object:
        yield parameters.output_object.json_schema
    yield getattr(messages[-1], "instructions", None) if messages else None
    for message in messages:
        for part in message.parts:
            content = getattr(part, "content", None)
            yield from content if isinstance(content, list | tuple) else [content]
            if tool_name := getattr(part, "tool_name", None):
                yield tool_name, getattr(part, "tool_call_id", None), getattr(part, "args", None)
