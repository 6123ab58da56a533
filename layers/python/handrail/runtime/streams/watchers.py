"""Wakes the readers in this process when a run's journal or live text grows."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from handrail.stores.base import Store

type Listener = Callable[[], object]

# By store address and run id. A tuple is replaced whole, so a writer needs no lock.
WATCHERS: dict[tuple[str, str], tuple[Listener, ...]] = {}
_lock = threading.Lock()
os.register_at_fork(after_in_child=WATCHERS.clear)


@contextmanager
def watch_writes(store: Store, run_id: str, listener: Listener) -> Iterator[None]:
    """Call `listener`, which must not block, on the thread of each write to the run in this process."""
    key = store.address, run_id
    with _lock:
        WATCHERS[key] = (*WATCHERS.get(key, ()), listener)
    try:
        yield
    finally:
        with _lock:
            if others := tuple(other for other in WATCHERS.get(key, ()) if other is not listener):
                WATCHERS[key] = others
            else:
                WATCHERS.pop(key, None)


def notify_watchers(store: Store, run_id: str) -> None:
    for listener in WATCHERS.get((store.address, run_id), ()):
        listener()
