"""Keeps one object for each fragment of a run, so that all its lanes share the copies decoded from it."""

import os
import threading
from collections import OrderedDict
from weakref import WeakValueDictionary

from handrail.journal.records import Record
from handrail.serialization.fragments import Fragment, list_digests
from handrail.serialization.payloads import Payload
from handrail.stores.base import Store

_MAX_RETAINED_BYTES = 16 * 2**20  # of JSON; the decoded rows take several times as much

type _Key = tuple[str, str, str]  # the store's address, the run's id and the digest


class _FragmentCache:
    """Finds each fragment that is in use, and retains the latest ones for lanes that are suspended."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._in_use = WeakValueDictionary[_Key, Fragment]()
        self._retained = OrderedDict[_Key, Fragment]()
        self._last_ended: tuple[str, str] | None = None

    def find(self, key: _Key) -> Fragment | None:
        return self._in_use.get(key)

    def intern(self, key: _Key, fragment: Fragment) -> Fragment:
        """Return the object for `key`, which takes over the copies of `fragment`."""
        with self._lock:
            shared = self._in_use.setdefault(key, fragment)
            if shared is not fragment:
                shared.pools.update(fragment.pools)
                shared.marked_strings |= fragment.marked_strings
            retained = self._retained
            if key in retained:
                retained.move_to_end(key)
                return shared
            retained[key] = shared
            size = sum(len(each.data) for each in retained.values())
            while size > _MAX_RETAINED_BYTES and len(retained) > 1:
                size -= len(retained.popitem(last=False)[1].data)
        return shared

    def end_run(self, address: str, run_id: str) -> None:
        """Release the run that ended before this one. This one's output is usually read next."""
        if self._retained:
            with self._lock:
                for key in [key for key in self._retained if key[:2] == self._last_ended]:
                    del self._retained[key]
                self._last_ended = address, run_id


_cache = _FragmentCache()
os.register_at_fork(after_in_child=_cache.clear)


def share_fragments(store: Store, run_id: str, payload: Payload) -> Payload:
    """Return `payload` split into fragments, each of which is the run's one object for its data."""
    payload = payload.split()
    if payload.fragments:
        payload.fragments = {
            digest: _cache.intern((store.address, run_id, digest), fragment)
            for digest, fragment in payload.fragments.items()
        }
    return payload


def load_fragments(store: Store, record: Record, stored: bytes) -> dict[str, Fragment] | None:
    """Return the fragments that `stored`, the payload of `record`, refers to; None if one is lost."""
    if not (digests := list_digests(stored)):
        return {}
    keys = {digest: (store.address, record.run_id, digest) for digest in digests}
    fragments = {digest: fragment for digest, key in keys.items() if (fragment := _cache.find(key))}
    fetched = store.get_fragments(record, [digest for digest in keys if digest not in fragments])
    fragments |= {digest: Fragment(data) for digest, data in fetched.items()}
    if len(fragments) < len(keys) or any(digest != each.digest for digest, each in fragments.items()):
        return None
    return {digest: _cache.intern(keys[digest], fragment) for digest, fragment in fragments.items()}


def release_fragments(store: Store, run_id: str) -> None:
    """Retain the fragments of a run that has ended only until the next one ends."""
    _cache.end_run(store.address, run_id)


def clear_fragments() -> None:
    """Drop this process's cached fragments."""
    _cache.clear()
