"""The stored form of values: JSON, with a one-key tag such as {"$decimal": "1.50"} where JSON has no type.

An object may also have a "$meta" key, which holds its `Metadata` and is never shown. Any other value that has
metadata is written {"$value": ..., "$meta": ...}. Each part of a value can thus be read without the rest.
"""

import gc
import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import date, datetime, time, timedelta
from typing import Any

from pydantic_core import from_json, to_json

from handrail.errors import LimitExceededError
from handrail.serialization.fragments import FRAGMENT_TAG, Fragment
from handrail.serialization.markers import (
    METADATA_KEY,
    VALUE_KEY,
    AnnotatedDict,
    AnnotatedValue,
    RedactedValue,
    SensitiveValue,
)
from handrail.serialization.masking import FIELD_NAMES, MASK, SECRETS, StringMatcher, reject_secrets
from handrail.serialization.tags import DECODERS, add_metadata, add_tags

MAX_VALUE_BYTES = 64 * 1024 * 1024

# The sensitive values that this worker's lane has read or written; see runtime/current_lane.py.
SENSITIVE_STRINGS: ContextVar[StringMatcher | None] = ContextVar("private_texts", default=None)

_ZERO_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
_MAX_DIGITS = 4300  # a longer integer can be written, but not read
_SENSITIVE_TAG = b'{"$private"'
_METADATA_TAG = b'"$meta":'
# For the tag of each scalar, a function from its content to one of the forms that `iter_strings` yields.
_SCALAR_FORMATTERS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("$bytes", "$date", "$datetime", "$decimal", "$time", "$uuid"), str),
    "$timedelta": lambda parts: str(timedelta(*parts)),
    "$zoned": lambda parts: parts[0],
}
# The common tags and metadata, each with what JSON without tags has in its place. No text can match them.
_UNTAGGED_FORMS = (
    (rb'\{"\$(?:date|decimal|uuid)":("[^"]*")\}', rb"\1"),
    (rb'\{"\$datetime":("[^"+]*)\+00:00"\}', rb'\1Z"'),
    (rb'\{"\$datetime":("[\d-]+T[\d:.]+(?:[+-]\d\d:\d\d)?")\}', rb"\1"),
    (rb',"\$meta":\{"unset":\[[\w",]*\]\}', b""),
)


def call_without_gc[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` with garbage collection disabled, to avoid full collections while copying a value."""
    if not gc.isenabled():
        return function(*arguments)
    gc.disable()
    try:
        return function(*arguments)
    finally:
        gc.enable()


def encode(value: Any) -> bytes:
    return call_without_gc(lambda: encode_tagged(add_tags(value)[0], is_field_name=is_snake_case))


def is_snake_case(key: str) -> bool:
    """Identify field names by spelling, for internal records, which have no contract."""
    return key.isidentifier() and key.islower()


def encode_tagged(
    tagged: Any,
    data: bytes | None = None,
    is_field_name: Callable[[str], bool] = FIELD_NAMES.__contains__,
    matcher: StringMatcher | None = None,
) -> bytes:
    """Encode the result of `add_tags`, marking quotes of sensitive values. `data` is its JSON, if known."""
    data, matcher = check_size_limit(data or to_json(tagged)), matcher or SENSITIVE_STRINGS.get()
    if SECRETS.known:
        reject_secrets(data)
    if _contains_tag(data, _SENSITIVE_TAG):
        matcher = matcher or StringMatcher()
        register_sensitive_values(data, matcher)
    if matcher and matcher.known:
        return check_size_limit(to_json(_mark_quotes(tagged, matcher, is_field_name)))
    return data


def register_sensitive_values(data: bytes, matcher: StringMatcher | None = None) -> None:
    """Add the sensitive values in `data` to `matcher` (by default the lane's), so quotes get marked."""
    if _contains_tag(data, _SENSITIVE_TAG) and (matcher := matcher or SENSITIVE_STRINGS.get()):
        _decode(data, lambda value: value, matcher)


def redact_text(text: str) -> str:
    """Mask secrets and the lane's sensitive values in `text`, for a message that is returned to a caller."""
    private = SENSITIVE_STRINGS.get()
    return SECRETS.mask(private.mask(text) if private else text)


def iter_strings(value: Any) -> Iterator[str]:
    """Yield the string forms in which a text could quote each part of `value`."""
    if isinstance(value, SensitiveValue | AnnotatedValue):
        yield from iter_strings(value.value)
    elif isinstance(value, dict | list | tuple | set | frozenset):
        for part in value.values() if isinstance(value, dict) else value:
            yield from iter_strings(part)
        for key in value if isinstance(value, dict) else ():
            if key not in FIELD_NAMES:
                yield from iter_strings(key)
    elif isinstance(value, str):
        yield from (
            value,
            repr(value)[1:-1],
            json.dumps(value)[1:-1],
            json.dumps(value, ensure_ascii=False)[1:-1],
        )
    elif isinstance(value, bytes):
        yield from (b64encode(value).decode(), repr(value)[2:-1])
        with suppress(UnicodeDecodeError):
            yield from iter_strings(value.decode())
    elif not isinstance(value, bool | None):
        yield str(value)
        if isinstance(value, date | time | timedelta):
            yield from (repr(value), to_jsonable(value))
        if isinstance(value, datetime):
            yield value.isoformat()


def check_size_limit(data: bytes) -> bytes:
    check_size(len(data))
    return data


def check_size(byte_count: int) -> None:
    if byte_count > MAX_VALUE_BYTES:
        raise LimitExceededError(f"the value takes {byte_count / 2**20:.1f} MB; the limit is 64 MB")


def may_have_long_integer(data: bytes) -> bool:
    """Search `data` for an over-long digit run, scanning it fully only if a sample suggests one."""
    stride = _MAX_DIGITS // 100
    return (
        len(data) >= _MAX_DIGITS
        and b"0" * 100 in data[::stride].translate(_ZERO_DIGITS)
        and b"0" * _MAX_DIGITS in data.translate(_ZERO_DIGITS)
    )


def check_integers(data: bytes) -> None:
    """Raise ValueError if `data` has an integer that is too long to be read."""
    if may_have_long_integer(data):
        decode(data)


def decode(
    data: bytes,
    private: Callable[[Any], Any] = lambda value: value,
    *,
    annotated: bool = False,
    fragments: Mapping[str, Fragment] | None = None,
) -> Any:
    """Decode stored `data`, applying `private` to each sensitive value. The default leaves it unmasked.

    Metadata is dropped unless `annotated` is set or `private` is `SensitiveValue`, which preserves
    everything needed to encode the value again. A placeholder is decoded as one of `fragments`.
    """
    if not _contains_tag(data, b'"$'):
        return from_json(data, cache_strings="keys")
    return _decode(data, private, SENSITIVE_STRINGS.get(), annotated or private is SensitiveValue, fragments)


def has_metadata(data: bytes) -> bool:
    return _contains_tag(data, _METADATA_TAG)


def strip_metadata(data: bytes) -> bytes:
    """Return `data` without metadata, for comparing values regardless of their set fields."""

    def strip(fields: dict[str, Any]) -> Any:
        return fields if fields.pop(METADATA_KEY, None) is None else fields.get(VALUE_KEY, fields)

    return to_json(json.loads(data, object_hook=strip)) if has_metadata(data) else data


def _contains_tag(data: bytes, tag: bytes) -> bool:
    # A search for one byte is much faster than a search for a substring.
    return b"$" in data and tag in data


def _decode(
    data: bytes,
    private: Callable[[Any], Any],
    matcher: StringMatcher | None,
    annotated: bool = False,
    fragments: Mapping[str, Fragment] | None = None,
) -> Any:
    def decode_object(fields: dict[str, Any]) -> Any:
        if METADATA_KEY in fields:
            metadata = fields.pop(METADATA_KEY)
            if VALUE_KEY in fields:
                return AnnotatedValue(fields[VALUE_KEY], metadata) if annotated else fields[VALUE_KEY]
            return AnnotatedDict.create(fields, metadata) if annotated else fields
        if len(fields) == 1:
            [(key, content)] = fields.items()
            if key == SensitiveValue.tag and matcher:
                matcher.add(iter_strings(content))
            if key in (SensitiveValue.tag, RedactedValue.tag):
                return private(content)
            if key in DECODERS:
                return DECODERS[key](content)
            if fragments and key == FRAGMENT_TAG:
                return fragments[content]
        return fields

    return json.loads(data, object_hook=decode_object)


def to_masked_json(data: bytes, *, reveal: bool = False) -> Any:
    """Convert stored `data` to JSON data without tags. Sensitive parts are masked unless `reveal` is set."""
    untagged = data
    for pattern, replacement in _UNTAGGED_FORMS if not _contains_tag(data, _SENSITIVE_TAG) else ():
        if b"$" in untagged:
            untagged = re.sub(pattern, replacement, untagged)
    if not _contains_tag(untagged, b'"$'):  # then no object needs a Python call
        return from_json(untagged, cache_strings="keys")
    value = decode(data) if reveal else decode(data, lambda _: MASK)
    return to_jsonable(value) if _contains_tag(data, b'{"$') else value


def to_jsonable(value: Any) -> Any:
    return from_json(to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=repr))


def _mark_quotes(tagged: Any, matcher: StringMatcher, is_field_name: Callable[[str], bool]) -> Any:
    """Mark each value that repeats a sensitive value. In a longer text, only the match is marked."""
    if isinstance(tagged, str):
        pieces = matcher.split(tagged)
        if len(pieces) == 1:
            return tagged
        parts = [
            {SensitiveValue.tag: piece} if index % 2 else piece for index, piece in enumerate(pieces) if piece
        ]
        return parts[0] if len(parts) == 1 else {"$text": parts}
    if isinstance(tagged, list):
        return [_mark_quotes(item, matcher, is_field_name) for item in tagged]
    if not isinstance(tagged, dict):
        return {SensitiveValue.tag: tagged} if str(tagged) in matcher.known else tagged
    if METADATA_KEY in tagged:  # which is never shown
        fields = {key: item for key, item in tagged.items() if key != METADATA_KEY}
        return add_metadata(
            _mark_quotes(fields.get(VALUE_KEY, fields), matcher, is_field_name), tagged[METADATA_KEY]
        )
    tag = next(iter(tagged), "")
    if tag == "$clock":
        return (
            tagged
            if _mark_quotes(tagged[tag][0], matcher, is_field_name) is tagged[tag][0]
            else {SensitiveValue.tag: tagged}
        )
    if tag == "$text":  # in a fragment that was marked before another value became sensitive
        texts = (piece if type(piece) is str else piece[SensitiveValue.tag] for piece in tagged[tag])
        return _mark_quotes("".join(texts), matcher, is_field_name)
    if format_scalar := _SCALAR_FORMATTERS.get(tag):
        return {SensitiveValue.tag: tagged} if format_scalar(tagged[tag]) in matcher.known else tagged
    if tag[:1] == "$":
        is_container = tag in ("$map", "$tuple", "$set", "$frozenset")
        return {tag: _mark_quotes(tagged[tag], matcher, is_field_name)} if is_container else tagged
    # A field name stays unmasked even if a sensitive value equals it.
    if any(not is_field_name(key) and len(matcher.split(key)) > 1 for key in tagged):
        return {"$map": _mark_quotes([list(pair) for pair in tagged.items()], matcher, is_field_name)}
    return {key: _mark_quotes(item, matcher, is_field_name) for key, item in tagged.items()}
