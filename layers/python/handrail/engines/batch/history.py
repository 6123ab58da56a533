"""Matches a file's rows with the earlier batches of its name, and with those that it is a copy of.

Before a batch runs a row, it stores a manifest of its rows' keys and run ids. A row has started if its run
exists, so nothing more is written for each row.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from hashlib import sha256
from itertools import batched, starmap

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from handrail.engines.batch.rows import ManifestEntry, RowTable
from handrail.errors import StoreError
from handrail.journal.records import ROOT
from handrail.stores.base import Store

_ENTRIES_PER_BLOB = 10_000
_SAMPLE_SIZE = 16  # misses a batch of which half is in the file once in 65,536 times

ReadEntries = Callable[[], Iterable[ManifestEntry]]


class Manifest(BaseModel):
    """Stored as a document. Its entries are in blobs."""

    sequence: int  # higher for a later batch
    blob_keys: list[str]
    sample_keys: list[str] = []  # content keys, by which a file of another name finds this batch
    inode: int | None = None


class BatchHistory:
    """The earlier batches with the name and the workflow of `table`."""

    def __init__(self, store: Store, table: RowTable, inode: int | None) -> None:
        self.inode = inode
        self.store, self.table, self.namespace = store, table, table.keys.namespace
        manifests = (
            Manifest.model_validate_json(found.data) for found in store.list_documents(self.namespace)
        )
        self.manifests = sorted(manifests, key=lambda manifest: -manifest.sequence)
        self.repeated_count = 0  # rows of the file that an earlier batch started
        self.missing_count = 0  # rows that those batches started, and that are not in the file

    def match_manifests(self) -> None:
        """Newest first, so that a row belongs to the last batch that had it."""
        for manifest in self.manifests:
            if self.repeated_count < self.table.row_count:
                self.match_batch(partial(self._read_entries, manifest))

    def match_other_names(self) -> int:
        """Match the batches of other names that the file is largely a copy of. Returns the rows matched."""
        count_before = self.repeated_count
        for document in self.store.list_documents(self.table.keys.workflow_namespace):
            if self.repeated_count == self.table.row_count:
                break
            manifest = Manifest.model_validate_json(document.data)
            if not document.key.startswith(self.namespace) and self._is_copy_of(manifest):
                self.match_batch(partial(self._read_entries, manifest))
        return self.repeated_count - count_before

    def _is_copy_of(self, manifest: Manifest) -> bool:
        """Return whether the file has more than half of the rows of `manifest`."""
        if not any(self.table.find_row(ManifestEntry("", None, None, key)) for key in manifest.sample_keys):
            return False
        is_found = Counter(bool(self.table.find_row(entry)) for entry in self._read_entries(manifest))
        # One equal row is no evidence of a copy.
        is_renamed = self.inode is not None and manifest.inode == self.inode
        return is_found[True] > max(is_found[False], 0 if is_renamed else 1)

    def match_batch(self, read_entries: ReadEntries) -> None:
        """Give each unassigned row the run that one earlier batch started for it."""
        count_before = self.repeated_count
        for entry in read_entries():
            match = self.table.find_row(entry)
            if match and not match.earlier_run_id and self._has_started(entry):
                self.repeated_count += self.table.assign_run(match.row_index, entry.run_id)
        if self.repeated_count > count_before:
            missing = (entry for entry in read_entries() if not self.table.find_row(entry))
            self.missing_count += sum(map(self._has_started, missing))

    def save_manifest(self) -> None:
        """Keys are digests of the content, so a repeat of the same file adds nothing."""
        stored_keys = {key for manifest in self.manifests for key in manifest.blob_keys}
        blob_keys = []
        for entries in batched(self.table.read_entries(), _ENTRIES_PER_BLOB, strict=False):
            data = to_json(entries)
            blob_keys.append(key := f"{self.namespace}/{sha256(data).hexdigest()}")
            if key not in stored_keys:
                self.store.put_blob(key, zlib.compress(data))
        if blob_keys and not (self.manifests and self.manifests[0].blob_keys == blob_keys):
            sequence = self.manifests[0].sequence + 1 if self.manifests else 1
            sample_keys = self.table.sample_content_keys(_SAMPLE_SIZE)
            data = to_json(
                Manifest(sequence=sequence, blob_keys=blob_keys, sample_keys=sample_keys, inode=self.inode)
            )
            digest = sha256(to_json(blob_keys)).hexdigest()
            workflow_namespace = self.table.keys.workflow_namespace
            self.store.update_document(workflow_namespace, f"{self.namespace}/{digest}", lambda _: data)
            self.store.update_document(self.namespace, digest, lambda _: data)

    def _read_entries(self, manifest: Manifest) -> Iterator[ManifestEntry]:
        for key in manifest.blob_keys:
            if (data := self.store.get_blob(key)) is None:
                raise StoreError(f'the batch manifest "{key}" is missing; restore the store from a backup')
            yield from starmap(ManifestEntry, from_json(zlib.decompress(data)))

    def _has_started(self, entry: ManifestEntry) -> bool:
        return self.store.get_head(entry.run_id, ROOT) is not None
