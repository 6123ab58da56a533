"""Lends decoded copies of a fragment to readers, so that a large value is not parsed again for each.

A copy is lent again only if it still matches its snapshot and nothing outside it refers to any of its mutable
objects. No reader can therefore observe another, and a reader that keeps or changes its copy costs a new one.
"""

import os
import threading
from sys import getrefcount
from typing import Any
from weakref import getweakrefcount

from handrail.serialization.codec import call_without_gc
from handrail.serialization.differences import is_record
from handrail.serialization.snapshots import Column, Containers, Scalars

_MAX_COPIES = 3
# Under the GIL this delays no one, and a branch that waits often finds its sibling's copy dropped by then.
_lending_lock = threading.RLock()


def _replace_lock() -> None:
    global _lending_lock
    _lending_lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_lock)


def _measure_own_references() -> int:
    """Return what `Copy.is_unshared` counts for an object that only its parent and a list refer to."""
    parent: list[list[Any]] = [[]]
    containers = parent.copy()
    return sum(map(getrefcount, containers))


_OWN_REFERENCES = _measure_own_references()


class Copy:
    """A decoded value, and its mutable objects with the outermost first."""

    __slots__ = ("containers", "is_sealed", "value")

    def __init__(self, value: Any, containers: Containers) -> None:
        self.value, self.containers = value, containers
        self.is_sealed = False  # it matched its snapshot, and no one could reach it since

    def is_unshared(self) -> bool:
        """Return whether only the copy itself refers to its objects."""
        # No count is lower while the value is unchanged, so their sum decides. The outermost fails fastest.
        return all(
            sum(map(getrefcount, objects)) == _OWN_REFERENCES * len(objects)
            and not (objects and is_record(objects[0]) and any(map(getweakrefcount, objects)))
            for objects in self.containers
        )

    def detach(self) -> Copy:
        """Move the value to a new Copy that lists no objects yet."""
        copy, self.value, self.containers = Copy(self.value, []), None, []
        return copy

    def seal(self) -> bool:
        """Try to seal the copy. Call this only if no step's code has run since it matched its snapshot."""
        self.is_sealed = is_sealed = self.is_unshared()
        return is_sealed


class CopyPool:
    """The value that one type reads from a fragment.

    Attributes:
        snapshot: The value, as a column of length one.
        is_exact: Whether the type has written that value as the fragment. A reader may drop or convert parts.
        has_classes: Whether the fragment may name classes that the type does not.
    """

    def __init__(self, snapshot: Column, *, is_exact: bool, has_classes: bool = False) -> None:
        self.snapshot, self.is_exact, self.has_classes = snapshot, is_exact, has_classes
        self._copies: dict[int, Copy] = {}  # by `_identify`, least recently used first

    def lend(self) -> Any:
        """Return the value, in objects that no one else can reach. Thread-safe."""
        with _lending_lock:
            return self._reuse_or_build()

    def _reuse_or_build(self) -> Any:
        for key in reversed(list(self._copies)):
            if not (copy := self._copies.pop(key, None)):  # which reserves it
                continue
            if not copy.is_sealed:
                if not copy.is_unshared():
                    self._copies.setdefault(key, copy)
                    continue
                # A new Copy, which a late `seal` cannot reach, lists any objects that replaced equal ones.
                copy = copy.detach()
                if not (self.snapshot.matches([copy.value], copy.containers) and copy.is_unshared()):
                    continue
            value, copy.is_sealed = copy.value, False
            self._keep(copy)
            return value
        [value] = call_without_gc(self.snapshot.build)
        if len(self._copies) < _MAX_COPIES:
            self._keep(Copy(value, [[value]]))
        return value

    def match(self, value: Any) -> Copy | None:
        """Return `value` as one of the pool's copies if it equals the snapshot, and else None."""
        containers: Containers = []
        return self.adopt(value, containers) if self.snapshot.matches([value], containers) else None

    def adopt(self, value: Any, containers: Containers) -> Copy:
        """Add `value`, which equals the snapshot, to be lent once its present owners have dropped it."""
        self._keep(copy := Copy(value, containers))
        return copy

    def _keep(self, copy: Copy) -> None:
        if not isinstance(self.snapshot, Scalars):
            self._copies[_identify(copy.value)] = copy
            for key in list(self._copies)[:-_MAX_COPIES]:
                self._copies.pop(key, None)


def _identify(value: Any) -> int:
    """Return an id that a new list or dict around the same rows shares, so that it replaces the old one."""
    first = next(iter(value.values() if type(value) is dict else value))
    return id(first if isinstance(first, list | dict) or is_record(first) else value)
