"""Properties of the synthesized template."""

import json

import pytest
from aws_cdk import assertions
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_kms as kms
from aws_cdk import aws_sns as sns

from handrail import Workflow
from handrail.errors import DefinitionError
from tests.support.templates import MODEL, Synthesized, create_table, plain, shop, shout

KEPT = {"DeletionPolicy": "RetainExceptOnCreate", "UpdateReplacePolicy": "Retain"}


@pytest.fixture(scope="module")
def default():
    return Synthesized(lambda stack: {"grants": {"stock": create_table(stack, "Stock").grant_read_data}})


@pytest.fixture(scope="module")
def private():
    def build_options(stack):
        key = kms.Key(stack, "Key")
        return {
            "key": key,
            "vpc": ec2.Vpc(stack, "Vpc"),
            "task_topic": sns.Topic(stack, "Tasks", master_key=key),
            "environment": MODEL | {"TIER": "gold"},
        }

    return Synthesized(build_options)


def test_stack_stores_are_encrypted_recoverable_and_retained(default):
    tables = [found for id, found in default.find_resources("DynamoDB::Table").items() if id.startswith("W")]
    [bucket] = default.find_resources("S3::Bucket").values()

    assert len(tables) == 2
    for found in tables:
        assert found["Properties"]["SSESpecification"]["SSEEnabled"]
        assert found["Properties"]["PointInTimeRecoverySpecification"]["PointInTimeRecoveryEnabled"]
    assert bucket["Properties"]["BucketEncryption"]
    assert bucket["Properties"]["VersioningConfiguration"] == {"Status": "Enabled"}
    assert all(bucket["Properties"]["PublicAccessBlockConfiguration"].values())
    assert all(queue["SqsManagedSseEnabled"] for queue in default.list_properties("SQS::Queue"))
    assert all(group["RetentionInDays"] for group in default.list_properties("Logs::LogGroup"))
    for found in [*tables, bucket, *default.find_resources("S3::BucketPolicy").values()]:
        assert found.items() >= KEPT.items()


def test_roles_cannot_modify_the_journal_or_delete_a_payload(default):
    on_journal = {action for _, action, target in default.iter_grants() if "Journal" in target}
    on_values = {action for _, action, _ in default.iter_grants() if action.startswith("s3:")}

    assert on_journal == {"dynamodb:PutItem", "dynamodb:Query"}
    assert on_values == {"s3:GetObject", "s3:PutObject", "s3:ListBucket"}


@pytest.mark.parametrize(
    ("needle", "holder"), [("nova-lite", "agents"), ("Stock", "reserve"), ("secret:bank/key-??????", "pay")]
)
def test_model_grant_and_secret_reach_only_the_requesting_step(default, needle, holder):
    assert {name for name, _, target in default.iter_grants() if needle in target} == {holder}
    assert {name for name, action, _ in default.iter_grants() if action.startswith("bedrock:")} == {"agents"}


def test_roles_have_no_unneeded_wildcard(default):
    assert not [action for _, action, _ in default.iter_grants() if "*" in action]
    assert {action for _, action, target in default.iter_grants() if target == '"*"'} == {
        "states:SendTaskSuccess"
    }
    assert not [role for role in default.list_properties("IAM::Role") if "ManagedPolicyArns" in role]


def test_cdk_nag_passes_the_stack_and_still_reports_user_wildcards():
    Synthesized(nag=True).app.synth()

    def build_invalid(stack):
        everything = sns.Topic.from_topic_arn(stack, "All", "arn:aws:sns:us-east-1:123456789012:*")
        return {"grants": {"stock": everything.grant_publish}}

    with pytest.raises(RuntimeError, match=r"AwsSolutions-IAM5.*sns"):
        Synthesized(build_invalid, nag=True).app.synth()


def test_customer_key_covers_every_store_and_role(private):
    [key] = private.find_resources("KMS::Key")
    for kind in ("DynamoDB::Table", "S3::Bucket", "SQS::Queue", "Logs::LogGroup", "Lambda::Function"):
        assert all(key in json.dumps(found) for found in private.list_properties(kind)), kind

    names = {name for name, _, _ in private.iter_grants()}
    assert {
        name for name, action, target in private.iter_grants() if action == "kms:Decrypt" and key in target
    } == names
    policy = json.dumps(private.resources[key]["Properties"]["KeyPolicy"])
    assert "kms:EncryptionContext:aws:logs:arn" in policy
    assert "events.amazonaws.com" in policy
    for queue in private.list_properties("SQS::QueuePolicy"):
        assert all(statement.get("Condition") for statement in queue["PolicyDocument"]["Statement"])


def test_functions_join_the_vpc_and_get_the_environment(private):
    [(id, group)] = private.find_resources("EC2::SecurityGroup").items()

    assert group.items() >= KEPT.items()
    for function in private.list_properties("Lambda::Function"):
        assert function["VpcConfig"]["SecurityGroupIds"] == [{"Fn::GetAtt": [id, "GroupId"]}]
        assert function["Environment"]["Variables"]["TIER"] == "gold"


def test_functions_use_only_the_given_security_groups():
    def build_options(stack):
        vpc = ec2.Vpc(stack, "Vpc")
        return {"vpc": vpc, "security_groups": [ec2.SecurityGroup(stack, "Mine", vpc=vpc)]}

    made = Synthesized(build_options, [plain])

    [id] = made.find_resources("EC2::SecurityGroup")
    assert id.startswith("Mine")
    assert all(
        id in json.dumps(function["VpcConfig"]) for function in made.list_properties("Lambda::Function")
    )


def test_deploy_preserves_the_resources_that_runs_use(default):
    moved = Synthesized(lambda stack: {"grants": {"stock": create_table(stack, "Other").grant_read_data}})

    assert moved.construct.release != default.construct.release
    for kind in ("IAM::Role", "IAM::Policy", "Lambda::Version", "StepFunctions::StateMachine"):
        for id, before in default.find_resources(kind).items():
            assert before.items() >= KEPT.items()
            assert moved.resources.get(id, before) == before
    assert len(default.find_resources("IAM::Role").keys() - moved.resources.keys()) == 1


def test_code_change_creates_no_role():
    first, second = (Synthesized(workflows=[plain], code=code) for code in "ab")

    assert first.find_resources("IAM::Role") == second.find_resources("IAM::Role")
    assert (
        not first.find_resources("Lambda::Version").keys() & second.find_resources("Lambda::Version").keys()
    )


def test_function_is_never_invoked_during_its_update(default):
    [schedule] = (rule for rule in default.list_properties("Events::Rule") if "ScheduleExpression" in rule)
    sources = default.list_properties("Lambda::EventSourceMapping")

    assert schedule["Targets"][0]["Arn"]["Ref"] in default.find_resources("Lambda::Alias")
    assert sources
    assert all(":live" in json.dumps(source["FunctionName"]) for source in sources)


def test_stacks_share_no_resource_names():
    def list_names(made):
        properties = (item for found in made.resources.values() for item in found["Properties"].items())
        return {value for key, value in properties if key.endswith("Name") and isinstance(value, str)}

    blue, green = (Synthesized(workflows=[plain], name=name) for name in ("Blue", "Green"))

    within_their_parent = {"live", *blue.find_resources("IAM::Policy")}
    assert list_names(blue) - within_their_parent
    assert (
        not (list_names(blue) & list_names(green))
        - within_their_parent
        - {p["PolicyName"] for p in blue.list_properties("IAM::Policy")}
    )


def test_workflow_adds_two_resources():
    one, many = (Synthesized(workflows=[Workflow(f"w{n}", shout) for n in range(count)]) for count in (1, 11))

    assert len(many.resources) - len(one.resources) == 20


def test_construct_reports_all_errors_together():
    def build_options(stack):
        group = ec2.SecurityGroup.from_security_group_id(stack, "Group", "sg-1")
        return {"grants": {}, "environment": {"OPENAI_API_KEY": "k"}, "security_groups": [group]}

    with pytest.raises(DefinitionError) as raised:
        Synthesized(build_options, [shop, shop])

    assert len(raised.value.problems) == 4
    for part in ("two workflows", '"stock"', "openai_key_secret=", "needs vpc="):
        assert part in str(raised.value)


def test_functions_inherit_the_model_server_url(monkeypatch):
    monkeypatch.setenv("HANDRAIL_MODEL", "openai:ours")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://models.example/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")

    made = Synthesized(lambda stack: {"environment": {}, "openai_key_secret": "models/key"})

    assert "https://models.example/v1" in json.dumps(made.resources)
    assert "sk-private" not in json.dumps(made.resources)
    assert {name for name, _, target in made.iter_grants() if "models/key" in target} == {"agents"}
    assert not [action for _, action, _ in made.iter_grants() if action.startswith("bedrock:")]


def test_construct_warns_of_a_missing_model():
    made = Synthesized(lambda stack: {"environment": {}})

    named = assertions.Match.string_like_regexp("HANDRAIL_MODEL")
    assertions.Annotations.from_stack(made.stack).has_warning("*", named)
