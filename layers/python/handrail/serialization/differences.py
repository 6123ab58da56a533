"""Compares a value with the copy that was read back from its stored form: in value, type and set fields."""

import copyreg
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from datetime import datetime, time
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import chain, compress, count
from operator import attrgetter, is_, itemgetter, methodcaller, ne
from typing import Any

from pydantic import BaseModel

from handrail.serialization.tags import MIN_COLUMN_LENGTH

_SCALAR_TYPES = frozenset({str, int, bool, float, bytes, Decimal, datetime, time, complex})
_GET_DICT = attrgetter("__dict__")
_GET_FIELDS_SET = attrgetter("__pydantic_fields_set__")
_GET_EXTRAS = attrgetter("__pydantic_extra__")


class Difference:
    """How `restored` differs from `original`: as a whole if `mismatch` is set, and else in its parts."""

    __slots__ = ("attributes", "children", "mismatch", "original", "restored")

    def __init__(
        self,
        original: Any,
        restored: Any,
        children: Mapping[Any, Difference] | None = None,
        attributes: Collection[str] = (),
        *,
        mismatch: bool = False,
    ) -> None:
        self.original, self.restored, self.mismatch = original, restored, mismatch
        self.children, self.attributes = children, attributes

    def has_mismatch(self) -> bool:
        """Whether anything differs other than set fields."""
        children = self.children.values() if self.children else ()
        return self.mismatch or bool(self.attributes) or any(child.has_mismatch() for child in children)


class FieldsSetDifferences(Mapping[int, Difference]):
    """The `indexes` at which two sequences of models differ, which they do only in their set fields."""

    def __init__(self, original: Sequence[Any], restored: Sequence[Any], indexes: list[int]) -> None:
        self.original, self.restored, self.indexes = original, restored, indexes

    def __getitem__(self, index: int) -> Difference:
        return Difference(self.original[index], self.restored[index])

    def __iter__(self) -> Iterator[int]:
        return iter(self.indexes)

    def __len__(self) -> int:
        return len(self.indexes)


def is_record(value: Any) -> bool:
    """Whether `value` is an instance of a model or of a dataclass."""
    return _get_field_names(type(value)) is not None


def get_field_values(record: Any) -> dict[str, Any]:
    """The fields of a model or dataclass instance, extra fields included."""
    names = _get_field_names(type(record)) or ()
    if not isinstance(record, BaseModel):
        return {name: getattr(record, name) for name in names if hasattr(record, name)}
    attributes = record.__dict__
    return {name: attributes[name] for name in names if name in attributes} | (
        record.__pydantic_extra__ or {}
    )


def get_attributes(record: Any) -> dict[str, Any]:
    """A model's private attributes, or the instance attributes of a dataclass that are not fields."""
    if isinstance(record, BaseModel):
        return record.__pydantic_private__ or {}
    value_type = type(record)
    names = _get_field_names(value_type) or ()
    return {
        name: value
        for name, value in getattr(record, "__dict__", {}).items()
        if name not in names
        and name[:2] != "__"
        and not isinstance(getattr(value_type, name, None), cached_property)
    }


def find_difference(original: Any, restored: Any) -> Difference | None:
    """Return None if `restored` equals `original` in value, type, set fields and private attributes."""
    return None if original is restored else _Comparison().compare(original, restored)


def _list_field_names(value_type: type) -> tuple[str, ...] | None:
    if issubclass(value_type, BaseModel):
        return tuple(value_type.model_fields)
    return tuple(field.name for field in fields(value_type)) if is_dataclass(value_type) else None


_get_field_names: Callable[[type], tuple[str, ...] | None] = lru_cache(maxsize=4096)(_list_field_names)


def _get_generic_origin(value_type: type) -> type:
    """Pydantic's equality does not tell `Page` from `Page[int]` either."""
    return getattr(value_type, "__pydantic_generic_metadata__", {}).get("origin") or value_type


class _Comparison:
    __slots__ = ("_visited",)

    def __init__(self) -> None:
        self._visited: set[tuple[int, int]] = set()  # attributes may refer back to a parent

    def compare(self, original: Any, restored: Any) -> Difference | None:
        value_type = type(original)
        if value_type is not type(restored) and _get_generic_origin(value_type) is not _get_generic_origin(
            type(restored)
        ):
            # A generator can be read only once, so it is stored as a list.
            return None if isinstance(original, Iterator) else Difference(original, restored, mismatch=True)
        if value_type in _SCALAR_TYPES:
            equal = _is_equal(original, restored) or str(original) == str(restored)
        elif (names := _get_field_names(value_type)) is not None:
            return self._compare_records(original, restored, len(names))
        elif isinstance(original, list | tuple | deque):
            same_bound = not isinstance(original, deque) or original.maxlen == restored.maxlen
            equal = same_bound and len(original) == len(restored)
            if equal and (children := self._compare_columns(original, restored)):
                return Difference(original, restored, children)
        elif isinstance(original, dict):
            equal = self._has_same_keys(original, restored)
            if equal and (children := self._compare_values(original, restored)):
                return Difference(original, restored, children)
        elif isinstance(original, set | frozenset):
            equal = self._has_same_members(original, restored)
        else:
            equal = _is_equal(original, restored) or self._has_same_state(original, restored)
        return None if equal else Difference(original, restored, mismatch=True)

    def _compare_records(self, original: Any, restored: Any, field_count: int) -> Difference | None:
        attributes: Collection[str] = ()
        if hasattr(original, "__pydantic_fields_set__"):
            before, after = original.__dict__, restored.__dict__
            if len(before) != field_count or original.__pydantic_extra__ or restored.__pydantic_extra__:
                before, after = get_field_values(original), get_field_values(restored)
            same_set = original.__pydantic_fields_set__ == restored.__pydantic_fields_set__
            if original.__pydantic_private__:
                attributes = self._compare_attributes(original, restored)
        else:
            before, after, same_set = (
                getattr(original, "__dict__", {}),
                getattr(restored, "__dict__", {}),
                True,
            )
            if tuple(before) != _get_field_names(type(original)):
                before, after = get_field_values(original), get_field_values(restored)
                attributes = self._compare_attributes(original, restored)
        children = self._compare_values(before, after)
        if children or attributes or not same_set:
            return Difference(original, restored, children, attributes)
        return None

    def _compare_columns(self, original: Sequence[Any], restored: Sequence[Any]) -> Mapping[Any, Difference]:
        """Compare two sequences of equal length; by columns if their items are rows of one type."""
        if all(map(is_, original, restored, strict=True)):
            return {}
        kinds = {*map(type, original), *map(type, restored)} if len(original) >= MIN_COLUMN_LENGTH else set()
        children = self._compare_rows(kinds.pop(), original, restored) if len(kinds) == 1 else None
        return self._compare_items(count(), original, restored) if children is None else children

    def _compare_rows(
        self, value_type: type, original: Sequence[Any], restored: Sequence[Any]
    ) -> Mapping[Any, Difference] | None:
        """Compare items that are all of `value_type`. Returns None if each must be compared by itself."""
        if value_type in _SCALAR_TYPES:
            return {} if _is_equal(original, restored) else None
        if value_type is dict:
            has_text_keys = set(map(type, chain.from_iterable(original))) <= {str}
            return {} if has_text_keys and self._has_same_rows(original, restored) else None
        if issubclass(value_type, BaseModel):
            if value_type.__private_attributes__ or any(map(_GET_EXTRAS, original)):
                return None
        elif not (is_dataclass(value_type) and value_type.__dictoffset__):
            return None
        if not self._has_same_rows([*map(_GET_DICT, original)], [*map(_GET_DICT, restored)]):
            return None
        if not issubclass(value_type, BaseModel):
            return {}
        unequal = map(ne, map(_GET_FIELDS_SET, original), map(_GET_FIELDS_SET, restored), strict=True)
        indexes = list(compress(count(), unequal))
        return FieldsSetDifferences(original, restored, indexes) if indexes else {}

    def _has_same_rows(self, original: Sequence[dict[Any, Any]], restored: Sequence[dict[Any, Any]]) -> bool:
        """False may also mean that the rows do not all have the same keys."""
        if len({*map(len, original), *map(len, restored)}) > 1:
            return False
        try:
            return not any(
                self._compare_columns([*map(get_cell, original)], [*map(get_cell, restored)])
                for get_cell in map(itemgetter, original[0])
            )
        except KeyError:
            return False

    def _compare_values(self, original: dict[Any, Any], restored: dict[Any, Any]) -> dict[Any, Difference]:
        return self._compare_items(original, original.values(), map(restored.get, original))

    def _compare_items(
        self, keys: Iterable[Any], original: Iterable[Any], restored: Iterable[Any]
    ) -> dict[Any, Difference]:
        children = {}
        # Pydantic passes scalars through without a copy, so most compare equal by identity.
        for key, before, after in zip(keys, original, restored):  # noqa: B905
            if before is not after and (difference := self.compare(before, after)):
                children[key] = difference
        return children

    def _compare_attributes(self, original: Any, restored: Any) -> list[str]:
        names, restored_attributes = [], get_attributes(restored)
        for name, before in get_attributes(original).items():
            after = restored_attributes.get(name, self)
            pair = id(before), id(after)
            if pair not in self._visited:
                self._visited.add(pair)
                if (difference := self.compare(before, after)) and difference.has_mismatch():
                    self._visited.discard(pair)
                    names.append(name)
        return names

    def _has_same_keys(self, original: dict[Any, Any], restored: dict[Any, Any]) -> bool:
        if isinstance(original, defaultdict) and original.default_factory is not restored.default_factory:  # type: ignore[attr-defined]
            return False
        return self._has_same_members(original.keys(), restored.keys())

    def _has_same_members(self, original: Collection[Any], restored: Collection[Any]) -> bool:
        if len(original) != len(restored):
            return False
        if all(map(is_, original, restored, strict=True)):
            return True
        if original == restored:
            counterparts: Iterable[Any] = map({member: member for member in restored}.get, original)
        else:  # NaN equals nothing
            original, counterparts = sorted(original, key=repr), sorted(restored, key=repr)
        return not self._compare_items(range(len(original)), original, counterparts)

    def _has_same_state(self, original: Any, restored: Any) -> bool:
        """For a class without a usable `==`, such as an array. One without readable state counts as equal."""
        reduce = copyreg.dispatch_table.get(type(original), methodcaller("__reduce_ex__", 4))
        try:
            states = [reduce(original), reduce(restored)]
        except TypeError:
            return not callable(original)
        pair = id(original), id(restored)
        if pair in self._visited:
            return True
        self._visited.add(pair)
        difference = self.compare(*states)
        self._visited.discard(pair)
        return difference is None


def _is_equal(original: Any, restored: Any) -> bool:
    try:
        return bool(original == restored)
    except ValueError, ArithmeticError:  # arrays compare item by item, and a signalling NaN raises
        return False
