"""A full disk, and a store file that is locked or damaged: a clear error, and nothing lost."""

import resource
import sqlite3
from contextlib import closing, contextmanager, suppress

import pytest

from handrail import Chain, LocalEngine, Workflow
from handrail.engines.verification import verify_run
from handrail.errors import HandrailError, InvalidInputError, StoreError
from handrail.stores.sqlite import database
from handrail.testing import skip_time
from tests.chaos import execution_log
from tests.chaos.builders import build_add, build_approval, build_sleep
from tests.chaos.sampling import create_rng, select_size
from tests.chaos.scenarios import MANAGER


def build_large_text(n: int) -> str:
    return "x" * 3_000_000


def measure(text: str) -> int:
    return len(text)


@contextmanager
def limit_file_size(size):
    """The kernel refuses the write. Python ignores the signal that comes with that."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def limit_page_count(engine):
    """Make SQLite fail with "database or disk is full"."""
    engine.store._database._writer.execute("PRAGMA max_page_count=100")
    yield
    engine.store._database._writer.execute("PRAGMA max_page_count=1000000")


@pytest.mark.parametrize("full", [limit_page_count, lambda engine: limit_file_size(2_000_000)])
def test_full_disk_stops_a_run_until_space_is_freed(local_engine, full):
    workflow = Workflow("w", Chain(build_add("a"), build_large_text, measure))
    with full(local_engine), pytest.raises(StoreError, match=r"runs\.db cannot be used: .*disk"):
        local_engine.run(workflow, 0, run_id="r")
    assert local_engine.get("r").interrupted

    assert local_engine.resume("r").output == 3_000_000
    assert len(execution_log.executions) == 1
    assert verify_run(local_engine.store, "r").ok


def test_locked_store_allows_reads_and_rejects_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.05)
    engine = LocalEngine(tmp_path / "runs.db")
    run = engine.run(Workflow("w", Chain(build_approval("ok"), build_add("a"))), 0)

    with closing(sqlite3.connect(engine.store.path, isolation_level=None)) as intruder:
        intruder.execute("BEGIN EXCLUSIVE")
        [task] = LocalEngine(engine.store.path).tasks()
        with pytest.raises(StoreError, match=r"runs\.db cannot be used: database is locked"):
            engine.approve(task.id, actor=MANAGER)

    assert engine.get(run.id).status == "waiting"
    assert engine.approve(task.id, actor=MANAGER).output == 1


@pytest.mark.parametrize("kind", ["text", "another program's"])
def test_foreign_file_is_rejected_and_left_unchanged(tmp_path, kind):
    path = tmp_path / "runs.db"
    if kind == "text":
        path.write_text("sku,price\n" * 100)
    else:
        with closing(sqlite3.connect(path)) as other:
            other.execute("CREATE TABLE customers (name)")
    before = path.read_bytes()

    with pytest.raises(StoreError, match=r"runs\.db"):
        LocalEngine(path)

    assert path.read_bytes() == before


def test_in_memory_store_is_rejected():
    with pytest.raises(InvalidInputError, match="always a file"):
        LocalEngine(":memory:")


def test_corrupt_store_returns_the_correct_result_or_a_clear_error(tmp_path, record_property):
    workflow = Workflow("w", Chain(build_add("a"), build_approval("ok"), build_add("b")))
    with LocalEngine(tmp_path / "sound.db") as engine:
        for n in range(8):
            engine.run(workflow, 100 * n, run_id=f"r{n}")
    sound, rng = (tmp_path / "sound.db").read_bytes(), create_rng("damage")
    used = [location for location, byte in enumerate(sound) if byte]

    for trial in range(trials := select_size(15, 300)):
        damaged, location = bytearray(sound), rng.choice(used)
        damage_kind = rng.choice(["bit", "bit", "sector", "tail"])
        if damage_kind == "bit":
            damaged[location] ^= 1 << rng.randrange(8)
        else:
            damaged[location : location + 512 if damage_kind == "sector" else None] = bytes(
                512 * (damage_kind == "sector")
            )
        (path := tmp_path / f"{trial}.db").write_bytes(damaged)
        with suppress(StoreError), LocalEngine(path, [workflow]) as engine:
            engine.store._database._writer.execute("PRAGMA synchronous=OFF")
            with suppress(HandrailError):
                engine.runs()
            for n in range(8):
                with suppress(HandrailError):
                    for task in engine.tasks(run_id=f"r{n}"):
                        run = engine.approve(task.id, actor=MANAGER)
                        assert run.output == 100 * n + 2, (damage_kind, location, run)
    record_property("damaged store files", trials)


def test_sweep_continues_past_a_corrupt_run(local_engine):
    workflow = Workflow("w", Chain(build_sleep("nap"), build_add("a")))
    for run_id in ("damaged", "sound"):
        local_engine.run(workflow, 0, run_id=run_id)
    with closing(sqlite3.connect(local_engine.store.path)) as raw, raw:
        raw.execute("UPDATE journal SET header = x'00' WHERE run_id = 'damaged'")

    skip_time(10**7)
    with pytest.raises(StoreError, match='run "damaged" is damaged'):
        local_engine.sweep()

    assert local_engine.get("sound").output == 1
