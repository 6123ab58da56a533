"""Tags a large value by columns, where its types prove that reading it back would give it exactly.

The result equals that of the general path. Anything else raises `NotPlainError`.
"""

from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import compress, repeat
from math import isfinite
from operator import attrgetter, itemgetter, setitem
from types import NoneType
from typing import Any
from uuid import UUID

from pydantic_core import TzInfo, from_json, to_json

from handrail.serialization.layouts import Kind, Layout
from handrail.serialization.markers import METADATA_KEY
from handrail.serialization.plain_scalars import NotPlainError, check_scalars
from handrail.serialization.snapshots import (
    Column,
    Groups,
    Maps,
    Records,
    Rows,
    Scalars,
    Sequences,
    consume,
    flatten,
    group_items,
    select,
)
from handrail.serialization.tags import add_tags
from handrail.serialization.unions import AMBIGUOUS_MEMBERS

JSON_TYPES = frozenset({str, int, bool, NoneType})  # whose values are their own stored form
_TEXT_TAGS: dict[type, tuple[str, Callable[[Any], str]]] = {
    date: ("$date", date.isoformat),
    Decimal: ("$decimal", str),
    UUID: ("$uuid", str),
}


def tag_column(layout: Layout, column: Column, values: list[Any]) -> list[Any]:
    """Return the tagged form of `values`, whose snapshot is `column`; or `values`, if it needs no tags."""
    if isinstance(column, Scalars):
        return _tag_scalars(layout, column, values)
    if isinstance(column, Groups):
        return column.interleave([tag_column(layout, each, select(values, at)) for at, each in column.groups])
    if isinstance(column, Records) and layout.kind is Kind.TAGGED_UNION and not layout.is_sensitive:
        if column.cls not in layout.choices:
            raise NotPlainError
        tagged = tag_column(layout.choices[column.cls], column, values)
    else:
        check_containers(layout, column)
        tagged = _tag_containers(layout, column, values)
    run_validators(layout, column)
    return tagged


def check_containers(layout: Layout, column: Column) -> None:
    """Raise NotPlainError unless `layout` keeps the containers of `column`, if it keeps their contents."""
    if layout.is_sensitive or not _is_declared(layout, column):
        raise NotPlainError


def _is_declared(layout: Layout, column: Column) -> bool:
    match column:
        case Records():
            return (
                layout.kind in (Kind.MODEL, Kind.DATACLASS)
                and layout.cls is column.cls
                and not layout.is_constrained
                and column.cls not in AMBIGUOUS_MEMBERS
                and tuple(column.attributes.columns) == layout.field_names
            )
        case Sequences():
            return (
                column.cls in (list, tuple)
                and layout.kind in (Kind.ANY, Kind.TUPLE if column.cls is tuple else Kind.LIST)
                and layout.has_valid_length(min(column.lengths), max(column.lengths))
            )
        case Rows() if layout.kind is Kind.TYPED_DICT:
            names = column.columns.keys()
            in_field_order = [name for name in layout.fields if name in names]
            return layout.required_names <= names and list(names) == in_field_order
        case Rows():
            return _has_declared_keys(layout, Scalars(list(column.columns), {str}), [len(column.columns)])
    return isinstance(column, Maps) and _has_declared_keys(layout, column.keys, column.lengths)


def _has_declared_keys(layout: Layout, keys: Column, lengths: list[int]) -> bool:
    if (
        layout.kind not in (Kind.ANY, Kind.DICT)
        or not layout.has_valid_length(min(lengths), max(lengths))
        or not isinstance(keys, Scalars)
        or not keys.types <= {str}
        or "\n$" in "\n" + "\n".join(keys.values)
    ):
        return False
    check_scalars(layout.key, keys.values, keys.types)
    return True


def _tag_scalars(layout: Layout, column: Scalars, values: list[Any]) -> list[Any]:
    value_type = type(values[0]) if len(column.types) == 1 else None
    if value_type is float and layout.unconstrained_number_type is float and isfinite(sum(values)):
        return values
    if not AMBIGUOUS_MEMBERS.isdisjoint(column.types):
        raise NotPlainError
    check_scalars(layout, values, column.types)
    if column.types <= JSON_TYPES:
        return values
    if value_type in _TEXT_TAGS:
        tag, format_value = _TEXT_TAGS[value_type]
        return [{tag: text} for text in map(format_value, values)]
    if value_type is datetime and _have_only_offsets(values):  # three times as fast as `isoformat`
        return [{"$datetime": text} for text in from_json(to_json(values).replace(b'Z"', b'+00:00"'))]
    tagged: list[Any] = add_tags(values)[0]
    return tagged


def _have_only_offsets(values: list[datetime]) -> bool:
    """Whether ISO 8601, with offsets in whole minutes, omits nothing of `values`."""
    zones = list(map(attrgetter("tzinfo"), values))
    return (
        not any(map(attrgetter("fold"), values))
        and all(zone is None or zone is UTC for zone in zones if type(zone) is not TzInfo)
        and not any(zone.utcoffset(None).seconds % 60 for zone in set(zones) - {None})
    )


def _tag_containers(layout: Layout, column: Column, values: list[Any]) -> list[Any]:
    if isinstance(column, Records):
        return _tag_records(layout, column, values)
    if isinstance(column, Rows):
        is_typed = layout.kind is Kind.TYPED_DICT
        layouts = map(layout.fields.__getitem__, column.columns) if is_typed else repeat(layout.item)
        return _tag_rows(layouts, column, values)
    assert isinstance(column, Sequences | Maps)
    items = flatten(map(dict.values, values) if isinstance(column, Maps) else values)
    if (tagged := tag_column(layout.item, column.items, items)) is not items:
        groups = group_items(tagged, column.lengths)
        values = list(
            map(dict, map(zip, values, groups, strict=True)) if isinstance(column, Maps) else groups
        )
    is_tuple = isinstance(column, Sequences) and column.cls is tuple
    return [{"$tuple": list(members)} for members in values] if is_tuple else values


def _tag_records(layout: Layout, column: Records, values: list[Any]) -> list[Any]:
    names, fields_sets = column.attributes.columns.keys(), column.fields_sets or ()
    distinct = set(fields_sets)
    if not all(fields_set <= names for fields_set in distinct):
        raise NotPlainError
    attributes = [each.__dict__ for each in values]
    tagged = _tag_rows(layout.fields.values(), column.attributes, attributes)
    if metadata := {each: {"unset": sorted(names - each)} for each in distinct if names - each}:
        tagged = list(map(dict.copy, tagged)) if tagged is attributes else tagged
        cells = list(map(metadata.get, fields_sets))
        consume(map(setitem, compress(tagged, cells), repeat(METADATA_KEY), filter(None, cells)))
    return tagged


def _tag_rows(layouts: Iterable[Layout], rows: Rows, values: list[Any]) -> list[Any]:
    tagged = values
    for layout, (key, column) in zip(layouts, rows.columns.items(), strict=False):
        cells = column.values if isinstance(column, Scalars) else list(map(itemgetter(key), values))
        if (tagged_cells := tag_column(layout, column, cells)) is not cells:
            tagged = list(map(dict.copy, values)) if tagged is values else tagged
            consume(map(setitem, tagged, repeat(key), tagged_cells))
    return tagged


def run_validators(layout: Layout, column: Column) -> None:
    """Raise NotPlainError unless the after-validators of `layout` accept a copy of `column` as it is."""
    if not layout.validators:
        return
    # A reader validates before it restores the set fields, so its validators would see another value.
    if any(validator["type"] != "no-info" for validator in layout.validators) or _has_unset_fields(column):
        raise NotPlainError
    values = column.build()
    try:
        for validator in layout.validators:
            values = list(map(validator["function"], values))
    except ValueError, AssertionError:
        raise NotPlainError from None
    if not column.matches(values, []):
        raise NotPlainError


def _has_unset_fields(column: Column) -> bool:
    match column:
        case Records(attributes=rows):
            is_partial = any(len(names) < len(rows.columns) for names in set(column.fields_sets or ()))
            return is_partial or _has_unset_fields(rows)
        case Rows():
            return any(map(_has_unset_fields, column.columns.values()))
        case Sequences() | Maps():
            return _has_unset_fields(column.items)
        case Groups():
            return any(_has_unset_fields(group) for _, group in column.groups)
    return False
