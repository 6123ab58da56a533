"""Writes each workflow's Step Functions definitions to statemachines/asl/, so that reviews show them."""

import json
from pathlib import Path

from handrail.definition.discovery import project_workflows
from handrail.schedulers.aws.compiler.asl import compile_machines

ROOT = Path(__file__).parents[1]
OUTPUT_DIRECTORY = ROOT / "statemachines" / "asl"
WORKFLOWS = project_workflows(ROOT)


def render_definitions() -> dict[str, str]:
    """Return each workflow's ASL definitions as JSON text, keyed by file name."""
    return {
        f"{name}.{kind}.asl.json": json.dumps(definition, indent=2, ensure_ascii=False) + "\n"
        for name, workflow in WORKFLOWS.items()
        for kind, definition in compile_machines(workflow.plan).items()
    }


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for stale in OUTPUT_DIRECTORY.glob("*.asl.json"):
        stale.unlink()
    for file, text in render_definitions().items():
        (OUTPUT_DIRECTORY / file).write_text(text, encoding="utf-8")
