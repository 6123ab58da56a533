"""A CloudWatch dashboard and alarms over the metrics that the handlers log."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_iam as iam
from aws_cdk import aws_sns as sns
from constructs import Construct

from handrail.cdk.functions import ReleasedFunction
from handrail.cdk.triggers import Triggers
from handrail.cdk.workflows import Workflows
from handrail.errors import DefinitionError, Problem
from handrail.runtime.plan import Branch, Plan, StepNode
from handrail.telemetry.emf import get_metric_namespace, sanitize_dimension
from handrail.telemetry.metrics import DIMENSIONS

_PERIOD_SECONDS = 300
_MAX_GRAPH_LINES = 20  # on one graph
_MAX_ROUTER_GRAPHS = 100  # with a graph of their own; a dashboard holds 500

Widget = dict[str, Any]


class Alarm(NamedTuple):
    statistic: str
    threshold: float
    description: str
    comparison: str = "GreaterThanThreshold"


ALARMS = {
    "RunsFailed": Alarm("Sum", 0, "Runs failed: handrail runs --status failed"),
    "Unroutable": Alarm("Sum", 0, "A router had no route for an input: handrail tasks"),
    "BudgetExceeded": Alarm("Sum", 0, "A run used up its budget"),
    "BudgetUsed": Alarm(
        "Maximum", 80, "A windowed budget is nearly spent: handrail limits", "GreaterThanOrEqualToThreshold"
    ),
    "OverdueTasks": Alarm("Sum", 0, "An approval passed its deadline, and was escalated or expired"),
    "Iterations": Alarm("p99", 5, "Loops or agents need many iterations"),
    "DispatchMilliseconds": Alarm("Average", 100, "Branches start late"),
    "Skew": Alarm("Average", 3, "The slowest branch takes several times as long as the typical one"),
    "Disagreement": Alarm("Average", 0.15, "Parallel sources disagree"),
    "Degradation": Alarm("Average", 0.05, "Fan-outs go on without some of their branches"),
}
# Over the metrics that AWS publishes for each function or state machine.
SERVICE_ALARMS = {
    "Errors": Alarm("Sum", 0, "Lambda invocations failed: see the stack's log group"),
    "Throttles": Alarm(
        "Sum", 0, "Lambda is throttled: raise its concurrency quota, or lower queue_concurrency"
    ),
    "ExecutionsFailed": Alarm("Sum", 0, "Step Functions executions failed: handrail runs --status failed"),
}
# title: (statistic, metrics)
GRAPHS = {
    "Runs": ("Sum", "RunsStarted", "RunsCompleted"),
    "Failed runs": ("Sum", "RunsFailed"),
    "Run time, P95 (s)": ("p95", "RunSeconds"),
    "Step time, P50 (ms)": ("p50", "Milliseconds"),
    "Step time, P95 (ms)": ("p95", "Milliseconds"),
    "Step time, P99 (ms)": ("p99", "Milliseconds"),
    "Step failures and retries": ("Sum", "Failures", "Retries"),
    "Tokens": ("Sum", "Tokens", "CacheReadTokens", "CacheWriteTokens"),
    "Model cost ($)": ("Sum", "Dollars"),
    "Iterations, P99": ("p99", "Iterations"),
    "Why loops and agents stopped": ("Sum", "Stopped"),
    "Unroutable input and exceeded budgets": ("Sum", "Unroutable", "BudgetExceeded"),
    "Budgets and limits used (%)": ("Maximum", "BudgetUsed", "LimitUsed"),
    "Steps waiting for a budget or limit": ("Maximum", "BudgetWaiting", "LimitWaiting"),
    "Load per agent": ("Sum", "Load"),
    "Dispatch latency (ms)": ("Average", "DispatchMilliseconds"),
    "Skew": ("Average", "Skew"),
    "Disagreement": ("Average", "Disagreement"),
    "Degradation": ("Average", "Degradation"),
    "Count by state": ("Maximum", "InState"),
    "Transitions": ("Sum", "Transitions"),
    "Time in state, P95 (s)": ("p95", "SecondsInState"),
    "Age of the oldest task (s)": ("Maximum", "OldestTaskSeconds"),
    "Open tasks": ("Maximum", "OpenTasks"),
    "Overdue tasks": ("Sum", "OverdueTasks"),
    "Intents decided per tier": ("Sum", "Decided"),
}


class Monitoring(Construct):
    """Creates a dashboard and alarms for a `Workflows` construct.

    Args:
        scope: The parent construct.
        id: The construct's id.
        workflows: The construct to monitor.
        triggers: Adds an alarm on these triggers' dead letters.
        topic: Where alarms are published; by default a new topic, available as `topic`.
        thresholds: Overrides alarms' thresholds by name. None removes an alarm.

    Raises:
        DefinitionError: `thresholds` names an unknown alarm.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        workflows: Workflows,
        *,
        triggers: Triggers | None = None,
        topic: sns.ITopic | None = None,
        thresholds: Mapping[str, float | None] | None = None,
    ) -> None:
        super().__init__(scope, id)
        if unknown := sorted((thresholds or {}).keys() - ALARMS.keys() - SERVICE_ALARMS.keys()):
            message = f'there is no alarm "{unknown[0]}"; there are: {", ".join(ALARMS | SERVICE_ALARMS)}'
            raise DefinitionError([Problem(self.node.path, message)])
        self._namespace, self._region = get_metric_namespace(workflows.parameters), workflows.stack.region
        self.topic = topic or self._create_topic(workflows)
        for name, alarm in ALARMS.items():
            if (threshold := (thresholds or {}).get(name, alarm.threshold)) is not None:
                self._create_alarm(
                    name, alarm._replace(threshold=threshold), namespace=self._namespace, metric_name=name
                )
        self._create_service_alarms(workflows, thresholds or {})
        if triggers:
            alarm = Alarm("Maximum", 0, "Events could not start a run; each message has the reason")
            self._create_queue_alarm(
                "Events", alarm, "ApproximateNumberOfMessagesVisible", triggers.dead_letters
            )
        if workflows.queues:  # the control function empties this queue at once
            alarm = Alarm("Sum", 0, "No worker could finish a branch")
            self._create_queue_alarm(
                "Branches", alarm, "NumberOfMessagesReceived", workflows.queues.dead_letters
            )
        widgets = [self._build_graph(title, *graph) for title, graph in GRAPHS.items()]
        routers = [
            (each.name, path) for each in workflows.workflows for path in _list_router_paths(each.plan)
        ]
        for router in routers[:_MAX_ROUTER_GRAPHS]:
            widgets += self._build_router_graphs(*router)
        body = json.dumps({"widgets": widgets}, separators=(",", ":"))
        self.dashboard = cloudwatch.CfnDashboard(self, "Dashboard", dashboard_body=body)

    def _create_topic(self, workflows: Workflows) -> sns.Topic:
        alarms = iam.ServicePrincipal("cloudwatch.amazonaws.com")
        topic = sns.Topic(self, "Alarms", enforce_ssl=True, master_key=workflows.storage.key)
        # A policy of its own replaces the topic's default one, by which alarms could publish.
        topic.add_to_resource_policy(
            iam.PolicyStatement(
                principals=[alarms],
                actions=["sns:Publish"],
                resources=[topic.topic_arn],
                conditions={"StringEquals": {"aws:SourceAccount": workflows.stack.account}},
            )
        )
        if workflows.storage.key:
            workflows.storage.key.grant(alarms, "kms:Decrypt", "kms:GenerateDataKey*")
        return topic

    def _create_alarm(self, id: str, alarm: Alarm, **metric: Any) -> None:
        metric["extended_statistic" if alarm.statistic.startswith("p") else "statistic"] = alarm.statistic
        cloudwatch.CfnAlarm(
            self,
            id,
            alarm_description=alarm.description,
            alarm_actions=[self.topic.topic_arn],
            comparison_operator=alarm.comparison,
            threshold=alarm.threshold,
            period=_PERIOD_SECONDS,
            evaluation_periods=1,
            treat_missing_data="notBreaching",
            **metric,
        )

    def _create_service_alarms(self, workflows: Workflows, thresholds: Mapping[str, float | None]) -> None:
        constructs = workflows.stack.node.find_all()
        functions = {
            each.node.addr[2:10]: each.function.function_name
            for each in constructs
            if isinstance(each, ReleasedFunction)
        }
        machines = {name: machine.attr_arn for name, machine in workflows.machines.items()}
        machines |= {f"{name}.standard": each.attr_arn for name, each in workflows.standard_machines.items()}
        for name, alarm in SERVICE_ALARMS.items():
            if (threshold := thresholds.get(name, alarm.threshold)) is None:
                continue
            namespace, dimension, resources = (
                ("AWS/States", "StateMachineArn", machines)
                if name == "ExecutionsFailed"
                else ("AWS/Lambda", "FunctionName", functions)
            )
            for id, value in resources.items():
                self._create_alarm(
                    f"{name}-{id}",
                    alarm._replace(threshold=threshold),
                    namespace=namespace,
                    metric_name=name,
                    dimensions=[{"name": dimension, "value": value}],
                )

    def _create_queue_alarm(self, kind: str, alarm: Alarm, metric: str, queue: Any) -> None:
        dimensions = [{"name": "QueueName", "value": queue.queue_name}]
        self._create_alarm(
            f"Dead{kind}", alarm, namespace="AWS/SQS", metric_name=metric, dimensions=dimensions
        )

    def _build_graph(self, title: str, statistic: str, *names: str) -> Widget:
        """Build a graph from search expressions, which find the steps and states of every release."""
        highest = [
            f"SORT({self._build_search_expression(name, statistic)},MAX,DESC,{_MAX_GRAPH_LINES})"
            for name in names
        ]
        return self._build_widget(title, highest)

    def _build_router_graphs(self, workflow: str, path: str) -> list[Widget]:
        dimension_filter = f' Workflow="{workflow}" Step="{sanitize_dimension(path)}"'
        shares, times = (
            [self._build_search_expression("Routed", "Sum", dimension_filter)],
            [self._build_search_expression("Milliseconds", "p95", dimension_filter)],
        )
        return [
            self._build_widget(
                f"{workflow}: {path}, share per label", shares, view="pie", setPeriodToTimeRange=True
            ),
            self._build_widget(f"{workflow}: {path}, P95 (ms)", times),
        ]

    def _build_search_expression(self, name: str, statistic: str, dimension_filter: str = "") -> str:
        schema = ",".join([f'"{self._namespace}"', *DIMENSIONS[name]])
        return (
            f"SEARCH('{{{schema}}} MetricName=\"{name}\"{dimension_filter}','{statistic}',{_PERIOD_SECONDS})"
        )

    def _build_widget(self, title: str, expressions: list[str], **options: Any) -> Widget:
        metrics = [[{"expression": text, "id": f"e{n}", "label": ""}] for n, text in enumerate(expressions)]
        properties = {"title": title, "region": self._region, "metrics": metrics, **options}
        return {"type": "metric", "width": 8, "height": 6, "properties": properties}


def _list_router_paths(plan: Plan) -> list[str]:
    return [
        node.path
        for node in plan.nodes.values()
        if isinstance(node, StepNode)
        and node.supply
        and isinstance(plan.nodes.get(f"{node.path}/choose"), Branch)
    ]
