"""The state machines of one release, and the SSM parameters that name them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from aws_cdk import Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_logs as logs
from aws_cdk import aws_ssm as ssm
from aws_cdk import aws_stepfunctions as sfn
from constructs import Construct

from handrail.cdk.functions import RETAIN, ReleasedFunction, build_invoke_statement, compute_short_hash
from handrail.cdk.nag import allow_wildcards, suppress_rules
from handrail.cdk.needs import CONTROL
from handrail.cdk.queues import TimerQueue
from handrail.cdk.storage import build_allow_statement
from handrail.definition.workflow import Workflow
from handrail.errors import LimitExceededError
from handrail.schedulers.aws.compiler.asl import QUEUE_VARIABLE, Definition, compile_machines
from handrail.schedulers.aws.compiler.machine import get_machine
from handrail.schedulers.aws.releases import OWNER_TAG, Release, format_release_label

_MAX_DEFINITION_BYTES = 1_000_000
_ARN_BYTES = 150  # of a function version, which replaces a substitution
_LOG_DELIVERY_ACTIONS = [
    *(f"logs:{verb}LogDelivery" for verb in ("Create", "Get", "Update", "Delete")),
    "logs:DescribeLogGroups",
    "logs:DescribeResourcePolicies",
    "logs:ListLogDeliveries",
    "logs:PutResourcePolicy",
]
_TRACING_ACTIONS = [
    "xray:GetSamplingRules",
    "xray:GetSamplingTargets",
    "xray:PutTelemetryRecords",
    "xray:PutTraceSegments",
]


class WorkflowMachines(NamedTuple):
    entry: sfn.CfnStateMachine  # on which the workflow's runs start
    standard: sfn.CfnStateMachine | None  # to which an Express `entry` hands over


@dataclass
class MachineFactory:
    """Creates machines under `scope`. Each release has its own, which are never replaced."""

    scope: Construct
    functions: Mapping[str, ReleasedFunction]
    timers: TimerQueue
    release: str
    owner: str  # the name of the index table
    log_group: logs.ILogGroup | None
    tracing: bool
    _roles: dict[str, iam.Role] = field(default_factory=dict)

    def create_machines(self, workflow: Workflow) -> WorkflowMachines:
        machine, entry_type = get_machine(workflow.plan), workflow.plan.execution
        functions = {state.function for state in machine.states} | (
            {CONTROL} if machine.is_express else set()
        )
        variables = {function: f"Function{number}" for number, function in enumerate(sorted(functions))}
        definitions = compile_machines(workflow.plan, lambda key: f"${{{variables[key]}}}")
        created = {
            kind: self._create_machine(workflow, kind, asl, variables) for kind, asl in definitions.items()
        }
        return WorkflowMachines(created.pop(entry_type), created.get("standard"))

    def publish_release(
        self, workflow: Workflow, machines: WorkflowMachines, path: str
    ) -> ssm.StringParameter:
        """Name the release under the SSM `path`, once all of it exists: new runs then start on it."""
        release = Release(
            self.release,
            workflow.name,
            workflow.plan.hash,
            machines.entry.attr_arn,
            self.functions[CONTROL].version.function_arn,
            machines.standard.attr_arn if machines.standard else None,
            {
                name: self.functions[name].version.function_arn
                for name in get_machine(workflow.plan).turn_functions
            },
        )
        fields = {key: value for key, value in release._asdict().items() if value}
        return ssm.StringParameter(
            self.scope,
            f"{workflow.name}-release",
            parameter_name=f"{path}/{workflow.name}",
            simple_name=False,
            string_value=Stack.of(self.scope).to_json_string(fields),
        )

    def _create_machine(
        self, workflow: Workflow, execution_type: str, asl: Definition, variables: Mapping[str, str]
    ) -> sfn.CfnStateMachine:
        """Create a state machine. `variables` maps each function to its substitution in `asl`."""
        asl["Comment"] += f". {format_release_label(self.release, '${Owner}')}"
        # A "${" in a name or label must not read as a substitution.
        definition = re.sub(
            rf"\$(?=\{{(?!(Function\d+|Owner|{QUEUE_VARIABLE})\}}))",
            r"\\u0024",
            json.dumps(asl, separators=(",", ":")),
        )
        if len(definition) + _ARN_BYTES * len(asl["States"]) > _MAX_DEFINITION_BYTES:
            raise LimitExceededError(f'"{workflow.name}" is past Step Functions\' limit of 1 MB; split it')
        used = [name for name, variable in variables.items() if f"${{{variable}}}" in definition]
        is_entry = execution_type == workflow.plan.execution
        suffix = "" if is_entry else f"-{execution_type}"
        resource = sfn.CfnStateMachine(
            self.scope,
            f"{workflow.name}-{self.release}{suffix}",
            role_arn=self._get_role(used, is_entry=is_entry).role_arn,
            state_machine_type=execution_type.upper(),
            definition_string=definition,
            definition_substitutions={"Owner": self.owner}
            | ({QUEUE_VARIABLE: self.timers.queue.queue_url} if is_entry else {})
            | {variables[name]: self.functions[name].version.function_arn for name in used},
            logging_configuration=self._build_logging_configuration(),
            tracing_configuration={"enabled": True} if self.tracing else None,
            tags=[sfn.CfnStateMachine.TagsEntryProperty(key=OWNER_TAG, value=self.owner)],
        )
        resource.apply_removal_policy(RETAIN)
        reason = "An execution carries only a cursor: the journal is the history, with each step's timing"
        suppress_rules(resource, {"AwsSolutions-SF1": reason, "AwsSolutions-SF2": reason})
        return resource

    def _build_logging_configuration(self) -> sfn.CfnStateMachine.LoggingConfigurationProperty | None:
        if not self.log_group:
            return None
        group = sfn.CfnStateMachine.CloudWatchLogsLogGroupProperty(log_group_arn=self.log_group.log_group_arn)
        return sfn.CfnStateMachine.LoggingConfigurationProperty(
            level="ALL",
            include_execution_data=False,  # it has task tokens, and the input of a run started directly
            destinations=[sfn.CfnStateMachine.LogDestinationProperty(cloud_watch_logs_log_group=group)],
        )

    def _get_role(self, functions: Sequence[str], *, is_entry: bool) -> iam.Role:
        """Return the role shared by machines that call `functions`; an account has only 1,000 roles."""
        if (id := f"{'Entry' if is_entry else ''}Machines{compute_short_hash(functions)}") not in self._roles:
            statements = [build_invoke_statement([self.functions[name] for name in functions])]
            statements += self.timers.build_send_statements() if is_entry else []
            actions = (_LOG_DELIVERY_ACTIONS if self.log_group else []) + (
                _TRACING_ACTIONS if self.tracing else []
            )
            statements += [build_allow_statement(actions, ["*"])] if actions else []
            role = self._roles[id] = iam.Role(
                self.scope,
                id,
                assumed_by=iam.ServicePrincipal("states.amazonaws.com"),
                inline_policies={"invoke": iam.PolicyDocument(statements=statements)},
            )
            role.apply_removal_policy(RETAIN)
            if actions:
                allow_wildcards(role, {"*": "Log delivery and X-Ray have no resource types"})
        return self._roles[id]
