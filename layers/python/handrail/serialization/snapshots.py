"""Immutable snapshots of large values, which show whether a value is unchanged and build copies of it.

A snapshot is stored by columns, so each operation is a few tight loops. It holds the value's own
scalars, which are immutable, and compares them by identity: 1 is not True, nor a string its enum.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import reduce
from gc import get_referents
from itertools import accumulate, pairwise, repeat, starmap
from operator import attrgetter, countOf, iadd, is_, setitem
from typing import Any

from pydantic import BaseModel

from handrail.serialization.plain_scalars import MAX_PLAIN_DEPTH, SCALAR_TYPES, NotPlainError

type Containers = list[list[Any]]  # the mutable objects of a value, each once, in lists of one type

MAX_ROW_KEYS = MAX_ROW_SHAPES = 128  # beyond either, the keys of a dict are data rather than field names
_MAX_COLUMN_LENGTH = 32 * 2**20  # no longer one fits the size limit, but a cyclic value would produce it
_GET_EXTRAS = attrgetter("__pydantic_extra__")


class Column(ABC):
    """The snapshot of a list of values."""

    @abstractmethod
    def matches(self, values: list[Any], containers: Containers) -> bool:
        """Return whether `values`, of this column's length, equal it. Collects their mutable objects."""

    @abstractmethod
    def build(self) -> list[Any]:
        """Return new values that equal the column. The caller must not change the list itself."""


@dataclass(slots=True, eq=False)
class Scalars(Column):
    values: list[Any]
    types: set[type]

    def matches(self, values: list[Any], containers: Containers) -> bool:
        return all(map(is_, values, self.values, strict=True))

    def build(self) -> list[Any]:
        return self.values


@dataclass(slots=True, eq=False)
class Sequences(Column):
    """Lists, tuples or sets of one type."""

    cls: type
    lengths: list[int]
    items: Column

    def matches(self, values: list[Any], containers: Containers) -> bool:
        if not _have_type(values, self.cls) or list(map(len, values)) != self.lengths:
            return False
        if self.cls in (list, set):
            containers.append(values)
        elif not isinstance(self.items, Scalars):  # whoever holds a tuple can reach its items
            containers.append([*filter(None, values)])
        return self.items.matches(flatten(values), containers)

    def build(self) -> list[Any]:
        groups = group_items(self.items.build(), self.lengths)
        return list(groups if self.cls is list else map(self.cls, groups))


@dataclass(slots=True, eq=False)
class Rows(Column):
    """Dicts that have the same string keys."""

    count: int
    columns: dict[str, Column]
    are_attributes: bool  # then the order and the type of the keys do not matter

    def matches(self, values: list[Any], containers: Containers) -> bool:
        containers.append(values)
        if not self.are_attributes:
            cells, width = _list_cells(values, list(self.columns)), len(self.columns)
            return cells is not None and all(
                column.matches(cells[index::width], containers)
                for index, column in enumerate(self.columns.values())
            )
        if not _have_keys(values, list(self.columns), are_attributes=True):
            return False
        try:
            for key, column in self.columns.items():
                if type(column) is Scalars:
                    for row, cell in zip(values, column.values, strict=True):  # faster than `all(map(...))`
                        if row[key] is not cell:
                            return False
                elif not column.matches([row[key] for row in values], containers):
                    return False
        except KeyError:
            return False
        return True

    def build(self) -> list[Any]:
        rows = list(map(dict.copy, repeat(dict.fromkeys(self.columns), self.count)))
        for key, column in self.columns.items():
            consume(map(setitem, rows, repeat(key), column.build()))
        return rows


@dataclass(slots=True, eq=False)
class Maps(Column):
    """Dicts with any keys."""

    lengths: list[int]
    keys: Column
    items: Column

    def matches(self, values: list[Any], containers: Containers) -> bool:
        if not _have_type(values, dict) or list(map(len, values)) != self.lengths:
            return False
        containers.append(values)
        return self.keys.matches(flatten(values), containers) and self.items.matches(
            flatten(map(dict.values, values)), containers
        )

    def build(self) -> list[Any]:
        keys, items = (group_items(column.build(), self.lengths) for column in (self.keys, self.items))
        return list(map(dict, map(zip, keys, items, strict=True)))


@dataclass(slots=True, eq=False)
class Records(Column):
    """Instances of one model or dataclass."""

    cls: type
    count: int
    attributes: Rows
    fields_sets: list[frozenset[str]] | None  # None for a dataclass
    extras: Column | None  # None unless the model allows extra fields

    def matches(self, values: list[Any], containers: Containers) -> bool:
        if not _have_type(values, self.cls):
            return False
        containers.append(values)
        if self.fields_sets is not None:
            fields_sets = [model.__pydantic_fields_set__ for model in values]
            if fields_sets != self.fields_sets:
                return False
            containers.append(fields_sets)
        if self.extras and not self.extras.matches(list(map(_GET_EXTRAS, values)), containers):
            return False
        return self.attributes.matches([record.__dict__ for record in values], containers)

    def build(self) -> list[Any]:
        records: list[Any] = list(map(object.__new__, repeat(self.cls, self.count)))
        if self.fields_sets is None:
            consume(map(object.__setattr__, records, repeat("__dict__"), self.attributes.build()))
            return records
        slots: dict[str, Iterable[Any]] = {
            "__dict__": self.attributes.build(),
            "__pydantic_fields_set__": map(set, self.fields_sets),
            "__pydantic_extra__": self.extras.build() if self.extras else repeat(None),
            "__pydantic_private__": repeat(None),
        }
        for name, contents in slots.items():
            consume(map(vars(BaseModel)[name].__set__, records, contents, strict=False))
        return records


@dataclass(slots=True, eq=False)
class Groups(Column):
    """Values of several types or shapes: the indexes and the column of each."""

    groups: list[tuple[list[int], Column]]

    def matches(self, values: list[Any], containers: Containers) -> bool:
        return all(
            column.matches(list(map(values.__getitem__, indexes)), containers)
            for indexes, column in self.groups
        )

    def build(self) -> list[Any]:
        return self.interleave([column.build() for _, column in self.groups])

    def interleave[T](self, results: list[list[T]]) -> list[T]:
        """Merge a list for each group into the order of the values."""
        merged: list[Any] = [None] * sum(map(len, results))
        for (indexes, _), items in zip(self.groups, results, strict=True):
            consume(map(merged.__setitem__, indexes, items, strict=True))
        return merged


def capture(values: list[Any], containers: Containers, depth: int = 0) -> Column:
    """Return the snapshot of `values`, a list that it keeps. Like `matches`, it fills `containers`.

    Raises:
        NotPlainError: A value is of a class whose state a snapshot would not cover.
    """
    types = set(map(type, values))
    if all(map(_is_scalar_type, types)):
        return Scalars(values, types)
    if depth > MAX_PLAIN_DEPTH:
        raise NotPlainError
    if len(types) > 1:
        keys = {value_type: None if _is_scalar_type(value_type) else value_type for value_type in types}
        groups = group_indexes(map(keys.__getitem__, map(type, values)))
        return Groups([(group, capture(select(values, group), containers, depth)) for group in groups])
    [cls] = types
    if cls is dict:
        return _capture_dicts(values, containers, depth + 1)
    if cls not in (list, tuple, set, frozenset):
        return _capture_records(cls, values, containers, depth + 1)
    lengths, nested = _measure_lengths(values), list[list[Any]]()
    items = capture(flatten(values), nested, depth + 1)
    if cls in (list, set):
        containers.append(values)
    elif not isinstance(items, Scalars):
        containers.append([*filter(None, values)])
    containers.extend(nested)
    return Sequences(cls, lengths, items)


def _capture_dicts(values: list[Any], containers: Containers, depth: int) -> Column:
    lengths = _measure_lengths(values)
    if max(lengths) <= MAX_ROW_KEYS:
        if _have_keys(values, list(values[0]), are_attributes=False):
            return _capture_rows(values, containers, depth, are_attributes=False)
        if 1 < len(shapes := group_indexes(map(tuple, values))) <= MAX_ROW_SHAPES:
            return Groups(
                [(rows, _capture_dicts(select(values, rows), containers, depth)) for rows in shapes]
            )
    containers.append(values)
    keys = capture(flatten(values), containers, depth)
    return Maps(lengths, keys, capture(flatten(map(dict.values, values)), containers, depth))


def _capture_rows(rows: list[Any], containers: Containers, depth: int, *, are_attributes: bool) -> Rows:
    containers.append(rows)
    columns = {key: capture([row[key] for row in rows], containers, depth) for key in rows[0]}
    return Rows(len(rows), columns, are_attributes)


def check_record_class(cls: Any) -> None:
    """Raise NotPlainError unless `Records` covers all the state of an instance of `cls`."""
    is_model = issubclass(cls, BaseModel)
    if cls.__new__ is not object.__new__ or any(
        vars(base).get("__slots__") for base in cls.__mro__ if base is not BaseModel
    ):
        raise NotPlainError
    if cls.__private_attributes__ if is_model else not (cls.__dictoffset__ and is_dataclass(cls)):
        raise NotPlainError


def _capture_records(cls: Any, values: list[Any], containers: Containers, depth: int) -> Records:
    check_record_class(cls)
    containers.append(values)
    fields_sets = extras = None
    if issubclass(cls, BaseModel):
        containers.append(set_fields := [model.__pydantic_fields_set__ for model in values])
        if set_fields.count(set_fields[0]) == len(set_fields):
            fields_sets = [frozenset(set_fields[0])] * len(set_fields)
        else:
            distinct: dict[frozenset[str], frozenset[str]] = {}
            fields_sets = [distinct.setdefault(names, names) for names in map(frozenset, set_fields)]
        if cls.model_config.get("extra") == "allow":
            extras = capture(list(map(_GET_EXTRAS, values)), containers, depth)
    attributes = [record.__dict__ for record in values]
    try:
        if _have_keys(attributes, list(attributes[0]), are_attributes=True):
            rows = _capture_rows(attributes, containers, depth, are_attributes=True)
            return Records(cls, len(values), rows, fields_sets, extras)
    except KeyError:
        pass
    raise NotPlainError  # such as a cached property that only some of `values` have computed


def group_items[T](items: list[T], lengths: Sequence[int]) -> Iterator[list[T]]:
    """Cut `items` into consecutive lists of `lengths`."""
    return map(items.__getitem__, starmap(slice, pairwise(accumulate(lengths, initial=0))))


def _is_scalar_type(value_type: type) -> bool:
    return value_type in SCALAR_TYPES or issubclass(value_type, Enum)


def _have_type(values: list[Any], cls: type) -> bool:
    return countOf(map(type, values), cls) == len(values)


def _have_keys(rows: list[Any], keys: list[Any], *, are_attributes: bool) -> bool:
    """For attributes this only counts the keys, and a lookup of one that is missing then raises KeyError."""
    if are_attributes:
        return sum(map(len, rows)) == len(keys) * len(rows)
    return _have_type(rows, dict) and (found := flatten(rows)) == keys * len(rows) and _have_type(found, str)


def _list_cells(rows: list[Any], keys: list[str]) -> list[Any] | None:
    """Return the values of `rows` in order, or None unless each is a dict that has exactly `keys`."""
    if not _have_type(rows, dict) or (found := flatten(rows)) != keys * len(rows):
        return None
    # The collector lists a dict's keys only if one is not exactly a str, so this checks their types too.
    if len(cells := get_referents(*rows)) == len(found):
        return cells
    return flatten(map(dict.values, rows)) if _have_type(found, str) else None


def _measure_lengths(values: list[Any]) -> list[int]:
    if sum(lengths := list(map(len, values))) > _MAX_COLUMN_LENGTH:
        raise NotPlainError
    return lengths


def flatten(groups: Iterable[Iterable[Any]]) -> list[Any]:
    return reduce(iadd, groups, [])


def select(values: list[Any], indexes: list[int]) -> list[Any]:
    return list(map(values.__getitem__, indexes))


def group_indexes(keys: Iterable[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def consume(results: Iterable[object]) -> None:
    deque(results, maxlen=0)
