"""Deploy workflows with the AWS CDK (the `cdk` extra). Synthesis needs neither Docker nor credentials."""

from handrail.cdk.api import Api, Jwt
from handrail.cdk.monitoring import Monitoring
from handrail.cdk.triggers import Triggers
from handrail.cdk.workflows import Workflows
from handrail.definition.discovery import project_workflows

__all__ = ["Api", "Jwt", "Monitoring", "Triggers", "Workflows", "project_workflows"]
