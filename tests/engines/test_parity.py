"""The two engines write the same journal."""

import json
import subprocess
import sys

import pytest
from moto.server import ThreadedMotoServer

from handrail import Chain, Gathered, Router, Swarm, Workflow
from handrail.testing import ScriptedModel, run_alike, use_model
from infra.definitions import ROOT, WORKFLOWS
from tests.support.awkward_values import build_edge_case_values, describe_exactly, flow
from tests.support.order_steps import build_increment_step, parity


def load_sample(name):
    return json.loads((ROOT / "statemachines" / "inputs" / f"{name}.json").read_bytes())


@pytest.mark.parametrize("name", ["orders", "reconcile", "triage", "support"])
def test_engines_agree_on_reference_workflows(local_engine, aws_engine, name):
    assert run_alike(local_engine, aws_engine, WORKFLOWS[name], load_sample(name)).status == "completed"


def test_engines_agree_on_contract_review(local_engine, aws_engine):
    fix = {"starts": "2027-03-01", "clauses[2].penalty_rate": 0.3}
    with use_model(ScriptedModel(fix, fix)):
        run = run_alike(
            local_engine, aws_engine, WORKFLOWS["contract_review"], load_sample("contract_review")
        )

    assert run.status == "completed"


def test_engines_agree_on_a_swarm(local_engine, aws_engine):
    def split(n: int) -> list[int]:
        return list(range(n))

    def sum_results(gathered: Gathered[int]) -> int:
        return sum(gathered.results)

    work = Router(
        parity,
        routes={
            "even": build_increment_step("e"),
            "odd": Chain(build_increment_step("o"), build_increment_step("big", memory=1024)),
        },
    )

    assert run_alike(local_engine, aws_engine, Workflow("w", Swarm(split, work, sum_results)), 3).output == 7


def test_dynamodb_values_round_trip_across_processes(aws_engine, monkeypatch):
    run = aws_engine.run(flow, 20)
    assert run.error.message == "not yet"
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
    monkeypatch.setenv("AWKWARD_GO_ON", "1")
    program = f"""
import os
from handrail.runtime.lifecycle import reopen
from handrail.runtime.lane import Lane
from handrail.runtime.worker import Worker
from handrail.stores.dynamodb.store import DynamoStore
from tests.support.awkward_values import flow

store = DynamoStore(*(os.environ["HANDRAIL_" + name] for name in ("JOURNAL_TABLE", "INDEX_TABLE", "BUCKET")))
Worker(flow.plan, reopen(flow.plan, Lane.load(store, {run.id!r}), None)).drive()
"""
    try:
        subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
    finally:
        server.stop()
        monkeypatch.delenv("AWS_ENDPOINT_URL")

    assert describe_exactly(aws_engine.get(run.id).output) == describe_exactly(build_edge_case_values(20))
