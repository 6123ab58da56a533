"""Threads that write to SQLite at the same moment share a commit."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from handrail.stores.sqlite.database import Database
from tests.support.polling import wait_until


def test_shared_commit_returns_each_writer_its_own_result(tmp_path):
    writer_count, is_leading, unblock = 40, threading.Event(), threading.Event()

    def block_commit(connection):
        is_leading.set()
        return unblock.wait(60)

    with closing(Database(tmp_path / "runs.db", [])) as database, ThreadPoolExecutor(64) as pool:
        pool.submit(database.write, block_commit)
        assert is_leading.wait(60)
        futures = [pool.submit(database.write, lambda _, index=index: index) for index in range(writer_count)]
        wait_until(lambda: len(database._queue) == writer_count)
        unblock.set()

        assert [future.result(60) for future in futures] == list(range(writer_count))
