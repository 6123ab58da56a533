"""One stack's life under CloudFormation: updates, a rollback, a return to old code, and pruning."""

import pytest

from tests.deploy.slow.tools import write
from tests.support.polling import wait_until

APP = """
import os
from aws_cdk import App, CfnResource, Stack
from handrail.cdk import Workflows
from statemachines.flow import flow

app = App()
stack = Stack(app, app.node.try_get_context("stack") or "Shop")
workflows = Workflows(stack, "W", workflows=[flow], architecture=app.node.try_get_context("architecture"))
if os.environ.get("BREAK"):  # a name that the stack already uses
    taken = {"Name": f"{workflows.parameters}/flow", "Type": "String", "Value": "x"}
    CfnResource(stack, "Broken", type="AWS::SSM::Parameter", properties=taken).node.add_dependency(workflows)
app.synth()
"""
FLOW = """
from handrail import Approval, Chain, Workflow, step

@step
def prepare_{version}(text: str) -> str:
    return text + " prepared by {version}"

@step({options})
def finish_{version}(text: str) -> str:
    return text + ", finished by {version}"

ok = Approval("ok", assignees=["arn:aws:iam::000000000000:root"], requester_may_approve=True)
flow = Workflow("flow", Chain(prepare_{version}, ok, finish_{version}))
"""
AN_HOUR = 3600


class Shop:
    def __init__(self, cloud, directory):
        self.cloud, self.directory = cloud, directory
        write(directory, {"app.py": APP, "statemachines/__init__.py": "", "input.json": '"order"'})

    def deploy(self, version, options="", *arguments, **environment):
        write(self.directory, {"statemachines/flow.py": FLOW.format(version=version, options=options)})
        return self.cloud.deploy(self.directory, *arguments, PYTHONDONTWRITEBYTECODE="1", **environment)

    def __call__(self, *arguments, stack="Shop", later=0):
        return self.cloud.handrail(*arguments, "--stack", stack, cwd=self.directory, later=later).json

    def start(self, run_id, **where):
        assert self("run", "flow", "input.json", "--id", run_id, **where)["status"] == "waiting"

    def finish(self, run_id, **where):
        [task] = (task for task in self("tasks", **where) if task["run_id"] == run_id)
        self("approve", task["id"], **where)
        return wait_until(lambda: self("show", run_id, **where)["output"])

    def list_resources(self):
        functions = self.cloud.client("lambda")
        names = [function["FunctionName"] for function in functions.list_functions()["Functions"]]
        versions = (v for n in names for v in functions.list_versions_by_function(FunctionName=n)["Versions"])
        machines = self.cloud.client("stepfunctions").list_state_machines()["stateMachines"]
        return {
            "functions": set(names),
            "versions": {version["FunctionArn"] for version in versions if version["Version"] != "$LATEST"},
            "machines": {machine["stateMachineArn"] for machine in machines},
            "roles": {role["RoleName"] for role in self.cloud.client("iam").list_roles()["Roles"]},
        }


@pytest.fixture
def shop(cloud, tmp_path):
    return Shop(cloud, tmp_path)


def test_runs_outlive_deploys_and_pruning_leaves_what_a_fresh_stack_has(shop):
    own_function = "memory=2048"  # only version 1 has it
    before = shop.list_resources()
    shop.deploy("other", "", "-c", "stack=Neighbour")
    shop.start("next-door", stack="Neighbour")
    neighbour = shop.list_resources()

    shop.deploy("v1", own_function)
    shop.start("old")
    shop.start("upgraded")
    shop.deploy("v2")
    assert not shop.deploy("broken", check=False, BREAK="1")
    shop.start("after-rollback")
    assert shop.finish("after-rollback") == "order prepared by v2, finished by v2"
    shop.deploy("v3")

    v3, v2, v1 = shop("releases")
    assert [release["needed"] for release in (v3, v2, v1)] == ["current", "just replaced", "has runs"]
    assert v1["runs"] == {"waiting": 2}
    assert shop("releases", "--prune") == []
    assert [release["id"] for release in shop("releases", "--prune", later=AN_HOUR)] == [v2["id"]]

    assert shop.finish("old") == "order prepared by v1, finished by v1"
    [moved] = shop("resume", "--upgrade", "--release", v1["id"])
    assert (moved["id"], moved["release"], moved["refusal"]) == ("upgraded", v3["id"], None)
    assert [release["id"] for release in shop("releases", "--prune", later=AN_HOUR)] == [v1["id"]]

    shop.deploy("v2")  # again, after it was pruned
    shop.start("returned")
    shop.deploy("v3")  # again, while it is still kept
    assert [release["id"] for release in shop("releases")] == [v3["id"], v2["id"]]
    assert shop.finish("upgraded") == "order prepared by v1, finished by v3"
    assert shop.finish("returned") == "order prepared by v2, finished by v2"

    shop.deploy("v4")
    shop("releases", "--prune", later=AN_HOUR)
    for kind, left in shop.list_resources().items():
        assert left >= neighbour[kind]
        assert len(left - neighbour[kind]) == len(neighbour[kind] - before[kind]), kind
    assert shop.finish("next-door", stack="Neighbour") == "order prepared by other, finished by other"
