"""A conversation's turn is an asynchronous invocation. An execution only retries or continues it."""

import pytest
from botocore.exceptions import ClientError

from handrail import Agent, Conversation, Workflow
from handrail.testing import ScriptedModel, aws_moto, skip_time, use_model
from handrail.testing.aws_lambda import Killed
from tests.support.conversations import build_chat, echo, list_texts

CHAT = build_chat(Agent("clerk"))
EXPECTED_TEXTS = ["Hi", "re: Hi", "Again", "re: Again"]


def inject_once(engine, profile, operation, error):
    errors = [error]

    def inject(call):
        if errors and call.caller and (call.caller.profile, call.operation) == (profile, operation):
            raise errors.pop()

    engine.lambdas.before.append(inject)


@pytest.mark.parametrize(("execution", "has_executions"), [("express", False), ("standard", True)])
def test_turns_publish_no_event_and_need_no_execution_by_default(aws_engine, execution, has_executions):
    with use_model(ScriptedModel(echo)):
        run = aws_engine.run(Workflow("chat", Conversation(Agent("clerk")), execution=execution), "Hi")
        assert list_texts(aws_engine.send(run.id, "message", "Again")) == EXPECTED_TEXTS
        aws_engine.send(run.id, "close")

    calls = [call for call in aws_engine.lambdas.calls if call.operation == "PutEvents"]
    event_types = [entry["DetailType"] for call in calls for entry in call.parameters["Entries"]]
    assert event_types == ["Run started", "Run completed"]
    assert bool(aws_moto.list_executions()) == has_executions


@pytest.mark.parametrize(
    ("profile", "operation"), [("control", "Invoke"), ("agents", "Query"), ("agents", "PutItem")]
)
def test_failed_turn_is_retried_by_an_execution_without_the_sweeper(aws_engine, profile, operation):
    with use_model(ScriptedModel(echo)):
        run = aws_engine.run(CHAT, "Hi")
        inject_once(aws_engine, profile, operation, ClientError({"Error": {"Code": "Throttled"}}, operation))

        assert list_texts(aws_engine.send(run.id, "message", "Again")) == EXPECTED_TEXTS
    assert len(aws_moto.list_executions()) == 1


def test_turn_of_a_dead_worker_is_recovered_when_its_lease_expires(aws_engine):
    with use_model(ScriptedModel(echo)):
        run = aws_engine.run(CHAT, "Hi")
        aws_engine.lambdas.retry_speed = 1000
        inject_once(aws_engine, "agents", "PutItem", Killed())
        assert aws_engine.send(run.id, "message", "Again").status == "running"
        skip_time(aws_engine.deployment.functions[aws_engine.get_function_arn("agents")].seconds + 1)
        aws_engine.sweep()

    assert list_texts(aws_engine.get(run.id)) == EXPECTED_TEXTS


@pytest.mark.parametrize("is_redeployed", [False, True])
def test_turn_of_a_worker_that_died_before_its_lease_is_retried_without_the_sweeper(
    aws_engine, is_redeployed
):
    with use_model(ScriptedModel(echo)):
        run = aws_engine.run(CHAT, "Hi")
        if is_redeployed:
            aws_engine.deploy(build_chat(Agent("manager")))
        inject_once(aws_engine, "agents", "UpdateItem", Killed())

        assert list_texts(aws_engine.send(run.id, "message", "Again")) == EXPECTED_TEXTS
    assert len(aws_moto.list_executions()) == 1


def test_turn_continues_in_one_execution_after_its_worker_exits(aws_engine, monkeypatch):
    results = [True]  # a timed-out step's thread is still running, once
    monkeypatch.setattr("handrail.runtime.attempts.has_running_attempt", lambda _: results and results.pop())
    with use_model(ScriptedModel(echo)):
        run = aws_engine.run(CHAT, "Hi")

        assert list_texts(aws_engine.send(run.id, "message", "Again")) == EXPECTED_TEXTS
    assert len(aws_moto.list_executions()) == 1


def test_turn_functions_leave_retries_to_an_execution_in_every_release(aws_engine):
    aws_engine.deploy(CHAT)
    resources = aws_engine.deployment.template["Resources"].values()
    [config] = (resource for resource in resources if resource["Type"] == "AWS::Lambda::EventInvokeConfig")

    assert config["UpdateReplacePolicy"] == "Retain"
    assert config["Properties"].items() >= {"MaximumRetryAttempts": 0, "MaximumEventAgeInSeconds": 60}.items()


def test_duplicate_invocations_call_the_model_once(aws_engine, monkeypatch):
    def invoke_twice(function, event):
        invoke_async(function, event)
        invoke_async(function, event)

    invoke_async, model = aws_engine.lambdas.invoke_async, ScriptedModel(echo)
    monkeypatch.setattr(aws_engine.lambdas, "invoke_async", invoke_twice)
    aws_engine.lambdas.retry_speed = 20
    with use_model(model):
        run = aws_engine.run(CHAT, "Hi")

        assert list_texts(aws_engine.send(run.id, "message", "Again")) == EXPECTED_TEXTS
    assert len(model.requests) == 2
