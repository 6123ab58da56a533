"""Synthesizes the template of a test's stack, and reuses it for later tests of the same workflows."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from aws_cdk import App, Stack
from constructs import Construct

from handrail.cdk.needs import collect_grant_names, compute_function_requirements
from handrail.cdk.workflows import UNBUNDLED, Workflows
from handrail.definition.workflow import Workflow
from handrail.schedulers.aws.compiler.asl import compile_machines

type OptionsFactory = Callable[[Stack], dict[str, Any]]
type StackExtension = Callable[[Workflows], object]

_CONSTRUCT_ID = "Handrail"
_ENVIRONMENT_PREFIXES = ("HANDRAIL_MODEL", "HANDRAIL_EMBEDDER", "ANTHROPIC_", "AZURE_", "GOOGLE_", "OPENAI_")


class _CachedTemplate(NamedTuple):
    text: str
    release: str
    stack_name: str
    address: str


_templates: dict[str, _CachedTemplate] = {}


def synthesize_template(
    stack_name: str,
    release_number: int,
    workflows: Sequence[Workflow],
    options: OptionsFactory | None,
    extras: StackExtension | None,
) -> tuple[dict[str, Any], str]:
    """Return the stack's template and the name of its release. Not thread-safe, as jsii is not."""
    # The effect of a callback on the template is unknown, so such a template is not cached.
    key = None if options or extras else _compute_cache_key(release_number, workflows)
    with TemporaryDirectory() as directory:
        context = {UNBUNDLED: f"release {release_number}"}
        app = App(
            outdir=directory, context=context, tree_metadata=False, stack_traces=False, auto_synth=False
        )
        stack = Stack(app, stack_name)
        if key and (cached := _templates.get(key)):
            address = _get_address(Construct(stack, _CONSTRUCT_ID))
            text = cached.text.replace(cached.stack_name, stack_name).replace(cached.address, address)
            return json.loads(text), cached.release
        arguments = options(stack) if options else {}
        arguments["grants"] = _build_empty_grants(workflows) | arguments.get("grants", {})
        construct = Workflows(stack, _CONSTRUCT_ID, workflows=workflows, **arguments)
        if extras:
            extras(construct)
        app.synth()
        text = Path(directory, stack.template_file).read_text("utf-8")
    if key:
        _templates[key] = _CachedTemplate(text, construct.release, stack_name, _get_address(construct))
    return json.loads(text), construct.release


def _compute_cache_key(release_number: int, workflows: Sequence[Workflow]) -> str:
    """Serialize everything that `Workflows` reads, apart from the stack's name."""
    environment = {
        name: value for name, value in os.environ.items() if name.startswith(_ENVIRONMENT_PREFIXES)
    }
    plans = [workflow.plan for workflow in workflows]
    requirements = compute_function_requirements(plans, environment.get("HANDRAIL_MODEL"))
    machines = [(plan.hash, compile_machines(plan, str)) for plan in plans]
    names = [workflow.name for workflow in workflows]
    return repr((release_number, environment, requirements, names, machines))


def _get_address(construct: Construct) -> str:
    """Return the hash of the construct's path, as it appears in the names of the SSM parameters."""
    return construct.node.addr[2:10]


def _build_empty_grants(workflows: Sequence[Workflow]) -> dict[str, Callable[[object], None]]:
    """Map each requested grant to a no-op, since a test overrides the resources behind its grants."""
    requirements = compute_function_requirements([workflow.plan for workflow in workflows], None)
    return {name: lambda role: None for name in collect_grant_names(requirements)}
