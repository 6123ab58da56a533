"""The journal in DynamoDB, with large payloads in S3.

Every write is a single conditional write. Without transactions, ordering keeps the index consistent: a lane
is marked due before its records are written, and acknowledged afterwards.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pydantic_core import from_json, to_json

from handrail import clock
from handrail.aws_clients import map_in_parallel
from handrail.errors import StoreError
from handrail.journal.info import EventInfo
from handrail.journal.kinds import RecordKind
from handrail.journal.records import DAMAGED, ROOT, Document, LaneRow, Record
from handrail.stores.base import (
    JournalStore,
)
from handrail.stores.dynamodb import packs
from handrail.stores.dynamodb.documents import S3Blobs
from handrail.stores.dynamodb.index import PLACEHOLDER_SEQ, DynamoIndex, build_index_attributes, make_lane_key
from handrail.stores.dynamodb.schema import (
    ANSWER_ATTRIBUTE,
    INLINE_BYTES,
)
from handrail.stores.dynamodb.table import ConditionFailed, Item, Table, send_request


class DynamoJournal(DynamoIndex, S3Blobs, JournalStore):
    journal: Table

    def append(self, records: Sequence[Record], row: LaneRow | None = None) -> int:
        if not row or (lane := (row.run_id, row.lane)) in self._leases:
            return self._put_records(records)
        is_indexed = self._seqs_indexed_ahead.pop(lane, None) == row.seq
        if not is_indexed:
            self._mark_due(row, records[0].seq)
        if (written_count := self._put_records(records)) and is_indexed:
            self._seqs_indexed_ahead[lane] = row.seq
        return written_count

    def _put_records(self, records: Sequence[Record]) -> int:
        written_count = 0
        for group, pack in packs.group_records(records):
            first, last = group[0], group[-1]
            try:
                if pack:
                    self.journal.put(_make_record_key(first) | pack, "attribute_not_exists(#seq)")
                else:
                    self._put_record(first)
            except ConditionFailed as conflict:
                # An equal hash means this write, retried after a lost response.
                if conflict.item.get("hash") != last.hash:
                    if first.seq == 0 and b'"kind":"pruned"' in conflict.item.get("header", b""):
                        self.table.delete(
                            make_lane_key(first.run_id, first.lane)
                        )  # or it is listed as running
                    return written_count
            written_count += len(group)
            if self._outbox_watermarks.get(lane := (first.run_id, first.lane)) == first.seq - 1:
                self._outbox_watermarks[lane] = last.seq
        return written_count

    def deactivate_lane(self, due_row: LaneRow) -> bool:
        """Index an overdue active lane as usual. Return False if it is not active, or needs a repair."""
        item = due_row.seq == PLACEHOLDER_SEQ and self.table.get(make_lane_key(due_row.run_id, due_row.lane))
        if not item or "latest" not in item or item["due"] > clock.now():
            return False
        row = LaneRow(*from_json(item["latest"]))
        head = self.get_head(row.run_id, row.lane)
        if row.status != "waiting" or not head or head.seq != row.seq or (row.due or math.inf) <= clock.now():
            return False
        is_unchanged = "#seq = :seq AND #due = :observed_due AND attribute_not_exists(#claim)"
        try:
            self._set_attributes(
                row, build_index_attributes(row), is_unchanged, {"observed_due": item["due"]}
            )
        except ConditionFailed:
            return False
        return True

    def list_unacknowledged(self, run_id: str, lane: str, head: int) -> list[Record]:
        """Return the records above the outbox watermark, whose writer may have died before publishing."""
        watermark = self._outbox_watermarks.pop((run_id, lane), head)
        return list(self.read(run_id, lane, watermark + 1)) if watermark < head else []

    def read(
        self, run_id: str, lane: str, start: int | None = None, *, backwards: bool = False, page: int = 200
    ) -> Iterator[Record]:
        if start and not backwards:  # `start` may be inside a pack
            lookback = min(start, packs.MAX_PACK_RECORDS - 1)
            items = self._query_items(run_id, lane, start - lookback, page=page + lookback)
        else:
            items = self._query_items(run_id, lane, start, backwards=backwards, page=page)
        for item in items:
            records = _parse_item(item, run_id, lane)
            for record in reversed(records) if backwards else records:
                if start is None or (record.seq <= start if backwards else record.seq >= start):
                    yield record

    def get_record(self, run_id: str, lane: str, seq: int) -> Record | None:
        found = next(self.read(run_id, lane, seq, backwards=True, page=1), None)
        return found if found and found.seq == seq else None

    def _query_items(
        self, run_id: str, lane: str, start: int | None, *, backwards: bool = False, page: int = 200
    ) -> Iterator[Item]:
        bound = "" if start is None else f" AND #seq {'<=' if backwards else '>='} :start"
        return self.journal.query(
            f"#lane = :lane{bound}", backwards=backwards, page=page, lane=f"{run_id}|{lane}", start=start
        )

    def is_erased(self, run_id: str) -> bool:
        read = super().is_erased
        return self.batch.submit(("is_erased", run_id), None, lambda _: read(run_id))

    def fetch_payload(self, record: Record) -> bytes:
        return _decompress_payload(self._get_object(_format_payload_key(record)), record.run_id, record.seq)

    def erase(self, record: Record) -> None:
        while True:
            item = next(
                self._query_items(record.run_id, record.lane, record.seq, backwards=True, page=1), None
            )
            if not item or not packs.is_pack(item):
                change = "REMOVE #salt, #data, #zip, #blob"
                self.journal.update(_make_record_key(record), change, "attribute_exists(#seq)")
                return
            erased = [
                replace(each, salt=None, payload=None) if each.seq == record.seq else each
                for each in packs.parse_pack(item, record.run_id, record.lane)
            ]
            with suppress(ConditionFailed):  # another record of the pack was erased meanwhile
                self.journal.put(item | packs.build_pack(erased), "#zip = :zip", zip=item["zip"])
                return

    def delete_payload_objects(self, run_id: str) -> None:
        self._delete_objects(f"payloads/{run_id}/")

    def remove_run(self, tombstone: Record, lanes: Sequence[str]) -> None:
        run_id = tombstone.run_id

        def delete_item(item: Item) -> None:
            self.journal.delete({"lane": item["lane"], "seq": item["seq"]})

        self.delete_payload_objects(run_id)
        for lane in set(lanes) - {ROOT}:
            map_in_parallel(delete_item, self._query_items(run_id, lane, None))
        self.journal.put(self._build_item(tombstone))
        remaining = list(self._query_items(run_id, ROOT, 1))
        for items in (remaining[:-1], remaining[-1:]):
            map_in_parallel(delete_item, items)
        keys = [{"pk": run_id, "sk": item["sk"]} for item in self.table.query("#pk = :run", run=run_id)]
        map_in_parallel(self.table.delete, (key for key in keys if key != make_lane_key(run_id, ROOT)))
        self.table.delete(make_lane_key(run_id, ROOT))

    def find_keyed_record(self, run_id: str, key: str) -> Record | None:
        return self._find_reserved_record(run_id, key, self.get_document(f"keys/{run_id}", key))

    def reserve_key(self, run_id: str, key: str, lane: str, seq: int) -> Record | None:
        """Write the reservation before the record. Only the record counts, so a crash between is harmless."""
        while True:
            reservation = self.get_document(f"keys/{run_id}", key)
            positions = from_json(reservation.data) if reservation else {}
            record = self._find_reserved_record(run_id, key, reservation)
            if record or positions.get(lane, -1) >= seq:  # another sender reserved this seq or a later one
                return record
            if self.compare_and_swap(
                f"keys/{run_id}",
                key,
                reservation.version if reservation else 0,
                to_json({**positions, lane: seq}),
            ):
                return None

    def _find_reserved_record(self, run_id: str, key: str, reservation: Document | None) -> Record | None:
        records = (
            self.get_record(run_id, *position)
            for position in (from_json(reservation.data).items() if reservation else ())
        )
        return next((record for record in records if record and EventInfo.read(record).key_hash == key), None)

    def _put_record(self, record: Record) -> None:
        """Write `record` if its sequence number is free, and without its payload if the run is erased.

        An erased run's lanes have ended, so the condition rejects a late worker. That leaves the side lanes
        and new branches, which are checked again after the write: an erasure may have begun in between.
        """
        is_side_lane = record.lane.startswith("!")
        has_side_payload = is_side_lane and bool(record.payload)
        is_erased = has_side_payload and self.is_erased(record.run_id)
        item = (
            _strip_payload(self._build_item(replace(record, payload=None)))
            if is_erased
            else self._build_item(record)
        )
        self.journal.put(item, "attribute_not_exists(#seq)")
        opens_branch = record.seq == 0 and record.lane != ROOT and not is_side_lane
        if not is_erased and (has_side_payload or opens_branch) and self.is_erased(record.run_id):
            self.journal.put(_strip_payload(item))  # no role in the stack may update a journal item

    def _build_item(self, record: Record) -> Item:
        item = _make_record_key(record)
        item |= {"header": record.header, "hash": record.hash, "salt": record.salt}
        if _is_answer(record):
            item[ANSWER_ATTRIBUTE] = 1
        payload = record.payload or b""
        if len(payload) < 256:
            return item | {"data": payload or None}
        compressed = zlib.compress(payload, 6 if len(payload) < 2**20 else 1)
        if len(compressed) <= INLINE_BYTES:
            return item | {"zip": compressed}
        key = _format_payload_key(record)
        return item | {"blob": 1} if self._upload_object(record, key, compressed) else _strip_payload(item)

    def _upload_object(self, record: Record, key: str, body: bytes) -> bool:
        """Upload a part of the payload of `record`, and return True, unless its run is erased or pruned."""
        if (record.lane, record.seq) != (ROOT, 0):
            return self._put_object_unless_erased(key, body, partial(self.is_erased, record.run_id))
        # A repeated start finds the first record taken. A new run cannot be erased during the upload.
        if self.get_record(record.run_id, ROOT, 0):
            return False
        send_request("s3", "put_object", Bucket=self.bucket, Key=key, Body=body)
        return True


def _make_record_key(record: Record) -> Item:
    return {"lane": f"{record.run_id}|{record.lane}", "seq": record.seq}


def _parse_item(item: Item, run_id: str, lane: str) -> list[Record]:
    if packs.is_pack(item):
        records = packs.parse_pack(item, run_id, lane)
    else:
        payload = (
            _decompress_payload(item["zip"], run_id, item["seq"]) if "zip" in item else item.get("data", b"")
        )
        is_inline = "salt" in item and "blob" not in item
        records = [
            Record(
                run_id,
                lane,
                item["seq"],
                item["header"],
                item["hash"],
                item.get("salt"),
                payload if is_inline else None,
            )
        ]
    for record in records:
        if ANSWER_ATTRIBUTE not in item and _is_answer(record):
            raise StoreError(
                f'record {record.seq} of run "{run_id}" is an answer that a step wrote',
                cause=DAMAGED,
                lane=lane,
                seq=record.seq,
            )
    return records


def _decompress_payload(compressed: bytes, run_id: str, seq: int) -> bytes:
    try:
        return zlib.decompress(compressed)
    except zlib.error as error:
        raise StoreError(
            f'record {seq} of run "{run_id}" is damaged: {error}', cause=DAMAGED, seq=seq
        ) from None


def _is_answer(record: Record) -> bool:
    with suppress(StoreError):  # the reader or the verifier reports a corrupt header
        return record.kind == RecordKind.ANSWER
    return False


def _strip_payload(item: Item) -> Item:
    return {name: value for name, value in item.items() if name not in ("salt", "data", "zip", "blob")}


def _format_payload_key(record: Record) -> str:
    return f"payloads/{record.run_id}/{zlib.crc32(record.lane.encode()):08x}-{record.seq}/{record.hash.hex()}"
