"""The reference application's stack."""

from typing import Any

from aws_cdk import CfnOutput, Stack
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam
from aws_cdk import aws_sns as sns
from constructs import Construct

from handrail.cdk import Api, Monitoring, Triggers, Workflows
from infra.definitions import WORKFLOWS


class ReferenceStack(Stack):
    def __init__(self, scope: Construct, id: str, **options: Any) -> None:
        super().__init__(scope, id, **options)
        links = sns.Topic(self, "Links", enforce_ssl=True)
        self.workflows = Workflows(
            self,
            "Workflows",
            workflows=list(WORKFLOWS.values()),
            environment={"LINKS_TOPIC": links.topic_arn},
            grants={"links": links.grant_publish},
            architecture=self.node.try_get_context("architecture") or "arm64",
        )

        # Only principals that the account allows to assume these roles can call the API.
        operator = iam.Role(self, "Operator", assumed_by=iam.AccountRootPrincipal())
        manager = iam.Role(self, "Manager", assumed_by=iam.AccountRootPrincipal())
        api = Api(self, "Api", workflows=self.workflows)
        api.grant(operator, "start", "read", "operate")
        api.grant(manager, "read", "approve", roles=["manager"])

        triggers = Triggers(self, "Triggers", self.workflows)
        placed = events.EventPattern(source=["shop"], detail_type=["Order placed"])
        triggers.on_event("order-placed", WORKFLOWS["orders"], placed)

        monitoring = Monitoring(self, "Monitoring", self.workflows, triggers=triggers)

        CfnOutput(self, "OperatorRole", value=operator.role_arn)
        CfnOutput(self, "ManagerRole", value=manager.role_arn)
        CfnOutput(self, "LinksTopic", value=links.topic_arn)
        CfnOutput(self, "AlarmsTopic", value=monitoring.topic.topic_arn)
