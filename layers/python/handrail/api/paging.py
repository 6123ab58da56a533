"""The opaque cursors of paged lists."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Annotated

from pydantic import BeforeValidator, Field, FiniteFloat, TypeAdapter, WithJsonSchema
from pydantic_core import to_json

_MAX_TIMESTAMP = 32_503_680_000

_PageKey = tuple[Annotated[FiniteFloat, Field(ge=-1e18, le=1e18)], Annotated[str, Field(max_length=250)]]
_TimePageKey = tuple[
    Annotated[FiniteFloat, Field(ge=0, le=_MAX_TIMESTAMP)], Annotated[str, Field(max_length=200)]
]


def format_cursor(page_key: tuple[float, str]) -> str:
    return urlsafe_b64encode(to_json(page_key)).decode().rstrip("=")


def _parse_cursor(cursor: str) -> tuple[float, str]:
    try:
        return TypeAdapter(_PageKey).validate_json(urlsafe_b64decode(cursor + "=="))
    except ValueError:
        raise ValueError("must be the `next` value of an earlier page") from None


Cursor = Annotated[_TimePageKey, BeforeValidator(_parse_cursor), WithJsonSchema({"type": "string"})]
TaskCursor = Annotated[_PageKey, BeforeValidator(_parse_cursor), WithJsonSchema({"type": "string"})]
SearchText = Annotated[
    str,
    Field(
        min_length=1,
        max_length=200,
        description="A run's id, the start of a word in a search field, or text in a recent run's input",
    ),
]
