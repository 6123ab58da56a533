"""A batch's rows in a temporary database, which spills to disk so that memory does not grow with the file."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from handrail.engines.batch.identity import RowKeys
from handrail.formats.rows import Row

_SCHEMA = """
    CREATE TABLE counts (key TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;
    CREATE TABLE rows (
        row BLOB, value_key TEXT UNIQUE, raw_key TEXT UNIQUE, content_key TEXT UNIQUE,
        earlier_run_id TEXT UNIQUE
    )"""
_COUNT = "INSERT INTO counts VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"


class ManifestEntry(NamedTuple):
    """One row of a batch, without its data. A key ends in its occurrence number if equal rows precede it."""

    run_id: str
    value_key: str | None
    raw_key: str | None
    content_key: str | None = None


class RowMatch(NamedTuple):
    row_index: int
    earlier_run_id: str | None


class RowTable:
    """The rows of one file, each with its keys and the run that an earlier batch started for it."""

    def __init__(self, keys: RowKeys) -> None:
        self.keys = keys
        self.row_count = 0
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def add_rows(self, rows: Iterable[Row]) -> None:
        for row in rows:
            value_key = raw_key = content_key = None
            if not row.error:
                unnumbered_key, content_key = self.keys.compute_value_keys(row.data)
                value_key = self.number_key("value", unnumbered_key)
                content_key += value_key.removeprefix(unnumbered_key)
                raw_key = self.number_key("raw", self.keys.compute_raw_key(row.data))
            self._database.execute(
                "INSERT INTO rows VALUES (?, ?, ?, ?, NULL)",
                (pickle.dumps(row), value_key, raw_key, content_key),
            )
            self.row_count += 1

    def number_key(self, counter: str, key: str) -> str:
        """Return `key`, with its occurrence number from the second time that `counter` sees it."""
        [(count,)] = self._database.execute(_COUNT, [f"{counter}/{key}"])
        return key if count == 1 else f"{key}-{count}"

    def find_row(self, entry: ManifestEntry) -> RowMatch | None:
        for column, key in zip(entry._fields[1:], entry[1:], strict=True):
            sql = f"SELECT rowid, earlier_run_id FROM rows WHERE {column} = ?"
            if found := self._database.execute(sql, [key]).fetchone():
                return RowMatch(*found)
        return None

    def sample_content_keys(self, count: int) -> list[str]:
        """Return the `count` lowest content keys, which as digests are a uniform sample of the rows."""
        sql = "SELECT content_key FROM rows WHERE content_key NOTNULL ORDER BY content_key LIMIT ?"
        return [key for (key,) in self._database.execute(sql, [count])]

    def get_row(self, index: int) -> Row:
        [(pickled,)] = self._database.execute("SELECT row FROM rows WHERE rowid = ?", [index])
        return _unpickle(pickled)

    def assign_run(self, index: int, run_id: str) -> bool:
        """False if another row has `run_id` already."""
        sql = "UPDATE OR IGNORE rows SET earlier_run_id = ? WHERE rowid = ?"
        return self._database.execute(sql, (run_id, index)).rowcount > 0

    def read_rows(self) -> Iterator[tuple[Row, str]]:
        """Each row with its run id, in the file's order. An unreadable row's id is empty."""
        sql = "SELECT row, coalesce(earlier_run_id, value_key, '') FROM rows ORDER BY rowid"
        return ((_unpickle(pickled), run_id) for pickled, run_id in self._database.execute(sql))

    def read_entries(self) -> Iterator[ManifestEntry]:
        sql = """SELECT coalesce(earlier_run_id, value_key), value_key, raw_key, content_key FROM rows
            WHERE value_key NOTNULL ORDER BY value_key"""
        return map(ManifestEntry._make, self._database.execute(sql))


def _unpickle(pickled: bytes) -> Row:
    row: Row = pickle.loads(pickled)  # written by this process
    return row
