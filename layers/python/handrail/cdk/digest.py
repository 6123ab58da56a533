"""Hashes the settings that only CloudFormation knows, such as the name of a table that it may replace.

A function version's configuration is frozen, and a hash over an unresolved token does not change with the
token's value. CloudFormation has no hash function, so a custom resource computes one.
"""

import inspect
from collections.abc import Iterable
from typing import Any

from aws_cdk import CfnResource, Duration, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from constructs import Construct

from handrail.cdk import digest_handler
from handrail.cdk.functions import create_runtime, suppress_function_findings

_TIMEOUT_SECONDS = 300  # of CloudFormation's wait for the response, which is an hour by default


def create_digest(scope: Construct, id: str, values: Iterable[str]) -> str | None:
    """Return a token for the deploy-time digest of `values`, or None if none of them can change."""
    stack = Stack.of(scope)
    if not (unresolved := [value for value in values if _has_reference(stack.resolve(value))]):
        return None
    scope = Construct(scope, id)
    function = lambda_.Function(
        scope,
        "Function",
        runtime=create_runtime(),
        code=lambda_.Code.from_inline(inspect.getsource(digest_handler)),
        handler="index.handle",
        role=iam.Role(scope, "Role", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com")),
        timeout=Duration.seconds(30),
    )
    suppress_function_findings(function)
    properties = {
        "ServiceToken": function.function_arn,
        "ServiceTimeout": _TIMEOUT_SECONDS,
        "Values": unresolved,
    }
    resource = CfnResource(scope, "Resource", type="Custom::HandrailDigest", properties=properties)
    return resource.get_att("Digest").to_string()


def _has_reference(value: Any) -> bool:
    """Return whether `value` refers to a resource, a parameter or another stack."""
    match value:
        case {"Ref": str(name)}:
            return not name.startswith("AWS::")  # a pseudo parameter is constant
        case {"Fn::Join": [_, list(parts)]}:
            return any(map(_has_reference, parts))
    return isinstance(value, dict)
