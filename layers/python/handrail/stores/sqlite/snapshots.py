"""Lets a reader use a store of an earlier format without migrating it."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from handrail.errors import StoreError
from handrail.stores.sqlite.schema import MIGRATIONS


@contextmanager
def copy_if_outdated(path: Path) -> Iterator[Path]:
    """Yield `path`, or a temporary copy if opening it would migrate it and lock the earlier release out.

    Call it before this process opens the store: closing a connection drops the process's POSIX locks.
    """
    with tempfile.TemporaryDirectory(prefix="handrail-") as directory:
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as source:
                [(version,)] = source.execute("PRAGMA user_version")
                if 0 < version < len(MIGRATIONS):
                    with closing(sqlite3.connect(Path(directory, path.name))) as target:
                        source.backup(target)
                    path = Path(directory, path.name)
        except sqlite3.Error as error:
            raise StoreError(f"the store {path} cannot be used: {error}") from error
        yield path
