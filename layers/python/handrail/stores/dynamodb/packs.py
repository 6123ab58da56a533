"""Stores consecutive records of one commit as one item, which is billed once.

The item has the key of its first record. A writer appends after the last record that it has read, and reads
a pack whole, so no write can have a key inside one.
"""

import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import pairwise

from handrail.errors import StoreError
from handrail.journal.kinds import RecordKind
from handrail.journal.records import DAMAGED, Record
from handrail.stores.dynamodb.schema import INLINE_BYTES
from handrail.stores.dynamodb.table import Item

MAX_PACK_RECORDS = 3
_MAX_PAYLOAD_BYTES = 64 * 1024  # a larger one is unlikely to compress to `INLINE_BYTES`
_SIZES = struct.Struct(">BI")  # of a record's salt and payload
_FOLLOWING_KINDS = frozenset({RecordKind.MOVED, RecordKind.STEP, RecordKind.WAITING})
_MARKER = b"P"  # starts the `header` of a pack
# Part of the stored format: it must never change.
_HEADER_DICTIONARY = (
    b'"type":"dict","schema":"","info":{"internal":true,"time":,"nonce":"","call":"","result":""},"label":"'
    b'{"kind":"step","at":,"version":{"plan":"","release":"","format":"2"},"prev":"","node":"/dispatch",'
    b'"ms":,"input":,"v":2,"seq":,"digest":"","cursor":{"state":"completed","node":"","slots":{"":,'
    b':input":0,:seed":1,:turn":},"loops":{"},"elapsed":0.0}}\n{"kind":"moved","at":'
)


def group_records(records: Sequence[Record]) -> Iterator[tuple[Sequence[Record], Item | None]]:
    """Yield the records of each item to write, with its attributes if it is a pack."""
    start = 0
    while start < len(records):
        end = start + 1
        while (
            end < min(len(records), start + MAX_PACK_RECORDS)
            and _is_packable(records[start])
            and _is_packable(records[end])
            and records[end].kind in _FOLLOWING_KINDS
            and records[end].fields.previous_hash == records[end - 1].hash.hex()
        ):
            end += 1
        pack = build_pack(records[start:end]) if end - start > 1 else None
        if not pack or len(pack["zip"]) > INLINE_BYTES:
            end, pack = start + 1, None
        yield records[start:end], pack
        start = end


def _is_packable(record: Record) -> bool:
    """The first record marks erasure, an answer has its own attribute, and format 1 has no packs."""
    with suppress(StoreError):  # the reader or the verifier reports a corrupt header
        return (
            record.seq > 0
            and record.kind != RecordKind.ANSWER
            and record.fields.format_version > 1
            and len(record.payload or b"") <= _MAX_PAYLOAD_BYTES
        )
    return False


def build_pack(records: Sequence[Record]) -> Item:
    """Return the attributes that hold `records`. The hashes of all but the last are in the next header."""
    compressor = zlib.compressobj(9, wbits=-zlib.MAX_WBITS, zdict=_HEADER_DICTIONARY)
    headers = compressor.compress(b"\n".join(record.header for record in records)) + compressor.flush()
    contents = ((record.salt or b"", record.payload or b"") for record in records)
    body = b"".join(_SIZES.pack(len(salt), len(payload)) + salt + payload for salt, payload in contents)
    return {"header": _MARKER + headers, "hash": records[-1].hash, "zip": zlib.compress(body)}


def is_pack(item: Item) -> bool:
    return bool(item["header"].startswith(_MARKER))


def parse_pack(item: Item, run_id: str, lane: str) -> list[Record]:
    """Return the records of a pack. Raises StoreError if it cannot be decoded."""
    records, offset = list[Record](), 0
    try:
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS, _HEADER_DICTIONARY)
        headers = decompressor.decompress(item["header"].removeprefix(_MARKER)).split(b"\n")
        body = zlib.decompress(item["zip"])
        for seq, header in enumerate(headers, item["seq"]):
            salt_size, payload_size = _SIZES.unpack_from(body, offset)
            start = offset + _SIZES.size + salt_size
            salt, offset = body[start - salt_size : start] or None, start + payload_size
            payload = body[start:offset] if salt else None
            record = Record(run_id, lane, seq, header, sha256(header).digest(), salt, payload)
            record.preceding = records[-1] if records else None
            records.append(record)
    except (zlib.error, struct.error, KeyError) as error:
        raise StoreError(
            f'record {item["seq"]} of run "{run_id}" is damaged: {error}',
            cause=DAMAGED,
            lane=lane,
            seq=item["seq"],
        ) from None
    if records[-1].hash != item["hash"] or any(
        earlier.hash.hex() != later.fields.previous_hash for earlier, later in pairwise(records)
    ):
        raise StoreError(
            f'record {item["seq"]} of run "{run_id}" is damaged: it does not match its hash',
            cause=DAMAGED,
            lane=lane,
            seq=item["seq"],
        )
    return records
