"""`handrail serve`: the HTTP API and the console."""

import os
import resource
import signal
import threading
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, cast

from handrail.cli.arguments import Arg, CommandGroup
from handrail.cli.session import Session
from handrail.errors import InvalidInputError

if TYPE_CHECKING:
    from handrail.api.backend import Backend
    from handrail.engines.aws.engine import AwsEngine

_DESCRIPTOR_LIMIT = 10_240  # OPEN_MAX on macOS

commands = CommandGroup()


@commands.add(
    "serve",
    Arg(
        "workflows", nargs="*", metavar="WORKFLOW", help="a name or file.py:variable (default: the project's)"
    ),
    Arg("--port", type=int, default=8000, metavar="N", help="default: 8000; 0 selects a free port"),
)
def serve_api(cli: Session, workflows: list[str], port: int) -> None:
    """Serve the HTTP API and the console on this machine, fire timers, and recover interrupted runs.

    Requests need the token in HANDRAIL_TOKEN, or a generated one that is printed. They act as the user of
    --as, with the roles of --role.
    """
    from handrail.api.server import Server

    if not 0 <= port < 2**16:
        raise InvalidInputError(f"--port must be from 0 to 65535, got {port}")
    _raise_descriptor_limit()
    configured_token = os.environ.get("HANDRAIL_TOKEN", "").strip()
    with ExitStack() as cleanup, suppress(KeyboardInterrupt):
        engine = _open_backend(cli, workflows, cleanup)
        actor = cli.actor or (cli.engine if cli.stack else engine).caller()
        server = cleanup.enter_context(Server(engine, port=port, token=configured_token, actor=actor))
        if "HANDRAIL_PUBLIC_URL" not in os.environ:  # for the links that notify steps send
            os.environ["HANDRAIL_PUBLIC_URL"] = server.url
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        token = None if configured_token else server.token  # a configured token must not appear in logs
        console = f"{server.url}/" + (f"#token={token}" if token else "")
        cli.emit(
            {"url": server.url, "token": token, "console": console},
            f"Serving {', '.join(engine.list_workflow_names())} at {server.url}",
            f"Console: {console}",
            f"Token:   {token or 'the one in HANDRAIL_TOKEN'}",
        )
        threading.Event().wait()


def _raise_descriptor_limit() -> None:
    """Raise the limit of open files: each waiting client holds a socket, and macOS defaults to 256."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit < _DESCRIPTOR_LIMIT:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(_DESCRIPTOR_LIMIT, hard_limit), hard_limit))


def _open_backend(cli: Session, references: list[str], cleanup: ExitStack) -> Backend:
    if cli.stack:
        from handrail.api.stack import StackEngine

        if references:
            raise InvalidInputError("WORKFLOW cannot be used with --stack, which serves all of its workflows")
        return StackEngine(cast("AwsEngine", cli.engine).settings)
    from handrail.api.local import ServingEngine
    from handrail.definition.discovery import find_workflow, project_workflows

    workflows = [find_workflow(reference) for reference in references] or project_workflows().values()
    return cleanup.enter_context(ServingEngine(cli.store, workflows))
