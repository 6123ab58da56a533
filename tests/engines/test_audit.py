import csv
import json
import sqlite3
from contextlib import closing
from hashlib import sha256

import pytest

from handrail import Actor, Swarm, Workflow
from handrail.engines import audit
from handrail.engines.verification import verify_export, verify_run
from handrail.errors import InvalidInputError, NotAllowedError, NotFoundError
from handrail.patterns.swarm.models import Gathered
from statemachines.prescription import prescription
from tests.support.actors import MANAGER

pytestmark = pytest.mark.usefixtures("stock")

DOCTOR = Actor("=cmd|'医生-1'", ("doctor",), ip="192.0.2.1")
PHARMACIST = Actor("pharmacist-1", ("pharmacist",), ip="192.0.2.2")


def run_prescription(engine):
    engine.run(prescription, {"patient": "P-77", "medicine": "aspirin", "quantity": 3}, run_id="rx")
    engine.send("rx", "review", actor=DOCTOR)
    with pytest.raises(NotAllowedError):
        engine.send("rx", "approve", actor=DOCTOR)
    engine.pause("rx", actor=MANAGER)
    engine.resume("rx", actor=MANAGER)
    engine.send("rx", "approve", actor=PHARMACIST)
    return engine.send("rx", "dispense", actor=PHARMACIST)


def export_run(engine, path, run_id="rx", **options):
    lines = list(audit.lines(audit.export(engine.store, run_id, **options), path.suffix[1:]))
    path.write_text("".join(lines), encoding="utf-8", newline="")
    return lines


def update_stored_rows(engine, *statements):
    with closing(sqlite3.connect(engine.store.path)) as database, database:
        database.create_function("sha", 1, lambda text: sha256(text.encode()).digest())
        for statement in statements:
            database.execute(statement)


def find_problems(verdict):
    return verdict.finding and (verdict.finding.fault, verdict.finding.lane, verdict.finding.seq)


def test_audit_trail_records_actor_time_and_source_state(engine, tmp_path):
    run = run_prescription(engine)
    rows = [row for row in audit.export(engine.store, "rx") if row["actor"] and row["kind"] != "started"]

    assert [[row[key] for key in ("kind", "from", "to", "event", "actor", "role", "ip")] for row in rows] == [
        ["answer", "draft", "reviewed", "review", DOCTOR.id, "doctor", "192.0.2.1"],
        ["paused", "waiting", "paused", "paused", "manager-1", "manager", "192.0.2.7"],
        ["unpaused", "paused", "waiting", "unpaused", "manager-1", "manager", "192.0.2.7"],
        ["answer", "reviewed", "approved", "approve", "pharmacist-1", "pharmacist", "192.0.2.2"],
        ["answer", "approved", "dispensed", "dispense", "pharmacist-1", "pharmacist", "192.0.2.2"],
        ["refused", "reviewed", "reviewed", "approve", DOCTOR.id, "doctor", "192.0.2.1"],
    ]
    assert all(row["time"].endswith("+00:00") and len(row["definition"]) == 16 for row in rows)
    assert verify_run(engine.store, "rx", [run.final_hash]).ok
    for name in ("trail.jsonl", "trail.csv"):
        assert "P-77" not in "".join(export_run(engine, tmp_path / name))
        assert verify_export(tmp_path / name, [run.final_hash]).ok


def test_csv_export_escapes_formulas(local_engine, tmp_path):
    run_prescription(local_engine)
    cells = [cell for row in csv.reader(export_run(local_engine, tmp_path / "trail.csv")) for cell in row]
    assert f"'{DOCTOR.id}" in cells
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)


AT_3 = "WHERE lane = '' AND seq = 3"
FORGED = "replace(CAST(header AS TEXT), 'doctor', 'nurse')"


@pytest.mark.parametrize(
    ("statements", "finding"),
    [
        ([f"UPDATE journal SET header = {FORGED} {AT_3}"], ("changed", "", 3)),
        ([f"UPDATE journal SET header = {FORGED}, hash = sha({FORGED}) {AT_3}"], ("changed", "", 3)),
        ([f"UPDATE journal SET header = 'x', hash = sha('x') {AT_3}"], ("changed", "", 3)),
        ([f"UPDATE journal SET payload = '{{}}' {AT_3}"], ("changed", "", 3)),
        ([f"UPDATE journal SET payload = NULL {AT_3}"], ("changed", "", 3)),
        ([f"UPDATE journal SET payload = NULL, salt = NULL {AT_3}"], ("changed", "", 3)),
        ([f"DELETE FROM journal {AT_3}"], ("removed", "", 3)),
        (["DELETE FROM journal WHERE lane = '' AND seq = 0"], ("removed", "", 0)),
        (["DELETE FROM journal WHERE lane = '' AND seq > 9"], ("removed", "", 10)),
        (["DELETE FROM journal"], ("removed", "", 0)),
        ([f"UPDATE journal SET header = {FORGED} WHERE lane = '!side'"], ("changed", "!side", 0)),
        (
            [
                "UPDATE journal SET seq = -seq WHERE seq IN (3, 4)",
                "UPDATE journal SET seq = 7 + seq WHERE seq < 0",
            ],
            ("reordered", "", 3),
        ),
    ],
)
def test_verify_locates_tampering_in_the_store(local_engine, tmp_path, statements, finding):
    run_prescription(local_engine)
    update_stored_rows(local_engine, *statements)
    assert find_problems(verify_run(local_engine.store, "rx")) == finding


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        ("DELETE FROM journal", "removed"),
        (f"UPDATE journal SET header = {FORGED}, hash = sha({FORGED})", "changed"),
    ],
)
def test_final_hash_covers_rejected_operations(local_engine, statement, fault):
    run_prescription(local_engine)
    update_stored_rows(local_engine, f"{statement} WHERE lane = '!side'")
    assert find_problems(verify_run(local_engine.store, "rx")) == (fault, "!side", 0)


def test_verify_detects_hidden_truncation_only_with_the_published_hash(local_engine):
    run = run_prescription(local_engine)
    update_stored_rows(local_engine, "DELETE FROM journal WHERE seq > 9", "UPDATE lanes SET seq = 9")
    assert verify_run(local_engine.store, "rx").ok
    assert "truncated or rewritten" in str(verify_run(local_engine.store, "rx", [run.final_hash]).finding)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("edit", "finding"),
    [
        (lambda lines: [*lines[:3], lines[3].replace("doctor", "nurse", 1), *lines[4:]], ("changed", "", 3)),
        (lambda lines: [*lines[:3], lines[3].replace("doctor", "nurse"), *lines[4:]], ("changed", "", 3)),
        (lambda lines: [*lines[:3], "oops\n", *lines[4:]], ("changed", "", 3)),
        (lambda lines: [*lines[:3], *lines[4:]], ("removed", "", 3)),
        (lambda lines: [*lines[:3], lines[4], lines[3], *lines[5:]], ("reordered", "", 3)),
        (lambda lines: [*lines[:4], *lines[3:]], ("added", "", 3)),
        (lambda lines: lines[:9], ("removed", "", 9)),
        (lambda lines: [*lines, "\r\n"], None),
    ],
)
def test_verify_locates_tampering_in_an_export(local_engine, tmp_path, suffix, edit, finding):
    run_prescription(local_engine)
    path = tmp_path / f"trail.{suffix}"
    lines = export_run(local_engine, path)
    heading = lines.pop(0) if suffix == "csv" else ""
    path.write_text("\ufeff" + heading + "".join(edit(lines)), encoding="utf-8", newline="")
    assert find_problems(verify_export(path)) == finding


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_verify_checks_exported_payloads(local_engine, tmp_path, suffix):
    run_prescription(local_engine)
    path = tmp_path / f"trail.{suffix}"
    text = "".join(export_run(local_engine, path, data=True))
    assert verify_export(path).ok
    path.write_text(text.replace("aspirin", "heroin", 1), encoding="utf-8", newline="")
    assert find_problems(verify_export(path)) == ("changed", "", 0)


def test_verify_accepts_an_erased_run(engine, tmp_path):
    run = run_prescription(engine)
    engine.erase("rx", actor=MANAGER)
    verdict = verify_run(engine.store, "rx", [run.final_hash])
    assert verdict.ok
    assert verdict.erased > 0
    export_run(engine, tmp_path / "trail.jsonl", data=True)
    assert verify_export(tmp_path / "trail.jsonl").ok


def test_join_hash_covers_its_branches(local_engine):
    def split(count: int) -> list[int]:
        return list(range(count))

    def return_number(number: int) -> int:
        return number

    def merge(gathered: Gathered[int]) -> int:
        return sum(gathered.results)

    workflow = Workflow("fanned", Swarm(split, return_number, merge))
    for run_id in ("cut", "forged"):
        local_engine.run(workflow, 3, run_id=run_id)
        assert verify_run(local_engine.store, run_id).ok
    lane = local_engine.list_lane_names("cut")[1]
    last = local_engine.store.get_head("forged", lane).seq
    forged = "CAST(header AS TEXT) || ' '"
    update_stored_rows(
        local_engine,
        *(f"DELETE FROM {table} WHERE run_id = 'cut' AND lane = '{lane}'" for table in ("journal", "lanes")),
        f"UPDATE journal SET header = {forged}, hash = sha({forged}) WHERE lane = '{lane}' AND seq = {last}",
    )
    assert verify_run(local_engine.store, "cut").finding.fault == "removed"
    assert "is not what the join" in str(verify_run(local_engine.store, "forged").finding)


@pytest.mark.parametrize("text", ["", "hello", json.dumps({"run": "rx"}), "\x00\xff"])
def test_verify_rejects_a_foreign_file(local_engine, tmp_path, text):
    (tmp_path / "other").write_text(text)
    with pytest.raises(InvalidInputError, match="not an export"):
        verify_export(tmp_path / "other")
    with pytest.raises(NotFoundError):
        verify_run(local_engine.store, "absent")
