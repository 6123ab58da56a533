"""Branches over EventBridge and SQS, on moto, with an unreliable network."""

import itertools
import json
import logging
import os
import random
import threading
from collections import Counter

import pytest

from handrail import Gathered, Swarm, Workflow, clock
from handrail.aws_clients import get_client
from handrail.engines.swarms import Swarms
from handrail.patterns.swarm.registry import SwarmAgent
from handrail.testing import skip_time
from handrail.testing.aws_lambda import Killed
from tests.support.polling import wait_until
from tests.support.swarms import (
    Count,
    Counting,
    build_census_workflow,
    get_missing_reasons,
    list_record_kinds,
)

REGIONS = ["emea", "apac", "amer"]


def get_branch_key(message):
    return json.loads(message["Body"])["detail"]["correlation_id"].rpartition(":")[2]


class Network:
    """Duplicates, drops, delays and reorders messages, and kills workers between their requests."""

    def __init__(self, seed):
        self.random, self.delayed, self.faults = random.Random(seed), [], Counter()
        self.lock = threading.Lock()
        self.requests, self.fatal = itertools.count(), self.random.sample(range(60), 3)

    def tamper(self, batch):
        with self.lock:
            delivered, self.delayed = self.delayed, []
            for message in batch:
                # Nothing from this region ever arrives.
                network_fault = self.random.choice(["drop", "delay", "duplicate", "deliver", "deliver"])
                network_fault = "drop" if get_branch_key(message) == "region#10" else network_fault
                self.faults[network_fault] += 1
                self.delayed += [message] * (network_fault == "delay")
                delivered += [message] * {"duplicate": 2, "deliver": 1}.get(network_fault, 0)
            self.random.shuffle(delivered)
            return delivered

    def kill(self, call):
        if call.caller and "Records" in call.caller.event and next(self.requests) in self.fatal:
            self.faults["kill"] += 1
            call.caller.dead = True
            raise Killed


@pytest.mark.parametrize("seed", range(int(os.environ.get("HANDRAIL_TEST_SEEDS", 2))))
def test_fan_out_joins_once_despite_network_faults(aws_engine, seed):
    network, regions = Network(seed), [f"r{n}" for n in range(10)]
    aws_engine.pump.tamper = network.tamper
    aws_engine.lambdas.before.append(network.kill)
    agents = [SwarmAgent("pool", metadata={"region": "*"}, max_concurrent=5)] * (seed % 2)
    workflow = build_census_workflow(Counting(broken=["r3"]), agents=agents, timeout=1_000_000, minimum=1)

    run = aws_engine.run(workflow, [*regions, "lost"])
    for _ in range(60):
        if sum(row.status in ("completed", "failed") for row in aws_engine.store.list_lanes(run.id)) == 10:
            break
        skip_time(4000)
        aws_engine.sweep()
    skip_time(1_000_000)
    aws_engine.sweep()

    run = aws_engine.get(run.id)
    assert get_missing_reasons(run) == {"r3": "failed", "lost": "timeout"}
    assert [count.total for count in run.output.results] == [1, 2, 3, 5, 6, 7, 8, 9, 10]
    steps = Counter(record.lane for record in aws_engine.journal(run.id) if record.kind == "step")
    assert {count for lane, count in steps.items() if lane} == {1}
    assert list_record_kinds(aws_engine, run.id).count("joined") == 1
    assert network.faults["kill"] == 3


def test_deadline_fires_although_no_message_ever_arrives(aws_engine):
    aws_engine.pump.tamper = lambda batch: []

    run = aws_engine.run(build_census_workflow(Counting(), timeout=1, minimum=0), ["emea"])

    assert get_missing_reasons(run) == {"emea": "timeout"}


def test_lost_message_is_sent_again_within_a_short_deadline(aws_engine):
    batches = itertools.count()
    aws_engine.pump.tamper = lambda batch: batch if next(batches) else []

    assert aws_engine.run(build_census_workflow(Counting(), timeout=9), ["emea"]).output.status == "complete"


def test_reopened_branch_runs_while_its_previous_worker_is_alive(aws_engine):
    work, store = Counting(broken=["emea"]), aws_engine.store
    run = aws_engine.run(build_census_workflow(work, minimum=1, timeout=None), ["emea"])
    work.broken.clear()
    assert store.acquire_lease(run.id, "/swarm/gather:region#0", clock.now() + 600)

    def release_branch(call):
        if call.operation == "StartExecution" and "gather:region#0" in call.parameters["input"]:
            store.release_lease(run.id, "/swarm/gather:region#0")

    aws_engine.lambdas.after.append(release_branch)

    assert aws_engine.resume(run.id).status == "completed"


def test_only_the_failing_message_is_redelivered_and_dead_lettered(aws_engine):
    def refuse_apac(call):
        worker = call.caller and call.caller.profile == "steps"
        if (
            worker
            and call.operation == "PutItem"
            and "gather:region#1" in str(call.parameters["Item"].get("lane"))
        ):
            raise ConnectionError

    deliveries = Counter()
    aws_engine.lambdas.before.append(refuse_apac)
    aws_engine.pump.tamper = lambda batch: deliveries.update(map(get_branch_key, batch)) or batch

    [missing] = aws_engine.run(build_census_workflow(Counting(), minimum=1), REGIONS).output.missing

    assert (missing.partition, missing.reason) == ("apac", "failed")
    assert "dead-letter queue" in missing.detail
    assert deliveries == {"region#0": 1, "region#1": 6, "region#2": 1}


def test_expired_message_is_dropped(aws_engine):
    work = Counting()
    aws_engine.pump.tamper = lambda batch: skip_time(6) or batch

    assert get_missing_reasons(aws_engine.run(build_census_workflow(work, ttl=5, minimum=0), ["emea"])) == {
        "emea": "expired"
    }
    assert not work.calls


def test_lost_message_can_be_traced_by_its_correlation_id(aws_engine):
    lines, handler = [], logging.Handler()
    handler.emit = lambda line: lines.append((line.correlation_id, line.event))
    aws_engine.pump.tamper = lambda batch: [
        message for message in batch if get_branch_key(message) != "region#1"
    ]
    logging.getLogger("handrail.messages").addHandler(handler)
    try:
        aws_engine.run(build_census_workflow(Counting(), timeout=None), ["emea", "apac"], run_id="r")
    finally:
        logging.getLogger("handrail.messages").removeHandler(handler)

    assert sorted(lines) == [
        ("r/swarm/gather:region#0", "Published"),
        ("r/swarm/gather:region#0", "Received"),
        ("r/swarm/gather:region#1", "Published"),
    ]


@pytest.mark.parametrize("limit", ["agent", "swarm"])
def test_concurrency_limit_holds_across_invocations_without_a_sweep(aws_engine, limit):
    work = Counting(seconds=0.1)
    agent = SwarmAgent("solo", metadata={"region": "*"}, max_concurrent=2)
    workflow = build_census_workflow(
        work, **({"agents": [agent]} if limit == "agent" else {"concurrency": 2})
    )
    aws_engine.deploy(workflow)

    runs = [aws_engine.start("census", ["emea"] * 5) for _ in range(2 if limit == "agent" else 1)]

    # `wait` also returns while a run's branches are queued behind the other run's.
    wait_until(lambda: {aws_engine.wait(run.id).status for run in runs} == {"completed"})
    assert {aws_engine.get(run.id).output.status for run in runs} == {"complete"}
    assert work.max_concurrency <= 2


def test_sweeper_respects_the_order_of_reopened_branches(aws_engine):
    work = Counting(broken=REGIONS, seconds=0.1)
    agent = SwarmAgent("solo", metadata={"region": "*"}, max_concurrent=1)
    run = aws_engine.run(build_census_workflow(work, agents=[agent], minimum=1, timeout=None), REGIONS)
    work.broken.clear()
    aws_engine.pump.tamper = lambda batch: []
    aws_engine.resume(run.id)

    aws_engine.pump.tamper = lambda batch: batch
    skip_time(100)
    aws_engine.sweep()

    assert (aws_engine.get(run.id).output.status, work.max_concurrency) == ("complete", 1)


def test_external_agent_needs_only_the_bus(aws_engine):
    workflow = build_census_workflow(Counting(), capability="count")
    aws_engine.deploy(workflow)
    bus, source = aws_engine.settings.bus, aws_engine.settings.source
    events, sqs = get_client("events"), get_client("sqs")
    url = sqs.create_queue(QueueName="partner")["QueueUrl"]
    arn = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
    pattern = {
        "source": [source],
        "detail-type": ["Agent task"],
        "detail": {"payload": {"agent": ["partner"]}},
    }
    events.put_rule(Name="partner", EventBusName=bus, EventPattern=json.dumps(pattern))
    events.put_targets(Rule="partner", EventBusName=bus, Targets=[{"Id": "queue", "Arn": arn}])
    agent = SwarmAgent(
        "partner", capabilities=["count"], metadata={"region": "*"}, max_concurrent=1, external=True
    )
    Swarms(aws_engine).register(agent)

    def receive_task():
        [message] = sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10)["Messages"]
        return json.loads(message["Body"])["detail"]

    def answer(task, total, sender="partner", timestamp="2030-01-01T00:00:00Z"):
        output = {"region": task["payload"]["task"]["region"], "total": total}
        detail = {**task, "topic": "result", "timestamp": timestamp, "payload": {"output": output}}
        entry = {
            "Source": f"{source}.agent.{sender}",
            "DetailType": "Agent result",
            "Detail": json.dumps(detail),
        }
        events.put_events(Entries=[{"EventBusName": bus, **entry}])
        return aws_engine.wait("r")

    aws_engine.run(workflow, ["emea", "apac"], run_id="r")
    emea = receive_task()
    answer(emea, 1, timestamp="2030-01-01T00:00:01Z")
    answer(emea, 2, timestamp="2030-01-01T00:00:02Z")
    answer(emea, 1, timestamp="2030-01-01T00:00:01Z")
    apac = receive_task()
    assert answer(apac, 666, sender="stranger").status == "waiting"
    assert answer(apac, 777, timestamp="yesterday").status == "waiting"

    assert answer(apac, 5).output.results == [Count(region="emea", total=2), Count(region="apac", total=5)]


def test_external_task_is_resent_and_can_be_fetched_if_oversized(aws_engine):
    agent = SwarmAgent("far", metadata={"region": "*"}, external=True)
    aws_engine.run(build_census_workflow(Counting(), agents=[agent], timeout=None), ["x" * 300_000])
    skip_time(100)
    aws_engine.sweep()

    entries = [e for call in aws_engine.lambdas.calls for e in call.parameters.get("Entries", [])]
    sent = [json.loads(entry["Detail"]) for entry in entries if entry["DetailType"] == "Agent task"]
    assert [sorted(message["payload"]) for message in sent] == [["agent", "expires"]] * 2
    assert len(Swarms(aws_engine).tasks("far")[0].payload["task"]["region"]) == 300_000


def test_store_requests_grow_linearly_and_no_item_collects_the_results(aws_engine):
    def split_range(count: int) -> list[int]:
        return list(range(count))

    def work(number: int) -> bytes:
        return random.Random(number).randbytes(20_000)

    def sum_lengths(gathered: Gathered[bytes]) -> int:
        return sum(map(len, gathered.results))

    workflow, requests = Workflow("wide", Swarm(split_range, work, sum_lengths, timeout=600)), {}
    for count in (1, 6, 21):
        aws_engine.lambdas.calls.clear()
        assert aws_engine.run(workflow, count).output == count * 20_000
        calls = [c for c in aws_engine.lambdas.calls if c.caller and c.service in ("dynamodb", "s3")]
        requests[count] = len(calls)

    assert (requests[21] - requests[1]) / 20 < 1.25 * (requests[6] - requests[1]) / 5
    assert max(len(str(call.parameters)) for call in calls if call.service == "dynamodb") < 8_000
