"""The local store: one SQLite file, with leases as operating-system locks on a second file."""

import os
import tempfile
from pathlib import Path

from handrail.errors import InvalidInputError
from handrail.stores.base import Store
from handrail.stores.sqlite.database import Database
from handrail.stores.sqlite.documents import SqliteBlobs, SqliteDocuments
from handrail.stores.sqlite.index import SqliteIndex
from handrail.stores.sqlite.journal import SqliteJournal
from handrail.stores.sqlite.locks import LockFile
from handrail.stores.sqlite.schema import MIGRATIONS
from handrail.stores.sqlite.search import SqliteSearch


class SqliteStore(SqliteJournal, SqliteIndex, SqliteSearch, SqliteDocuments, SqliteBlobs, Store):
    """A store in the SQLite file at `path`, which threads and processes may share."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.address = str(self.path)
        self._database = Database(self.path, MIGRATIONS)
        self._locks = LockFile(self.path.with_name(self.path.name + "-locks"))

    def close(self) -> None:
        """Close the file. A later call reopens it, so a Run stays readable after its engine is closed."""
        self._database.close()
        self._locks.close()

    def write_backup(self, output_path: Path) -> None:
        """Write a consistent snapshot of the store to one new file, without blocking other processes.

        Args:
            output_path: The file to create. It appears only when it is complete and on disk.

        Raises:
            InvalidInputError: `output_path` exists, or collides with the files of a store.
            StoreError: The store cannot be read, or the copy cannot be written.
        """
        output_path = output_path.parent.resolve() / output_path.name
        # SQLite would apply a leftover write-ahead log to the copy.
        for suffix in ("", "-wal", "-journal"):
            if os.path.lexists(existing_path := f"{output_path}{suffix}"):
                raise InvalidInputError(f"{existing_path} already exists; back up to a new file name")
        if str(output_path) in (f"{self.path}{suffix}" for suffix in ("-wal", "-shm", "-journal", "-locks")):
            raise InvalidInputError(f"{output_path} is reserved by the store; back up to another file name")
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=output_path.parent) as directory:
            (temporary_path := Path(directory, "snapshot")).touch(0o600)
            self._database.query("VACUUM INTO ?", [str(temporary_path)])
            _sync_path(temporary_path)
            temporary_path.rename(output_path)
        _sync_path(output_path.parent)

    def acquire_lease(self, run_id: str, lane: str, until: float) -> bool:
        return self._locks.acquire(f"{run_id}/{lane}")

    def release_lease(self, run_id: str, lane: str) -> None:
        self._locks.release(f"{run_id}/{lane}")

    def is_leased(self, run_id: str, lane: str) -> bool:
        return self._locks.is_held(f"{run_id}/{lane}")


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
