"""The immutable types that the codec's fast paths handle, and the check that validation keeps them."""

from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from operator import attrgetter, is_
from types import NoneType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic_core import TzInfo

from handrail.serialization.layouts import Layout

SCALAR_TYPES = frozenset(
    {NoneType, bool, bytes, date, datetime, Decimal, float, int, str, time, timedelta, UUID}
)
MAX_PLAIN_DEPTH = 32
_ZONE_TYPES = frozenset({NoneType, timezone, TzInfo, ZoneInfo})


class NotPlainError(Exception):
    """Only a round trip can show whether the value is valid and exact."""


def check_scalars(layout: Layout, values: list[Any], types: set[type]) -> None:
    """Raise NotPlainError unless validating the stored form of `values`, which have `types`, returns them."""
    if types <= layout.verbatim_types:
        return
    if datetime in types or time in types:
        clocks = values if len(types) == 1 else [value for value in values if type(value) in (datetime, time)]
        if not _ZONE_TYPES.issuperset(map(type, map(attrgetter("tzinfo"), clocks))):
            raise NotPlainError
    if not all(map(is_, validate_scalars(layout, unwrap_enums(values, types)), values, strict=True)):
        raise NotPlainError


def validate_scalars(layout: Layout, stored: list[Any]) -> list[Any]:
    """Return what `layout` reads from each of `stored`. Raises NotPlainError if one is invalid."""
    if not (validate := layout.validate_scalars):
        raise NotPlainError
    try:
        restored = validate(stored, strict=False)
    except ValueError:
        raise NotPlainError from None
    if len(restored) != len(stored):
        raise NotPlainError
    return restored


def unwrap_enums(values: list[Any], types: set[type]) -> list[Any]:
    """Return `values`, which have `types`, with each enum member replaced by the value that is stored."""
    if types <= SCALAR_TYPES:
        return values
    enums = {value_type for value_type in types if issubclass(value_type, Enum)}
    stored = [value._value_ if type(value) in enums else value for value in values]
    if not {str, int, NoneType}.issuperset(map(type, stored)):
        raise NotPlainError
    return stored
