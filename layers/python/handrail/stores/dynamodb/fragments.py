"""Fragments in S3, beside the run's large payloads, so that they are erased with them."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from hashlib import sha256

from handrail.aws_clients import map_in_parallel
from handrail.errors import StoreError
from handrail.journal.records import ROOT, LaneRow, Record
from handrail.serialization.fragments import list_digests
from handrail.stores.dynamodb.journal import DynamoJournal
from handrail.stores.dynamodb.table import send_request

_MAX_KNOWN_KEYS = 10_000


class FragmentJournal(DynamoJournal):
    """Uploads a record's fragments before the record, so that it never refers to a missing one."""

    @cached_property
    def _known_keys(self) -> set[str]:
        """The objects that this store has uploaded, or that a record which it has read refers to."""
        return set()

    def append(self, records: Sequence[Record], row: LaneRow | None = None) -> int:
        for record in records:
            if record.fragments:
                self._upload_fragments(record, record.fragments)
        return super().append(records, row)

    def get_stored_payload(self, record: Record) -> bytes | None:
        stored = super().get_stored_payload(record)
        if stored and not record.fragments:
            self._add_known_keys([_format_key(record.run_id, digest) for digest in list_digests(stored)])
        return stored

    def fetch_fragments(self, run_id: str, digests: Sequence[str]) -> dict[str, bytes]:
        def fetch(digest: str) -> bytes | None:
            try:
                return zlib.decompress(self._get_object(_format_key(run_id, digest)))
            except StoreError as error:
                if error.details["code"] != "NoSuchKey":
                    raise
            except zlib.error:
                pass
            return None

        fetched = zip(digests, map_in_parallel(fetch, digests), strict=True)
        return {digest: data for digest, data in fetched if data is not None}

    def _upload_fragments(self, record: Record, fragments: Mapping[str, bytes]) -> None:
        """Upload those of `fragments` that the run may lack, unless it is erased."""
        objects = {_format_key(record.run_id, digest): data for digest, data in fragments.items()}

        def upload(key: str) -> None:
            is_stored = (record.lane, record.seq) != (ROOT, 0) and self._has_object(key)
            level = 6 if len(objects[key]) < 2**20 else 1
            if is_stored or self._upload_object(record, key, zlib.compress(objects[key], level)):
                self._add_known_keys([key])

        map_in_parallel(upload, [key for key in objects if key not in self._known_keys])

    def _has_object(self, key: str) -> bool:
        """An empty object, which has no first byte, only reserves its key for an upload."""
        try:
            send_request("s3", "get_object", Bucket=self.bucket, Key=key, Range="bytes=0-0")
        except StoreError as error:
            if error.details["code"] not in ("NoSuchKey", "InvalidRange"):
                raise
            return False
        return True

    def _add_known_keys(self, keys: Sequence[str]) -> None:
        if len(self._known_keys) > _MAX_KNOWN_KEYS:
            self._known_keys.clear()
        self._known_keys.update(keys)


def _format_key(run_id: str, digest: str) -> str:
    # Object keys appear in access logs, where the digest itself would link runs that hold equal data.
    return f"payloads/{run_id}/fragments/{sha256(f'{run_id}/{digest}'.encode()).hexdigest()}"
