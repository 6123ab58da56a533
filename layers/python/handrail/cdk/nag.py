"""Records why a cdk-nag rule does not apply. The reasons travel with the constructs into users' stacks."""

from collections.abc import Mapping
from typing import Any

from aws_cdk import Stack, Validations
from constructs import IConstruct


def suppress_rules(scope: IConstruct, reasons: Mapping[str, str]) -> None:
    """Suppress each rule in `reasons` for everything under `scope`."""
    # As metadata, because Validations.acknowledge refuses a finding that has an ARN's "::" in it.
    for rule, reason in reasons.items():
        scope.node.add_metadata(Validations.ACKNOWLEDGED_RULES_METADATA_KEY, {rule: reason})


def allow_wildcards(scope: IConstruct, reasons: Mapping[str, str]) -> None:
    """Allow each wildcard resource in `reasons`. Any other wildcard is still reported."""
    resolved = Stack.of(scope).resolve(list(reasons))
    findings = (f"AwsSolutions-IAM5[Resource::{_format_reference(resource)}]" for resource in resolved)
    suppress_rules(scope, dict(zip(findings, reasons.values(), strict=True)))


def _format_reference(value: Any) -> str:
    """Format a CloudFormation reference as cdk-nag does."""
    match value:
        case {"Fn::Join": [separator, parts]}:
            return str(separator).join(map(_format_reference, parts))
        case {"Fn::GetAtt": [id, attribute]}:
            return f"<{id}.{attribute}>"
        case {"Ref": id}:
            return f"<{id}>"
    return str(value)
