"""Declaration of routes, and the responses that they build."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, get_args, get_type_hints
from urllib.parse import quote

from aws_lambda_powertools.event_handler import Response
from pydantic import BaseModel, ConfigDict, Field, create_model

MAX_BODY_BYTES = 4 * 2**20
MAX_WAIT_SECONDS = 25  # API Gateway times out after 30 seconds
BINARY = "application/octet-stream"

Wait = Annotated[
    float, Field(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait until the run is no longer running")
]
Reveal = Annotated[bool, Field(description='Show private fields. Needs the permission "reveal"')]
Limit = Annotated[int, Field(ge=1, le=1000)]
Name = Annotated[str, Field(min_length=1, max_length=500)]
Comment = Annotated[str, Field(max_length=10_000)]

HttpResponse = Response[Any]


# Unknown fields are rejected, because ignoring a misspelt one could lose an edit or a reason.
class RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class Route:
    """An operation of the API, described by its handler's signature.

    The parameter `body` receives JSON and `upload` the raw body. The other parameters come from the path or
    the query. The return annotation names the response model.
    """

    method: str
    path: str
    operation_id: str
    tag: str
    handler: Callable[..., Any]
    media_type: str | None  # of a response that is not JSON
    status: int
    is_public: bool  # needs no authentication
    is_idempotent: bool  # honours Idempotency-Key

    @cached_property
    def hints(self) -> dict[str, Any]:
        return get_type_hints(self.handler, include_extras=True)

    @cached_property
    def path_parameters(self) -> list[str]:
        return re.findall(r"<(\w+)>", self.path)

    @cached_property
    def query(self) -> type[RequestModel]:
        fields: dict[str, Any] = {
            name: (self.hints[name], ... if parameter.default is parameter.empty else parameter.default)
            for name, parameter in inspect.signature(self.handler).parameters.items()
            if name not in ("call", "body", "upload", *self.path_parameters)
        }
        return create_model("query", __base__=RequestModel, **fields)

    @property
    def response_model(self) -> type[BaseModel]:
        """The annotated model, or the first member of `Model | HttpResponse`."""
        model: type[BaseModel] = (get_args(self.hints["return"]) or [self.hints["return"]])[0]
        return model


ROUTES: list[Route] = []


@dataclass(frozen=True)
class RouteGroup:
    """Registers routes under one OpenAPI tag."""

    tag: str

    def add[Handler: Callable[..., BaseModel | HttpResponse]](
        self,
        request_line: str,
        operation_id: str,
        *,
        media_type: str | None = None,
        status: int = 200,
        public: bool = False,
        idempotent: bool = False,
    ) -> Callable[[Handler], Handler]:
        """Return a decorator that registers its function for `request_line`, such as "GET /runs"."""
        method, path = request_line.split()

        def register(handler: Handler) -> Handler:
            ROUTES.append(
                Route(method, path, operation_id, self.tag, handler, media_type, status, public, idempotent)
            )
            return handler

        return register


def build_json_response(
    body: BaseModel, status: int = 200, media_type: str = "application/json"
) -> HttpResponse:
    return Response(
        status, media_type, body.model_dump_json(by_alias=True, exclude_unset=True, fallback=repr)
    )


def build_attachment(content: bytes, name: str, media_type: str = BINARY) -> HttpResponse:
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    return Response(200, media_type, content, {"Content-Disposition": disposition})
