"""The keys that identify a batch's rows. They are published in run ids and outlive erasure, so are salted."""

import dataclasses
import json
import secrets
from collections import deque
from collections.abc import Mapping, Set
from datetime import UTC, datetime
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from hashlib import sha256
from typing import Any

from pydantic import BaseModel

from handrail.definition.workflow import Workflow
from handrail.serialization import codec
from handrail.stores.base import Store

RAW_DIGEST_LENGTH = 24  # format 1 used the raw key as the run id
_VALUE_DIGEST_LENGTH = 22  # another length, so that an id shows which format made it
_NAMESPACE = "batches"
_EXACT = Context(MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX)


class RowKeys:
    """Computes a row's keys within one batch name.

    The value key survives a change in how a file spells a value. The raw key survives a change in the
    workflow's input type. The content key is a value key that also survives a change of the batch's name.
    """

    def __init__(self, store: Store, workflow: Workflow, name: str) -> None:
        self.workflow, self.name = workflow, name
        format_1_salt = store.get_document(_NAMESPACE, "salt")
        self.has_format_1_batches = format_1_salt is not None
        salt = format_1_salt.data if format_1_salt else None
        new_salt = json.dumps(secrets.token_hex(16)).encode()
        self._salt = (
            salt or store.update_document(_NAMESPACE, "salt-2", lambda stored: stored or new_salt) or b""
        )
        self.namespace = f"{_NAMESPACE}/{self._compute_key(None, 32)}"
        self.workflow_namespace = f"{_NAMESPACE}/!{workflow.name}"

    def compute_raw_key(self, data: Any) -> str:
        return self._compute_key(data, RAW_DIGEST_LENGTH)

    def compute_value_keys(self, data: Any) -> tuple[str, str]:
        """Return the value key and the content key. If `data` is not a valid input, both are of raw data."""
        try:
            value = self.workflow.plan.input.validate(data)
        except Exception:  # a user's validator may raise anything; starting the run reports it
            return self.compute_raw_key(data), self._compute_digest(["raw", None, data], _VALUE_DIGEST_LENGTH)
        canonical = _canonicalize(value, data)
        return (
            self._compute_key(canonical, _VALUE_DIGEST_LENGTH),
            self._compute_digest(["content", None, canonical], _VALUE_DIGEST_LENGTH),
        )

    def _compute_key(self, data: Any, length: int) -> str:
        return f"{self.workflow.name}-{self._compute_digest([self.name, data], length)}"

    def _compute_digest(self, data: Any, length: int) -> str:
        content = json.dumps(data, sort_keys=True, default=str)
        return sha256(self._salt + content.encode()).hexdigest()[:length]


def _canonicalize(value: Any, raw: Any = None) -> Any:
    """Return JSON data that is equal for equal values. `value` was validated from `raw`."""
    match value:
        case Enum():
            return _canonicalize(value.value)
        case None | bool() | str():
            return value
        case int() | float() | Decimal():
            number = Decimal(float.__repr__(value) if isinstance(value, float) else value)
            return ["number", str(number.normalize(_EXACT)) if number else "0"]
        case datetime() if value.tzinfo:
            return ["datetime", str(value - datetime(1970, 1, 1, tzinfo=UTC))]
        case Mapping():
            pairs = (
                [_canonicalize(key), _canonicalize(item, _get_part(raw, key))] for key, item in value.items()
            )
            return ["mapping", sorted(pairs, key=json.dumps)]
        case Set():
            return ["set", sorted(map(_canonicalize, value), key=json.dumps)]
        case list() | tuple() | deque():
            return ["list", [_canonicalize(item, _get_part(raw, index)) for index, item in enumerate(value)]]
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return [type(value).__name__, _canonicalize(_get_explicit_fields(value, raw), raw)]
    if hasattr(value, "get_secret_value"):
        return _canonicalize(value.get_secret_value())
    return ["other", codec.to_jsonable(value)]


def _get_explicit_fields(value: Any, raw: Any) -> dict[str, Any]:
    """Omit defaults: a factory's differ each time, and a new optional field must not change the key."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {
            name: item
            for name, item in value
            if name not in fields or (name in value.model_fields_set and item != fields[name].default)
        }
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if getattr(value, field.name) != field.default
        if field.default_factory is dataclasses.MISSING or not isinstance(raw, dict) or field.name in raw
    }


def _get_part(raw: Any, key: Any) -> Any:
    try:
        return raw[key]
    except LookupError, TypeError:
        return None
