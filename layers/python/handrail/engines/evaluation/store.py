"""The temporary store of one rerun."""

import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, cast

from handrail.journal.records import Document, LaneRow, Record
from handrail.runtime.playback import Playback
from handrail.stores.base import Store
from handrail.stores.sqlite.database import Database
from handrail.stores.sqlite.schema import MIGRATIONS
from handrail.stores.sqlite.store import SqliteStore

# The namespaces that belong to today's definition: published tables, uploads, registered agents and the
# scores of a Parallel's sources. Budgets, limits, caches and circuit breakers start empty.
_INHERITED_PREFIXES = ("rules-", "files", "agents")


@cache
def _serialize_empty_database() -> bytes:
    connection = sqlite3.connect(":memory:", isolation_level=None)
    connection.execute("PRAGMA page_size=1024")
    for migration in MIGRATIONS:
        for statement in migration:
            connection.execute(statement)
    data = connection.serialize()
    connection.close()
    return data


class _MemoryDatabase:
    """The methods of `Database` that a store's queries use. Business data never reaches a disk."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    @cached_property
    def _connection(self) -> sqlite3.Connection:
        connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        connection.deserialize(_serialize_empty_database())
        return connection

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self._lock:
            return self._connection.execute(sql, parameters).fetchall()

    def execute(self, sql: str, parameters: Sequence[Any]) -> bool:
        return self.write(lambda connection: connection.execute(sql, parameters).rowcount > 0)

    def write[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self._lock:
            return work(self._connection)

    def close(self) -> None:
        with self._lock:
            if "_connection" in vars(self):
                self._connection.close()


class RerunStore(SqliteStore):
    """A store in memory for one run. It copies shared documents from `source` when they are read.

    The journal and the index are lists and dicts, because preparing their SQL would cost more than a short
    run. The other tables are in a SQLite database, which is created on first use.

    Args:
        source: The store of the recording, if any.
        address: Identifies the evaluation in the caches of this process.
        shared_prefixes: The prefixes of the only namespaces that are written to `source`.
    """

    enforces_limits = False

    def __init__(self, source: Store | None, address: str, shared_prefixes: tuple[str, ...] = ()) -> None:
        self.address = address
        self.playback: Playback | None = None  # see `get_playback`
        self._database = cast(Database, _MemoryDatabase())
        self._journals: dict[tuple[str, str], list[Record]] = {}
        self._rows: dict[tuple[str, str], LaneRow] = {}
        self._lock = threading.Lock()
        self.source, self._shared_prefixes = source, shared_prefixes
        self._copied_keys: set[tuple[str, str]] = set()
        self._leases: dict[tuple[str, str], object] = {}

    def close(self) -> None:
        self.playback = self.observer = None  # caches may keep a lane, and through it this object
        self._journals, self._rows = {}, {}
        self._database.close()

    def append(self, records: Sequence[Record], row: LaneRow | None = None) -> int:
        with self._lock:
            for written_count, record in enumerate(records):
                journal = self._journals.setdefault((record.run_id, record.lane), [])
                if record.seq != len(journal):
                    return written_count
                journal.append(record)
            if row:
                self.put_index_row(row)
        return len(records)

    def append_many(self, batches: Sequence[tuple[Sequence[Record], LaneRow | None]]) -> list[int]:
        return [self.append(records, row) for records, row in batches]

    def read(
        self, run_id: str, lane: str, start: int | None = None, *, backwards: bool = False, page: int = 200
    ) -> Iterator[Record]:
        journal = self._journals.get((run_id, lane), [])
        if backwards:
            seqs = range(len(journal) - 1 if start is None else min(start, len(journal) - 1), -1, -1)
        else:
            seqs = range(start or 0, len(journal))
        return map(journal.__getitem__, seqs)

    def put_index_row(self, row: LaneRow, *, repairing: LaneRow | None = None) -> None:
        self._rows[row.run_id, row.lane] = row

    def list_lanes(self, run_id: str) -> list[LaneRow]:
        return self.list_lanes_by_prefix(run_id, "")

    def list_lanes_by_prefix(self, run_id: str, prefix: str) -> list[LaneRow]:
        return sorted(
            row for row in list(self._rows.values()) if row.run_id == run_id and row.lane.startswith(prefix)
        )

    def acquire_lease(self, run_id: str, lane: str, until: float) -> bool:
        holder = object()
        return self._leases.setdefault((run_id, lane), holder) is holder

    def release_lease(self, run_id: str, lane: str) -> None:
        self._leases.pop((run_id, lane), None)

    def is_leased(self, run_id: str, lane: str) -> bool:
        return (run_id, lane) in self._leases

    def get_document(self, namespace: str, key: str) -> Document | None:
        if self.source and namespace.startswith(self._shared_prefixes):
            return self.source.get_document(namespace, key)
        is_inherited = namespace.startswith(_INHERITED_PREFIXES)
        if self.source and is_inherited and (namespace, key) not in self._copied_keys:
            self._copy_document(namespace, key, self.source.get_document(namespace, key))
        return super().get_document(namespace, key)

    def list_documents(self, namespace: str, limit: int | None = None) -> list[Document]:
        if self.source and namespace.startswith(self._shared_prefixes):
            return self.source.list_documents(namespace, limit)
        if self.source and namespace.startswith(_INHERITED_PREFIXES):
            for document in self.source.list_documents(namespace, limit):
                self._copy_document(namespace, document.key, document)
        return super().list_documents(namespace, limit)

    def compare_and_swap(self, namespace: str, key: str, version: int, data: bytes | None) -> bool:
        if self.source and namespace.startswith(self._shared_prefixes):
            return self.source.compare_and_swap(namespace, key, version, data)
        return super().compare_and_swap(namespace, key, version, data)

    def get_blob(self, key: str) -> bytes | None:
        blob = super().get_blob(key)
        return self.source.get_blob(key) if blob is None and self.source else blob

    def _copy_document(self, namespace: str, key: str, document: Document | None) -> None:
        if document and (namespace, key) not in self._copied_keys:
            super().compare_and_swap(namespace, key, 0, document.data)
        self._copied_keys.add((namespace, key))
