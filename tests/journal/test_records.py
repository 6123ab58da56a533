import json
from hashlib import sha256

from handrail import Approval, Chain, Workflow
from handrail.journal.kinds import RecordKind, WaitKind
from handrail.journal.records import Cursor, NamedState, Record

STORED_CURSOR = {
    "state": "waiting",
    "node": "review",
    "slots": {"": 1},
    "loops": {"loop": 2},
    "elapsed": 0.5,
    "paused": True,
    "wait": {"opened": 2, "since": 10.0, "kind": "approval", "deadline": 20.0, "terms": {"needed": 2}},
    "place": ["packed", 5.0],
    "attempts": 1,
    "crashes": 3,
    "intent": True,
    "notes": {"ask:0": 1},
}


def test_cursor_round_trip_keeps_stored_keys_and_order():
    cursor = Cursor.from_stored(STORED_CURSOR)

    assert (cursor.named_state, cursor.checkpoints) == (NamedState("packed", 5.0), {"ask:0": 1})
    assert (cursor.wait_kind, cursor.wait_parameters) == (WaitKind.APPROVAL, {"needed": 2})
    assert json.dumps(cursor.to_stored()) == json.dumps(STORED_CURSOR)


def test_cursor_update_keeps_unknown_keys():
    wait = {"opened": 2, "since": 10.0, "future": 1, "kind": "future_wait", "deadline": 20.0}
    cursor = Cursor.from_stored({"wait": wait, "future": [2]})

    stored = cursor._replace(paused=True, wait=cursor.wait.postpone(5)).to_stored()

    assert cursor.wait_kind == "future_wait"
    assert json.dumps(stored) == json.dumps(
        {"paused": True, "wait": wait | {"since": 15.0, "deadline": 25.0}, "future": [2]}
    )


def test_record_reads_unknown_kind_and_keys():
    stored = {"kind": "future_kind", "at": 1.0, "info": {"run": "r", "future": 1}, "v": 2, "cursor": {}}
    header = json.dumps(stored).encode()
    record = Record("r", "", 0, header, sha256(header).digest(), None, None)

    assert record.kind == record.fields.kind == "future_kind"
    assert record.origin.replace(run_id="copy").stored == {"run": "copy", "future": 1}


def test_header_is_stored_with_the_released_keys(local_engine):
    def compute_double(value: int) -> int:
        return value * 2

    run = local_engine.run(Workflow("w", Chain(compute_double, Approval("review", roles=["manager"]))), 1)
    records = list(local_engine.journal(run.id))
    started, step, *_, waiting = (json.loads(record.header) for record in records)

    assert [record.kind for record in records[:2]] == [RecordKind.STARTED, RecordKind.STEP]
    assert list(started["info"]) == ["run", "lane", "created", "workflow", "file"]
    assert list(step)[:5] == ["kind", "at", "version", "prev", "node"]
    assert list(step)[-6:] == ["ms", "input", "v", "seq", "digest", "cursor"]
    assert list(waiting["cursor"]["wait"]) == [
        "opened",
        "since",
        "kind",
        "deadline",
        "task",
        "terms",
        "payload",
    ]
