"""Repairs of text and JSON that have only one reading, so that they cost no further model call."""

import json
import re
from contextlib import suppress
from copy import copy
from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json

BYTE_ORDER_MARK = "\ufeff"
JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
_STRING = re.compile(JSON_STRING, re.DOTALL)
_TRAILING_COMMA = re.compile(r",(?=\s*+[\]}])")
_STRING_OR_TRAILING_COMMA = re.compile(rf"({JSON_STRING}?)|{_TRAILING_COMMA.pattern}", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


def repair_text(text: str) -> str:
    """Return `text` with U+FFFD for each unpaired surrogate, which UTF-8 cannot encode."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def repair_strings(value: Any) -> Any:
    """Return a copy of `value` in which `repair_text` is applied to every string, at any depth."""
    if isinstance(value, str):
        return repair_text(value)
    if isinstance(value, dict):
        return {repair_strings(key): repair_strings(item) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(map(repair_strings, value))
    if isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type)):
        repaired = copy(value)
        for name in type(value).model_fields if isinstance(value, BaseModel) else value.__dataclass_fields__:
            object.__setattr__(repaired, name, repair_strings(getattr(value, name)))
        return repaired
    return value


def parse_json(text: str) -> tuple[Any, str]:
    """Parse JSON despite a byte-order mark, trailing commas, raw control characters or lone surrogates.

    Returns:
        The data, and `text` as valid JSON with its numbers spelled as they were.

    Raises:
        ValueError: `text` is not JSON even after these repairs.
    """
    text = repair_text(text).strip().lstrip(BYTE_ORDER_MARK)
    with suppress(ValueError):
        return from_json(text, allow_inf_nan=False), text
    if _TRAILING_COMMA.search(text):
        text = _STRING_OR_TRAILING_COMMA.sub(r"\1", text)
    with suppress(ValueError, RecursionError):
        json.loads(text, strict=False)  # fails fast, so that only JSON pays for a call per string
        text = _STRING.sub(_repair_string, text)
    return from_json(text, allow_inf_nan=False), text


def _repair_string(match: re.Match[str]) -> str:
    return json.dumps(repair_text(json.loads(match[0], strict=False)), ensure_ascii=False)
