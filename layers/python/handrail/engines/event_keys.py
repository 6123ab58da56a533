"""Binds an event's idempotency key to its name and payload, so that reuse for another event is detected."""

import hmac
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from handrail.errors import HandrailError
from handrail.runtime.lane import Lane
from handrail.runtime.plan import Signal
from handrail.serialization import codec

_UNBOUND = b"unbound"


class KeyBinding:
    """The stored fingerprint of the event that first used a key. Format 1 stored none."""

    def __init__(self, root: Lane, signal: Signal) -> None:
        self._store, self._namespace = root.store, f"keys/{root.run_id}"
        self._document_key = f"{signal.data['key']}/fingerprint"
        self._fingerprint = _compute_fingerprint(root, signal) if signal.data["key"] else None
        self._is_owner = False

    def is_compatible(self) -> bool:
        """Return whether the key is unbound, or bound to this event."""
        document = self._fingerprint and self._store.get_document(self._namespace, self._document_key)
        return not document or document.data in (_UNBOUND, self._fingerprint)

    def try_bind(self) -> bool:
        """Bind the key to this event atomically. Return False if it is bound to another event."""

        def bind(current: bytes | None) -> bytes | None:
            self._is_owner = current in (None, _UNBOUND)
            return self._fingerprint if self._is_owner else current

        if not self._fingerprint:
            return True
        return self._store.update_document(self._namespace, self._document_key, bind) == self._fingerprint

    def unbind(self) -> None:
        """Free the key if `try_bind` bound it, because a refused event does not consume its key."""
        if self._is_owner:
            self._store.update_document(self._namespace, self._document_key, lambda _: _UNBOUND)


def _compute_fingerprint(root: Lane, signal: Signal) -> bytes | None:
    """Digest the payload as sent, since validation may add defaults that differ each time, such as a time.

    The digest is keyed by the run's salt, so that after erasure it cannot confirm a guess at the payload.
    """
    if not (salt := root.first.salt):
        return None
    try:
        payload = codec.decode(codec.encode(signal.data["payload"]))
    except HandrailError:  # delivery refuses such a payload, and records the refusal
        return None
    return hmac.digest(salt, _format_canonical([signal.name, payload]).encode(), sha256)


def _format_canonical(value: Any) -> str:
    """Return text that does not depend on the order of a mapping's keys or of a set's members."""
    match value:
        case Mapping():
            return "{" + ",".join(sorted(map(_format_canonical, value.items()))) + "}"
        case set() | frozenset():
            return "[" + ",".join(sorted(map(_format_canonical, value))) + "]"
        case list() | tuple():
            return "[" + ",".join(map(_format_canonical, value)) + "]"
        case str() | int() | None:
            return ascii(value)
    return ascii(codec.to_jsonable(value))
