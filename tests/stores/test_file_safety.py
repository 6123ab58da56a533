"""The local store keeps its data and locks when its files are copied or its process forks."""

import json
import multiprocessing
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from handrail import LocalEngine, Workflow
from handrail.errors import ConflictError, StoreError
from handrail.journal.records import ROOT
from handrail.stores.sqlite import database

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")
TIMEOUT = 60


def double_number(number: int) -> int:
    return number * 2


DOUBLING = Workflow("doubling", double_number)


@pytest.fixture
def store_path(tmp_path):
    return tmp_path / "store/runs.db"


def query_externally(path, sql):
    """Run `sql` in another process with plain SQLite, which deletes the WAL if it finds no other lock."""
    program = """import sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
print(*connection.execute(sys.argv[2]).fetchone())
connection.close()"""
    return subprocess.check_output([sys.executable, "-S", "-c", program, path, sql], text=True).strip()


def count_completed_runs(path):
    return int(query_externally(path, "SELECT count(*) FROM lanes WHERE status = 'completed'"))


def read_store_files(path):
    for file in path.parent.iterdir():
        file.read_bytes()


def run_in_child(target):
    child = FORK.Process(target=target, daemon=True)
    child.start()
    child.join(TIMEOUT)
    assert child.exitcode == 0


def run_backup(*arguments):
    command = [sys.executable, "-m", "handrail.cli", "backup", "--json", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def copy_directory(path):
    shutil.copytree(path.parent, path.parent.with_name("copy"))


def open_through_symlink(path):
    (link := path.parent.with_name("link.db")).symlink_to(path)
    with LocalEngine(link) as engine:
        engine.runs()


@pytest.mark.parametrize("disturb", [copy_directory, read_store_files, open_through_symlink])
def test_store_keeps_runs_and_claims_when_its_files_are_opened_and_closed(store_path, disturb):
    with LocalEngine(store_path) as engine:
        engine.run(DOUBLING, 0)
        assert engine.store.acquire_lease("live", ROOT, 0)
        disturb(store_path)
        assert count_completed_runs(store_path) == 1
        engine.run(DOUBLING, 1)
        assert count_completed_runs(store_path) == 2
        run_in_child(lambda: sys.exit(LocalEngine(store_path).store.acquire_lease("live", ROOT, 0)))


def test_transaction_excludes_other_writers_after_posix_locks_are_dropped(store_path, monkeypatch):
    ready, finished = FORK.Event(), FORK.Event()

    def write_concurrently():
        monkeypatch.setattr(database, "BUSY_SECONDS", 0.05)
        assert ready.wait(TIMEOUT)
        with pytest.raises(StoreError, match="locked"):
            LocalEngine(store_path).store.put_blob("child", b"")
        finished.set()

    def drop_locks(connection):
        connection.execute("INSERT INTO blobs VALUES ('parent', x'01')")
        read_store_files(store_path)
        ready.set()
        child.join(TIMEOUT)

    with LocalEngine(store_path) as engine:
        (child := FORK.Process(target=write_concurrently, daemon=True)).start()
        engine.store._database.write(drop_locks)
        assert finished.is_set()
        assert engine.store.get_blob("parent") == b"\x01"


def test_query_excludes_checkpoints_after_posix_locks_are_dropped(store_path):
    def attempt_checkpoint():
        read_store_files(store_path)
        return query_externally(store_path, "PRAGMA wal_checkpoint(PASSIVE)")

    with LocalEngine(store_path) as engine:
        engine.run(DOUBLING, 0)
        engine.store._database._writer.create_function("attempt_checkpoint", 0, attempt_checkpoint)
        [(result,)] = engine.store._database.query("SELECT attempt_checkpoint() FROM lanes")
    assert result.split()[2] == "0"  # the number of checkpointed frames


def test_engine_close_keeps_the_locks_of_the_applications_own_connection(store_path):
    with LocalEngine(store_path):
        connection = sqlite3.connect(store_path, isolation_level=None)
        connection.execute("SELECT * FROM blobs").fetchall()
    with closing(connection):
        count_completed_runs(store_path)
        connection.execute("INSERT INTO blobs VALUES ('key', x'')")
        assert query_externally(store_path, "SELECT count(*) FROM blobs") == "1"


def test_engine_close_leaves_no_descriptor_or_wal(store_path):
    with LocalEngine(store_path) as engine, LocalEngine(store_path) as other_engine:
        other_engine.get(engine.run(DOUBLING, 0).id)
    assert not [file for file in psutil.Process().open_files() if str(store_path) in file.path]
    assert sorted(file.name for file in store_path.parent.iterdir()) == ["runs.db", "runs.db-locks"]


@pytest.mark.parametrize("inherited", [True, False])
def test_child_keeps_its_runs_when_the_parent_closes(store_path, inherited):
    child_ready, parent_closed = FORK.Event(), FORK.Event()

    def run_workflows():
        engine = parent_engine if inherited else LocalEngine(store_path)
        engine.run(DOUBLING, 0)
        child_ready.set()
        assert parent_closed.wait(TIMEOUT)
        engine.run(DOUBLING, 1)

    with LocalEngine(store_path) as parent_engine:
        parent_engine.run(DOUBLING, 2)
        (child := FORK.Process(target=run_workflows, daemon=True)).start()
        assert child_ready.wait(TIMEOUT)
    count_completed_runs(store_path)
    parent_closed.set()
    child.join(TIMEOUT)
    assert count_completed_runs(store_path) == 3


def test_live_run_stays_claimed_when_the_engine_is_closed_in_either_process(store_path):
    started, finish = threading.Event(), threading.Event()

    def block_step(number: int) -> int:
        started.set()
        assert finish.wait(TIMEOUT)
        return number

    def close_and_resume():
        engine.store.release_lease("live", ROOT)
        engine.__exit__()
        with pytest.raises(ConflictError, match="another worker"):
            engine.resume("live")

    with LocalEngine(store_path) as engine, ThreadPoolExecutor() as pool:
        future = pool.submit(engine.run, Workflow("blocking", block_step), 7, run_id="live")
        assert started.wait(TIMEOUT)
        try:
            engine.__exit__()
            run_in_child(close_and_resume)
            assert not LocalEngine(store_path).get("live").interrupted
        finally:
            finish.set()
        assert future.result().output == 7
        assert count_completed_runs(store_path) == 1


def test_claim_ends_with_its_process_while_a_forked_child_lives(store_path):
    read_end, write_end = os.pipe()
    child_started = FORK.Event()

    def claim_and_die():
        engine = LocalEngine(store_path)
        engine.store.acquire_lease("live", ROOT, 0)
        if os.fork() == 0:
            os.close(write_end)
            child_started.set()
            os.read(read_end, 1)
            os._exit(0)
        child_started.wait(TIMEOUT)
        os.kill(os.getpid(), signal.SIGKILL)

    (parent := FORK.Process(target=claim_and_die)).start()
    parent.join()
    try:
        assert not LocalEngine(store_path).store.is_leased("live", ROOT)
    finally:
        os.close(write_end)
        os.close(read_end)


@pytest.mark.parametrize(("leave_step", "expected_exit_code"), [(int, 0), (sys.exit, 3)])
def test_child_that_leaves_a_step_does_not_drive_the_run(store_path, leave_step, expected_exit_code):
    def fork_child(number: int) -> int:
        if (child_id := os.fork()) == 0:
            return leave_step(number)
        return os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1])

    with LocalEngine(store_path) as engine:
        assert engine.run(Workflow("forking", fork_child), 3).output == expected_exit_code


def test_fork_during_concurrent_writes_loses_nothing(store_path):
    stop = threading.Event()

    def write_until_stopped():
        run_count = 0
        while not stop.is_set():
            run_count += engine.run(DOUBLING, 1).status == "completed"
        return run_count

    with LocalEngine(store_path) as engine, ThreadPoolExecutor() as pool:
        engine.run(DOUBLING, 0)
        futures = [pool.submit(write_until_stopped) for _ in range(3)]
        try:
            for _ in range(5):
                run_in_child(lambda: engine.run(DOUBLING, 2))
                read_store_files(store_path)
        finally:
            stop.set()
        expected_count = 6 + sum(future.result() for future in futures)
        assert count_completed_runs(store_path) == expected_count
        assert query_externally(store_path, "PRAGMA integrity_check") == "ok"


def test_backup_copies_an_open_store_to_one_private_file(store_path, tmp_path):
    output_path = tmp_path / "backups/monday.db"
    with LocalEngine(store_path) as engine:
        engine.run(DOUBLING, 21, run_id="before")
        result = run_backup(output_path, "--store", store_path)
        engine.run(DOUBLING, 1, run_id="after")
    assert json.loads(result.stdout)["path"] == str(output_path)
    assert list(output_path.parent.iterdir()) == [output_path]
    assert output_path.stat().st_mode & 0o777 == 0o600
    with LocalEngine(output_path) as restored:
        assert [run.id for run in restored.runs()] == ["before"]
        assert restored.get("before").output == 42


@pytest.mark.parametrize(
    ("output_name", "store_name", "expected_message"),
    [
        ("runs.db", "runs.db", "already exists"),
        ("runs.db-journal", "runs.db", "reserved by the store"),
        ("copy.db", "mistyped.db", "there is no store"),
    ],
)
def test_backup_rejects_an_invalid_path_and_changes_nothing(
    store_path, output_name, store_name, expected_message
):
    with LocalEngine(store_path) as engine:
        engine.run(DOUBLING, 0)
    result = run_backup(store_path.with_name(output_name), "--store", store_path.with_name(store_name))
    assert result.returncode == 2
    assert expected_message in result.stdout + result.stderr
    assert sorted(file.name for file in store_path.parent.iterdir()) == ["runs.db", "runs.db-locks"]
    assert count_completed_runs(store_path) == 1
