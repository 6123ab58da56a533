"""Exports a run's audit trail as rows, JSON Lines or CSV. Each row includes its record's raw header."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from pydantic_core import to_json

from handrail import clock
from handrail.errors import NotFoundError, StoreError
from handrail.journal.info import ApprovalInfo, EventInfo, StateChangeInfo
from handrail.journal.records import AUDIT_LANE, ROOT, Actor, Cursor, Record
from handrail.runtime.events import EVENTS_LANE
from handrail.runtime.reveals import record_reveal
from handrail.serialization import codec
from handrail.serialization.fragments import (
    format_placeholder,
    list_digests,
    list_spans,
    replace_placeholders,
)
from handrail.stores.base import Store

READABLE = (
    "time",
    "kind",
    "step",
    "from",
    "to",
    "event",
    "actor",
    "role",
    "ip",
    "definition",
    "details",
)
COLUMNS = ("run", "lane", "seq", *READABLE, "records", "hash", "header")

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'", "＝", "＋", "－", "＠")
_NON_DETAIL_KEYS = frozenset(
    {"from", "to", "event", "definition", "role", "by", "run", "lane", "created", "task"}
)


def load_lane_heads(store: Store, run_id: str) -> dict[str, Record | None]:
    """Return the last record of every expected lane, in trail order, without trusting any header."""
    indexed = [row.lane for row in store.list_lanes(run_id)]
    heads = {
        name: store.get_head(run_id, name)
        for name in dict.fromkeys([ROOT, *indexed, EVENTS_LANE, AUDIT_LANE])
    }
    if not indexed and not any(heads.values()):
        raise NotFoundError(f'there is no run "{run_id}"')
    if (root := heads[ROOT]) and root.seq == 0 and root.header.startswith(b'{"kind":"pruned"'):
        raise NotFoundError(f'run "{run_id}" was pruned, and its trail with it')
    return heads


def export(
    store: Store, run_id: str, *, data: bool = False, actor: Actor | None = None
) -> Iterator[dict[str, Any]]:
    """Export a run's audit trail.

    Args:
        store: The engine's store.
        run_id: The id of the run.
        data: Include unmasked payloads, and record that in the trail.
        actor: Who is recorded for `data`.

    Returns:
        One row per record, lane by lane.

    Raises:
        NotFoundError: The run does not exist, or was pruned.
    """
    heads = load_lane_heads(store, run_id)
    if data:
        record_reveal(store, run_id, "export", actor)
        heads[AUDIT_LANE] = store.get_head(run_id, AUDIT_LANE)
    return _iter_rows(store, run_id, {name: head.seq for name, head in heads.items() if head}, data)


def lines(rows: Iterable[Mapping[str, Any]], format: Literal["jsonl", "csv"] = "jsonl") -> Iterator[str]:
    """Format exported rows as text.

    Args:
        rows: The rows from `export`.
        format: "jsonl", or "csv" with a header line.

    Returns:
        The lines, each with its terminator.
    """
    for index, row in enumerate(rows):
        if format == "jsonl":
            yield to_json(row).decode() + "\n"
            continue
        if not index:
            yield _format_csv_line(row)
        yield _format_csv_line(map(escape_cell, row.values()))


def _format_csv_line(cells: Iterable[str]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue()


def escape_cell(value: Any) -> str:
    """Format a CSV cell, prefixing an apostrophe if a spreadsheet would evaluate it as a formula."""
    text = "" if value is None else value if isinstance(value, str) else to_json(value).decode()
    return (
        f"'{text}" if text.startswith(_FORMULA_STARTS) or text.lstrip().startswith(_FORMULA_STARTS) else text
    )


def summarize_record(record: Record, previous: Record | None) -> dict[str, Any]:
    """Return the record's summary columns. Without named states, `from` and `to` are lane statuses."""
    header, change, approval = record.fields, StateChangeInfo.read(record), ApprovalInfo.read(record)
    actor = header.actor or EventInfo.read(record).sender
    details = {key: value for key, value in record.info.items() if key not in _NON_DETAIL_KEYS}
    has_no_transition = record.lane.startswith("!") or header.is_copy or record.origin.forked_from
    return {
        "time": clock.to_datetime(record.at).isoformat(timespec="milliseconds"),
        "kind": "copied" if header.is_copy else record.kind,
        "step": record.node,
        "from": change.source
        or (None if has_no_transition or not previous else _format_state(previous.cursor)),
        "to": change.target
        if change.source or change.target or has_no_transition
        else approval.decision or _format_state(record.cursor),
        "event": change.event or header.signal or record.kind,
        "actor": actor and actor.id,
        "role": approval.role or (actor and actor.role),
        "ip": actor and actor.ip,
        "definition": change.definition_hash or header.version.plan_hash or None,
        "details": codec.to_jsonable(details) or None,
    }


def _format_state(cursor: Cursor) -> str:
    return (
        cursor.named_state.name
        if cursor.named_state and cursor.status in ("running", "waiting")
        else cursor.status
    )


def _iter_rows(store: Store, run_id: str, heads: dict[str, int], data: bool) -> Iterator[dict[str, Any]]:
    record_count = sum(head_seq + 1 for head_seq in heads.values())
    for name, head_seq in heads.items():
        previous = None
        for record in store.read(run_id, name):
            if record.seq > head_seq:  # written since the export began
                break
            try:
                summary, previous = summarize_record(record, previous), record
            except StoreError, LookupError, TypeError, ValueError, AttributeError:
                summary = dict.fromkeys(
                    READABLE
                )  # a damaged record is still evidence; verification reports it
            row = {"run": run_id, "lane": name, "seq": record.seq, **summary, "records": record_count}
            row.update(hash=record.hash.hex(), header=record.header.decode(errors="replace"))
            if data:
                row.update(_describe_payload(store, record))
            yield row


def _describe_payload(store: Store, record: Record) -> dict[str, Any]:
    """Return the whole payload, and the byte ranges in it that the digest covers by their own SHA-256."""
    stored = store.get_stored_payload(record) or b""
    fragments = store.get_fragments(record, list_digests(stored))

    def get_data(digest: str) -> bytes:
        return fragments.get(digest) or format_placeholder(digest)  # verification reports a lost fragment

    return {
        "salt": record.salt and record.salt.hex(),
        "payload": replace_placeholders(stored, get_data).decode() or None,
        "fragments": list_spans(stored, get_data) or None,
    }
