"""The kinds of value that rules compare, and the key by which each value is compared."""

import re
import unicodedata
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any
from uuid import UUID

NUMBER, TEXT, BOOLEAN, DATE = "a number", "text", "true or false", "a date"
LOCAL_TIME, ZONED_TIME = "a date and time without a zone", "a date and time with a zone"
SEARCHED = "text or a list"  # a field that only `contains` tests
LIST = "a list"
ANYTHING = "anything"  # a field that only `exists` tests
TEMPORAL_KINDS = (DATE, LOCAL_TIME, ZONED_TIME)
ORDERED = (NUMBER, *TEMPORAL_KINDS)

_EXACT_INTEGERS = 2**53  # below this, every integer is a float
_ISO_DATETIME = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d\S*)?")


class WrongKindError(Exception):
    """A value is not of the kind that its field is compared as."""


def get_kind(operand: Any) -> str:
    if isinstance(operand, str):
        return TEXT
    if isinstance(operand, bool):
        return BOOLEAN
    if isinstance(operand, datetime):
        return ZONED_TIME if operand.tzinfo else LOCAL_TIME
    return DATE if isinstance(operand, date) else NUMBER


def describe_value(value: Any) -> str:
    """Describe a value's kind without quoting the value, which may be private."""
    if isinstance(value, float | Decimal) and not Decimal(value).is_finite():
        return "not a finite number"
    if isinstance(value, str | int | float | Decimal | date):
        return get_kind(value)
    return "a mapping" if isinstance(value, dict) else f"a {type(value).__name__}"


def parse_iso_datetime(text: str) -> date | None:
    if not _ISO_DATETIME.fullmatch(text):
        return None
    try:
        return date.fromisoformat(text) if len(text) == 10 else datetime.fromisoformat(text)
    except ValueError:
        return None


def format_number(number: int | Decimal) -> str:
    number = number or 0  # not -0
    text = str(number) if isinstance(number, int) else format(number, "f")
    return text.rstrip("0").rstrip(".") if "." in text else text


def to_key(operand: Any) -> Any:
    return to_number_key(operand) if isinstance(operand, Decimal) else operand


def to_number_key(value: Any) -> Any:
    """Order numbers as written, so that the float 0.1 equals Decimal("0.1"), at the speed of floats."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return _convert_enum_value(value, to_number_key)
    if isinstance(value, Enum):
        return to_number_key(value.value)
    exact = Decimal(str(value)) if isinstance(value, float) else Decimal(value)
    if not exact.is_finite() or abs(exact.adjusted()) > 307:
        raise WrongKindError
    if exact == (whole := int(exact)):
        return whole
    if abs(whole) >= _EXACT_INTEGERS:
        return Fraction(exact)
    nearest = float(exact)
    shortest = Decimal(repr(nearest))
    if exact == shortest:
        return nearest
    # More digits than a float has: stay beside the nearest float, on the side where the digits are.
    return Fraction(nearest) + (Fraction(exact) - Fraction(shortest)) / 16


def to_text_key(value: Any) -> Any:
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, Enum) or not isinstance(value, str):
        return _convert_enum_value(value, to_text_key)
    return unicodedata.normalize("NFC", value)


def _to_boolean_key(value: Any) -> Any:
    return value if isinstance(value, bool) else _convert_enum_value(value, _to_boolean_key)


def _make_temporal_converter(kind: str) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        value = parse_iso_datetime(value) if isinstance(value, str) else value
        if kind == DATE and isinstance(value, datetime):
            return value.date()
        if not isinstance(value, date) or get_kind(value) != kind:
            raise WrongKindError
        return value

    return convert


def _to_list_key(value: Any) -> Any:
    if not isinstance(value, list | tuple | set | frozenset):
        raise WrongKindError
    items = (item for item in value if item is not None)
    return frozenset(map(_to_item_key, items))


def _to_item_key(item: Any) -> Any:
    item = item.value if isinstance(item, Enum) else item
    return to_text_key(item) if isinstance(item, str | UUID) else to_number_key(item)


def _to_searched_key(value: Any) -> Any:
    return _to_list_key(value) if isinstance(value, list | tuple | set | frozenset) else to_text_key(value)


def _convert_enum_value(value: Any, convert: Callable[[Any], Any]) -> Any:
    if not isinstance(value, Enum):
        raise WrongKindError
    return convert(value.value)


KEYS: dict[str, Callable[[Any], Any]] = {
    NUMBER: to_number_key,
    TEXT: to_text_key,
    BOOLEAN: _to_boolean_key,
    SEARCHED: _to_searched_key,
    LIST: _to_list_key,
    ANYTHING: lambda value: True,
    **{kind: _make_temporal_converter(kind) for kind in TEMPORAL_KINDS},
}
