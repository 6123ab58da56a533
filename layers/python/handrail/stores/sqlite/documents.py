"""Documents and blobs in SQLite."""

import sqlite3
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from handrail.journal.records import Document
from handrail.stores.base import BlobStore, DocumentStore
from handrail.stores.sqlite.database import Database


class _OpenTransaction(NamedTuple):
    """Has the methods of `Database` that documents use, on a connection that is inside a transaction."""

    connection: sqlite3.Connection

    def query(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        return self.connection.execute(sql, parameters).fetchall()

    def execute(self, sql: str, parameters: Sequence[Any]) -> bool:
        return self.connection.execute(sql, parameters).rowcount > 0


class _DocumentTable[Executor: (Database, _OpenTransaction)](DocumentStore):
    _database: Executor

    def get_document(self, namespace: str, key: str) -> Document | None:
        sql = "SELECT key, version, data FROM documents WHERE space = ? AND key = ?"
        return next((Document(*row) for row in self._database.query(sql, (namespace, key))), None)

    def list_documents(self, namespace: str, limit: int | None = None) -> list[Document]:
        sql = "SELECT key, version, data FROM documents WHERE space = ? ORDER BY key LIMIT ?"
        return [Document(*row) for row in self._database.query(sql, (namespace, limit or -1))]

    def compare_and_swap(self, namespace: str, key: str, version: int, data: bytes | None) -> bool:
        unchanged = "WHERE space = ? AND key = ? AND version = ?"
        if data is None:
            return self._database.execute(f"DELETE FROM documents {unchanged}", (namespace, key, version))
        if version == 0:
            return self._database.execute(
                "INSERT OR IGNORE INTO documents VALUES (?, ?, 1, ?)", (namespace, key, data)
            )
        sql = f"UPDATE documents SET version = version + 1, data = ? {unchanged}"
        return self._database.execute(sql, (data, namespace, key, version))


class _TransactionDocuments(_DocumentTable[_OpenTransaction]):
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._database = _OpenTransaction(connection)


class SqliteDocuments(_DocumentTable[Database]):
    has_transactions = True

    def run_batch[T](self, work: Callable[[DocumentStore], T]) -> T:
        return self._database.write(lambda connection: work(_TransactionDocuments(connection)))


class SqliteBlobs(BlobStore):
    _database: Database

    def put_blob(self, key: str, data: bytes) -> None:
        self._database.execute("INSERT OR REPLACE INTO blobs VALUES (?, ?)", (key, data))

    def get_blob(self, key: str) -> bytes | None:
        rows = self._database.query("SELECT data FROM blobs WHERE key = ?", (key,))
        return bytes(rows[0][0]) if rows else None

    def delete_blob(self, key: str) -> None:
        self._database.execute("DELETE FROM blobs WHERE key = ?", (key,))
