"""Synthesizes sample workflows, and queries the template."""

import json
from typing import Annotated

from aws_cdk import App, Stack, Validations, assertions
from aws_cdk import aws_dynamodb as dynamodb
from cdk_nag import AwsSolutionsChecks

from handrail import Agent, Approval, Chain, Gathered, Secret, Swarm, Workflow, resource, step
from handrail.cdk import Workflows
from handrail.cdk.workflows import UNBUNDLED

MODEL = {"HANDRAIL_MODEL": "bedrock:us.amazon.nova-lite-v1:0"}


@resource
def bank(key: Annotated[str, Secret("bank/key")]) -> str:
    return key


def split(text: str) -> list[str]:
    return text.split()


def shout(text: str) -> str:
    return text.upper()


def join(words: Gathered[str]) -> str:
    return " ".join(words.results)


@step(grants=["stock"])
def reserve(text: str) -> str:
    return text


def pay(text: str, account: Annotated[str, bank]) -> str:
    return text


summarise = Agent("summarise", prompt="Summarise.", input=str, output=str)
shop = Workflow(
    "shop", Chain(Swarm(split, shout, join), summarise, Approval("ok", roles=["boss"]), reserve, pay)
)
plain = Workflow("plain", shout)


class Synthesized:
    def __init__(
        self, options=lambda stack: {}, workflows=(shop,), name="Shop", code="code", nag=False, extend=None
    ):
        self.app = App(context={UNBUNDLED: code}, tree_metadata=False, stack_traces=False)
        self.stack = Stack(self.app, name)
        arguments = {"environment": MODEL, "grants": {"stock": lambda role: None}} | options(self.stack)
        self.construct = Workflows(self.stack, "W", workflows=workflows, **arguments)
        if extend:
            extend(self.construct)
        if nag:
            Validations.of(self.app).add_plugins(AwsSolutionsChecks(self.app))
        self.resources = assertions.Template.from_stack(self.stack).to_json()["Resources"]  # refuses a cycle

    def find_resources(self, kind):
        return {id: found for id, found in self.resources.items() if found["Type"] == f"AWS::{kind}"}

    def list_properties(self, kind):
        return [found["Properties"] for found in self.find_resources(kind).values()]

    def iter_grants(self):
        """Yield (function, action, resource as JSON) for everything that a function's role allows."""
        for function in self.list_properties("Lambda::Function"):
            name, role = function["Environment"]["Variables"]["HANDRAIL_FUNCTION"], function["Role"]
            policies = (
                p for p in self.list_properties("IAM::Policy") if {"Ref": role["Fn::GetAtt"][0]} in p["Roles"]
            )
            for statement in (s for policy in policies for s in policy["PolicyDocument"]["Statement"]):
                if statement["Effect"] == "Allow":
                    for action in to_list(statement["Action"]):
                        for target in to_list(statement["Resource"]):
                            yield name.partition("-")[0], action, json.dumps(target)


def to_list(value):
    return value if isinstance(value, list) else [value]


def create_table(stack, id):
    key = dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING)
    return dynamodb.Table(stack, id, partition_key=key)
