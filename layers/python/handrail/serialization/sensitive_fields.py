"""Finds a type's Sensitive fields by name, to mask them in validation errors."""

from collections.abc import Iterator
from enum import Enum
from typing import Any

from pydantic_core import CoreSchema, ErrorDetails

from handrail.serialization.codec import iter_strings
from handrail.serialization.differences import get_field_values, is_record
from handrail.serialization.masking import FIELD_NAMES, MASK, StringMatcher
from handrail.serialization.schemas import RECORD_TYPES, is_private, list_fields, walk_schemas

_MAX_UNMASKED_INDEX = 1000  # a larger number in a location may be a key, such as an account number
_QUOTING_ERROR_TYPES = ("value_error", "assertion", "union_tag")  # their messages may quote the input


class SensitiveFields:
    """The names and aliases of the Sensitive fields in `schema`. None stands for the whole value."""

    def __init__(self, schema: CoreSchema) -> None:
        fields = [
            (None, {"schema": schema}),
            *(pair for part in walk_schemas(schema) for pair in list_fields(part)),
        ]
        self._names: set[Any] = {
            spelling
            for name, field in fields
            if any(map(is_private, walk_schemas(field["schema"], until=RECORD_TYPES)))
            for spelling in (name, str(field.get("validation_alias", name)))
        }

    def iter_strings(self, value: Any) -> Iterator[str]:
        """Yield the string forms of the Sensitive parts of `value`."""
        return iter_strings([value] if None in self._names else [*self._iter_parts(value)])

    def iter_enum_names(self, value: Any) -> Iterator[str]:
        """Yield `Class.MEMBER` for each enum in the Sensitive parts of `value`, as a text prints it."""
        pending = [value] if None in self._names else [*self._iter_parts(value)]
        while pending:
            if isinstance(part := pending.pop(), Enum):
                yield f"{type(part).__name__}.{part.name}"
            elif is_record(part):
                pending += get_field_values(part).values()
            elif isinstance(part, dict | list | tuple | set | frozenset):
                pending += part.items() if isinstance(part, dict) else part

    def mask_error(self, error: ErrorDetails) -> ErrorDetails:
        """Return `error` with sensitive data masked in its location and message."""
        return {**error, "loc": self._mask_location(error), "msg": self._mask_message(error)}

    def _iter_parts(self, value: Any) -> Iterator[Any]:
        value = get_field_values(value) if is_record(value) else value
        if isinstance(value, list | tuple | dict):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                yield from [part] if key in self._names else self._iter_parts(part)

    def _mask_location(self, error: ErrorDetails) -> tuple[int | str, ...]:
        """Mask the keys of Sensitive dicts, but not list indexes."""
        location, is_inside = list(error["loc"]), None in self._names
        for index, part in enumerate(location):
            is_name = part in FIELD_NAMES or part == "[key]"
            if is_inside and not is_name and (isinstance(part, str) or abs(part) >= _MAX_UNMASKED_INDEX):
                location[index] = MASK
            is_inside = is_inside or part in self._names
        return tuple(location)

    def _mask_message(self, error: ErrorDetails) -> str:
        if not error["type"].startswith(_QUOTING_ERROR_TYPES):
            return error["msg"]
        value, matcher = error["input"], StringMatcher()
        is_inside = not self._names.isdisjoint([None, *error["loc"]])
        matcher.add(iter_strings(value if is_inside else list(self._iter_parts(value))))
        return matcher.mask(error["msg"])
