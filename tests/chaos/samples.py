"""Writes and reads the samples in stores/, which hold a stopped run of every pattern.

After a change of format, add a pair with `python -m tests.chaos.samples NAME`. Never replace a released one.
"""

import base64
import json
import lzma
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from handrail import Actor, DecisionTable, LocalEngine
from handrail.aws_clients import get_client
from handrail.engines.tables import LiveTables
from handrail.testing.journals import outline
from tests.chaos import sample_workflows
from tests.chaos.sample_conversation import CONVERSATION, EXPECTED_TEXTS, LONG_TEXT
from tests.chaos.sample_durable_function import LEDGER, audit_ledger
from tests.chaos.sample_workflows import IBAN, writing_sample

WORKFLOWS = {**sample_workflows.WORKFLOWS, CONVERSATION.name: CONVERSATION, audit_ledger.name: audit_ledger}
SAMPLE_DIRECTORY = Path(__file__).with_name("stores")
CLERK = Actor("clerk-1")
MANAGER, SECOND_MANAGER = Actor("manager-1", ("manager",)), Actor("manager-2", ("manager",))
PUBLISHED_TABLE = DecisionTable.loads("id,n,action\nlarge,>= 5,high\nrest,-,low\n", "published.csv")
CANARY_TABLE = DecisionTable.loads("id,n,action\nlarge,>= 6,high\nrest,-,low\n", "canary.csv")


class Scenario(NamedTuple):
    """One run. It has `stored_status` in the sample, and ends with `output`, or fails with `error_type`."""

    workflow: str
    input: Any
    stored_status: str
    output: Any = None
    error_type: str | None = None
    supplied_value: Any = None  # for its `needs_human` task; without one, the task is retried


SCENARIOS = {
    "chain": Scenario("chain", 1, "waiting", 19_211),
    "failure": Scenario("failure", 2, "failed", 6),
    "completed": Scenario("failure", 1, "completed", 4),
    "erased": Scenario("failure", 1, "completed"),
    "handover": Scenario("handover", 1, "needs_human", 14, supplied_value=7),
    "private": Scenario("private", 1, "waiting", f"1.50 to {IBAN} by 01 Feb, 03:04+0000"),
    "compensation": Scenario("compensation", 10, "waiting", error_type="ValueError"),
    "failed_compensation": Scenario("failed_compensation", 1, "needs_human", error_type="ValueError"),
    "function_router": Scenario("function_router", 1, "waiting", 4),
    "table_router": Scenario("table_router", 7, "waiting", 14),  # the deployed table would give 7
    "canary": Scenario("table_router", 8, "completed", 16),
    "intent_router": Scenario("intent_router", "You took my money", "waiting", 17),
    "unlabelled": Scenario("intent_router", "Hello", "needs_human", 5, supplied_value="delivery"),
    "loop": Scenario("loop", 1, "waiting", 3),
    "fix_agent": Scenario("fix_agent", 1, "needs_human", 9, supplied_value={"n": 9}),
    "refine": Scenario("refine", 1, "waiting", "Draft 2 of 1."),
    "agent": Scenario("agent", 1, "waiting", 4),
    "budget": Scenario("budget", None, "waiting", "text"),
    "exhausted_budget": Scenario("exhausted_budget", None, "waiting", error_type="BudgetExceededError"),
    "events": Scenario("events", 1, "waiting", 42),
    "sleep": Scenario("sleep", 1, "waiting", 4),
    "state_machine": Scenario("state_machine", {"n": 1}, "waiting", {"n": 2}),
    "swarm": Scenario("swarm", 1, "waiting", 12),
    "failed_swarm": Scenario("failed_swarm", 2, "failed", 9),
    "parallel": Scenario("parallel", 1, "waiting", "complete 2"),
    "delegate": Scenario("delegate", 1, "waiting", 4),
    "conversation": Scenario("conversation", "Hello", "waiting", {"reason": "closed", "turn_count": 3}),
    "pending_conversation": Scenario(
        "conversation", "Double 21", "waiting", {"reason": "closed", "turn_count": 3}
    ),
    "durable_function": Scenario("durable_function", LEDGER, "waiting", 10_004),
    "paused": Scenario("nested", 1, "paused", 4),
}


def start_scenarios(engine):
    """Leave each scenario's run in its `stored_status`."""
    tables = LiveTables(engine.store, WORKFLOWS["table_router"])
    tables.publish(PUBLISHED_TABLE, MANAGER, note="lower the limit")
    tables.publish(CANARY_TABLE, MANAGER, percent=50)
    for run_id, scenario in SCENARIOS.items():
        engine.run(WORKFLOWS[scenario.workflow], scenario.input, run_id=run_id, actor=CLERK)
    for run_id in ("canary", "loop", "agent", "private"):
        engine.approve(engine.tasks(run_id=run_id)[0].id, actor=SECOND_MANAGER)
    engine.send("events", "go", 21, key="early", actor=CLERK)
    engine.send("state_machine", "push", key="first", actor=CLERK)
    for run_id in EXPECTED_TEXTS:
        engine.send(run_id, "message", LONG_TEXT, key="first", actor=CLERK)
    engine.pause("paused", actor=MANAGER)
    engine.erase("erased", actor=MANAGER)
    statuses = {run.id: run.status for run in engine.runs()}
    assert statuses == {run_id: scenario.stored_status for run_id, scenario in SCENARIOS.items()}, statuses


def read_contents(engine):
    """What users can read of the store, as JSON data. A sample records what its writer read."""
    run_keys = (
        "workflow",
        "status",
        "output",
        "step",
        "state",
        "compensated",
        "final_hash",
        "erased",
        "created",
    )
    task_keys = ("id", "kind", "step", "created", "deadline", "data")

    def read_run(run_id):
        run = engine.get(run_id)
        run_json, tasks = run.as_json(), [task.as_json() for task in engine.tasks(run_id=run_id)]
        return {
            **{key: run_json[key] for key in run_keys},
            "error": run.error and [run.error.type, run.error.message],
            "plan": WORKFLOWS[run.workflow].plan.hash,
            "tasks": sorted([task[key] for key in task_keys] for task in tasks),
            "journal": outline(engine, run_id),
        }

    tables = LiveTables(engine.store, WORKFLOWS["table_router"])
    contents = {
        "runs": {run.id: read_run(run.id) for run in engine.runs()},
        "rules": {key: tables.status()[key] for key in ("deployed", "table", "canary")},
        "rule_history": [[event["action"], event["table"], event["note"]] for event in tables.history()],
        "canary_runs": {name: arm.runs for name, arm in tables.compare().items()},
    }
    return json.loads(json.dumps(contents, default=repr))


def get_table_names(engine):
    return {"journal": engine.settings.journal_table, "index": engine.settings.index_table}


def dump_aws_store(engine):
    """Omits releases and task tokens, which name resources of a stack that no longer exists."""
    s3, bucket = get_client("s3"), engine.settings.bucket
    scan = get_client("dynamodb").get_paginator("scan")
    items = {
        role: scan.paginate(TableName=name).build_full_result()["Items"]
        for role, name in get_table_names(engine).items()
    }
    items["index"] = [i for i in items["index"] if i["pk"]["S"] != "#releases" and "token" not in i]
    keys = [entry["Key"] for entry in s3.list_objects_v2(Bucket=bucket)["Contents"]]
    objects = {key: {"B": s3.get_object(Bucket=bucket, Key=key)["Body"].read()} for key in keys}
    return json.dumps({**items, "objects": objects}, default=lambda data: base64.b64encode(data).decode())


def restore_aws_store(engine, text):
    dump = json.loads(
        text, object_hook=lambda item: {"B": base64.b64decode(item["B"])} if "B" in item else item
    )
    for role, name in get_table_names(engine).items():
        for item in dump[role]:
            get_client("dynamodb").put_item(TableName=name, Item=item)
    for key, content in dump["objects"].items():
        get_client("s3").put_object(Bucket=engine.settings.bucket, Key=key, Body=content["B"])


def write_sample(path, store_data, contents):
    """One line of JSON with the result of `read_contents`, then the store's bytes; compressed with xz."""
    with lzma.open(path, "xb") as file:
        file.write(json.dumps(contents).encode() + b"\n" + store_data)


def read_sample(path):
    """Returns the store's bytes, and the contents that its writer read."""
    contents, _, store_data = lzma.decompress(path.read_bytes()).partition(b"\n")
    return store_data, json.loads(contents)


def write_samples(name):
    from handrail.testing.aws import MotoEngine

    writing_sample.set()
    for workflow in WORKFLOWS.values():  # a run records this path, which must not name the writer's machine
        object.__setattr__(workflow.plan, "file", "tests/chaos/sample_workflows.py")
    with tempfile.TemporaryDirectory() as directory:
        store_path, copy_path = Path(directory, "runs.db"), Path(directory, "copy.db")
        with LocalEngine(store_path, WORKFLOWS.values()) as engine:
            start_scenarios(engine)
            sqlite_contents = read_contents(engine)
        with closing(sqlite3.connect(store_path)) as connection:
            connection.execute("VACUUM INTO ?", [str(copy_path)])
        sqlite_data = copy_path.read_bytes()
    with MotoEngine() as engine:
        engine.deploy(*WORKFLOWS.values())
        start_scenarios(engine)
        aws_data, aws_contents = dump_aws_store(engine).encode(), read_contents(engine)
    write_sample(SAMPLE_DIRECTORY / f"{name}.sqlite.xz", sqlite_data, sqlite_contents)
    write_sample(SAMPLE_DIRECTORY / f"{name}.aws.xz", aws_data, aws_contents)


if __name__ == "__main__":
    write_samples(sys.argv[1])
