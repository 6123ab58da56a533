"""Reads CloudFormation stacks. `stack` is a name, or the id of a stack that may have been deleted."""

from typing import Any

from handrail.aws_clients import get_client, paginate


def describe_stack(stack: str) -> dict[str, Any]:
    described: dict[str, Any] = get_client("cloudformation").describe_stacks(StackName=stack)["Stacks"][0]
    return described


def list_stack_resources(stack: str) -> list[dict[str, Any]]:
    return list(paginate("cloudformation", "list_stack_resources", "StackResourceSummaries", StackName=stack))
