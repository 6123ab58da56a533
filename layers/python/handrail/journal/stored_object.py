"""The base of the typed records that the journal stores as JSON objects."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, dataclass_transform

_REQUIRED = object()


class _StoredField:
    """A descriptor that reads one key of the stored JSON object."""

    __slots__ = ("decode", "default", "key")

    def __init__(self, key: str, default: object, decode: Callable[[Any], object] | None) -> None:
        self.key, self.default, self.decode = key, default, decode

    def __get__(self, instance: StoredObject | None, owner: type) -> Any:
        if instance is None:
            return self
        value = instance.stored.get(self.key)
        if value is not None:
            return self.decode(value) if self.decode else value
        if self.default is _REQUIRED:
            raise KeyError(self.key)
        return self.default


def stored_as(key: str, *, default: Any = _REQUIRED, decode: Callable[[Any], object] | None = None) -> Any:
    """Declare a field that is stored under `key`. It reads as `default` if the key is absent or null."""
    return _StoredField(key, default, decode)


@dataclass_transform(kw_only_default=True, field_specifiers=(stored_as,))
class StoredObject:
    """A typed, read-only view of the JSON object `stored`.

    The object is kept as it was parsed, so key order and the keys of a newer release survive a rewrite,
    and a field costs nothing until it is read. The constructor stores keys in the order of its arguments.
    """

    __slots__ = ("stored",)
    stored: dict[str, Any]
    _keys: ClassVar[dict[str, str]]

    def __init_subclass__(cls) -> None:
        cls._keys = {name: each.key for name, each in vars(cls).items() if isinstance(each, _StoredField)}

    def __init__(self, **values: Any) -> None:
        self.stored = {
            self._keys[name]: value.stored if isinstance(value, StoredObject) else value
            for name, value in values.items()
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Wrap `stored` without copying it."""
        instance = object.__new__(cls)
        instance.stored = stored  # type: ignore[assignment]
        return instance

    def merge(self, other: Self) -> Self:
        """Return a copy that also has the keys of `other`, whose values take precedence."""
        return self.from_stored(self.stored | other.stored)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` set. An existing key keeps its position."""
        return self.merge(type(self)(**changes))

    def drop_empty_fields(self) -> Self:
        """Return a copy without the keys whose values are falsy."""
        return self.from_stored({key: value for key, value in self.stored.items() if value})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.stored == other.stored

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"{type(self).__name__}.from_stored({self.stored!r})"
