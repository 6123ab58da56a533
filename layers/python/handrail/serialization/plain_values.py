"""Tags and copies a value in one pass, where its types prove that reading it back would give it exactly.

Anything else raises `NotPlainError`, and takes the general path in `round_trips`.
"""

from decimal import Decimal
from enum import Enum
from math import isfinite
from typing import Any

from pydantic import BaseModel

from handrail.serialization.layouts import Kind, Layout
from handrail.serialization.markers import METADATA_KEY
from handrail.serialization.plain_columns import tag_column
from handrail.serialization.plain_scalars import MAX_PLAIN_DEPTH, SCALAR_TYPES, NotPlainError, check_scalars
from handrail.serialization.snapshots import capture
from handrail.serialization.tags import add_tags

_MIN_COLUMN_LENGTH = 16  # a list this long is converted faster by columns than item by item
_SET_DICT, _SET_FIELDS_SET, _SET_EXTRA, _SET_PRIVATE = (
    vars(BaseModel)[name].__set__
    for name in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
)


def convert_plain(layout: Layout, value: Any, depth: int = 0) -> tuple[Any, Any]:
    """Return the tagged form of `value`, and a copy that shares nothing mutable with it."""
    value_type, kind = type(value), layout.kind
    if value_type in layout.verbatim_types:
        return value, value
    if value_type is layout.unconstrained_number_type:
        if value_type is float and isfinite(value):
            return value, value
        if value_type is Decimal and value.is_finite():
            return {"$decimal": str(value)}, value
    if value_type in SCALAR_TYPES or isinstance(value, Enum):
        check_scalars(layout, [value], {value_type})
        return add_tags(value)[0], value
    if not layout.is_plain or depth > MAX_PLAIN_DEPTH:
        raise NotPlainError
    if kind is Kind.MODEL and value_type is layout.cls:
        return _convert_model(layout, value, depth + 1)
    if value_type is list and (kind is Kind.LIST or kind is Kind.ANY):
        item = layout.item
        if item.verbatim_types.issuperset(map(type, value)):
            return value, value.copy()
        if len(value) >= _MIN_COLUMN_LENGTH:
            column = capture(items := value.copy(), [], depth + 1)
            return tag_column(item, column, items), column.build().copy()
        pairs = [convert_plain(item, member, depth + 1) for member in value]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if value_type is dict and (kind is Kind.DICT or kind is Kind.ANY):
        return _convert_dict(layout, value, depth + 1)
    if value_type is dict and kind is Kind.TYPED_DICT:
        return _convert_typed_dict(layout, value, depth + 1)
    raise NotPlainError


def _convert_model(layout: Layout, model: BaseModel, depth: int) -> tuple[Any, Any]:
    attributes, fields_set, fields = model.__dict__, model.__pydantic_fields_set__, layout.fields
    if (
        tuple(attributes) != layout.field_names
        or model.__pydantic_extra__
        or not fields_set <= attributes.keys()
    ):
        raise NotPlainError
    tagged, copied = attributes.copy(), attributes.copy()
    for name, item in attributes.items():
        if type(item) not in fields[name].verbatim_types:
            tagged[name], copied[name] = convert_plain(fields[name], item, depth)
    if len(fields_set) < len(attributes):
        tagged[METADATA_KEY] = {"unset": sorted(attributes.keys() - fields_set)}
    copy = object.__new__(layout.cls)
    _SET_DICT(copy, copied)
    _SET_FIELDS_SET(copy, set(fields_set))
    _SET_EXTRA(copy, None)
    _SET_PRIVATE(copy, None)
    return tagged, copy


def _convert_typed_dict(layout: Layout, value: dict[Any, Any], depth: int) -> tuple[Any, Any]:
    fields = layout.fields
    # Validation would drop an unknown key, and put the others in the order of the fields.
    if tuple(value) != layout.field_names and (
        list(value) != [name for name in fields if name in value] or not layout.required_names <= value.keys()
    ):
        raise NotPlainError
    tagged, copied = value.copy(), value.copy()
    for name, item in value.items():
        if type(item) not in fields[name].verbatim_types:
            tagged[name], copied[name] = convert_plain(fields[name], item, depth)
    return tagged, copied


def _convert_dict(layout: Layout, value: dict[Any, Any], depth: int) -> tuple[Any, Any]:
    if str not in layout.key.verbatim_types:
        raise NotPlainError
    tagged, copied, item_layout = value.copy(), value.copy(), layout.item
    for key, item in value.items():
        if type(key) is not str or key[:1] == "$":
            raise NotPlainError
        if type(item) not in item_layout.verbatim_types:
            tagged[key], copied[key] = convert_plain(item_layout, item, depth)
    return tagged, copied
