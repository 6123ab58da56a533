"""Finds a value that a model gave under a wrong name, for which validation would substitute a default."""

import re
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any, NamedTuple

type Schema = Mapping[str, Any]  # a pydantic core schema

_MAX_KEYS_CHECKED, _MAX_KEY_LENGTH, _MIN_SIMILARITY = 20, 100, 0.8
_RECORD_TYPES = ("model-fields", "typed-dict", "dataclass-args")
_SEQUENCE_TYPES = ("list", "set", "frozenset", "generator", "deque", "tuple")
_SCHEMA_TYPES_BY_JSON_TYPE: dict[type, tuple[str, ...]] = {
    bool: ("bool",),
    int: ("int", "float", "decimal"),
    float: ("float", "decimal"),
    list: _SEQUENCE_TYPES,
    dict: (*_RECORD_TYPES, "dict"),
}


class _Field(NamedTuple):
    label: str  # the name in the JSON schema
    keys: frozenset[str]  # every name that validation accepts
    schema: Schema
    required: bool


class FieldNameChecker:
    """Compares JSON data with the field names of a core schema, at every depth."""

    def __init__(self, schema: Schema) -> None:
        self._root = schema
        self._definitions = {definition["ref"]: definition for definition in schema.get("definitions", ())}
        self._fields: dict[int, list[_Field]] = {}

    def find_problem(self, data: Any) -> str | None:
        """Return a message that locates the first misnamed field in valid `data`, or None."""
        return next(self._check(self._root, data, ""), None)

    def _check(self, schema: Schema, data: Any, path: str) -> Iterator[str]:
        if not isinstance(data, dict | list):
            return
        expected_types = _SCHEMA_TYPES_BY_JSON_TYPE[type(data)]
        members = [member for member in self._list_members(schema) if member["type"] in expected_types]
        if len(members) > 1:
            members = [max(members, key=lambda member: self._rate_fit(member, data))]
        for member in members:
            if isinstance(data, list):
                items = member.get("items_schema") or {"type": "any"}
                item_schemas = items if isinstance(items, list) else [items]
                for index, item in enumerate(data):
                    yield from self._check(
                        item_schemas[min(index, len(item_schemas) - 1)], item, f"{path}{index}."
                    )
            elif member["type"] != "dict":
                yield from self._check_record(member, data, path)
            elif "values_schema" in member:
                for key, item in data.items():
                    yield from self._check(member["values_schema"], item, f"{path}{key[:_MAX_KEY_LENGTH]}.")

    def _check_record(self, schema: Schema, data: dict[str, Any], path: str) -> Iterator[str]:
        fields = self._list_fields(schema)
        unset = [field for field in fields if field.keys.isdisjoint(data)]
        unknown = [key for key in data if not any(key in field.keys for field in fields)] if unset else []
        for key in unknown[:_MAX_KEYS_CHECKED]:
            if schema.get("extra_behavior") == "allow":
                is_misnamed = any(_normalize_name(key) == _normalize_name(field.label) for field in unset)
            else:
                is_misnamed = len(unknown) == len(data) or any(
                    _is_similar(key, field.label) or self._has_type_of(field, data[key]) for field in unset
                )
            if is_misnamed and not all(field.required for field in unset):
                labels = ", ".join(field.label for field in fields)
                yield f'there is no field "{path}{key[:_MAX_KEY_LENGTH]}". The fields are: {labels}'
        for field in fields:
            for key in field.keys.intersection(data):
                yield from self._check(field.schema, data[key], f"{path}{key}.")

    def _has_type_of(self, field: _Field, value: Any) -> bool:
        """Detects a synonym. Free text is exempt, since models often add a remark that no field asks for."""
        return any(
            member["type"] in _SCHEMA_TYPES_BY_JSON_TYPE.get(type(value), ())
            or (value is not None and value in _list_constants(member))
            for member in self._list_members(field.schema)
        )

    def _rate_fit(self, schema: Schema, data: Any) -> tuple[bool, int]:
        """Ranks a union's members as pydantic does: a valid member with the most fields set wins."""
        if isinstance(data, list):
            items = schema.get("items_schema")
            members = self._list_members(items) if isinstance(items, dict) and data else ()
            return max((self._rate_fit(member, data[0]) for member in members), default=(True, 0))
        if schema["type"] not in _RECORD_TYPES or not isinstance(data, dict):
            return True, 0
        is_valid, set_count = True, 0
        for field in self._list_fields(schema):
            if (key := next(iter(field.keys.intersection(data)), None)) is None:
                is_valid &= not field.required
                continue
            set_count += 1
            constants = [_list_constants(member) for member in self._list_members(field.schema)]
            is_valid &= data[key] is None or any(not known or data[key] in known for known in constants)
        return is_valid, set_count

    def _list_members(self, schema: Schema) -> Iterator[Schema]:
        """Yield what `schema` stands for once references, wrappers and unions are resolved."""
        if schema["type"] == "definition-ref":
            yield from self._list_members(self._definitions[schema["schema_ref"]])
        elif choices := schema.get("choices"):
            for choice in choices.values() if isinstance(choices, dict) else choices:
                yield from self._list_members(choice[0] if isinstance(choice, tuple) else choice)
        elif inner := schema.get("schema") or schema.get("json_schema") or schema.get("lax_schema"):
            yield from self._list_members(inner)
        elif schema["type"] == "chain":
            yield from self._list_members(schema["steps"][0])
        else:
            yield schema

    def _list_fields(self, schema: Schema) -> list[_Field]:
        if id(schema) not in self._fields:
            declared = schema["fields"]
            by_name = declared if isinstance(declared, dict) else {field["name"]: field for field in declared}
            self._fields[id(schema)] = [_build_field(name, field) for name, field in by_name.items()]
        return self._fields[id(schema)]


def _build_field(name: str, field: Schema) -> _Field:
    alias = field.get("validation_alias") or name  # a name, a path, or a list of paths
    paths = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    required = field["schema"]["type"] != "default" and field.get("required", True)
    return _Field(paths[0][0], frozenset({name, *(path[0] for path in paths)}), field["schema"], required)


def _list_constants(schema: Schema) -> list[Any]:
    return [getattr(item, "value", item) for item in schema.get("expected") or schema.get("members") or ()]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name[:_MAX_KEY_LENGTH].casefold())


def _is_similar(key: str, label: str) -> bool:
    """Whether one name is a misspelling, an abbreviation or a part of the other."""
    shorter, longer = sorted(map(_normalize_name, (key, label)), key=len)
    letters = iter(longer)
    is_abbreviation = shorter[:1] == longer[:1] and all(letter in letters for letter in shorter)
    if len(shorter) > 2 and (is_abbreviation or shorter in longer):
        return True
    return SequenceMatcher(None, shorter, longer).ratio() >= _MIN_SIMILARITY
