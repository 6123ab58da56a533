"""A stack in a VPC, on a ministack that enforces IAM. The tests share the stack, and run in order."""

import json

import pytest

from tests.deploy.slow.tools import write

ENFORCES_IAM = True
# ministack knows neither the tags of a state machine nor the ARN of a parameter path.
UNSCOPED_ACTIONS = ["states:StartExecution", "ssm:GetParametersByPath"]
STACK = ("--stack", "Private")
APP = """
from pathlib import Path
from aws_cdk import App, Stack
from aws_cdk import aws_ec2 as ec2
from handrail.cdk import Workflows
from statemachines.flows import shout

app = App()
stack = Stack(app, "Private")
subnets = [ec2.SubnetConfiguration(name="private", subnet_type=ec2.SubnetType.PRIVATE_ISOLATED)]
vpc = ec2.Vpc(stack, "Vpc", max_azs=1, subnet_configuration=subnets)
Workflows(stack, "W", workflows=[shout], architecture=app.node.try_get_context("architecture"), vpc=vpc)
template = Path(app.synth().directory, stack.template_file)
# The emulator serves plain HTTP, so the statements that deny it get a condition that never matches.
template.write_text(template.read_text().replace("aws:SecureTransport", "aws:PrincipalTag/unused"))
"""
FLOWS = """
from handrail import Workflow

def upper(text: str) -> str:
    return text.upper()

shout = Workflow("shout", upper)
"""


@pytest.fixture(scope="module", autouse=True)
def project(cloud, tmp_path_factory):
    directory = tmp_path_factory.mktemp("private")
    write(directory, {"app.py": APP, "statemachines/__init__.py": "", "statemachines/flows.py": FLOWS})
    [assets] = cloud.client("s3").list_buckets()["Buckets"]
    cloud.client("s3").delete_bucket_policy(Bucket=assets["Name"])  # it only demands TLS
    cloud.deploy(directory)


def build_policy(**actions_by_effect):
    statements = [
        {"Effect": effect.title(), "Action": actions, "Resource": "*"}
        for effect, actions in actions_by_effect.items()
    ]
    return json.dumps({"Version": "2012-10-17", "Statement": statements})


def test_doctor_names_the_permission_that_a_function_or_the_caller_lacks(cloud, monkeypatch):
    iam, roles = cloud.client("iam"), {}
    for function in cloud.client("lambda").list_functions()["Functions"]:
        role = function["Role"].rpartition("/")[2]
        roles[function["Environment"]["Variables"].get("HANDRAIL_FUNCTION")] = role
        iam.put_role_policy(
            RoleName=role, PolicyName="gaps", PolicyDocument=build_policy(allow=UNSCOPED_ACTIONS)
        )
    iam.put_role_policy(
        RoleName=roles["steps"], PolicyName="drift", PolicyDocument=build_policy(deny="s3:GetObject")
    )
    iam.create_user(UserName="operator")
    policy = build_policy(allow="*", deny="events:ListRules")
    iam.put_user_policy(UserName="operator", PolicyName="limited", PolicyDocument=policy)
    key = iam.create_access_key(UserName="operator")["AccessKey"]
    monkeypatch.setitem(cloud.env, "AWS_ACCESS_KEY_ID", key["AccessKeyId"])
    monkeypatch.setitem(cloud.env, "AWS_SECRET_ACCESS_KEY", key["SecretAccessKey"])

    findings = cloud.handrail("doctor", *STACK, "--timeout", "90").json

    failures = {finding["check"]: finding for finding in findings if finding["status"] == "failed"}
    assert failures["event sources"]["fix"].startswith("Allow events:ListRules ")
    assert failures["large value"]["fix"].startswith("Allow s3:GetObject "), failures["large value"]
    assert roles["steps"] in failures["large value"]["detail"]
    assert failures.keys() == {"event sources", "large value"}


def test_destroy_removes_the_security_group_and_the_network(cloud):
    ec2, iam = cloud.client("ec2"), cloud.client("iam")

    def list_group_ids():
        groups = ec2.describe_security_groups()["SecurityGroups"]
        return [group["GroupId"] for group in groups if group["GroupName"] != "default"]

    [group_id] = list_group_ids()

    result = cloud.handrail("destroy", *STACK, "--yes", "--delete-data")

    assert result.code == 0, result.out
    assert (group_id in result.json["deleted"], list_group_ids()) == (True, [])
    assert [vpc for vpc in ec2.describe_vpcs()["Vpcs"] if not vpc["IsDefault"]] == []
    assert cloud.client("lambda").list_functions()["Functions"] == []
    assert [role for role in iam.list_roles()["Roles"] if not role["RoleName"].startswith("cdk-")] == []
