"""Verifies a run's hash chains, in the store or in an export, and reports the first invalid record."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from pydantic_core import from_json

from handrail.engines import audit
from handrail.errors import InvalidInputError, StoreError
from handrail.journal.kinds import RecordKind
from handrail.journal.records import AUDIT_LANE, ENDED, ROOT, Record, compute_digest, is_damage_error
from handrail.runtime.events import EVENTS_LANE
from handrail.runtime.fan_out.joins import hash_heads
from handrail.serialization.fragments import list_digests, restore_placeholders
from handrail.stores.base import Store

Fault = Literal["changed", "removed", "reordered", "added", "unmatched"]

_CORRUPTION_ERRORS = (StoreError, LookupError, TypeError, ValueError, AttributeError, OverflowError)


@dataclass
class Finding(Exception):
    """The first inconsistency in a trail: its kind, its record and the reason."""

    fault: Fault
    lane: str
    seq: int
    why: str

    def __str__(self) -> str:
        if self.fault == "unmatched":
            return self.why
        lane = f' of lane "{self.lane}"' if self.lane else ""
        return f"record {self.seq}{lane} was {self.fault}: {self.why}"


@dataclass
class VerificationResult:
    """The outcome of verifying one run. `finding` is None if the trail is intact."""

    run_id: str
    records: int = 0
    erased: int = 0  # records whose payload is gone, which the chain allows
    heads: dict[str, str] = field(default_factory=dict)  # the last hash of the root and of each side lane
    finding: Finding | None = None

    @property
    def ok(self) -> bool:
        """Whether the trail is intact."""
        return self.finding is None

    def as_json(self) -> dict[str, Any]:
        """Return the result as JSON data."""
        finding = self.finding and {**vars(self.finding), "message": str(self.finding)}
        return {"ok": self.ok, **vars(self), "finding": finding}


def verify_run(store: Store, run_id: str, published: Sequence[str] = ()) -> VerificationResult:
    """Verify a run's audit trail in the store.

    Args:
        store: The engine's store.
        run_id: The id of the run.
        published: Hashes kept outside the store, such as the final hash. The trail must contain each.

    Returns:
        The result, with the first inconsistency if there is one.

    Raises:
        NotFoundError: The run does not exist, or was pruned.
    """
    verifier = _ChainVerifier(run_id, partial(_load_verified_payload, store, set()))
    indexed = {row.lane: row.seq for row in store.list_lanes(run_id)}

    def iter_records() -> Iterator[Record]:
        lane = ROOT
        try:
            for lane in audit.load_lane_heads(store, run_id):
                yield from store.read(run_id, lane)
        except StoreError as error:  # DynamoDB rejects a damaged item before it yields its records
            if not is_damage_error(error):
                raise
            lane, seq = error.details.get("lane", lane), error.details.get("seq", 0)
            raise Finding("changed", lane, seq, "it cannot be read") from None

    def check() -> None:
        verifier.check_records((record, None) for record in iter_records())
        for name, seq in indexed.items():
            verifier.require_record(name, seq, "the index lists it")
        if verifier.first_erased and not verifier.erasure_recorded:
            raise verifier.first_erased

    return verifier.run_checks(check, published)


def verify_export(path: str | Path, published: Sequence[str] = ()) -> VerificationResult:
    """Verify an exported audit trail, without a store.

    Args:
        path: A JSON Lines or CSV file from `handrail audit export`.
        published: Hashes kept outside the file. The trail must contain each.

    Returns:
        The result, with the first inconsistency if there is one.

    Raises:
        InvalidInputError: The file is not an export.
    """
    with Path(path).open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows, is_csv = _read_rows(file)
        first = next(rows, None)
        if not first or not first.keys() >= set(audit.COLUMNS):
            raise InvalidInputError(
                f"{path} is not an export as `handrail audit export` writes it: its first record is missing, "
                "or lacks columns. A copy that another program has saved cannot be verified."
            )
        verifier = _ChainVerifier(str(first["run"]), lambda record: record.payload, is_csv)

        def check() -> None:
            verifier.check_records((_parse_record(row, is_csv), row) for row in chain([first], rows))
            if str(verifier.result.records) != str(first["records"]):
                lane = next(reversed(verifier.hashes))
                why = f"the export had {first['records']} records, and has {verifier.result.records}"
                raise Finding(
                    "removed", lane, len(verifier.hashes[lane]), f"{why} (or a side lane lost its last)"
                )

        return verifier.run_checks(check, published)


class _ChainVerifier:
    def __init__(
        self,
        run_id: str,
        get_payload: Callable[[Record], bytes | None],
        is_csv: bool = False,
    ) -> None:
        self.result, self.get_payload, self.is_csv = VerificationResult(run_id), get_payload, is_csv
        self.hashes: dict[str, list[bytes]] = {}
        self.branches: dict[tuple[str, int], str] = {}  # the lane of each (group, index)
        self.joins: list[Record] = []
        self.endings: list[Record] = []  # each holds the heads of the side lanes
        self.first_erased: Finding | None = None
        self.erasure_recorded = False

    def run_checks(self, check: Callable[[], None], published: Sequence[str]) -> VerificationResult:
        try:
            check()
            self.require_record(ROOT, 0, "every run has it")
            self._check_published(published)
        except Finding as finding:
            self.result.finding = finding
        self.result.heads = {
            n: self.hashes[n][-1].hex() for n in (ROOT, EVENTS_LANE, AUDIT_LANE) if self.hashes.get(n)
        }
        return self.result

    def check_records(self, entries: Iterable[tuple[Record | None, Mapping[str, Any] | None]]) -> None:
        entries, previous = iter(entries), None
        for record, row in entries:
            if record is None:
                lane, seq = (previous.lane, previous.seq + 1) if previous else (ROOT, 0)
                raise Finding("changed", lane, seq, "its line cannot be parsed")
            lane_hashes = self.hashes.setdefault(record.lane, [])
            if record.seq > len(lane_hashes):
                expected = record.lane, len(lane_hashes)
                appears_later = any(other and (other.lane, other.seq) == expected for other, _ in entries)
                raise Finding(
                    "reordered" if appears_later else "removed",
                    *expected,
                    f"record {record.seq} is at its position",
                )
            if record.seq < len(lane_hashes):
                raise Finding("added", record.lane, record.seq, "it appears twice")
            if record.seq and previous and previous.lane != record.lane:
                raise Finding(
                    "reordered", record.lane, record.seq, "it is separated from the rest of its lane"
                )
            try:
                self._check_record(record, previous if record.seq else None, row)
            except _CORRUPTION_ERRORS:
                raise Finding("changed", record.lane, record.seq, "it cannot be read") from None
            lane_hashes.append(record.hash)
            self.result.records += 1
            previous = record
        for join in self.joins:
            self._check_join(join)
        for ending in self.endings:
            for lane, (seq, expected_hash) in ending.fields.side_lane_heads.items():
                self.require_record(lane, seq, f"the run's ending in record {ending.seq} saw it")
                if self.hashes[lane][seq].hex() != expected_hash:
                    raise Finding("changed", lane, seq, f"it is not what record {ending.seq} saw")

    def require_record(self, lane: str, seq: int, evidence: str) -> None:
        if (record_count := len(self.hashes.get(lane, ()))) <= seq:
            raise Finding("removed", lane, record_count, f"the lane ends before record {seq}, and {evidence}")

    def _check_record(self, record: Record, previous: Record | None, row: Mapping[str, Any] | None) -> None:
        def make_finding(fault: Fault, why: str, seq: int = record.seq) -> Finding:
            return Finding(fault, record.lane, seq, why)

        if sha256(record.header).digest() != record.hash:
            raise make_finding("changed", "its header does not match its hash")
        header, origin = record.fields, record.origin
        if header.seq != record.seq:
            raise make_finding("reordered", f"the record at its position was written as {header.seq}")
        if previous and header.previous_hash != previous.hash.hex():
            raise make_finding(
                "changed", f"it is not the record that record {record.seq} followed", previous.seq
            )
        if previous and record.lane == ROOT and previous.cursor.state in ENDED - {"failed"}:
            raise make_finding("added", "the run had ended")
        if not previous and not record.lane.startswith("!"):
            if (origin.run_id, origin.lane) != (self.result.run_id, record.lane):
                raise make_finding("changed", f'it belongs to run "{origin.run_id}", lane "{origin.lane}"')
            if record.lane != ROOT:
                self.branches[origin.group, origin.index] = record.lane
        if row:
            expected = {"run": self.result.run_id, **audit.summarize_record(record, previous)}
            for name, value in expected.items():
                if row[name] != (audit.escape_cell(value) if self.is_csv else value):
                    raise make_finding("changed", f'"{name}" is not what its header says')
        if record.salt is not None:
            if compute_digest(record.salt, self.get_payload(record) or b"") != header.payload_digest:
                raise make_finding("changed", "its payload does not match its digest")
        elif row and row.get("payload"):
            raise make_finding("changed", "its payload has no salt to be checked with")
        elif not row or "salt" in row:
            self.result.erased += 1
            self.first_erased = self.first_erased or make_finding(
                "changed", "its data is gone, with no erasure recorded"
            )
        self.erasure_recorded |= record.kind == RecordKind.ERASED
        if header.join:
            self.joins.append(record)
        if header.side_lane_heads:
            self.endings.append(record)

    def _check_join(self, join: Record) -> None:
        join_heads, heads = join.fields.join, []
        assert join_heads
        for index, seq in enumerate(join_heads.head_seqs):
            if seq is not None:
                name = self.branches.get((join_heads.group, index), f"{join_heads.group}(branch {index})")
                self.require_record(name, seq, f"the join in record {join.seq} saw it")
                heads.append(self.hashes[name][seq])
        if hash_heads(heads) != join_heads.digest:
            raise Finding(
                "changed",
                f"{join_heads.group}*",
                0,
                f"a branch is not what the join in record {join.seq} saw",
            )

    def _check_published(self, published: Sequence[str]) -> None:
        hashes = {value.hex() for value in chain.from_iterable(self.hashes.values())} if published else set()
        for expected in published:
            if expected.strip().lower() not in hashes:
                why = f"no record has the published hash {expected}: the trail was truncated or rewritten"
                raise Finding("unmatched", ROOT, len(self.hashes[ROOT]), why)


def _read_rows(file: Iterator[str]) -> tuple[Iterator[dict[str, Any]], bool]:
    """Return the rows, and whether the file is CSV. An unparsable line yields an empty row."""
    lines = (line for line in file if line.strip())
    first = next(lines, "")
    if first.lstrip().startswith(("{", "[")):
        return chain.from_iterable(map(_parse_json_rows, chain([first], lines))), False
    csv.field_size_limit(2**31 - 1)
    return iter(csv.DictReader(chain([first], file))), True


def _parse_json_rows(line: str) -> list[dict[str, Any]]:
    try:
        parsed = json.loads(line)
        return [
            dict(row) for row in (parsed if isinstance(parsed, list) else [parsed])
        ]  # `--json` gives a list
    except ValueError, TypeError, RecursionError:
        return [{}]


def _load_verified_payload(store: Store, verified: set[str], record: Record) -> bytes | None:
    """Return what the digest of `record` covers, or None if a fragment of it is lost or changed."""
    stored = store.get_stored_payload(record)
    unverified = set(list_digests(stored or b"")) - verified
    for digest, data in store.get_fragments(record, unverified).items():
        if sha256(data).hexdigest() == digest:
            verified.add(digest)
    return stored if unverified <= verified else None


def _parse_record(row: Mapping[str, Any], is_csv: bool) -> Record | None:
    try:
        salt, payload = row.get("salt"), row.get("payload") or ""
        data, spans = (payload.removeprefix("'") if is_csv else payload).encode(), row.get("fragments") or []
        if list_digests(data):  # an export has the data of each fragment
            return None
        return Record(
            row["run"],
            str(row["lane"]),
            int(row["seq"]),
            row["header"].encode(),
            bytes.fromhex(row["hash"]),
            bytes.fromhex(salt) if salt else None,
            restore_placeholders(data, from_json(spans) if isinstance(spans, str) else spans),
        )
    except _CORRUPTION_ERRORS:
        return None
