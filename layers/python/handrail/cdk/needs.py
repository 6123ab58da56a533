"""Derives from plans which functions a stack needs, and their permissions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from aws_cdk import Fn, Stack, Token
from aws_cdk import aws_iam as iam

from handrail.cdk.storage import build_allow_statement
from handrail.runtime.model_profile import ModelProfile
from handrail.runtime.plan import Fork, Plan, Profile, Wait
from handrail.schedulers.aws.compiler.machine import CONTROL as CONTROL
from handrail.schedulers.aws.compiler.machine import ROUTER, get_function_key, get_machine
from handrail.schedulers.aws.fan_out.branches import DEFAULT_WORKER

_INVOKE_ACTIONS = ["bedrock:InvokeModel", "bedrock:InvokeModelWithResponseStream"]
# Inference profiles send a request on to the same model in other regions.
_GEOGRAPHIES = ("us", "eu", "apac", "jp", "au", "ca", "in", "us-gov", "global")


@dataclass
class FunctionRequirements:
    memory: int = Profile.memory
    seconds: int = 60
    models: set[str] = field(default_factory=set)
    grants: set[str] = field(default_factory=set)
    queue: bool = False  # whether it takes branches from a queue
    lacks_model: bool = False  # whether it calls the default model, and there is none
    named_models: set[str] = field(default_factory=set)  # those of `models` that the environment configures
    guardrails: set[str] = field(default_factory=set)


def compute_function_requirements(
    plans: Sequence[Plan], default_model: str | None
) -> dict[str, FunctionRequirements]:
    needs: dict[str, FunctionRequirements] = defaultdict(
        FunctionRequirements, {CONTROL: FunctionRequirements(seconds=300)}
    )
    for plan in plans:
        machine = get_machine(plan)
        for profile in machine.list_profiles():
            need = needs[get_function_key(profile)]
            need.memory = profile.memory
            need.models |= {name for model in profile.models if (name := model or default_model)}
            by_name = set(profile.models)
            if isinstance(profile, ModelProfile):
                by_name -= {model.name for model in profile.model_objects}
                need.guardrails |= set(profile.guardrails)
            need.named_models |= {name for model in by_name if (name := model or default_model)}
            need.lacks_model |= not all(model or default_model for model in profile.models)
            need.grants |= set(profile.grants)
        for state in machine.states:
            needs[state.function].seconds = max(needs[state.function].seconds, state.seconds)
        for node in plan.nodes.values():
            if isinstance(node, Wait):
                needs[CONTROL].grants |= set(node.grants)
                needs[get_function_key(ROUTER)].grants |= set(node.grants)
            if isinstance(node, Fork):
                needs[DEFAULT_WORKER].queue = True
                for state in filter(None, map(machine.find_single_segment, node.entries.values())):
                    needs[state.function].queue = True
    return dict(sorted(needs.items()))


def collect_grant_names(needs: Mapping[str, FunctionRequirements], kind: str = "grant") -> set[str]:
    """Return the names of the grants, or of the secrets, that these functions request."""
    grants = (grant.partition(":") for need in needs.values() for grant in need.grants)
    return {name for grant_kind, _, name in grants if grant_kind == kind}


def build_model_statements(stack: Stack, needs: FunctionRequirements) -> list[iam.PolicyStatement]:
    """Build the Bedrock grants of one function."""
    models = needs.models
    actions, statements = [*_INVOKE_ACTIONS, "bedrock:CountTokens"], []
    for model in sorted(name.removeprefix("bedrock:") for name in models if name.startswith("bedrock:")):
        geography, _, base = model.partition(".")
        if model.startswith("arn:"):
            statements.append(build_allow_statement(actions, [model]))
            if "inference-profile/" in model:  # its ARN does not say which model is behind it
                via_profile = {"StringEquals": {"bedrock:InferenceProfileArn": model}}
                statements.append(
                    build_allow_statement(_INVOKE_ACTIONS, [_format_any_region_arn(stack, "*")], via_profile)
                )
        elif geography in _GEOGRAPHIES:
            profile = stack.format_arn(service="bedrock", resource="inference-profile", resource_name=model)
            statements.append(build_allow_statement(actions, [profile, _format_any_region_arn(stack, base)]))
        else:
            arn = f"arn:{stack.partition}:bedrock:{stack.region}::foundation-model/{model}"
            statements.append(build_allow_statement(actions, [arn]))
    if not statements:
        return []
    # Bedrock authorizes a call against both its model and its project.
    project = stack.format_arn(service="bedrock", resource="project", resource_name="default")
    statements.append(build_allow_statement(_INVOKE_ACTIONS, [project]))
    for guardrail in sorted(needs.guardrails):
        arn = stack.format_arn(service="bedrock", resource="guardrail", resource_name=guardrail)
        statements.append(
            build_allow_statement(
                ["bedrock:ApplyGuardrail"], [guardrail if guardrail.startswith("arn:") else arn]
            )
        )
    return statements


def _format_any_region_arn(stack: Stack, model: str) -> str:
    return f"arn:{stack.partition}:bedrock:*::foundation-model/{model}"


def build_secret_statement(stack: Stack, secret: str) -> iam.PolicyStatement:
    """Build the grant of `secret`: a name, an ARN, or a token for either."""
    suffix = "-??????"  # Secrets Manager ends each ARN with six random characters
    prefix = f"arn:{stack.partition}:secretsmanager:{stack.region}:{stack.account}:secret:"
    if secret.startswith("arn:"):  # `Secret.from_secret_name_v2` gives an ARN without the suffix
        arns = [secret, secret + suffix] if Token.is_unresolved(secret) else [secret]
    elif Token.is_unresolved(secret):
        # Of seven copies, the seventh field is the last field of an ARN, or the whole of a name.
        name = Fn.select(6, Fn.split(":", ":".join([secret] * 7)))
        arns = [prefix + name, prefix + name + suffix]
    else:
        arns = [prefix + secret + suffix]
    return build_allow_statement(["secretsmanager:GetSecretValue"], arns)
