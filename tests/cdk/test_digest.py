"""A value that only CloudFormation knows reaches new runs when it changes."""

from aws_cdk import CfnResource

from handrail import Workflow
from handrail.schedulers.aws.releases import clear_release_cache
from handrail.schedulers.aws.settings import PROCESS
from tests.support.templates import Synthesized, plain


def read_table_name() -> str:
    return PROCESS.get().environment["STOCK_TABLE"]


def test_new_run_reads_the_changed_value_of_a_token(aws_engine):
    def create_options(stack):
        properties = {"Name": "first", "Type": "String", "Value": "-"}
        resource = CfnResource(stack, "Stock", type="AWS::SSM::Parameter", properties=properties)
        return {"environment": {"STOCK_TABLE": resource.ref}}

    workflow = Workflow("names", read_table_name)
    aws_engine.deploy(workflow, options=create_options)
    assert aws_engine.run(workflow).output == "first"
    template = aws_engine.deployment.template

    template["Resources"]["Stock"]["Properties"]["Name"] = "second"
    aws_engine.deployment.deploy(template)
    clear_release_cache()

    assert aws_engine.run(workflow).output == "second"


def test_stack_without_references_has_no_custom_resource():
    def create_options(stack):
        return {"environment": {"HOST": f"shop.{stack.region}.example"}}

    assert "Custom::HandrailDigest" not in {
        resource["Type"] for resource in Synthesized(create_options, [plain]).resources.values()
    }
