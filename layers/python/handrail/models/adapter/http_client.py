"""The HTTP client under the providers' SDKs. It authenticates, limits responses and classifies errors.

A failure leaves it as a `ModelError`, which neither an SDK nor Pydantic AI recognizes as a reason to send the
request again. So each request has its own reservation and its own record.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import cache
from typing import Any

import httpx2
from pydantic_core import to_json

from handrail.models.adapter.event_loop import get_send_delay, report_request_sent
from handrail.models.adapter.streams import EXCHANGE, Event, EventRepair, StreamExchange, join_surrogate_pairs
from handrail.models.api_keys import check_api_key, read_api_key
from handrail.models.base import ModelError
from handrail.models.catalog import Endpoint
from handrail.models.faults import classify_http_error, find_error_status
from handrail.models.repair import parse_json
from handrail.serialization.codec import MAX_VALUE_BYTES

KEY_PLACEHOLDER = "handrail-api-key"  # given to the SDK, so that a key can rotate while the client lives
MAX_CALL_SECONDS, CONNECT_SECONDS = 900, 10
_MAX_DUMMY_KEY_LENGTH = 8  # such as "none", which is not worth masking
_EVENT_STREAM = "text/event-stream"
_EVENT_STREAM_PREFIXES = (b"data:", b"event:", b":")
_create_ssl_context = cache(httpx2.create_ssl_context)


class HttpClient(httpx2.AsyncClient):
    """Sends requests to `endpoint`.

    `repair_body` corrects each successful response's JSON in place, and the result of `create_event_repair`
    corrects the events of a streamed one.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        repair_body: Callable[[dict[str, Any]], None],
        create_event_repair: Callable[[], EventRepair],
    ) -> None:
        if not endpoint.api_key:
            check_api_key(endpoint.provider)
        super().__init__(
            verify=_create_ssl_context(),
            timeout=httpx2.Timeout(MAX_CALL_SECONDS, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100),
            follow_redirects=True,
        )
        self._endpoint, self._repair_body, self._api_key = endpoint, repair_body, ""
        self._create_event_repair = create_event_repair

    def refresh_api_key(self) -> None:
        """Read the current key. This may block, so it is not done on the event loop."""
        self._api_key = self._endpoint.api_key or read_api_key(self._endpoint.provider)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        for name, value in list(request.headers.items()):
            if KEY_PLACEHOLDER in value:
                request.headers[name] = value.replace(KEY_PLACEHOLDER, self._api_key)
        exchange = EXCHANGE.get()
        if exchange and exchange.buffered_body is not None:
            return self._build_response(request, exchange.buffered_body, httpx2.Headers())
        content, request.extensions["trace"] = bytearray(), _trace_request
        with self._convert_transport_errors(request):
            response = await super().send(request, **{**options, "stream": True})
            is_stream = response.headers.get("content-type", "").lower().startswith(_EVENT_STREAM)
            if exchange and response.is_success and is_stream:
                return self._build_streamed_response(response, exchange)
            async with aclosing(response):
                async for chunk in response.aiter_bytes():
                    content += chunk
                    _check_size(len(content))
        if not response.is_success:
            text = self._mask_key(content.decode(errors="replace"))
            raise classify_http_error(response.status_code, text, response.headers)
        if exchange and content.lstrip().startswith(_EVENT_STREAM_PREFIXES):  # under another content type
            headers = {"content-type": _EVENT_STREAM}
            response = httpx2.Response(200, headers=headers, content=bytes(content), request=request)
            return self._build_streamed_response(response, exchange)
        buffered = self._build_response(request, bytes(content), response.headers)
        if exchange:
            raise exchange.keep_buffered_body(bytes(content))
        return buffered

    @contextmanager
    def _convert_transport_errors(self, request: httpx2.Request) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPError as error:
            was_sent = not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            message = self._mask_key(f"the connection to {request.url.host} failed: {error!r}")
            raise ModelError("unavailable", message, billed=was_sent) from None

    def _build_response(
        self, request: httpx2.Request, content: bytes, headers: httpx2.Headers
    ) -> httpx2.Response:
        body = self._parse_body(content.decode(errors="replace"), headers)
        return httpx2.Response(200, json=body, request=request)

    def _build_streamed_response(
        self, response: httpx2.Response, exchange: StreamExchange
    ) -> httpx2.Response:
        stream = _ResponseStream(response, self._iter_repaired_events(response, exchange))
        return httpx2.Response(
            200, headers={"content-type": _EVENT_STREAM}, stream=stream, request=response.request
        )

    async def _iter_repaired_events(
        self, response: httpx2.Response, exchange: StreamExchange
    ) -> AsyncGenerator[bytes]:
        repair, size = self._create_event_repair(), 0
        with self._convert_transport_errors(response.request):
            async for text in join_surrogate_pairs(_iter_event_texts(response, repair)):
                _check_size(size := size + len(text))
                if text.strip() == "[DONE]":
                    repair.handle_done_marker()
                elif text.strip():
                    for repaired in self._parse_event(text, repair, response.headers):
                        yield _encode_event(repaired)
        if not repair.is_complete:
            exchange.is_end_ambiguous = repair.is_end_ambiguous
            raise ModelError("unavailable", "the stream ended before the reply did", billed=True)
        for repaired in repair.flush_events():
            yield _encode_event(repaired)
        exchange.has_usage = repair.has_usage

    def _parse_event(self, text: str, repair: EventRepair, headers: httpx2.Headers) -> list[Event]:
        error: Any = None
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            event, _ = parse_json(text)
            if not (error := _find_error(event)):
                return repair.repair_event(event)
        raise self._classify_error(error, text, headers, may_have_output=repair.has_hidden_output)

    def _parse_body(self, text: str, headers: httpx2.Headers) -> dict[str, Any]:
        error: Any = None
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            body, _ = parse_json(text)
            error = _find_error(body)
            self._repair_body(body)
            return dict(body)
        raise self._classify_error(error, text, headers, may_have_output=True)

    def _classify_error(
        self, error: Any, text: str, headers: httpx2.Headers, *, may_have_output: bool
    ) -> ModelError:
        """Classify the body or event `text`, whose error object is `error` if it has one."""
        if isinstance(error, dict):  # the rest of a failed response repeats the request
            text = json.dumps(error, ensure_ascii=False)
        text = self._mask_key(text).strip()
        # A server that has already sent status 200 puts its error in the body.
        if status := find_error_status(error):
            classified = classify_http_error(status, text, headers)
            classified.billed |= may_have_output or status >= 500
            return classified
        return ModelError("unavailable", f"the response is not a model's reply: {text[:200]}", billed=True)

    def _mask_key(self, text: str) -> str:
        """Some servers quote a key that they reject."""
        key = self._api_key
        return text.replace(key, "********") if len(key) > _MAX_DUMMY_KEY_LENGTH else text


class _ResponseStream(httpx2.AsyncByteStream):
    """Yields `chunks` in place of the body of `response`, and closes both."""

    def __init__(self, response: httpx2.Response, chunks: AsyncGenerator[bytes]) -> None:
        self._response, self._chunks = response, chunks

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._chunks

    async def aclose(self) -> None:
        await self._chunks.aclose()
        await self._response.aclose()


async def _trace_request(event_name: str, _info: dict[str, Any]) -> None:
    """Follow the request's permit. Through a proxy, these events occur for the CONNECT request too."""
    if event_name.endswith(".send_request_headers.started") and (seconds := get_send_delay()):
        await asyncio.sleep(seconds)
    elif event_name.endswith(".send_request_body.complete"):
        report_request_sent()


async def _iter_event_texts(response: httpx2.Response, repair: EventRepair) -> AsyncGenerator[str]:
    try:
        async for event in httpx2.EventSource(response, MAX_VALUE_BYTES):
            yield event.data
    except httpx2.TransportError:
        if not repair.is_complete:  # otherwise at most the token counts are lost
            raise


def _find_error(body: dict[str, Any]) -> Any:
    """Return the error object of a body or an event. The Responses API has two more forms of one."""
    if error := body.get("error"):
        return error
    if body.get("type") == "response.failed":
        return body["response"].get("error")
    return body if body.get("type") == "error" else None


def _encode_event(event: Event) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""  # Anthropic's SDK reads only named events
    return b"%bdata: %b\n\n" % (name.encode(), to_json(event))


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_VALUE_BYTES:
        raise ModelError("rejected", f"the reply is over {MAX_VALUE_BYTES >> 20} MB", billed=True)
