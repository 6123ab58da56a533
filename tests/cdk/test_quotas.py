"""The template stays within AWS's limits, and follows its advice on throttling."""

import json

import pytest
from aws_cdk import aws_events as events

from handrail import Workflow
from handrail.cdk import Api, Monitoring, Triggers
from handrail.errors import DefinitionError
from tests.support.templates import Synthesized, plain, shop, shout

TRIGGER_COUNT = 21


@pytest.fixture(scope="module")
def template():
    def extend(workflows):
        triggers = Triggers(workflows.stack, "T", workflows)
        for index in range(TRIGGER_COUNT):
            triggers.on_event(f"event{index}", plain, events.EventPattern(source=[f"shop{index}"]))
        Api(workflows.stack, "Api", workflows=workflows)
        Monitoring(workflows.stack, "M", workflows, triggers=triggers)

    return Synthesized(workflows=[shop, plain, Workflow("other", shout)], extend=extend)


def test_queue_policies_have_at_most_twenty_statements(template):
    policies = template.list_properties("SQS::QueuePolicy")
    targets = [rule["Targets"][0] for rule in template.list_properties("Events::Rule")]
    arns = [target["DeadLetterConfig"]["Arn"] for target in targets if "DeadLetterConfig" in target]

    assert max(len(policy["PolicyDocument"]["Statement"]) for policy in policies) <= 20
    assert len(arns) == TRIGGER_COUNT
    [queue_id] = {arn["Fn::GetAtt"][0] for arn in arns}
    [policy] = (policy for policy in policies if policy["Queues"] == [{"Ref": queue_id}])
    [grant] = (each for each in policy["PolicyDocument"]["Statement"] if each["Effect"] == "Allow")
    assert (grant["Principal"], grant["Action"]) == ({"Service": "events.amazonaws.com"}, "sqs:SendMessage")
    assert "AWS::AccountId" in json.dumps(grant["Condition"])


def test_event_sources_are_capped_and_their_queues_allow_for_throttling(template):
    sources = template.find_resources("Lambda::EventSourceMapping")

    assert len(sources) > TRIGGER_COUNT
    for source in (each["Properties"] for each in sources.values()):
        queue = template.resources[source["EventSourceArn"]["Fn::GetAtt"][0]]["Properties"]
        [alias] = (
            each for id, each in template.find_resources("Lambda::Alias").items() if id in json.dumps(source)
        )
        function = template.resources[alias["Properties"]["FunctionName"]["Ref"]]["Properties"]
        assert source["ScalingConfig"] == {"MaximumConcurrency": 50}
        assert queue["VisibilityTimeout"] == 6 * function["Timeout"]
        assert "RedrivePolicy" not in queue or queue["RedrivePolicy"]["maxReceiveCount"] >= 5


def test_queue_concurrency_outside_lambdas_range_is_rejected():
    with pytest.raises(DefinitionError, match="queue_concurrency= must be from 2 to 1,000, got 1"):
        Synthesized(lambda stack: {"queue_concurrency": 1})


@pytest.mark.parametrize(
    ("metric_name", "resource_type"),
    [
        ("Errors", "Lambda::Function"),
        ("Throttles", "Lambda::Function"),
        ("ExecutionsFailed", "StepFunctions::StateMachine"),
    ],
)
def test_alarms_cover_every_function_and_machine(template, metric_name, resource_type):
    alarms = template.list_properties("CloudWatch::Alarm")
    values = (alarm["Dimensions"][0]["Value"] for alarm in alarms if alarm["MetricName"] == metric_name)
    monitored = [value.get("Ref") or value["Fn::GetAtt"][0] for value in values]

    assert sorted(monitored) == sorted(template.find_resources(resource_type))


def test_logging_tracing_and_reserved_concurrency_reach_every_resource():
    options = {"execution_logs": True, "tracing": True, "reserved_concurrency": {"steps": 200, "pay": 5}}

    def add_api(workflows):
        Api(workflows.stack, "Api", workflows=workflows, reserved_concurrency=20)

    template = Synthesized(lambda stack: options, extend=add_api)

    for machine in template.list_properties("StepFunctions::StateMachine"):
        assert machine["TracingConfiguration"] == {"Enabled": True}
        assert (
            machine["LoggingConfiguration"].items() >= {"Level": "ALL", "IncludeExecutionData": False}.items()
        )
        role = json.dumps(template.resources[machine["RoleArn"]["Fn::GetAtt"][0]])
        assert ("logs:CreateLogDelivery" in role, "xray:PutTraceSegments" in role) == (True, True)
    functions = template.list_properties("Lambda::Function")
    assert all(function["TracingConfig"] == {"Mode": "Active"} for function in functions)
    reserved = {
        function["Environment"]["Variables"]["HANDRAIL_FUNCTION"].partition("-")[0]: count
        for function in functions
        if (count := function.get("ReservedConcurrentExecutions"))
    }
    assert reserved == {"steps": 200, "pay": 5, "api": 20}


@pytest.mark.parametrize(
    ("reserved", "message"),
    [({"step": 100}, "got step=100"), ({"agents": 0}, "got agents=0"), ({"steps": 10}, "below the 50")],
)
def test_unusable_reserved_concurrency_is_rejected(reserved, message):
    with pytest.raises(DefinitionError, match=message):
        Synthesized(lambda stack: {"reserved_concurrency": reserved})
