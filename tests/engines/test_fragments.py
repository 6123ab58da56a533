"""A run stores each large field once, and erasure, masking, forks, retention and audits still hold."""

import json
import random
import sqlite3
from contextlib import closing

import pytest
from pydantic import BaseModel

from handrail import (
    Approval,
    Chain,
    Delegate,
    FixRequest,
    Gathered,
    Loop,
    Parallel,
    Sensitive,
    Swarm,
    Violation,
    Workflow,
    step,
)
from handrail.aws_clients import get_client
from handrail.engines import audit
from handrail.engines.evaluation.runner import evaluate
from handrail.engines.replay import replay
from handrail.engines.retention import list_expired_runs, prune_runs
from handrail.engines.verification import verify_export, verify_run
from handrail.errors import ConflictError, StoreError
from handrail.patterns.delegate import Goal
from handrail.runtime.fragment_cache import clear_fragments
from handrail.stores.sqlite.store import SqliteStore
from tests.support.actors import MANAGER

NOTES = [f"é{random.Random(index).randbytes(50).hex()}" for index in range(300)]
INPUT = {"count": 2, "notes": NOTES}


class Case(BaseModel):
    count: int
    notes: list[str]


def decrement(case: Case) -> Case:
    return Case(count=case.count - 1, notes=case.notes)


def check(case: Case) -> list[Violation]:
    return [Violation(error_code="LEFT", field_path="$.count", actual=case.count)] if case.count else []


def decrement_draft(request: FixRequest[Case]) -> Case:
    return decrement(request.current)


class Reading(BaseModel):
    notes: list[str] | None


def report_notes(case: Case) -> Reading:
    return Reading(notes=case.notes)


def split(case: Case) -> list[Case]:
    return [case] * 3


def take_first(gathered: Gathered[Case]) -> Case:
    return gathered.results[0]


def plan(case: Case) -> dict[str, Goal[Case]]:
    return {"a": Goal(task=case), "b": Goal(task=case)}


CHAIN = Workflow("chain", Chain(step(decrement, name="first"), step(decrement, name="second")))
FLOWS = {
    "chain": CHAIN,
    "approval": Workflow("approval", Chain(decrement, Approval("ok", roles=["manager"]))),
    "loop": Workflow("loop", Loop(check, decrement_draft)),
    "parallel": Workflow("parallel", Parallel(dict.fromkeys("abc", report_notes))),
    "swarm": Workflow("swarm", Swarm(split, decrement, take_first)),
    "delegate": Workflow("delegate", Delegate(plan, dict.fromkeys("ab", decrement))),
}


def list_fragments(engine):
    """Return one item for each stored copy of a large value, in any run."""
    if isinstance(engine.store, SqliteStore):
        return engine.store._database.query("SELECT run_id FROM fragments")
    return (
        get_client("s3")
        .list_object_versions(Bucket=engine.store.bucket, Prefix="payloads/")
        .get("Versions", [])
    )


@pytest.mark.parametrize("name", FLOWS)
def test_run_stores_an_unchanged_field_once(engine, name):
    run = engine.run(FLOWS[name], INPUT)
    clear_fragments()
    if name == "approval":
        run = engine.approve(engine.tasks()[0].id, edits={"count": 7}, actor=MANAGER)

    assert json.dumps(NOTES) in json.dumps(run.as_json()["output"])
    assert len(list_fragments(engine)) == 1
    assert not any(
        NOTES[0].encode() in engine.store.get_stored_payload(each) for each in engine.journal(run.id)
    )
    assert verify_run(engine.store, run.id).ok


def test_fork_has_its_own_fragments_and_outlives_its_original(engine):
    engine.run(CHAIN, INPUT, run_id="original")

    engine.fork("original", "second", new_id="fork")
    prune_runs(
        engine.store, [r for r in list_expired_runs(engine.store, 0) if r.run_id == "original"], MANAGER
    )
    clear_fragments()

    assert engine.get("fork").output == Case(count=0, notes=NOTES)
    assert len(list_fragments(engine)) == 1


def test_replay_reads_the_fragments_of_the_recorded_input(engine):
    run = engine.run(CHAIN, INPUT)
    clear_fragments()

    assert replay(engine, run.id, "second").same


def test_evaluation_reruns_a_run_with_fragments(local_engine):
    local_engine.run(FLOWS["loop"], INPUT)
    clear_fragments()

    assert [case.verdict for case in evaluate(FLOWS["loop"], local_engine).cases] == ["same"]


def test_erase_removes_fragments_and_the_trail_still_verifies(engine):
    run = engine.run(FLOWS["parallel"], INPUT)

    engine.erase(run.id)

    assert list_fragments(engine) == []
    assert not any(map(engine.store.get_payload, engine.journal(run.id)))
    assert verify_run(engine.store, run.id).ok
    if isinstance(engine.store, SqliteStore):
        assert not any(
            NOTES[9].encode() in path.read_bytes() for path in engine.store.path.parent.glob("*.db*")
        )


@pytest.mark.parametrize("is_pruned", [False, True], ids=["erased", "pruned"])
@pytest.mark.parametrize("size", [40_000, 15_000], ids=["fragments", "one payload"])
def test_repeated_start_does_not_restore_the_input_of_a_removed_run(engine, size, is_pruned):
    def count_fields(fields: dict[str, str]) -> int:
        return len(fields)

    fields = {name: random.Random(name).randbytes(size // 2).hex() for name in "abc"}
    workflow = Workflow("fields", count_fields)
    engine.run(workflow, fields, run_id="r")
    if is_pruned:
        prune_runs(engine.store, list(list_expired_runs(engine.store, 0)), MANAGER)
    else:
        engine.erase("r")

    with pytest.raises(ConflictError):
        engine.run(workflow, fields, run_id="r")

    assert list_fragments(engine) == []


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_export_has_whole_payloads_and_detects_a_changed_fragment(local_engine, tmp_path, suffix):
    run, path = local_engine.run(CHAIN, INPUT), tmp_path / f"trail.{suffix}"
    text = "".join(audit.lines(audit.export(local_engine.store, run.id, data=True), suffix))
    assert text.count(NOTES[9]) == 3

    path.write_text(text, encoding="utf-8", newline="")
    assert verify_export(path).ok
    path.write_text(text.replace(NOTES[9], NOTES[8], 1), encoding="utf-8", newline="")
    assert not verify_export(path).ok


@pytest.mark.parametrize("statement", ["UPDATE fragments SET data = '[]'", "DELETE FROM fragments"])
def test_damaged_fragment_fails_verification_and_is_never_read(local_engine, statement):
    run = local_engine.run(CHAIN, INPUT)
    with closing(sqlite3.connect(local_engine.store.path)) as database, database:
        database.execute(statement)
    clear_fragments()

    assert not verify_run(local_engine.store, run.id).ok
    with pytest.raises(StoreError, match="damaged"):
        _ = local_engine.get(run.id).output


class Patient(Case):
    first: Sensitive[str]
    second: Sensitive[str] = ""
    history: Sensitive[list[str]] = []


def test_unchanged_field_is_masked_where_it_quotes_a_value_that_became_sensitive(engine):
    def add_identifier(patient: Patient) -> Patient:
        return patient.model_copy(update={"second": "B-222"})

    def add_quoting_note(patient: Patient) -> Patient:
        return patient.model_copy(update={"notes": [*patient.notes, patient.history[5]]})

    notes, history = ["seen A-111 and B-222 today", *NOTES[:200]], [note[::-1] for note in NOTES]
    run_input = {"count": 0, "notes": notes, "first": "A-111", "history": history}
    run = engine.run(Workflow("patients", Chain(add_identifier)), run_input)
    quoting_run = engine.run(
        Workflow("quotes", Chain(step(add_identifier, name="keep"), add_quoting_note)), run_input
    )

    assert run.output.notes == notes
    assert run.as_json()["output"]["notes"][0] == "seen ******** and ******** today"
    assert run.as_json()["output"]["history"] == "********"
    assert quoting_run.as_json()["output"]["notes"][-1] == "********"


def test_value_that_looks_like_a_placeholder_stays_data(local_engine):
    def echo(value: dict) -> dict:
        return value

    value = {"notes": NOTES, "key": {"$fragment": "0" * 64}, "text": f'{{"$fragment":"{"0" * 64}"}}'}
    run = local_engine.run(Workflow("echo", echo), value)
    clear_fragments()

    assert local_engine.get(run.id).output == value
