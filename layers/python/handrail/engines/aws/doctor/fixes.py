"""Maps the error messages of AWS and of model providers to their fixes."""

import re

# The first match applies, so a cause precedes the general error that carries it.
_FIXES = {
    r"aws-marketplace:": "An administrator must subscribe the account to this model in AWS Marketplace: "
    "invoke it once in the Bedrock console with the permission aws-marketplace:Subscribe.",
    r"use case details": "An administrator must submit the provider's use-case form in the Bedrock console.",
    r"on-demand throughput": "Name an inference profile: put a geography such as `us.` before the id.",
    r"model identifier is invalid|model_not_found|end of its life": "Check the model's id, and that the "
    "provider offers it in the stack's region.",
    r"perform:? ([\w-]+:\w+).*(service control policy|permissions boundary)": r"An administrator must "
    r"allow \1 in the \2.",
    r"not authorized to perform:? ([\w-]+:\w+)": r"Allow \1 for the principal that the error names. If that "
    "is a role of the stack, look for a manual change or a resource policy that denies it.",
    r"secret.*(ResourceNotFound|can't find the specified secret)": "Create the secret in Secrets Manager, in "
    "the stack's account and region.",
    r"no model is set": 'Pass environment={"HANDRAIL_MODEL": ...} to Workflows, and deploy again.',
    r"HTTP 401|api[ _-]?key": "Store a valid API key in the provider's secret.",
    r"HTTP 403|AccessDenied": "Give the account, role or API key access to this resource.",
    r"HTTP 4(02|29)|TooManyRequests|Throttl|Rate Exceeded": "Raise the quota or credit in the error.",
    r"ImportError|ImportModuleError|ModuleNotFoundError": "Add the package to `dependencies` in "
    "pyproject.toml, or the file to Workflows(include=...), and deploy again.",
    r"OutOfMemory": "Raise the step's memory=, and deploy again.",
    r"timed out|Timeout|Connection": "Check the network path. In a VPC, the subnets need NAT or an endpoint "
    "for each service.",
    r"NoSuchBucket|NotFound|DoesNotExist|NonExistent": "A resource of the stack was deleted. Restore it; "
    "`cdk drift` lists such resources.",
}
_DEFAULT_FIX = "The stack's log group has the details."


def suggest_fix(message: str) -> str:
    """Return the fix for the error `message`."""
    for pattern, fix in _FIXES.items():
        if match := re.search(pattern, message, re.IGNORECASE | re.DOTALL):
            return match.expand(fix)
    return _DEFAULT_FIX
