"""Names a class in a stored value, finds it again, and converts its instances to and from built-in types."""

from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Iterable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import MappingProxyType
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

from handrail.errors import ContractError

_CONVERTIBLE_TYPES = (
    *(str, int, float, bytes, bytearray, Decimal, PurePath, Enum),
    *(list, tuple, set, frozenset, dict, deque, ChainMap, UserDict, UserList, MappingProxyType),
)
_known_classes: WeakValueDictionary[str, type] = WeakValueDictionary()


def register_class(cls: type) -> str:
    """Return the name under which `find_class` finds `cls`."""
    name = _format_name(cls)
    _known_classes[name] = cls
    return name


def find_class(name: str, declared: Iterable[type] = ()) -> type:
    """Find a class that this process has defined. Nothing is imported, so stored data cannot load code.

    Args:
        name: A result of `register_class`.
        declared: The classes in the reader's annotation. They and their subclasses come first.

    Raises:
        ContractError: No class has this name.
    """
    qualname, known = name.partition(":")[2], _known_classes.get(name)
    candidates = _find_subclasses(declared, qualname)
    if known and (known in candidates or not candidates):
        return known
    candidates = candidates or _find_subclasses([object], qualname)
    # A workflow's file has another module name when it is run as a script.
    candidates = [cls for cls in candidates if _format_name(cls) == name][-1:] or candidates
    if len(candidates) != 1:
        raise ContractError(
            f'the stored value has an instance of "{name}", and this process defines no such class. '
            "Define or import the class at the top level of the workflow's module."
        )
    _known_classes[name] = candidates[0]
    return candidates[0]


def is_convertible(cls: type) -> bool:
    """Whether `build_instance` supports `cls`."""
    return issubclass(cls, (*_CONVERTIBLE_TYPES, date, timedelta, UUID))


def get_argument(value: Any) -> Any:
    """The constructor argument that the items of `value` do not determine, if any."""
    if isinstance(value, defaultdict) and isinstance(value.default_factory, type):
        return register_class(value.default_factory)
    return value.maxlen if isinstance(value, deque) else None


def build_instance(cls: Any, content: Any, argument: Any) -> Any:
    """Convert `content`, of a built-in type, to `cls`."""
    if issubclass(cls, Enum):
        return cls(content)
    if issubclass(cls, defaultdict):
        return cls(argument and find_class(argument), content)
    if issubclass(cls, deque):
        return cls(content, argument)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return cls(*content)
    if issubclass(cls, datetime):
        return cls.combine(content.date(), content.timetz())
    if issubclass(cls, date):
        return cls.fromordinal(content.toordinal())
    if issubclass(cls, timedelta):
        return cls(days=content.days, seconds=content.seconds, microseconds=content.microseconds)
    if issubclass(cls, UUID):
        return cls(str(content))
    return cls(dict(content) if isinstance(content, Mapping) else content)


def _format_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _find_subclasses(bases: Iterable[type], qualname: str) -> list[type]:
    classes = list(dict.fromkeys(bases))
    visited = set(map(id, classes))
    for cls in classes:  # which grows during the loop
        direct: list[type] = type.__subclasses__(cls)
        subclasses = [subclass for subclass in direct if id(subclass) not in visited]
        visited.update(map(id, subclasses))
        classes += subclasses
    return [cls for cls in classes if cls.__qualname__ == qualname]
