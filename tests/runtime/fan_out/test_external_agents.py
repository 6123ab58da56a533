import json
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest
from pydantic import BaseModel

from handrail import Actor, Approval, Chain, Sensitive, Swarm, Workflow
from handrail.engines.swarms import Swarms
from handrail.engines.verification import verify_run
from handrail.errors import InvalidInputError, NotAllowedError, NotFoundError
from handrail.patterns.swarm.registry import SwarmAgent
from handrail.testing import skip_time
from tests.support.swarms import (
    Count,
    Counting,
    build_census_workflow,
    get_missing_reasons,
    list_record_kinds,
    merge,
    split,
)

PARTNER = SwarmAgent("partner", capabilities=["count"], metadata={"region": "*"}, external=True)


def list_assigned_agents(engine, run):
    return [r.info["agent"] for r in engine.journal(run.id) if r.kind == "started" and r.lane]


def build_result_message(task, total=None, second=0, **payload):
    return {
        "topic": "result",
        "correlation_id": task.correlation_id,
        "timestamp": f"2030-01-01T00:00:{second:02}Z",
        "payload": payload or {"output": {"region": task.payload["task"]["region"], "total": total}},
    }


def test_task_is_assigned_to_a_matching_agent_or_reported(engine):
    swarms = Swarms(engine)
    swarms.register(SwarmAgent("east", capabilities=["count"], metadata={"region": ["apac", "emea"]}))
    swarms.register(SwarmAgent("painter", capabilities=["paint"], metadata={"region": "amer"}))

    run = engine.run(build_census_workflow(Counting(), capability="count", minimum=1), ["emea", "amer"])

    assert (list_assigned_agents(engine, run), get_missing_reasons(run)) == (["east"], {"amer": "no_agent"})
    swarms.register(SwarmAgent("west", capabilities=["count"], metadata={"region": "amer"}))
    filled = engine.backfill(run.id)
    assert (list_assigned_agents(engine, filled), filled.output.status) == (["west"], "complete")


def test_join_fires_when_no_agent_matches(engine):
    workflow = build_census_workflow(Counting(), capability="count", minimum=0)

    assert get_missing_reasons(engine.run(workflow, ["emea"])) == {"emea": "no_agent"}


def test_tasks_are_shared_in_proportion_to_capacity(local_engine):
    agents = [SwarmAgent("big", max_concurrent=3), SwarmAgent("small", max_concurrent=1)]

    run = local_engine.run(Workflow("w", Swarm(split, Counting(), merge, agents=agents)), ["emea"] * 8)

    assert sorted(list_assigned_agents(local_engine, run)) == ["big"] * 6 + ["small"] * 2


def test_max_concurrent_holds_across_runs(local_engine):
    work = Counting(seconds=0.02)
    workflow = build_census_workflow(
        work, agents=[SwarmAgent("solo", metadata={"region": "*"}, max_concurrent=2)]
    )

    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: local_engine.run(workflow, ["emea"] * 5), range(3)))

    assert [run.output.status for run in runs] == ["complete"] * 3
    assert work.max_concurrency <= 2


def test_waiting_branch_keeps_its_concurrency_slot_until_cancelled(engine):
    agent = SwarmAgent("solo", metadata={"region": "*"}, max_concurrent=1)
    work = Chain(Approval("sign_off", roles=["manager"], timeout=600), Counting())
    workflow = build_census_workflow(work, agents=[agent], timeout=None)
    engine.cancel(engine.run(workflow, ["amer"]).id)

    run = engine.run(workflow, ["emea", "apac"])
    for _ in range(2):
        [task] = engine.tasks()
        run = engine.approve(task.id, actor=Actor("boss", ("manager",)))

    assert run.output.status == "complete"


def test_overdue_branch_blocks_no_other_run(local_engine):
    agent = SwarmAgent("solo", metadata={"region": "*"}, max_concurrent=1)
    workflow = build_census_workflow(
        Chain(Approval("sign_off", roles=["manager"], timeout=600), Counting()),
        agents=[agent],
        timeout=30,
        minimum=0,
    )
    local_engine.run(workflow, ["emea"])
    skip_time(31)

    run = local_engine.run(workflow, ["apac"])

    assert len(local_engine.tasks(run_id=run.id)) == 1


class TestExternalAgents:
    @pytest.fixture
    def swarms(self, engine):
        swarms = Swarms(engine)
        swarms.register(PARTNER)
        return swarms

    def test_external_agent_registers_and_submits_a_result(self, engine, swarms):
        work = Counting()
        engine.run(build_census_workflow(work, capability="count", minimum=1), ["emea", "apac"])
        emea, apac = sorted(swarms.tasks("partner"), key=lambda task: task.correlation_id)
        assert emea.payload["task"] == {"region": "emea", "size": 1}

        swarms.publish("partner", build_result_message(apac, error="out of credit"))
        run = swarms.publish("partner", build_result_message(emea, 7))

        assert run.output.results == [Count(region="emea", total=7)]
        assert run.output.missing[0].detail == "AgentError: out of credit"
        assert (swarms.tasks("partner"), work.calls) == ([], {})

    def test_invalid_external_result_never_reaches_the_merge(self, engine, swarms):
        engine.run(build_census_workflow(Counting(), capability="count", minimum=0), ["emea"])

        run = swarms.publish("partner", build_result_message(swarms.tasks("partner")[0], "many"))

        assert "total: Input should be a valid integer" in run.output.missing[0].detail

    def test_late_external_result_is_recorded_and_ignored(self, engine, swarms):
        run = engine.run(
            build_census_workflow(Counting(), capability="count", timeout=30, minimum=0), ["emea"]
        )
        [task] = swarms.tasks("partner")
        skip_time(31)
        engine.sweep()

        assert get_missing_reasons(swarms.publish("partner", build_result_message(task, 7))) == {
            "emea": "timeout"
        }
        assert list_record_kinds(engine, run.id, "!side") == ["late"]


@pytest.mark.parametrize(
    ("conflicts", "winner"), [("latest", 2), ("earliest", 1), (lambda count: count.total, 9)]
)
def test_conflict_resolution_is_order_independent(local_engine, conflicts, winner):
    swarms = Swarms(local_engine)
    swarms.register(PARTNER)
    workflow = build_census_workflow(Counting(), capability="count", conflicts=conflicts)
    for order in permutations([(1, 10), (9, 20), (2, 30), None]):
        local_engine.run(workflow, ["emea", "apac"])
        emea, apac = swarms.tasks("partner")
        for submission in (*order, order[0]):
            swarms.publish(
                "partner",
                build_result_message(emea, *submission)
                if submission
                else build_result_message(emea, second=40, error="oops"),
            )

        run = swarms.publish("partner", build_result_message(apac, 5))

        assert [count.total for count in run.output.results] == [winner, 5]
        assert verify_run(local_engine.store, run.id).ok


def test_invalid_agent_messages_leave_the_task_open(local_engine):
    swarms = Swarms(local_engine)
    swarms.register(PARTNER)
    local_engine.run(build_census_workflow(Counting(), capability="count"), ["emea"])
    [task] = swarms.tasks("partner")

    with pytest.raises(NotAllowedError, match="not given to agent"):
        swarms.publish("stranger", build_result_message(task, 1))
    with pytest.raises(NotFoundError, match="correlation id"):
        swarms.publish("partner", {**build_result_message(task, 1), "correlation_id": "nothing"})
    with pytest.raises(InvalidInputError, match="timestamp: Input should have timezone"):
        swarms.publish("partner", {**build_result_message(task, 1), "timestamp": "2030-01-01T00:00:00"})
    with pytest.raises(InvalidInputError, match='either "output" or "error"'):
        swarms.publish("partner", build_result_message(task, answer=1))
    assert len(swarms.tasks("partner")) == 1


def test_external_task_with_a_sensitive_value_stays_off_the_bus(aws_engine):
    class Payee(BaseModel):
        iban: Sensitive[str]

    def list_payees(iban: str) -> list[Payee]:
        return [Payee(iban=iban)]

    def verify(payee: Payee) -> Count:
        raise NotImplementedError

    swarm = Swarm(list_payees, verify, merge, agents=[SwarmAgent("far", external=True)])
    aws_engine.run(Workflow("payees", swarm), "GB29NWBK")

    entries = [entry for call in aws_engine.lambdas.calls for entry in call.parameters.get("Entries", [])]
    assert "Agent task" in json.dumps(entries)
    assert "GB29NWBK" not in json.dumps(entries)
    assert Swarms(aws_engine).tasks("far")[0].payload["task"] == {"iban": "GB29NWBK"}
