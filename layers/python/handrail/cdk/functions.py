"""A Lambda function whose published versions, with their roles, can outlive a deploy."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import cast

from aws_cdk import CfnResource, Duration, RemovalPolicy, Stack
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from handrail.cdk.bundling import LAMBDA_PYTHON, Architecture
from handrail.cdk.nag import allow_wildcards, suppress_rules
from handrail.cdk.needs import FunctionRequirements
from handrail.cdk.storage import build_allow_statement
from handrail.errors import DefinitionError, Problem

RETAIN = RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE  # but not when the deploy that made it rolls back
DIGEST_VARIABLE = "HANDRAIL_SETTINGS_DIGEST"
_MIN_EVENT_AGE_SECONDS = 60  # the lowest MaximumEventAgeInSeconds that Lambda accepts
_NETWORK_ACTIONS = [
    "ec2:AssignPrivateIpAddresses",
    "ec2:CreateNetworkInterface",
    "ec2:DeleteNetworkInterface",
    "ec2:DescribeNetworkInterfaces",
    "ec2:DescribeSubnets",
    "ec2:UnassignPrivateIpAddresses",
]


@dataclass(frozen=True)
class Platform:
    """What all of a stack's functions share."""

    architecture: Architecture
    code: lambda_.Code
    layers: Sequence[lambda_.ILayerVersion]
    environment: Mapping[str, str]
    log_group: logs.ILogGroup
    vpc: ec2.IVpc | None
    security_groups: Sequence[ec2.ISecurityGroup] | None
    key: kms.IKey | None
    queue_concurrency: int
    tracing: bool


class ReleasedFunction(Construct):
    def __init__(
        self,
        scope: Construct,
        name: str,
        handler: str,
        needs: FunctionRequirements,
        platform: Platform,
        environment: Mapping[str, str] | None = None,
        layers: Sequence[lambda_.ILayerVersion] = (),
        reserved_concurrency: int | None = None,
    ) -> None:
        super().__init__(scope, name)
        self.needs, self._queue_concurrency = needs, platform.queue_concurrency
        self._reserved_concurrency, self._queue_count = reserved_concurrency, 0
        self._permissions = Construct(self, "Permissions")
        self.role = iam.Role(
            self._permissions, "Role", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com")
        )
        self.role.add_to_policy(
            build_allow_statement(
                ["logs:CreateLogStream", "logs:PutLogEvents"], [platform.log_group.log_group_arn]
            )
        )
        if platform.vpc:
            self.role.add_to_policy(build_allow_statement(_NETWORK_ACTIONS, ["*"]))
            allow_wildcards(self.role, {"*": "Lambda asks for these on every network interface of a VPC"})
        arm = platform.architecture == "arm64"
        self.function = lambda_.Function(
            self,
            "Function",
            runtime=create_runtime(),
            architecture=lambda_.Architecture.ARM_64 if arm else lambda_.Architecture.X86_64,
            code=platform.code,
            handler=handler,
            layers=[*platform.layers, *layers],
            role=self.role,
            memory_size=needs.memory,
            timeout=Duration.seconds(needs.seconds),
            environment={**platform.environment, **(environment or {}), "HANDRAIL_FUNCTION": name},
            environment_encryption=platform.key,
            log_group=platform.log_group,
            vpc=platform.vpc,
            security_groups=platform.security_groups,
            reserved_concurrent_executions=reserved_concurrency,
            tracing=lambda_.Tracing.ACTIVE if platform.tracing else None,
            # A long run invokes its functions far more than the 16 times at which Lambda suspects a loop.
            recursive_loop=lambda_.RecursiveLoop.ALLOW,
        )
        suppress_function_findings(self.function)
        if platform.tracing:
            allow_wildcards(self.role, {"*": "X-Ray has no resource types"})
        self.versions_arn = f"{self.function.function_arn}:*"
        self.resource = cast(lambda_.CfnFunction, self.function.node.default_child)
        self.version = self.function.current_version
        self._digest = platform.environment.get(DIGEST_VARIABLE)
        self._describe_version("")

    def set_label(self, label: str) -> None:
        """End the descriptions of the function and of its version with `label`."""
        self.resource.description = label
        self._describe_version(label)

    def _describe_version(self, label: str) -> None:
        if self._digest:  # a changed description makes CloudFormation publish a new version
            resource = cast(lambda_.CfnVersion, self.version.node.default_child)
            resource.description = f"Settings {self._digest}. {label}".strip()

    @cached_property
    def live(self) -> lambda_.Alias:
        """The alias for event sources, since `$LATEST` mixes two releases during an update."""
        return lambda_.Alias(self, "Live", alias_name="live", version=self.version)

    def attach_deferred_policy(self, id: str, statements: Sequence[iam.PolicyStatement]) -> iam.Policy:
        """Grant access to resources that depend on this function, which its own policy cannot name."""
        return iam.Policy(self._permissions, id, roles=[self.role], statements=statements)

    def retain_versions(self) -> str:
        """Let each version outlive the deploy that replaces it. Returns a hash of its permissions.

        A version keeps the role that it was published with, so changed permissions make a new role.
        """
        stack = Stack.of(self)
        policy = cast(iam.Policy, self.role.node.find_child("DefaultPolicy"))
        permissions = compute_short_hash(json.dumps(stack.resolve(policy.document), sort_keys=True))
        for resource in self._permissions.node.find_all():
            if isinstance(resource, CfnResource):
                resource.override_logical_id(f"{stack.resolve(resource.logical_id)}{permissions}")
                resource.apply_removal_policy(RETAIN)
        self.function.apply_removal_policy(RETAIN)
        self.version.apply_removal_policy(RETAIN)
        return permissions

    def set_failure_destination(self, queue: sqs.IQueue) -> None:
        """Send this version's asynchronous invocations to `queue` when they fail or stay throttled.

        By default Lambda retries an error only after a minute, and holds a throttled event for six hours.
        """
        config = lambda_.CfnEventInvokeConfig(
            self,
            "AsyncInvocations",
            function_name=self.function.function_name,
            qualifier=self.version.version,
            maximum_retry_attempts=0,
            maximum_event_age_in_seconds=_MIN_EVENT_AGE_SECONDS,
            destination_config={"onFailure": {"destination": queue.queue_arn}},
        )
        config.apply_removal_policy(RETAIN)  # it is deleted with its version

    def consume(self, id: str, queue: sqs.IQueue, batch_size: int = 10) -> None:
        self._queue_count += 1
        required = self._queue_count * self._queue_concurrency
        if self._reserved_concurrency and self._reserved_concurrency < required:
            message = (
                f"reserved_concurrency={self._reserved_concurrency} is below the {required} invocations that "
                "this function's queues may start, which would throttle it; "
                "raise it, or lower queue_concurrency="
            )
            raise DefinitionError([Problem(self.node.path, message)])
        lambda_.EventSourceMapping(
            self,
            id,
            target=self.live,
            event_source_arn=queue.queue_arn,
            batch_size=batch_size,
            max_concurrency=self._queue_concurrency,  # or one queue could take all of the account's
            report_batch_item_failures=True,
        )


def build_invoke_statement(functions: Sequence[ReleasedFunction]) -> iam.PolicyStatement:
    """Build a statement that allows invoking any version of `functions`."""
    return build_allow_statement(["lambda:InvokeFunction"], [each.versions_arn for each in functions])


def create_runtime() -> lambda_.Runtime:
    return lambda_.Runtime(f"python{LAMBDA_PYTHON}", lambda_.RuntimeFamily.PYTHON, supports_inline_code=True)


def suppress_function_findings(function: lambda_.Function) -> None:
    suppress_rules(function, {"AwsSolutions-L1": "The runtime is the Python that the project was tested on"})
    # The CDK makes every function depend on its role, which cfn-lint calls redundant.
    resource = cast(lambda_.CfnFunction, function.node.default_child)
    resource.add_metadata("cfn-lint", {"config": {"ignore_checks": ["W3005"]}})


def compute_short_hash(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:12]
