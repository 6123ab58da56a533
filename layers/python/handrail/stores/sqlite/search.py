"""The search index in SQLite: one namespace of the documents table, ordered by term."""

from collections.abc import Sequence

from pydantic_core import from_json, to_json

from handrail.stores.base import SearchEntry, SearchStore
from handrail.stores.sqlite.database import Database


class SqliteSearch(SearchStore):
    _database: Database

    def put_search_entries(self, entries: Sequence[SearchEntry]) -> None:
        rows = [(entry.key, to_json(entry)) for entry in entries]
        sql = "INSERT OR REPLACE INTO documents VALUES ('search', ?, 1, ?)"
        self._database.write(lambda connection: connection.executemany(sql, rows).rowcount)

    def delete_search_entries(self, entries: Sequence[SearchEntry]) -> None:
        if rows := [(entry.key,) for entry in entries]:
            sql = "DELETE FROM documents WHERE space = 'search' AND key = ?"
            self._database.write(lambda connection: connection.executemany(sql, rows).rowcount)

    def find_search_entries(self, prefix: str, limit: int) -> list[SearchEntry]:
        # No text in UTF-8 has the byte FF.
        sql = """SELECT data FROM documents
            WHERE space = 'search' AND key >= ?1 AND key < ?1 || CAST(x'ff' AS TEXT) LIMIT ?2"""
        return [SearchEntry(*from_json(data)) for (data,) in self._database.query(sql, (prefix, limit))]
