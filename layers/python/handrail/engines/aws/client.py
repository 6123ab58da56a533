"""An engine for a deployed stack, used with the caller's own AWS credentials."""

import json

from botocore.exceptions import BotoCoreError, ClientError

from handrail.definition.discovery import find_workflow
from handrail.engines.aws.engine import AwsEngine
from handrail.engines.aws.stacks import describe_stack
from handrail.errors import NotFoundError
from handrail.schedulers.aws.settings import Settings

# The descriptions by which a stack's outputs are found.
SETTINGS_OUTPUT = "Handrail's settings, for clients"
URL_OUTPUT = "Handrail's HTTP API"
ROLES_OUTPUT = "An IAM principal, and the roles that it holds in Handrail"


def connect(stack: str) -> AwsEngine:
    """Connect to a deployed stack with the caller's AWS credentials.

    Args:
        stack: The name of the CloudFormation stack.

    Returns:
        An engine. Outputs are typed if the working directory has the workflow's code, and plain data
        otherwise.

    Raises:
        NotFoundError: The stack cannot be read, or has no Handrail workflows.
    """
    try:
        described = describe_stack(stack)
    except (BotoCoreError, ClientError) as error:
        raise NotFoundError(f'stack "{stack}" cannot be read: {error}') from None
    outputs = described.get("Outputs", [])
    settings, granted = (
        [json.loads(output["OutputValue"]) for output in outputs if output.get("Description") == description]
        for description in (SETTINGS_OUTPUT, ROLES_OUTPUT)
    )
    if not settings:
        raise NotFoundError(f'stack "{stack}" has no Handrail workflows')
    return AwsEngine(Settings.read(settings[0]), find_workflow, granted)
