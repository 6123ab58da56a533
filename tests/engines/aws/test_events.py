"""A stack's published events, and its recovery of executions that fail outside a handler."""

import json
from contextlib import suppress
from contextvars import Context
from datetime import datetime

import pytest
from aws_cdk import aws_sns as sns

from handrail import Actor, Approval, Chain, Escalation, Workflow, step
from handrail.aws_clients import get_client
from handrail.errors import HandrailError, NeedsHumanError
from handrail.testing import aws_moto, skip_time
from handrail.testing.aws_lambda import Killed
from tests.support import metered_workflows
from tests.support.metered_workflows import Note

SECRET = "walnut-1987"
KINDS = pytest.mark.parametrize("execution", ["express", "standard"])


def check(note: Note) -> Note:
    if note.text.endswith("?"):
        raise NeedsHumanError(f"is {note.text} right")
    if note.text.endswith("!"):
        raise ValueError(note.text)
    return note


def create_inbox(name):
    url = get_client("sqs").create_queue(QueueName=name)["QueueUrl"]
    return url, get_client("sqs").get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"][
        "QueueArn"
    ]


def test_run_and_task_events_contain_no_business_data(aws_engine):
    sign = Approval("sign", roles=["clerk"], timeout=7200, escalate=Escalation(after=60, roles=["chief"]))
    workflow = Workflow("letters", Chain(check, sign))
    aws_engine.deploy(workflow, options=lambda stack: {"task_topic": sns.Topic(stack, "Tasks")})
    (bus_url, bus_arn), (topic_url, topic_arn), bus = (
        create_inbox("bus"),
        create_inbox("topic"),
        aws_engine.settings.bus,
    )
    get_client("events").put_rule(Name="all", EventBusName=bus, EventPattern='{"source": ["handrail"]}')
    get_client("events").put_targets(Rule="all", EventBusName=bus, Targets=[{"Id": "q", "Arn": bus_arn}])
    topic = aws_engine.deployment.functions[aws_engine.get_function_arn("control")].environment[
        "HANDRAIL_TASK_TOPIC"
    ]
    get_client("sns").subscribe(TopicArn=topic, Protocol="sqs", Endpoint=topic_arn)

    for run_id, ending in {"signed": ".", "unsure": "?", "broken": "!"}.items():
        aws_engine.run(workflow, {"text": SECRET + ending}, run_id=run_id)
    [task] = [task for task in aws_engine.tasks() if task.run_id == "signed"]
    signed = aws_engine.approve(task.id, actor=Actor("clerk-1", ("clerk",)))
    aws_engine.cancel("unsure")

    events = [json.loads(message["Body"]) for message in metered_workflows.drain(bus_url)]
    published_types = {run_id: [] for run_id in ("signed", "unsure", "broken")}
    for event in events:
        published_types[event["detail"]["run_id"]].append(event["detail-type"])
    assert published_types == {
        "signed": ["Run started", "Run waiting", "Task opened", "Run completed"],
        "unsure": ["Run started", "Run needs_human", "Task opened", "Run cancelled"],
        "broken": ["Run started", "Run failed"],
    }
    last = {event["detail-type"]: event["detail"] for event in events}
    assert (last["Run completed"]["hash"], last["Run failed"]["error"]) == (signed.final_hash, "ValueError")
    notices = [
        json.loads(json.loads(message["Body"])["Message"]) for message in metered_workflows.drain(topic_url)
    ]
    assert [notice["kind"] for notice in notices] == ["approval", "needs_human"]
    assert (notices[0]["task_id"], notices[0]["roles"]) == (task.id, ["clerk"])
    assert datetime.fromisoformat(notices[0]["deadline"]) == task.deadline
    assert SECRET not in json.dumps([events, notices])


def abort_executions():
    for execution in filter(aws_moto.is_running, aws_moto.list_executions()):
        get_client("stepfunctions").stop_execution(executionArn=execution.exec_arn)


def build_crashing_workflow(execution, deaths):
    """Its second step kills the process and the execution, like the Express time limit."""
    calls = []

    def first(note: Note) -> Note:
        calls.append("first")
        return note

    def second(note: Note) -> Note:
        calls.append("second")
        if calls.count("second") <= deaths:
            Context().run(abort_executions)  # as the test, and not in the step's role
            raise Killed
        return note

    return Workflow(
        "dying", Chain(step(first, timeout=5), step(second, timeout=5)), execution=execution
    ), calls


@KINDS
def test_run_resumes_after_its_execution_dies(aws_engine, execution):
    workflow, calls = build_crashing_workflow(execution, deaths=1)
    assert aws_engine.run(workflow, {"text": "a"}, run_id="r").status == "running"
    skip_time(120)
    aws_engine.sweep()
    assert aws_engine.get("r").status == "completed"
    assert calls == ["first", "second", "second"]


@KINDS
def test_run_that_kills_every_worker_fails(aws_engine, execution):
    workflow, calls = build_crashing_workflow(execution, deaths=100)
    aws_engine.run(workflow, {"text": "a"}, run_id="r")
    for _ in range(8):
        skip_time(120)
        aws_engine.sweep()
    run = aws_engine.get("r")
    assert (run.status, run.error.type, calls.count("first")) == ("failed", "WorkerDiedError", 1)
    sent = [call.parameters["Entries"] for call in aws_engine.lambdas.calls if call.operation == "PutEvents"]
    assert sent[-1][-1]["DetailType"] == "Run failed"


@KINDS
def test_sweeper_starts_a_run_recorded_before_a_crash(aws_engine, execution):
    workflow, calls = build_crashing_workflow(execution, deaths=0)

    def fail_execution_start(call):
        if call.operation == "StartExecution":
            raise Killed

    aws_engine.lambdas.before.append(fail_execution_start)
    with suppress(HandrailError):
        aws_engine.run(workflow, {"text": "a"}, run_id="r")
    aws_engine.lambdas.before.clear()
    assert (aws_engine.get("r").status, calls) == ("running", [])
    skip_time(61)
    aws_engine.sweep()
    assert (aws_engine.get("r").status, calls) == ("completed", ["first", "second"])


def test_deadline_fires_after_the_waiting_execution_was_aborted(aws_engine):
    run = aws_engine.run(metered_workflows.approved, {"text": "a"})
    abort_executions()
    skip_time(3601)
    aws_engine.sweep()
    assert aws_engine.get(run.id).status == "failed"
