"""Stores the class name of each value whose data a union could read as another of its members.

A writer's round trip proves only that its own type reads a value exactly. The reader may have a wider type,
as when a pattern puts the value into `Gathered[Approved | Rejected]`.
"""

from collections import deque
from collections.abc import Iterator, Set
from enum import Enum
from itertools import permutations
from typing import Any

from handrail.serialization.differences import get_field_values, is_record
from handrail.serialization.markers import SensitiveValue
from handrail.serialization.metadata import index_children
from handrail.serialization.schemas import RECORD_TYPES, Schema, index_definitions, list_fields, walk_schemas
from handrail.serialization.tags import add_metadata

# The ambiguous members of every contract in this process. Defining a workflow creates its contracts.
AMBIGUOUS_MEMBERS: set[type] = set()

_FIELD_OWNER_TYPES = frozenset({"model", "dataclass", "typed-dict"})
_OPEN_TYPES = frozenset({"any", "dict"})


def find_ambiguous_members(schema: Any) -> set[type]:
    """Return the record and enum classes whose data also fits another choice of a union in `schema`."""
    parts = list(walk_schemas(schema))
    definitions = index_definitions(parts)
    members = set()
    for union in (part for part in parts if part.get("type") == "union"):
        choices = [list(_expand_choice(choice, definitions, set())) for choice in union["choices"]]
        is_ordered = union.get("mode") == "left_to_right"
        for own_parts, other_parts in permutations(choices, 2):
            for part in own_parts:
                if part["type"] == "enum" or (
                    part["type"] in RECORD_TYPES
                    and (is_ordered or any(_accepts_data(other, part) for other in other_parts))
                ):
                    members.add(part["cls"])
    return members


def add_member_names(value: Any, tagged: Any, members: Set[type]) -> Any:
    """Return `tagged`, the stored form of `value`, with `member` metadata on each instance of `members`."""
    if type(tagged) is dict and SensitiveValue.tag in tagged:
        return {SensitiveValue.tag: add_member_names(value, tagged[SensitiveValue.tag], members)}
    if getattr(value, "__pydantic_root_model__", False):
        tagged = add_member_names(value.root, tagged, members)
    elif not isinstance(value, Enum) and isinstance(tagged, list | dict):
        get_slot = index_children(value, tagged)
        for key, child in _iter_children(value):
            if slot := get_slot(key):
                container, index = slot
                container[index] = add_member_names(child, container[index], members)
    return add_metadata(tagged, {"member": type(value).__name__}) if type(value) in members else tagged


def _iter_children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, list | tuple | deque):
        yield from enumerate(value)
    elif isinstance(value, dict):
        yield from value.items()
    elif is_record(value):
        yield from get_field_values(value).items()


def _expand_choice(choice: Any, definitions: dict[str, Schema], visited: set[str]) -> Iterator[Schema]:
    """Yield the schemas in a union's `choice`, without entering the fields of a record."""
    for part in walk_schemas(choice, until=RECORD_TYPES):
        if part.get("type") != "definition-ref":
            if isinstance(part.get("type"), str):
                yield part
        elif (reference := part["schema_ref"]) not in visited:
            visited.add(reference)
            yield from _expand_choice(definitions[reference], definitions, visited)


def _accepts_data(reader: Schema, record: Schema) -> bool:
    """Return whether `reader` may take every field of `record`. Smart mode prefers a choice that does."""
    if record.get("root_model") or reader["type"] in _OPEN_TYPES:
        return True
    if reader["type"] not in _FIELD_OWNER_TYPES:
        return False
    reader_fields, record_fields = _get_literal_values(reader), _get_literal_values(record)
    allows_extra = reader.get("config", {}).get("extra_fields_behavior") == "allow"
    if not (allows_extra or record_fields.keys() <= reader_fields.keys()):
        return False
    return not any(
        values and reader_fields.get(name) and not any(value in reader_fields[name] for value in values)
        for name, values in record_fields.items()
    )


def _get_literal_values(record: Schema) -> dict[str, list[Any]]:
    """Map each field of `record` to its `Literal` values, or to an empty list if it has another type."""
    fields = next(filter(None, map(list_fields, walk_schemas(record))), [])
    schemas = {name: field["schema"] for name, field in fields}
    return {
        name: (schema["schema"] if schema["type"] == "default" else schema).get("expected", [])
        for name, schema in schemas.items()
    }
