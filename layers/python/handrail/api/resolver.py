"""Converts an API Gateway event to a response: routing, authentication, parsing and error handling."""

import re
import threading
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote

from aws_lambda_powertools.event_handler import APIGatewayHttpResolver, Response
from aws_lambda_powertools.utilities.data_classes import APIGatewayProxyEventV2

from handrail.api import openapi, pages, problems
from handrail.api.calls import Call
from handrail.api.event_streams import EventStream
from handrail.api.routes import (
    budgets,
    conversations,
    labelling,
    limits,
    numbers,
    rules,
    runs,
    streams,
    tasks,
    transcripts,
    workflows,
)
from handrail.api.routing import MAX_BODY_BYTES, ROUTES, HttpResponse, Route, build_json_response
from handrail.errors import ContractError, InvalidInputError, LimitExceededError, NotFoundError
from handrail.formats import structured
from handrail.runtime.reveals import open_reveal_scope
from handrail.serialization.contracts import get_contract

# Importing a module registers its routes.
__all__ = [
    "budgets",
    "conversations",
    "labelling",
    "limits",
    "numbers",
    "openapi",
    "pages",
    "respond",
    "rules",
    "runs",
    "streams",
    "tasks",
    "transcripts",
    "workflows",
]

_MAX_PATH_PARAMETER_BYTES = 900
_WORKFLOW_NAME = re.compile(r"[A-Za-z0-9_-]{1,48}")
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

type StreamHandler = Callable[[EventStream], HttpResponse]

_thread_state = threading.local()


def respond(
    call: Call, send_stream: StreamHandler, *, compression_threshold: float = float("inf")
) -> dict[str, Any]:
    """Return the Lambda result for `call`, with security headers.

    If the route returns a stream, `send_stream` turns it into the response.
    """
    if not hasattr(_thread_state, "resolver"):  # a resolver keeps the state of one request
        _thread_state.resolver = Resolver()
    resolver: Resolver = _thread_state.resolver
    result = resolver.resolve_call(call, send_stream, compression_threshold)
    result["headers"] = _SECURITY_HEADERS | result["headers"]
    return result


class Resolver(APIGatewayHttpResolver):
    def __init__(self) -> None:
        super().__init__(debug=False)  # debugging would print tokens and payloads
        for route in ROUTES:
            self.route(route.path, route.method)(self._build_handler(route))
        self.not_found(lambda error: self._build_no_route_response())
        self.exception_handler(Exception)(problems.to_problem_response)

    def resolve_call(
        self, call: Call, send_stream: StreamHandler, compression_threshold: float
    ) -> dict[str, Any]:
        event = {**call.event, "rawPath": unquote(call.event["rawPath"])}
        self._call, self._compression_threshold = call, compression_threshold
        self._send_stream = send_stream
        self.current_event = APIGatewayProxyEventV2(event)  # shadows the one that all threads share
        return self.resolve(event, None)  # type: ignore[arg-type]

    def _build_handler(self, route: Route) -> Any:
        def handle_request(**path_values: str) -> HttpResponse:
            call = self._call
            call.route = f"{route.method} {route.path}"
            if not route.is_public:
                call.actor  # noqa: B018  # authenticate before parsing
            with open_reveal_scope(lambda: call.actor):
                result = route.handler(call, **_parse_arguments(route, call, path_values))
            if isinstance(result, EventStream):
                result = self._send_stream(result)
            response = result if isinstance(result, Response) else build_json_response(result, route.status)
            response.headers.update(call.response_headers)
            if len(response.body or "") > self._compression_threshold:
                response.compress = True
            return response

        return handle_request

    def _build_no_route_response(self) -> HttpResponse:
        path = self.current_event.path
        methods = [
            route.method for route in ROUTES if re.fullmatch(re.sub(r"<\w+>", "[^/]+", route.path), path)
        ]
        if not methods or self.current_event.http_method in methods:
            return problems.build_problem_response(
                404, "no route matches this path; GET /openapi.json lists the routes"
            )
        response = problems.build_problem_response(405, f"this path allows only {' or '.join(methods)}")
        response.headers["Allow"] = ", ".join(methods)
        return response


def _parse_arguments(route: Route, call: Call, path_values: Mapping[str, str]) -> dict[str, Any]:
    for name, segment in path_values.items():
        if name != "token" and (size := len(segment.encode())) > _MAX_PATH_PARAMETER_BYTES:
            raise NotFoundError(
                f'path parameter "{name}" is {size} bytes; the maximum is {_MAX_PATH_PARAMETER_BYTES}'
            )
    if "workflow" in path_values and not _WORKFLOW_NAME.fullmatch(path_values["workflow"]):
        raise NotFoundError(f'there is no workflow "{path_values["workflow"]:.60}"')
    if len(call.content) > MAX_BODY_BYTES:
        raise structured.make_size_error("the body", MAX_BODY_BYTES)
    pairs = parse_qsl(call.event.get("rawQueryString") or "")
    # Public routes ignore unknown parameters, which mail clients and identity providers append to links.
    query = {name: value for name, value in pairs if not route.is_public or name in route.query.model_fields}
    arguments = {**path_values, **dict(_validate_request_part(route.query, query, "query"))}
    if "upload" in route.hints:
        arguments["upload"] = call.content
    if "body" in route.hints:
        annotation = route.hints["body"]
        value = _parse_json(call.content) if call.content.strip() else None
        arguments["body"] = (
            value
            if annotation is Any
            else _validate_request_part(annotation, {} if value is None else value, "body")
        )
    return arguments


def _parse_json(content: bytes) -> Any:
    try:
        return structured.loads(content, "body.json")
    except LimitExceededError:
        raise
    except InvalidInputError as error:
        raise problems.UnreadableBodyError(str(error)) from None


def _validate_request_part(annotation: Any, value: Any, part: str) -> Any:
    try:
        return get_contract(annotation).validate(value, part)
    except ContractError as error:
        causes = str(error).partition(": ")[2]
        raise InvalidInputError(f"the {part} is not valid: {causes}", part=part, **error.details) from None
