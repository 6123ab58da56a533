"""Decides which of an agent's tool calls are answered from an earlier result, and when repeats stop it."""

import json
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import MAX_PREC, Context, Decimal
from hashlib import sha256
from typing import Any, TypedDict

from handrail.serialization import codec

_EXACT = Context(prec=MAX_PREC)


class ToolCallRecord(TypedDict, total=False):
    """The outcome of one tool call, as stored in the journal."""

    key: str  # equal for equal calls; absent if the tool is repeatable
    edited_key: str  # the key of the arguments that an approver substituted
    call_id: str  # in a conversation: the call's id in the stream, which its result may reach turns later
    result: str
    error: bool
    skipped: bool  # the tool was not executed
    once_unused: bool  # the call ended before it reached the tool's once=True step
    lane: tuple[str, str, str | None]  # until a child lane has run: its entry, and its input's data and type


class CallHistory:
    """The tool calls of one conversation."""

    def __init__(self) -> None:
        self.idle_turns = 0  # the latest consecutive turns that only repeated calls, without progress
        self.call_counts: Counter[str] = Counter()  # turns that made each call, since the last progress
        self.once_records: dict[str, ToolCallRecord] = {}  # what a once=True tool answers with, by key
        self.current_records: dict[str, ToolCallRecord] = {}  # successes with no later executed call
        self._results: dict[str, str | None] = {}  # the latest successful result of each key

    def add_turn(self, records: Sequence[ToolCallRecord]) -> None:
        """Update the history with the call `records` of a finished turn."""
        executed = [record for record in records if not record.get("skipped")]
        keys = {record["key"] for record in records if "key" in record}
        is_repeat = all(record.get("key") in self._results for record in records)
        has_progress = False
        for record in executed:
            by_key = dict.fromkeys(filter(None, (record.get("key"), record.get("edited_key"))), record)
            # The calls of a turn run concurrently, so none of several is known to be the last.
            self.current_records = by_key if len(executed) == 1 and not record.get("error") else {}
            if not record.get("once_unused"):
                for key in by_key:
                    self.once_records.setdefault(key, record)
            if "key" in record and not record.get("error"):
                has_progress |= self._results.get(record["key"]) != record["result"]
                self._results[record["key"]] = record["result"]
        if has_progress:
            self.call_counts.clear()
        self.call_counts.update(keys)
        self.idle_turns = self.idle_turns + 1 if is_repeat and not has_progress else 0
        for key in keys:
            self._results.setdefault(key, None)


def compute_call_key(name: str, arguments: Any, *, invalid: bool = False) -> str:
    """Return a digest of a tool's name and JSON arguments that ignores the order of their keys."""
    return sha256(json.dumps([name, invalid, arguments], sort_keys=True).encode()).hexdigest()[:20]


def normalize_arguments(arguments: Any) -> Any:
    """Return plain `arguments` as JSON data in which equal values, such as 19.9 and 19.90, are identical."""
    match arguments:
        case dict():
            return {str(key): normalize_arguments(item) for key, item in arguments.items()}
        case list() | tuple():
            return [normalize_arguments(item) for item in arguments]
        case set() | frozenset():
            return sorted(map(normalize_arguments, arguments), key=repr)
        case Decimal() if arguments.is_finite():
            return str(arguments.normalize(_EXACT))
        case float() if arguments.is_integer():
            return int(arguments)
        case datetime() if arguments.tzinfo:
            return (arguments - datetime(1970, 1, 1, tzinfo=UTC)).total_seconds()
    return codec.to_jsonable(arguments)
