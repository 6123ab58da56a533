"""Reads stored JSON straight into a snapshot, where its type proves that validation would convert nothing.

This inverts `plain_columns`, so writing the value again would store the same data. Anything else raises
`NotPlainError`.
"""

from collections.abc import Hashable, Iterable
from itertools import repeat
from operator import itemgetter
from typing import Any

from handrail.serialization.layouts import Kind, Layout
from handrail.serialization.markers import METADATA_KEY
from handrail.serialization.plain_columns import JSON_TYPES, check_containers, run_validators
from handrail.serialization.plain_scalars import (
    MAX_PLAIN_DEPTH,
    NotPlainError,
    check_scalars,
    unwrap_enums,
    validate_scalars,
)
from handrail.serialization.snapshots import (
    MAX_ROW_KEYS,
    MAX_ROW_SHAPES,
    Column,
    Groups,
    Maps,
    Records,
    Rows,
    Scalars,
    Sequences,
    check_record_class,
    flatten,
    group_indexes,
    select,
)
from handrail.serialization.tags import DECODERS
from handrail.serialization.unions import AMBIGUOUS_MEMBERS

_CONTAINER_TYPES: dict[type, Hashable] = {dict: dict, list: list}
_SCALAR_TAGS = frozenset(
    {"$bytes", "$date", "$datetime", "$decimal", "$float", "$time", "$timedelta", "$uuid", "$zoned"}
)


def read_column(layout: Layout, tagged: list[Any], depth: int = 0) -> Column:
    """Return the snapshot of the values that `layout` reads from the list `tagged`."""
    types = set(map(type, tagged))
    if types.isdisjoint(_CONTAINER_TYPES):
        return _read_scalars(layout, tagged, types)
    if depth > MAX_PLAIN_DEPTH:
        raise NotPlainError
    if len(types) > 1:
        return _read_groups(
            layout, tagged, group_indexes(map(_CONTAINER_TYPES.get, map(type, tagged))), depth
        )
    if list in types:
        return _read_sequences(layout, list, tagged, depth + 1)
    if layout.kind in (Kind.MODEL, Kind.DATACLASS):
        return _check_column(layout, _read_records(layout, tagged, depth + 1))
    return _read_objects(layout, tagged, depth + 1)


def _check_column(layout: Layout, column: Column) -> Column:
    check_containers(layout, column)
    run_validators(layout, column)
    return column


def _read_groups(layout: Layout, tagged: list[Any], groups: list[list[int]], depth: int) -> Groups:
    return Groups([(indexes, read_column(layout, select(tagged, indexes), depth)) for indexes in groups])


def _read_scalars(layout: Layout, stored: list[Any], types: set[type]) -> Scalars:
    if types <= layout.verbatim_types or not types <= JSON_TYPES:
        check_scalars(layout, stored, types)
        return Scalars(stored, types)
    # An enum or a Literal is read as another object. For these types, equality and type decide.
    values = validate_scalars(layout, stored)
    rewritten = unwrap_enums(values, value_types := set(map(type, values)))
    if (
        list(map(type, rewritten)) != list(map(type, stored))
        or rewritten != stored
        or not AMBIGUOUS_MEMBERS.isdisjoint(value_types)
    ):
        raise NotPlainError
    return Scalars(values, value_types)


def _read_sequences(layout: Layout, cls: type, lists: list[Any], depth: int) -> Column:
    if layout.kind not in (Kind.ANY, Kind.LIST, Kind.TUPLE):
        raise NotPlainError
    items = read_column(layout.item, flatten(lists), depth)
    return _check_column(layout, Sequences(cls, list(map(len, lists)), items))


def _read_objects(layout: Layout, objects: list[Any], depth: int) -> Column:
    """Read JSON objects that are tags or dicts."""
    keys, lengths = list(objects[0]), list(map(len, objects))
    if max(lengths) > MAX_ROW_KEYS or flatten(objects) != keys * len(objects):
        if (
            max(lengths) <= MAX_ROW_KEYS
            and len(shapes := group_indexes(map(tuple, objects))) <= MAX_ROW_SHAPES
        ):
            return _read_groups(layout, objects, shapes, depth)
        if layout.kind not in (Kind.ANY, Kind.DICT):
            raise NotPlainError
        items = read_column(layout.item, flatten(map(dict.values, objects)), depth)
        return _check_column(layout, Maps(lengths, Scalars(flatten(objects), {str}), items))
    if keys == ["$tuple"]:
        return _read_sequences(layout, tuple, list(map(itemgetter("$tuple"), objects)), depth)
    if len(keys) == 1 and (tag := keys[0]) in _SCALAR_TAGS:
        values = list(map(DECODERS[tag], map(itemgetter(tag), objects)))
        return _read_scalars(layout, values, {type(values[0])})
    if layout.kind is Kind.TYPED_DICT and layout.fields.keys() >= set(keys):
        fields = [(key, layout.fields[key]) for key in keys]
    elif layout.kind in (Kind.ANY, Kind.DICT) and not any(key[:1] == "$" for key in keys):
        fields = [(key, layout.item) for key in keys]
    else:
        raise NotPlainError
    return _check_column(layout, Rows(len(objects), _read_fields(fields, objects, depth), False))


def _read_fields(fields: Iterable[tuple[str, Layout]], objects: list[Any], depth: int) -> dict[str, Column]:
    columns = {}
    for name, layout in fields:
        try:
            cells = [each[name] for each in objects]
        except KeyError:
            raise NotPlainError from None
        columns[name] = read_column(layout, cells, depth)
    return columns


def _read_records(layout: Layout, objects: list[Any], depth: int) -> Records:
    check_record_class(layout.cls)
    names, count = frozenset(layout.field_names), len(objects)
    fields_sets = [names] * count if layout.kind is Kind.MODEL else None
    if other_key_count := sum(map(len, objects)) - len(names) * count:
        metadata = list(map(dict.get, objects, repeat(METADATA_KEY)))
        present = list(filter(None, metadata))
        if not fields_sets or flatten(present) != ["unset"] * len(present) or len(present) != other_key_count:
            raise NotPlainError
        unset = [each and tuple(each["unset"]) for each in metadata]
        fields_sets = list(
            map({each: names.difference(each or ()) for each in set(unset)}.__getitem__, unset)
        )
    attributes = Rows(count, _read_fields(layout.fields.items(), objects, depth), True)
    return Records(layout.cls, count, attributes, fields_sets, None)
