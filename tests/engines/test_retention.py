import sqlite3

import pytest
from pydantic import BaseModel

from handrail import Actor, Agent, Approval, Budget, Chain, File, Gathered, Swarm, WaitFor, Workflow
from handrail.aws_clients import get_client
from handrail.engines import retention
from handrail.errors import ConflictError, NotAllowedError, NotFoundError, StoreError
from handrail.testing import skip_time
from handrail.testing.models import ScriptedModel
from tests.support import metered_workflows
from tests.support.cli import invoke
from tests.support.metered_workflows import Note

CLERK, DAY = Actor("clerk-1", ("clerk",)), 86_400


class Claim(BaseModel):
    photo: File
    text: str = "a b"


def read(claim: Claim) -> Note:
    return Note(text=f"{len(claim.photo.read())} {claim.text}")


def return_claim(claim: Claim) -> Claim:
    return claim


def prune(engine, seconds=DAY):
    return retention.prune_runs(engine.store, retention.list_expired_runs(engine.store, seconds), CLERK)


def dump_store(engine):
    """The key of every item in the store, as text."""
    if not hasattr(engine, "settings"):
        with sqlite3.connect(engine.store.path) as database:
            keys = {"journal": "run_id", "lanes": "run_id", "keys": "run_id", "blobs": "key"}
            keys["documents"] = "space || key"
            return [
                key
                for table, name in keys.items()
                for (key,) in database.execute(f"SELECT {name} FROM {table}")
            ]
    settings = engine.settings
    keys = [
        item["lane"]["S"][:-1]
        for item in get_client("dynamodb").scan(TableName=settings.journal_table)["Items"]
    ]
    keys += [
        item["pk"]["S"] + item["sk"]["S"]
        for item in get_client("dynamodb").scan(TableName=settings.index_table)["Items"]
    ]
    return keys + [
        each["Key"]
        for each in get_client("s3").list_object_versions(Bucket=settings.bucket).get("Versions", [])
    ]


def test_prune_leaves_only_the_run_id(engine):
    model = ScriptedModel(lambda request: {"text": "x y"})
    flow = Chain(
        read,
        Agent("shorten", prompt="Shorten", input=Note, output=Note, model=model),
        Swarm(
            metered_workflows.words,
            metered_workflows.build_identity_step("return_claim"),
            metered_workflows.rejoin,
        ),
        Approval("sign", roles=["clerk"], timeout=DAY),
        WaitFor("paid"),
    )
    workflow = Workflow("claims", flow, budget=Budget(tokens=1_000_000))
    claim = {
        "photo": engine.upload(workflow, b"dent", "a.png").id,
        "text": metered_workflows.generate_random_text(40_000),
    }
    engine.run(workflow, claim, run_id="old-run")
    [task] = engine.tasks()
    with pytest.raises(NotAllowedError):
        engine.approve(task.id, actor=Actor("visitor"))
    engine.send("old-run", "paid", key="once")
    assert engine.approve(task.id, actor=CLERK).status == "completed"
    assert prune(engine) == []

    skip_time(DAY + 1)
    assert prune(engine) == ["old-run"]

    assert [key for key in dump_store(engine) if "old-run" in key or "file_" in key] == ["old-run"]
    assert engine.runs() == []
    with pytest.raises(NotFoundError):
        engine.get("old-run")
    with pytest.raises(ConflictError, match="was pruned"):
        engine.run(metered_workflows.routed, {"text": "a"}, run_id="old-run")
    skip_time(61)
    engine.sweep()  # on AWS the refused start had made itself due
    assert engine.runs() == []


def test_prune_keeps_unfinished_runs_and_shared_files(local_engine):
    workflow = Workflow("claims", WaitFor("go"), input=Claim)
    photo = local_engine.upload(workflow, b"dent", "a.png")
    for run_id in ("cancelled", "waiting", "ends-late"):
        local_engine.run(workflow, {"photo": photo}, run_id=run_id)
    local_engine.cancel("cancelled")
    skip_time(2 * DAY)
    local_engine.cancel("ends-late")
    assert prune(local_engine) == ["cancelled"]
    assert photo.read(local_engine.store) == b"dent"


def test_prune_keeps_a_fork_and_its_file(local_engine):
    workflow = Workflow("claims", Chain(return_claim, read))
    photo = local_engine.upload(workflow, b"dent", "a.png")
    local_engine.run(workflow, {"photo": photo}, run_id="original")
    skip_time(2 * DAY)
    local_engine.fork("original", "read", new_id="copy")
    assert prune(local_engine) == ["original"]
    assert local_engine.fork("copy", "read").output.text == "4 a b"


def test_prune_keeps_a_concurrently_resumed_run(local_engine):
    outcomes = [ValueError("down")]

    def call(note: Note) -> Note:
        if outcomes:
            raise outcomes.pop()
        return note

    local_engine.run(Workflow("calling", call), {"text": "a"}, run_id="r")
    listed = retention.list_expired_runs(local_engine.store, -1)
    local_engine.resume("r")
    assert len(listed) == 1
    assert retention.prune_runs(local_engine.store, listed, CLERK) == []
    assert local_engine.get("r").status == "completed"


def test_prune_completes_an_interrupted_prune(aws_engine):
    aws_engine.run(metered_workflows.fanned, {"text": "a b"}, run_id="old-run")
    skip_time(DAY + 1)
    deletes = []

    def fail_every_third(call):
        if call.operation == "DeleteItem":
            deletes.append(call)
            if len(deletes) % 3 == 0:
                raise StoreError("the connection was lost")

    aws_engine.lambdas.before.append(fail_every_third)
    for _ in range(20):
        try:
            prune(aws_engine)
            break
        except StoreError:
            with pytest.raises(NotFoundError):
                aws_engine.get("old-run")
    assert [key for key in dump_store(aws_engine) if "old-run" in key] == ["old-run"]


def test_prune_command_deletes_nothing_by_default(local_engine):
    local_engine.run(metered_workflows.routed, {"text": "a"}, run_id="r")
    skip_time(100 * DAY)

    def prune_runs(*options):
        return invoke("prune", *options, "--store", local_engine.store.path, "--json").json["pruned"]

    assert (
        prune_runs()
        == prune_runs("--older-than", "1y")
        == prune_runs("--older-than", "90d", "--status", "failed")
        == []
    )
    assert prune_runs("--older-than", "90d", "--workflow", "other") == []
    assert prune_runs("--older-than", "90d", "--dry-run") == prune_runs("--older-than", "90d") == ["r"]
    assert local_engine.runs() == []
    assert invoke("prune", "--older-than", "6m", "--store", local_engine.store.path).code == 2


def test_prune_command_deletes_one_finished_run(local_engine):
    for run_id in ("first", "second"):
        local_engine.run(metered_workflows.routed, {"text": "a"}, run_id=run_id)
    local_engine.run(Workflow("waiting", WaitFor("signal", timeout=DAY)), None, run_id="open")

    def prune_run(run_id):
        return invoke("prune", "--run", run_id, "--store", local_engine.store.path, "--json")

    assert prune_run("first").json["pruned"] == ["first"]
    assert [prune_run(run_id).code for run_id in ("open", "unknown")] == [2, 2]
    assert {run.id for run in local_engine.runs()} == {"second", "open"}


def test_erase_of_a_pruned_run_names_its_forks_and_backfills(engine):
    def list_numbers(count: int) -> list[int]:
        return list(range(count))

    def compute_reciprocal(number: int) -> float:
        return 1 / number

    def add_up(gathered: Gathered[float]) -> float:
        return sum(gathered.results)

    engine.run(
        Workflow("sums", Swarm(list_numbers, compute_reciprocal, add_up, quorum=2)), 3, run_id="original"
    )
    skip_time(2 * DAY)
    copy_ids = [engine.fork("original", "add_up", new_id="copy").id, engine.backfill("original").id]
    for copy_id in copy_ids:
        engine.wait(copy_id)
    assert prune(engine) == ["original"]
    with pytest.raises(ConflictError) as refusal:
        engine.erase("original")
    assert refusal.value.details["copies"] == copy_ids
    for copy_id in copy_ids:
        engine.erase(copy_id)
    assert engine.erase("original") is None


def test_erase_completes_an_interrupted_prune(local_engine, monkeypatch):
    def fail_removal(*args):
        raise StoreError("the disk is full")

    local_engine.run(metered_workflows.routed, {"text": "a"}, run_id="old-run")
    with monkeypatch.context() as patch, pytest.raises(StoreError):  # noqa: PT012
        patch.setattr(local_engine.store, "remove_run", fail_removal)
        prune(local_engine, -1)
    assert local_engine.erase("old-run") is None
    assert [key for key in dump_store(local_engine) if "old-run" in key] == ["old-run"]
