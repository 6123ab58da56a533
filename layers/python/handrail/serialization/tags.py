"""Converts Python values to JSON data with tags, and defines the decoder of each tag."""

import math
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from itertools import chain
from operator import attrgetter, itemgetter
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic_core import to_json, to_jsonable_python

from handrail.errors import LimitExceededError
from handrail.serialization.fragments import Fragment
from handrail.serialization.markers import (
    METADATA_KEY,
    VALUE_KEY,
    AnnotatedDict,
    AnnotatedValue,
    Metadata,
    RedactedValue,
    SensitiveValue,
    Tagged,
)
from handrail.serialization.masking import reject_secrets

MAX_DEPTH = 100
MIN_COLUMN_LENGTH = 6  # a list this long is processed by columns, in loops that run in native code
_JSON_SCALAR_TYPES = frozenset({str, int, bool, type(None)})


def add_tags(value: Any) -> tuple[Any, bool]:
    """Return `value` as JSON data with tags, and whether decoding that gives the same types back."""
    inexact_types: set[type] = set()
    return _encode_value(value, 0, inexact_types), not inexact_types


def _encode_value(value: Any, depth: int, inexact_types: set[type]) -> Any:
    """Tag `value`, adding each type that may decode as another to `inexact_types`. Common types go first."""
    value_type = type(value)
    if value_type in _JSON_SCALAR_TYPES:
        return value
    if value_type is float and math.isfinite(value):
        return value
    if encoder := _ENCODERS.get(value_type):
        return encoder(value)
    if depth > MAX_DEPTH:
        raise LimitExceededError(f"the value is nested more than {MAX_DEPTH} levels deep, the limit")
    depth += 1
    if value_type is list:
        if (
            len(value) >= MIN_COLUMN_LENGTH
            and (column := _encode_column(value, depth, inexact_types)) is not None
        ):
            return column
        return [
            item if type(item) in _JSON_SCALAR_TYPES else _encode_value(item, depth, inexact_types)
            for item in value
        ]
    if value_type is not dict:
        inexact_types.add(value_type)
        return _encode_other(value, depth, inexact_types)
    tagged = value.copy()
    for key, item in value.items():
        if type(key) is not str or ("$" in key and key[0] == "$"):
            return {
                "$map": [
                    [_encode_value(part, depth, inexact_types) for part in pair] for pair in value.items()
                ]
            }
        if type(item) not in _JSON_SCALAR_TYPES:
            tagged[key] = _encode_value(item, depth, inexact_types)
    return tagged


def _encode_column(items: list[Any], depth: int, inexact_types: set[type]) -> list[Any] | None:
    """Tag scalars, or dicts with the same keys; else return None. Returns `items` if none needs a tag."""
    item_types = set(map(type, items))
    if item_types <= _JSON_SCALAR_TYPES or (item_types == {float} and all(map(math.isfinite, items))):
        return items
    if len(item_types) == 1 and (encoder := _ENCODERS.get(type(items[0]))):
        return list(map(encoder, items))
    if len(item_types) == 1 and isinstance(items[0], Enum):
        inexact_types |= item_types
        return list(_encode_value(list(map(attrgetter("_value_"), items)), depth, inexact_types))
    if item_types != {dict} or depth > MAX_DEPTH or len(set(map(len, items))) > 1:
        return None
    if any(type(key) is not str or key[:1] == "$" for key in items[0]):
        return None
    if set(map(type, chain.from_iterable(items))) - {str}:
        return None
    try:
        columns = {key: list(map(itemgetter(key), items)) for key in items[0]}
    except KeyError:
        return None
    rows = items
    for key, column in columns.items():
        if (tagged := _encode_value(column, depth, inexact_types)) is not column:
            rows = list(map(dict.copy, items)) if rows is items else rows
            for row, cell in zip(rows, tagged, strict=True):
                row[key] = cell
    return rows


def _encode_other(value: Any, depth: int, inexact_types: set[type]) -> Any:
    match value:
        case Enum():
            return _encode_value(value.value, depth, inexact_types)
        case AnnotatedDict():
            return add_metadata(
                _encode_value(dict(value), depth - 1, inexact_types),
                _encode_value(value.metadata, 0, inexact_types),
            )
        case AnnotatedValue():
            return add_metadata(
                _encode_value(value.value, depth - 1, inexact_types),
                _encode_value(value.metadata, 0, inexact_types),
            )
        case SensitiveValue():
            return {value.tag: _encode_value(value.value, depth, inexact_types)}
        case tuple():
            return {"$tuple": [_encode_value(item, depth, inexact_types) for item in value]}
        case set() | frozenset():
            # Sorted, so that equal inputs are stored as equal bytes.
            members = sorted((_encode_value(item, depth, inexact_types) for item in value), key=to_json)
            return {"$set" if isinstance(value, set) else "$frozenset": members}
        case Mapping():
            return _encode_value(dict(value), depth - 1, inexact_types)
        case list() | deque() | Iterator():
            return _encode_value(list(value), depth - 1, inexact_types)
        case bytearray():
            return _ENCODERS[bytes](value)
    if base := next((base for base in type(value).__mro__ if base in _ENCODERS), None):
        return _ENCODERS[base](value)
    if hasattr(value, "get_secret_value"):
        return {"$private": _encode_value(value.get_secret_value(), depth, inexact_types)}
    return str(value) if isinstance(value, PurePath) else to_jsonable_python(value)


def is_object(tagged: Any) -> bool:
    """Return whether `tagged` is a JSON object of fields, as opposed to a tag."""
    if type(tagged) is not dict:
        return False
    first_key = next(iter(tagged), METADATA_KEY)
    return bool(first_key[:1] != "$" or first_key == METADATA_KEY)


def add_metadata(tagged: Any, metadata: Metadata) -> Any:
    """Return `tagged` with `metadata`, whose values are tagged too. An object is changed in place."""
    if is_object(tagged) or (type(tagged) is dict and VALUE_KEY in tagged):
        tagged[METADATA_KEY] = tagged[METADATA_KEY] | metadata if METADATA_KEY in tagged else metadata
        return tagged
    return {VALUE_KEY: tagged, METADATA_KEY: metadata}


def _encode_bytes(value: bytes) -> dict[str, Any]:
    reject_secrets(value)  # Base64 would hide one from the check of the whole value
    return {"$bytes": b64encode(value).decode()}


def _encode_time(value: datetime | time) -> dict[str, Any]:
    tagged, zone = {"$datetime" if isinstance(value, datetime) else "$time": value.isoformat()}, value.tzinfo
    key = zone.key if isinstance(zone, ZoneInfo) else None
    if key and isinstance(value, datetime) and not value.fold:
        return {"$zoned": [value.isoformat(), key]}
    name = None
    if type(zone) is timezone and str(zone) != str(timezone(zone.utcoffset(None))):
        name = str(zone)
    return {"$clock": [tagged, value.fold, key, name]} if value.fold or key or name else tagged


def _decode_clock(content: list[Any]) -> Any:
    """Restore what ISO 8601 omits: `fold`, and the key or name of the time zone."""
    value, fold, key, name = content
    zone = ZoneInfo(key) if key else timezone(value.utcoffset(), name) if name else value.tzinfo
    return value.replace(fold=fold, tzinfo=zone)


def _decode_text(parts: list[Any]) -> str | SensitiveValue:
    text = "".join(part.value if isinstance(part, SensitiveValue) else part for part in parts)
    return RedactedValue(text) if any(isinstance(part, SensitiveValue) for part in parts) else text


def _decode_zoned(content: list[str]) -> datetime:
    timestamp, zone = datetime.fromisoformat(content[0]), ZoneInfo(content[1])
    local = timestamp.replace(tzinfo=zone)
    # The offset disambiguates the hour that repeats when daylight saving time ends.
    return local if local.utcoffset() == timestamp.utcoffset() else local.replace(fold=1)


_ENCODERS: dict[type, Callable[[Any], Any]] = {
    bytes: _encode_bytes,
    date: lambda value: {"$date": value.isoformat()},
    datetime: _encode_time,
    Decimal: lambda value: {"$decimal": str(value)},
    float: lambda value: float(value) if math.isfinite(value) else {"$float": str(value)},
    Fragment: lambda value: value,
    Tagged: lambda value: value.value,
    time: _encode_time,
    timedelta: lambda value: {"$timedelta": [value.days, value.seconds, value.microseconds]},
    UUID: lambda value: {"$uuid": str(value)},
}
DECODERS: dict[str, Callable[[Any], Any]] = {
    "$bytes": b64decode,
    "$clock": _decode_clock,
    "$date": date.fromisoformat,
    "$datetime": datetime.fromisoformat,
    "$decimal": Decimal,
    "$float": float,
    "$frozenset": frozenset,
    "$map": dict,
    "$set": set,
    "$text": _decode_text,
    "$time": time.fromisoformat,
    "$timedelta": lambda parts: timedelta(*parts),
    "$tuple": tuple,
    "$uuid": UUID,
    "$zoned": _decode_zoned,
}
