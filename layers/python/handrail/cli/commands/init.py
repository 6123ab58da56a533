"""`handrail init`: create a project from the templates in starter/."""

import json
import re
import shlex
from importlib import metadata, resources
from pathlib import Path

from handrail.cli.arguments import Arg, CommandGroup
from handrail.cli.session import Session
from handrail.errors import ConflictError, InvalidInputError

_STARTER_DIRECTORY = Path(str(resources.files("handrail.cli") / "starter"))

commands = CommandGroup()


@commands.add(
    "init",
    Arg("directory", metavar="DIR", help="a new directory, or one that has none of the project's files"),
    Arg(
        "--source",
        metavar="URL",
        help="the wheel, directory or git URL to install Handrail from (default: the current source)",
    ),
)
def create_project(cli: Session, directory: str, source: str | None) -> None:
    """Create a project with one workflow, tests for both engines, and a CDK stack."""
    root = Path(directory).resolve()
    words = re.findall(r"[a-z0-9]+", root.name.lower())
    if not words or words[0][0].isdigit() or words == ["handrail"]:  # a stack's name starts with a letter
        words.insert(0, "my")
    values = {
        "project": "-".join(words),
        "stack": "".join(map(str.capitalize, words)),
        "source": json.dumps(_resolve_source_url(source) if source else _find_install_url())[1:-1],
    }
    files = {
        # The templates are renamed so that tools do not treat them as Handrail's own files.
        root / str(file.relative_to(_STARTER_DIRECTORY)).removesuffix(".in").replace("dot-", "."): file
        for file in sorted(_STARTER_DIRECTORY.rglob("*.in"))
    }
    if existing := [str(path.relative_to(root)) for path in files if path.exists()]:
        raise ConflictError(f"{directory} already has {', '.join(existing)}; nothing was written")
    for path, file in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        text = re.sub(r"@(project|stack|source)@", lambda name: values[name[1]], file.read_text("utf-8"))
        path.write_text(text, "utf-8")
    cli.emit(
        {"folder": str(root), "stack": values["stack"], "files": [str(p.relative_to(root)) for p in files]},
        f"Created {directory}. Its README.md explains how to test and deploy it. To begin:",
        f"  cd {shlex.quote(directory)}",
        "  handrail run refunds statemachines/inputs/refunds.json",
    )


def _resolve_source_url(source: str) -> str:
    return source if "://" in source else Path(source).resolve(strict=True).as_uri()


def _find_install_url() -> str:
    """Return the installation URL. Handrail is on no package index, so its bare name is another package."""
    record = metadata.distribution("handrail").read_text("direct_url.json")
    if not record:
        raise InvalidInputError("Handrail's installation source is not recorded; pass --source URL")
    origin = json.loads(record)
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return str(origin["url"])
