import json

from pydantic import BaseModel

from handrail import Chain, Gathered, Parallel, Sensitive, Swarm, Workflow
from handrail.engines.swarms import Swarms
from handrail.engines.timeline import build_timeline
from handrail.engines.views import serialize_record
from handrail.journal import records
from handrail.patterns.swarm.actions import SwarmActions
from tests.support.history import dump_stored_bytes
from tests.support.swarms import Counting, Job, build_census_workflow

SECRET = "DE89370400440532013000"


class Account(BaseModel):
    iban: Sensitive[str]


class Holder(BaseModel):
    iban: Sensitive[str | None] = None


def dump_masked(engine, run):
    serialized = [serialize_record(engine.store, record, data=True) for record in engine.journal(run.id)]
    return json.dumps([run.as_json(), serialized], default=str)


def raise_lookup_error(account: Account) -> Holder:
    raise LookupError(f"no account {account.iban}")


def load_holder(account: Account) -> Holder:
    return Holder(iban=account.iban)


def test_swarm_masks_a_private_partition_in_names_and_reasons(local_engine):
    def split(account: Account) -> list[Account]:
        return [account]

    def merge(gathered: Gathered[Holder]) -> Gathered[Holder]:
        return gathered

    run = local_engine.run(
        Workflow("w", Swarm(split, raise_lookup_error, merge, partition="iban", minimum=0)), {"iban": SECRET}
    )

    assert (run.output.missing[0].partition, run.output.missing[0].reason) == ("0", "failed")
    assert SECRET not in dump_masked(local_engine, run)


def test_parallel_votes_on_private_fields_and_keeps_them_masked(local_engine):
    run = local_engine.run(
        Workflow("w", Parallel({"a": load_holder, "b": raise_lookup_error})), {"iban": SECRET}
    )

    assert run.output.value.iban == SECRET
    assert SECRET not in dump_masked(local_engine, run)


def test_erase_removes_partition_values(engine, caplog):
    run = engine.run(
        build_census_workflow(Counting(broken=["bob@example.com"]), minimum=1),
        ["ann@example.com", "bob@example.com"],
    )
    timeline = build_timeline(engine, run.id)
    assert sorted(event["partition"] for event in timeline if "partition" in event) == [
        "ann@example.com",
        "bob@example.com",
    ]
    assert Swarms(engine).suggest_deadlines("census")[0].partition == "ann@example.com"

    engine.erase(run.id)

    assert "prune" not in caplog.text
    assert b"example.com" not in dump_stored_bytes(engine, run.id)
    assert "example.com" not in repr([engine.store.list_lanes(run.id), build_timeline(engine, run.id)])
    assert Swarms(engine).suggest_deadlines("census")[0].partition == "region#0"


def test_swarm_continues_lanes_that_format_1_named_by_value(local_engine, monkeypatch, caplog):
    work, visits = Counting(broken=["apac", "amer"]), []

    def record_visit(job: Job) -> Job:
        visits.append(job.region)
        return job

    workflow = build_census_workflow(Chain(record_visit, work), minimum=2)
    with monkeypatch.context() as format_1:
        format_1.setattr(records, "FORMAT_VERSION", 1)
        format_1.setattr(SwarmActions, "_continues_format_1_lanes", lambda actions, frame: True)
        run = local_engine.run(workflow, ["emea", "apac", "amer"])
    assert run.status == "failed"

    work.broken.remove("apac")
    assert local_engine.resume(run.id).output.status == "partial"
    work.broken.clear()

    backfill = local_engine.backfill(run.id)
    assert backfill.output.status == "complete"
    assert sorted(visits) == ["amer", "apac", "emea"]

    for run_id in (backfill.id, run.id):
        caplog.clear()
        local_engine.erase(run_id)
        assert "handrail prune --run" in caplog.text
