"""A model whose fields can be decoded at their first use, for a part of a value that few steps read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel


@dataclass(frozen=True, slots=True)
class UnreadField:
    """Stands for a field's value in the attributes of a `LazyModel`, which never returns it."""

    read: Callable[[], Any]


class LazyModel(BaseModel):
    """A generic subclass that has no validators or config may list fields in `__lazy_fields__`."""

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattribute__(self, name: str) -> Any:
            value = object.__getattribute__(self, name)
            if type(value) is UnreadField:
                value = object.__getattribute__(self, "__dict__")[name] = value.read()
            elif name == "__dict__":  # through which pydantic copies, compares and serializes a model
                value.update({key: each.read() for key, each in value.items() if type(each) is UnreadField})
            return value


def get_lazy_fields(annotation: Any) -> tuple[str, ...]:
    """Return the lazy fields of `annotation`. A user's subclass has none, since it may add validators."""
    if not (isinstance(annotation, type) and issubclass(annotation, LazyModel)):
        return ()
    origin = annotation.__pydantic_generic_metadata__["origin"]
    return tuple(vars(origin).get("__lazy_fields__", ())) if origin else ()
