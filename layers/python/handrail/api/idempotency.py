"""The `Idempotency-Key` header: a request that is retried creates nothing a second time."""

import hmac
from collections.abc import Callable
from hashlib import sha256

from pydantic_core import from_json, to_json

from handrail.api.calls import Call
from handrail.errors import ConflictError, InvalidInputError

_MAX_KEY_LENGTH = 255
_NAMESPACE = "idempotency"


def get_idempotency_key(call: Call) -> str | None:
    """Return the request's key, if it has one."""
    key = call.headers.get("idempotency-key")
    if key is not None and not 0 < len(key) <= _MAX_KEY_LENGTH:
        raise InvalidInputError(
            f"Idempotency-Key must have 1 to {_MAX_KEY_LENGTH} characters, got {len(key)}"
        )
    return key


def derive_id(call: Call, *scope: str, explicit_id: str | None = None) -> str | None:
    """Return an id derived from the request's key, its caller and `scope`, or None without a key."""
    if not (key := get_idempotency_key(call)):
        return None
    if explicit_id:
        raise InvalidInputError("id and Idempotency-Key cannot be used together")
    return sha256(ascii([*scope, call.actor.id, key]).encode()).hexdigest()[:32]


def create_once(call: Call, scope: tuple[str, ...], request: bytes, create: Callable[[], str]) -> str:
    """Return the id from `create`, or the one that it returned for an earlier request with the same key.

    This is for resources whose id cannot be derived from the key.
    """
    if not (document_key := derive_id(call, *scope)):
        return create()
    # Keyed by the header, which is not stored, so that the digest cannot confirm a guess at erased data.
    digest = hmac.new(ascii(get_idempotency_key(call)).encode(), request, sha256).hexdigest()
    store = call.engine.store
    if document := store.get_document(_NAMESPACE, document_key):
        stored: bytes | None = document.data
    else:
        created = to_json([digest, create()])
        stored = store.update_document(_NAMESPACE, document_key, lambda current: current or created)
    assert stored
    stored_digest, resource_id = from_json(stored)
    if stored_digest != digest:
        raise ConflictError("this Idempotency-Key was used with another request")
    return str(resource_id)
