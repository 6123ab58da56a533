"""Display terms for stored identifiers. `--json` prints the stored spellings."""

from collections.abc import Mapping
from typing import Any

_KINDS = {
    "step": "done",
    "moved": "done",
    "note": "checkpoint",
    "intent": "attempt started",
    "forked": "branches started",
    "joined": "branches joined",
    "outranked": "superseded",
    "late": "late result",
    "carried": "carried over",
    "forked_from": "forked from",
}
_LABELS = {
    "lanes": "run tools",
    "again": "next iteration",
    "ask": "request approval",
    "answered": "final answer",
    "backups": "fallback sources",
    "exhausted": "limit reached",
    "decide": "compare results",
}
_INFO_KEYS = {"stayed": "seconds_in_state", "stopped": "stop_reason", "protocol": "error_policy"}
# The `info` keys of routers, state machines and compensations, whose labels are the user's own names.
_USER_LABEL_KEYS = frozenset({"rule", "router", "tier", "event", "undoes"})
_COMPENSATION_PREFIX = "!undo"


def format_kind(kind: str) -> str:
    return _KINDS.get(kind, kind)


def format_info_key(key: str) -> str:
    return _INFO_KEYS.get(key, key)


def format_step(path: str | None) -> str:
    if path and path.startswith(_COMPENSATION_PREFIX):
        return "compensation" + path.removeprefix(_COMPENSATION_PREFIX)
    return path or ""


def format_label(event: Mapping[str, Any]) -> str:
    """Return the label of the edge that a timeline event took. A label that the user chose is unchanged."""
    label: str = event["label"]
    if not _USER_LABEL_KEYS.isdisjoint(event["info"]):
        return label
    return f"round {label}" if label.isdecimal() else _LABELS.get(label, label)


def format_audit_event(row: Mapping[str, Any]) -> str:
    """Return the event of an audit row: a signal's name unchanged, or the display term of its kind."""
    return format_kind(row["kind"]) if row["event"] == row["kind"] else str(row["event"])


def format_tokens(totals: Mapping[str, Any]) -> str:
    """Format the `tokens` of `totals`, with the part that the prompt cache read or wrote."""
    read_count, write_count = totals["cache_read_tokens"], totals["cache_write_tokens"]
    cache = f" (cache: {read_count:,} read, {write_count:,} written)" if read_count or write_count else ""
    return f"{totals['tokens']:,} tokens{cache}"
