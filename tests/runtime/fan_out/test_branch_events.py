"""Events that are addressed to one branch of a fan-out."""

import json

import pytest
from pydantic import BaseModel

from handrail import (
    Chain,
    Gathered,
    Parallel,
    Sensitive,
    Swarm,
    SwarmAgent,
    WaitFor,
    Workflow,
    WorkflowContext,
    workflow,
)
from handrail.engines.views import serialize_record
from handrail.errors import ConflictError, InvalidInputError
from tests.support.cli import invoke
from tests.support.swarms import Job, split

REPLY = WaitFor("reply", payload=int)
SUPPLIERS = ["sales@example.com", "sales_example.com"]


def list_results(gathered: Gathered[int]) -> list[int]:
    return gathered.results


def build_swarm(work=REPLY, **options):
    return Swarm(split, work, list_results, partition="region", **options)


def test_send_addresses_a_branch_by_its_partition_value(local_engine):
    values = [*SUPPLIERS, "a/b", "a:b", "a_b#2", "reply", "work", "x" * 70 + "1", "x" * 70 + "2"]
    run = local_engine.run(Workflow("quotes", build_swarm()), values)

    for index, value in reversed(list(enumerate(values))):
        assert local_engine.legal_events(run.id, at=value) == ["reply"]
        run = local_engine.send(run.id, "reply", index, at=value)

    assert run.output == list(range(len(values)))


def test_send_keeps_an_event_until_its_branch_waits(engine):
    run = engine.run(Workflow("quotes", build_swarm(Chain(WaitFor("go"), REPLY))), SUPPLIERS)
    engine.send(run.id, "reply", 2, at=SUPPLIERS[1])
    engine.send(run.id, "go", at=SUPPLIERS[0])
    engine.send(run.id, "go", at=SUPPLIERS[1])

    assert engine.send(run.id, "reply", 1, at=SUPPLIERS[0]).output == [1, 2]


@pytest.mark.parametrize("addresses", [SUPPLIERS, ["swarm/gather:region#0", "swarm/gather:region#1"]])
def test_send_keeps_an_event_that_comes_before_the_fork(engine, addresses):
    run = engine.run(Workflow("quotes", Chain(WaitFor("go"), build_swarm())), SUPPLIERS)
    engine.send(run.id, "reply", 2, at=addresses[1])
    engine.send(run.id, "reply", 1, at=addresses[0])

    assert engine.send(run.id, "go").output == [1, 2]


def test_send_keeps_an_event_for_a_branch_that_has_not_started(engine):
    agents = [SwarmAgent("solo", metadata={"region": "*"}, max_concurrent=1)]
    run = engine.run(Workflow("quotes", build_swarm(agents=agents)), SUPPLIERS)

    assert engine.send(run.id, "reply", 2, at=SUPPLIERS[1]).status == "waiting"
    assert engine.send(run.id, "reply", 1, at=SUPPLIERS[0]).output == [1, 2]


def test_send_addresses_a_branch_by_index_without_a_partition(local_engine):
    run = local_engine.run(
        Workflow("quotes", Chain(WaitFor("go"), Swarm(split, REPLY, list_results))), SUPPLIERS
    )
    local_engine.send(run.id, "reply", 2, at=1)
    local_engine.send(run.id, "go")

    assert local_engine.send(run.id, "reply", 1, at="0").output == [1, 2]


def test_send_addresses_branches_of_nested_swarms(local_engine):
    def split_offices(job: Job) -> list[Job]:
        return [Job(region=f"{name}@{job.region}") for name in "ab"]

    def sum_results(gathered: Gathered[int]) -> int:
        return 10 * gathered.results[0] + gathered.results[1]

    inner = Swarm(split_offices, REPLY, sum_results, partition="region")
    run = local_engine.run(Workflow("quotes", build_swarm(Chain(WaitFor("go"), inner))), ["x y", "z"])
    local_engine.send(run.id, "go", at="z")
    for number, address in enumerate(["b@x y", "a@x y", "b@z", "a@z"], 1):
        local_engine.send(run.id, "reply", number, at=address)

    assert local_engine.send(run.id, "go", at="x y").output == [21, 43]


def test_send_keeps_an_event_for_a_source_of_a_parallel(local_engine):
    sources = dict.fromkeys(["north", "south"], Chain(WaitFor("go"), REPLY))
    run = local_engine.run(Workflow("quotes", Parallel(sources)), "tea")
    for event, payload, address in [("reply", 2, "south"), ("go", None, "north"), ("go", None, "south")]:
        local_engine.send(run.id, event, payload, at=address)

    readings = local_engine.send(run.id, "reply", 1, at="north").output.readings

    assert {name: reading.value for name, reading in readings.items()} == {"north": 1, "south": 2}


def test_send_rejects_an_event_that_no_branch_can_take(local_engine):
    run = local_engine.run(Workflow("quotes", build_swarm()), ["emea", "apac", "apac"])
    with pytest.raises(InvalidInputError):
        local_engine.send(run.id, "reply", "many", at="emea")
    local_engine.send(run.id, "reply", 1, at="emea")

    for address in ("emea", "amer"):
        with pytest.raises(ConflictError, match=f'"{address}"'):
            local_engine.send(run.id, "reply", 2, at=address)
    with pytest.raises(ConflictError, match="several receivers"):
        local_engine.send(run.id, "reply", 2, at="apac")


def test_send_does_not_record_a_sensitive_partition_value(local_engine):
    class Request(BaseModel):
        email: Sensitive[str]

    def split_requests(requests: list[Request]) -> list[Request]:
        return requests

    swarm = Swarm(split_requests, REPLY, list_results, partition="email")
    run = local_engine.run(Workflow("quotes", swarm), [{"email": SUPPLIERS[0]}])

    assert local_engine.send(run.id, "reply", 5, at=SUPPLIERS[0]).output == [5]
    records = [serialize_record(local_engine.store, r, data=True) for r in local_engine.journal(run.id)]
    assert "example.com" not in json.dumps(records, default=str)


def test_send_command_addresses_a_branch_by_its_partition_value(local_engine):
    run = local_engine.run(quotes, SUPPLIERS[:1])
    arguments = ["--payload", "5", "--at", SUPPLIERS[0], "--store", str(local_engine.store.path)]

    assert invoke("send", run.id, "reply", *arguments).code == 0
    assert local_engine.get(run.id).output == [5]


quotes = Workflow("quotes", build_swarm())


def test_early_event_reaches_a_partition_that_is_named_like_a_node(local_engine):
    values = ["home", "work", "reply", "swarm", "gather"]
    run = local_engine.run(Workflow("quotes", Chain(WaitFor("start"), build_swarm())), values)
    for index, value in reversed(list(enumerate(values))):
        local_engine.send(run.id, "reply", index, at=value)

    assert local_engine.send(run.id, "start").output == [0, 1, 2, 3, 4]


def test_early_event_reaches_a_key_that_is_named_like_the_function(local_engine):
    @workflow
    async def billing(keys: list[str], ctx: WorkflowContext) -> list[int]:
        return [await ctx.wait_for("reply", payload=int, key=key) for key in keys]

    run = local_engine.run(billing, keys := ["sales", "billing", "reply", "calls"])
    for index, key in reversed(list(enumerate(keys))):
        run = local_engine.send(run.id, "reply", index, at=key)

    assert run.output == [0, 1, 2, 3]
