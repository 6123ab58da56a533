"""Caches of runs' data in this process. Each is bounded, and erasure and pruning reach them all."""

import math
from collections.abc import Callable, Container, Hashable
from operator import itemgetter
from typing import Any
from weakref import ref

type RunKey = tuple[str, str, *tuple[Hashable, ...]]  # starts with the store's address and the run's id

_caches: set[ref[RunCache[Any]]] = set()


class RunCache[Value]:
    """Evicts the least recently used values. Whoever pops a value has exclusive use of it.

    It is thread-safe without a lock, which a forked child could inherit while it is held.

    Args:
        max_count: The maximum number of values.
        max_bytes: The maximum total of their sizes. The latest value is kept even if it exceeds this.
        on_evict: Called with each value that is removed other than by `pop`.
    """

    def __init__(
        self, max_count: int, max_bytes: float = math.inf, on_evict: Callable[[Value], object] | None = None
    ) -> None:
        self.max_count, self.max_bytes, self._on_evict = max_count, max_bytes, on_evict
        self._entries: dict[RunKey, tuple[Value, int]] = {}  # with their sizes, oldest first
        _caches.add(ref(self, _caches.discard))

    def pop(self, key: RunKey) -> Value | None:
        entry = self._entries.pop(key, None)
        return entry[0] if entry else None

    def put(self, key: RunKey, value: Value, byte_count: int = 0) -> None:
        entries = self._entries
        entries[key] = value, byte_count
        total_bytes = sum(map(itemgetter(1), list(entries.values()))) if byte_count else 0
        if self._is_over_limit(total_bytes):
            for oldest_key in list(entries):
                total_bytes -= self._evict(oldest_key)
                if not self._is_over_limit(total_bytes):
                    break

    def clear(self) -> None:
        for key in list(self._entries):
            self._evict(key)

    def evict_runs(self, store_address: str, run_ids: Container[str]) -> None:
        for key in list(self._entries):
            if key[0] == store_address and key[1] in run_ids:
                self._evict(key)

    def _is_over_limit(self, total_bytes: int) -> bool:
        count = len(self._entries)
        return count > self.max_count or (count > 1 and total_bytes > self.max_bytes)

    def _evict(self, key: RunKey) -> int:
        """Remove the value of `key` and return its size, or 0 if another thread has taken it."""
        if not (entry := self._entries.pop(key, None)):
            return 0
        if self._on_evict:
            self._on_evict(entry[0])
        return entry[1]


def evict_runs(store_address: str, run_ids: Container[str]) -> None:
    """Remove the values of the runs `run_ids` from every RunCache."""
    for reference in list(_caches):
        if cache := reference():
            cache.evict_runs(store_address, run_ids)
