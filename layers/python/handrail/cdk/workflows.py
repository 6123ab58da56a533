"""The construct that deploys workflows with all the resources that run them."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from aws_cdk import Annotations, ArnFormat, CfnOutput, Duration, RemovalPolicy, Stack
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_events as events
from aws_cdk import aws_events_targets as targets
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from aws_cdk import aws_sns as sns
from aws_cdk import aws_stepfunctions as sfn
from constructs import Construct

from handrail.cdk import bundling
from handrail.cdk.digest import create_digest
from handrail.cdk.functions import (
    DIGEST_VARIABLE,
    RETAIN,
    Platform,
    ReleasedFunction,
    build_invoke_statement,
    compute_short_hash,
)
from handrail.cdk.machines import MachineFactory
from handrail.cdk.nag import allow_wildcards
from handrail.cdk.needs import (
    CONTROL,
    FunctionRequirements,
    build_model_statements,
    build_secret_statement,
    collect_grant_names,
    compute_function_requirements,
)
from handrail.cdk.providers import ProviderSettings
from handrail.cdk.queues import BranchQueues, TimerQueue
from handrail.cdk.storage import Storage, build_allow_statement
from handrail.definition.workflow import Workflow
from handrail.engines.aws.client import SETTINGS_OUTPUT
from handrail.engines.aws.doctor.workflow import doctor
from handrail.errors import DefinitionError, Problem
from handrail.schedulers.aws.compiler.machine import get_machine
from handrail.schedulers.aws.releases import OWNER_TAG, format_release_label

HANDLERS = "handrail.engines.aws.handlers"
UNBUNDLED = "handrail:unbundled"  # context for tests that run the handlers in process: the release's name
_INHERITED = ("HANDRAIL_MODEL", "HANDRAIL_EMBEDDER")
_LOG_KEY_ACTIONS = ["kms:Decrypt", "kms:DescribeKey", "kms:Encrypt", "kms:GenerateDataKey*", "kms:ReEncrypt*"]
_VERSIONS = "Runs call the version of their own release"


class Workflows(Construct):
    """Deploys workflows. Each deploy is a release, retained so that its runs can finish on it.

    Args:
        scope: The parent construct.
        id: The construct's id.
        workflows: The workflows to deploy.
        environment: Environment variables for every function.
        grants: Defines the names in `@step(grants=[...])`, as in `{"stock": table.grant_read_data}`.
        anthropic_key_secret: The name or ARN of the Secrets Manager secret that holds ANTHROPIC_API_KEY.
        azure_key_secret: The same for AZURE_OPENAI_API_KEY.
        google_key_secret: The same for GOOGLE_API_KEY.
        openai_key_secret: The same for OPENAI_API_KEY.
        task_topic: A topic that is notified of each new task.
        vpc: The VPC in which the functions run.
        security_groups: The functions' security groups; needs `vpc`.
        key: A customer managed key for all stored data.
        log_retention: How long the functions' logs are kept.
        architecture: The functions' processor architecture.
        include: Glob patterns of further files to bundle.
        requirements: Packages to bundle beside the project's own dependencies.
        queue_concurrency: The limit on each queue's concurrent invocations, from 2 to 1,000.
        reserved_concurrency: The Lambda concurrency to reserve for a function, and to limit it to, by its
            profile: "control", "router", "steps", "agents", "intents", or a step with a function of its own.
        execution_logs: Whether Step Functions logs each state transition, without data.
        tracing: Whether the state machines and functions send traces to X-Ray.

    Raises:
        DefinitionError: An argument is invalid, or the code cannot be bundled.
        LimitExceededError: The bundle or a state machine exceeds its AWS size limit.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        workflows: Sequence[Workflow],
        environment: Mapping[str, str] | None = None,
        grants: Mapping[str, Callable[[iam.IGrantable], object]] | None = None,
        anthropic_key_secret: str | None = None,
        azure_key_secret: str | None = None,
        google_key_secret: str | None = None,
        openai_key_secret: str | None = None,
        task_topic: sns.ITopic | None = None,
        vpc: ec2.IVpc | None = None,
        security_groups: Sequence[ec2.ISecurityGroup] | None = None,
        key: kms.IKey | None = None,
        log_retention: logs.RetentionDays = logs.RetentionDays.THREE_MONTHS,
        architecture: bundling.Architecture = "arm64",
        include: Sequence[str] = (),
        requirements: Sequence[str] = (),
        queue_concurrency: int = 50,
        reserved_concurrency: Mapping[str, int] | None = None,
        execution_logs: bool = False,
        tracing: bool = False,
    ) -> None:
        super().__init__(scope, id)
        self.workflows, self.stack = list(workflows), Stack.of(self)
        self._grants, self._topic = grants or {}, task_topic
        self._reserved_concurrency = reserved_concurrency or {}
        # The diagnostic workflow fans out, so it also keeps the queue that earlier releases may need.
        self._deployed = self.workflows if self.node.try_get_context(UNBUNDLED) else [*workflows, doctor]
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
            **(environment or {})
        }
        needs = compute_function_requirements(
            [workflow.plan for workflow in self._deployed], environment.get("HANDRAIL_MODEL")
        )
        key_secrets = {
            "anthropic": anthropic_key_secret,
            "azure": azure_key_secret,
            "google": google_key_secret,
            "openai": openai_key_secret,
        }
        self._providers = ProviderSettings(needs.values(), environment, key_secrets)
        self._check(needs, environment, bool(security_groups and not vpc), queue_concurrency)
        environment = self._providers.inherit_variables() | environment

        self.storage = Storage(self, "Storage", key)
        self.bus = events.EventBus(self, "Bus")
        self.timers = TimerQueue(self, "Timers", needs[CONTROL].seconds, key)
        self.source = "handrail"
        self.log_group = self._create_log_group(log_retention, key)
        self.parameters = f"/handrail/{self.stack.stack_name}/{self.node.addr[2:10]}"
        self.settings = {
            "HANDRAIL_JOURNAL_TABLE": self.storage.journal.table_name,
            "HANDRAIL_INDEX_TABLE": self.storage.index.table_name,
            "HANDRAIL_BUCKET": self.storage.bucket.bucket_name,
            "HANDRAIL_BUS": self.bus.event_bus_name,
            "HANDRAIL_TIMER_QUEUE": self.timers.queue.queue_url,
            "HANDRAIL_SOURCE": self.source,
            "HANDRAIL_PARAMETERS": self.parameters,
        } | ({"HANDRAIL_TASK_TOPIC": task_topic.topic_arn} if task_topic else {})

        values = [*environment.values(), *filter(None, key_secrets.values())]
        if digest := create_digest(self, "Digest", values):
            environment[DIGEST_VARIABLE] = digest  # Lambda publishes a version only of a changed function

        self._model_layers: dict[str, list[lambda_.ILayerVersion]] = {}  # by function
        code, layers, code_hash = self._bundle(architecture, needs, include, requirements)
        if vpc and not security_groups:
            group = ec2.SecurityGroup(self, "Network", vpc=vpc, description="Handrail functions")
            group.apply_removal_policy(RETAIN)  # it cannot be deleted while a kept function uses it
            security_groups = [group]
        self.platform = Platform(
            architecture,
            code,
            layers,
            environment | self.settings,
            self.log_group,
            vpc,
            security_groups,
            key,
            queue_concurrency,
            tracing,
        )
        self.functions = {name: self._create_function(name, need) for name, need in needs.items()}
        self.control = self.functions[CONTROL]
        self.timers.connect_consumer(self.control)
        if names := {name for each in self._deployed for name in get_machine(each.plan).turn_functions}:
            turn_functions = [self.functions[name] for name in sorted(names)]
            self.control.role.add_to_policy(build_invoke_statement(turn_functions))
            for function in turn_functions:
                function.set_failure_destination(self.timers.queue)
        self.queues = None
        if any(need.queue for need in needs.values()):
            self.queues = BranchQueues(self, "Branches", self.bus, self.source, self.functions, key)
        forward = self.control.attach_deferred_policy("Forward", [build_invoke_statement([self.control])])
        self.release = self._compute_release_id(code_hash)
        self.machines: dict[str, sfn.CfnStateMachine] = {}  # by workflow: the one on which its runs start
        self.standard_machines: dict[str, sfn.CfnStateMachine] = {}  # to which an Express one hands over
        self._create_machines(
            self._create_execution_log_group(log_retention, key) if execution_logs else None, forward
        )
        self._explain_wildcards()
        events.Rule(
            self,
            "Sweeper",
            schedule=events.Schedule.rate(Duration.minutes(1)),
            targets=[
                targets.LambdaFunction(
                    self.control.live,
                    event=events.RuleTargetInput.from_object({"operation": "sweep"}),
                    retry_attempts=0,
                )
            ],
        )
        CfnOutput(
            self, "Settings", value=self.stack.to_json_string(self.settings), description=SETTINGS_OUTPUT
        )

    def _check(
        self,
        needs: Mapping[str, FunctionRequirements],
        environment: Mapping[str, str],
        stray_groups: bool,
        queue_concurrency: int,
    ) -> None:
        names = [workflow.name for workflow in self._deployed]
        requested_grants = collect_grant_names(needs)
        problems = [f'two workflows are named "{name}"' for name in names if names.count(name) > 1]
        problems += [
            f'a step asks for the grant "{name}"; add it to grants='
            for name in requested_grants - {*self._grants}
        ]
        if not self.workflows:
            problems.append("it needs at least one workflow")
        problems += self._providers.find_exposed_keys()
        if not self.node.try_get_context(UNBUNDLED):  # handlers in this process have its keys and its network
            problems += self._providers.find_unusable_models()
        problems += [
            f'"{name}" in environment= would show in the template; on AWS it is read from Secrets Manager'
            for name in sorted(collect_grant_names(needs, "secret") & environment.keys())
        ]
        if not 2 <= queue_concurrency <= 1000:
            problems.append(f"queue_concurrency= must be from 2 to 1,000, got {queue_concurrency}")
        profiles = sorted({name.partition("-")[0] for name in needs})
        problems += [
            f"reserved_concurrency= takes a positive integer for {', '.join(profiles)}; got {name}={count}"
            for name, count in self._reserved_concurrency.items()
            if name not in profiles or not isinstance(count, int) or count < 1
        ]
        if stray_groups:
            problems.append("security_groups= needs vpc=")
        if problems:
            raise DefinitionError(Problem(self.node.path, problem) for problem in dict.fromkeys(problems))
        if any(need.lacks_model for need in needs.values()):
            Annotations.of(self).add_warning_v2(
                "handrail:noModel",
                "Some steps call the default model, and will fail as none is named. "
                'Set HANDRAIL_MODEL, or pass environment={"HANDRAIL_MODEL": "bedrock:MODEL_ID"}.',
            )

    def _create_log_group(self, retention: logs.RetentionDays, key: kms.IKey | None) -> logs.LogGroup:
        if key:  # the group's own ARN here would be a cycle
            groups = self._format_arn("logs", "log-group", "*")
            statement = iam.PolicyStatement(
                principals=[iam.ServicePrincipal(f"logs.{self.stack.region}.amazonaws.com")],
                actions=_LOG_KEY_ACTIONS,
                resources=["*"],
                conditions={"ArnLike": {"kms:EncryptionContext:aws:logs:arn": groups}},
            )
            key.add_to_resource_policy(statement)
        return logs.LogGroup(self, "Logs", retention=retention, encryption_key=key, removal_policy=RETAIN)

    def _create_execution_log_group(
        self, retention: logs.RetentionDays, key: kms.IKey | None
    ) -> logs.LogGroup:
        # Any other prefix grows the account's log resource policy, which has a size limit.
        name = f"/aws/vendedlogs/states/{self.storage.index.table_name}"
        return logs.LogGroup(
            self,
            "ExecutionLogs",
            log_group_name=name,
            retention=retention,
            encryption_key=key,
            removal_policy=RemovalPolicy.DESTROY,  # a retained name could not be created again
        )

    def _bundle(
        self,
        architecture: bundling.Architecture,
        needs: Mapping[str, FunctionRequirements],
        include: Sequence[str],
        requirements: Sequence[str],
    ) -> tuple[lambda_.Code, list[lambda_.ILayerVersion], str]:
        if name := self.node.try_get_context(UNBUNDLED):
            return lambda_.Code.from_inline("# served in process"), [], name
        bundle = bundling.build_bundle(self.workflows, architecture, include, needs, requirements)
        layers: dict[Path, lambda_.ILayerVersion] = {}
        for function, path in bundle.model_layers.items():
            if path not in layers:
                layers[path] = self._create_layer(f"{function}-layer", path, "Libraries that call models")
            self._model_layers[function] = [layers[path]]
        layer = self._create_layer("Layer", bundle.layer, "Handrail and the project's dependencies")
        return lambda_.Code.from_asset(str(bundle.code), asset_hash=bundle.code.name), [layer], bundle.hash

    def _create_layer(self, id: str, directory: Path, description: str) -> lambda_.LayerVersion:
        code = lambda_.Code.from_asset(str(directory), asset_hash=directory.name)
        return lambda_.LayerVersion(self, id, code=code, description=description)

    def _create_function(self, name: str, needs: FunctionRequirements) -> ReleasedFunction:
        handler = f"{HANDLERS}.{'control' if name == CONTROL else 'work'}"
        key_variables, layers = self._providers.get_secret_variables(needs), self._model_layers.get(name, [])
        reserved = self._reserved_concurrency.get(name.partition("-")[0])
        function = ReleasedFunction(
            self, name, handler, needs, self.platform, key_variables, layers, reserved
        )
        secrets = collect_grant_names({name: needs}, "secret") | set(key_variables.values())
        models = build_model_statements(self.stack, needs)
        self.grant_runtime(function.role, control=name == CONTROL)
        for statement in [
            self._build_start_statement(),
            *models,
            *(build_secret_statement(self.stack, secret) for secret in sorted(secrets)),
        ]:
            function.role.add_to_policy(statement)
        for grant in sorted(collect_grant_names({name: needs})):
            self._grants[grant](function.role)
        regions = (resource for statement in models for resource in statement.resources if "*" in resource)
        allow_wildcards(
            function.role,
            dict.fromkeys(regions, "An inference profile passes a request on to its model in any region"),
        )
        return function

    def grant_runtime(self, role: iam.Role, *, control: bool) -> None:
        """Let `role` read and advance runs. With `control`, it may also write answers and list runs."""
        statements = [
            *self.storage.build_statements(control=control),
            build_allow_statement(["events:PutEvents"], [self.bus.event_bus_arn]),
            build_allow_statement(["sqs:SendMessage"], [self.timers.queue.queue_arn]),
            build_allow_statement(["ssm:GetParameter"], [self.format_parameter_arn("/*")]),
            build_allow_statement(["states:SendTaskSuccess"], ["*"]),
        ]
        if control:
            statements.append(
                build_allow_statement(["ssm:GetParametersByPath"], [self.format_parameter_arn("")])
            )
        for statement in statements:
            role.add_to_policy(statement)
        if self._topic:
            self._topic.grant_publish(role)  # and so the use of the topic's own key
        allow_wildcards(
            role, {"*": "states:SendTaskSuccess has no resource type: the task token is the authority"}
        )

    def _build_start_statement(self) -> iam.PolicyStatement:
        """Allow starting machines by tag, since a worker also starts those of other releases."""
        owner_condition = {"StringEquals": {f"aws:ResourceTag/{OWNER_TAG}": self.storage.index.table_name}}
        return build_allow_statement(
            ["states:StartExecution"], [self._format_arn("states", "stateMachine", "*")], owner_condition
        )

    def _explain_wildcards(self) -> None:
        """Acknowledge the needed wildcards on the stack, which covers constructs built on this one."""
        allow_wildcards(
            self.stack,
            {
                self.storage.bucket.arn_for_objects("*"): "Objects are named after runs",
                self.format_parameter_arn("/*"): "One parameter for each workflow, under a path of their own",
                **{each.versions_arn: _VERSIONS for each in self.functions.values()},
            },
        )
        machines = self._format_arn("states", "stateMachine", "*")
        allow_wildcards(self, {machines: "A condition on a tag limits it to this stack's machines"})

    def _compute_release_id(self, code_hash: str) -> str:
        """Derive the release's id from its code, settings and permissions, and label the functions."""
        platform, functions = self.platform, self.functions.items()
        groups = [group.security_group_id for group in platform.security_groups or ()]
        release = compute_short_hash(
            code_hash,
            json.dumps(self.stack.resolve([dict(platform.environment), groups]), sort_keys=True),
            sorted(
                (workflow.name, workflow.plan.hash, workflow.plan.execution) for workflow in self.workflows
            ),
            [
                (name, each.needs.memory, each.needs.seconds, each.retain_versions())
                for name, each in functions
            ],
        )
        for _, each in functions:
            each.function.add_environment("HANDRAIL_RELEASE", release)
            each.set_label(format_release_label(release, self.storage.index.table_name))
        self.platform = replace(platform, environment={**platform.environment, "HANDRAIL_RELEASE": release})
        return release

    def _create_machines(self, execution_log_group: logs.ILogGroup | None, forward: iam.Policy) -> None:
        owner, tracing = self.storage.index.table_name, self.platform.tracing
        factory = MachineFactory(
            self, self.functions, self.timers, self.release, owner, execution_log_group, tracing
        )
        for workflow in self._deployed:
            machines = factory.create_machines(workflow)
            factory.publish_release(workflow, machines, self.parameters).node.add_dependency(forward)
            if workflow in self.workflows:
                self.machines[workflow.name] = machines.entry
                self.standard_machines |= {workflow.name: machines.standard} if machines.standard else {}

    def format_parameter_arn(self, rest: str) -> str:
        """Return the ARN of this construct's SSM path, followed by `rest`."""
        return self.stack.format_arn(service="ssm", resource=f"parameter{self.parameters}{rest}")

    def _format_arn(self, service: str, kind: str, name: str) -> str:
        return self.stack.format_arn(
            service=service, resource=kind, resource_name=name, arn_format=ArnFormat.COLON_RESOURCE_NAME
        )
