"""`handrail swarm`: fan-outs, their agents, backfills, deadlines and feedback."""

import argparse
import sys

from pydantic import ValidationError

from handrail.cli.arguments import RUN_ID, Arg, CommandGroup, define_count, define_flag
from handrail.cli.session import Session
from handrail.definition.discovery import find_workflow
from handrail.engines.swarms import Swarms
from handrail.errors import InvalidInputError
from handrail.formats import structured
from handrail.patterns.swarm.registry import SwarmAgent
from handrail.runtime.fan_out import semaphore
from handrail.serialization.validation_errors import format_validation_errors

_AGENT = Arg("name", metavar="AGENT", help="the agent's name")

commands = CommandGroup()


def _parse_key_value(text: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


@commands.add("swarm branches", RUN_ID)
def list_branches(cli: Session, run_id: str) -> None:
    """List a run's branches, each with the correlation id of its messages."""
    cli.engine.get(run_id)
    rows = [row for row in cli.engine.store.list_lanes(run_id) if row.lane.startswith("/")]
    entries = [
        {"correlation_id": semaphore.format_holder(run_id, row.lane), "status": row.status} for row in rows
    ]
    cli.print_table(
        entries,
        ["BRANCH", "STATUS"],
        [list(entry.values()) for entry in entries],
        empty_message="No branches.",
    )


@commands.add(
    "swarm backfill", RUN_ID, Arg("--swarm", metavar="NAME", help="which swarm, if several were partial")
)
def backfill_run(cli: Session, run_id: str, swarm: str | None) -> int:
    """Rerun the missing partitions and merge again, as a linked run."""
    return cli.print_run(cli.engine.backfill(run_id, swarm=swarm, actor=cli.actor))


@commands.add(
    "swarm deadline",
    Arg("workflow", metavar="WORKFLOW", help="the workflow's name"),
    define_count("--runs", 100, "the number of recent runs to read"),
)
def suggest_deadline(cli: Session, workflow: str, runs: int) -> None:
    """Suggest a deadline from history: the slowest partition's P95 times 1.2."""
    name = find_workflow(workflow).name if ".py:" in workflow else workflow
    suggestions = Swarms(cli.engine).suggest_deadlines(name, runs=runs)
    lines = [
        f"{entry.swarm}: {'at least ' * entry.at_least}{entry.deadline:g} s"
        f' (partition "{entry.partition}" has a P95 of {entry.p95:g} s; joins read: {entry.joins})'
        for entry in suggestions
    ]
    cli.emit(suggestions, *lines)


@commands.add("swarm agents")
def list_agents(cli: Session) -> None:
    """List the registered agents."""
    entries = [
        {**agent.model_dump(), "busy": len(semaphore.get_holders(cli.engine.store, agent.name))}
        for agent in Swarms(cli.engine).agents()
    ]
    rows = [
        (
            entry["name"],
            ", ".join(entry["capabilities"]),
            f"{entry['busy']}/{entry['max_concurrent']}",
            entry["external"],
            entry["metadata"],
        )
        for entry in entries
    ]
    cli.print_table(
        entries, ["AGENT", "CAPABILITIES", "BUSY", "EXTERNAL", "METADATA"], rows, empty_message="No agents."
    )


@commands.add(
    "swarm register",
    _AGENT,
    Arg(
        "--capability", dest="capabilities", metavar="NAME", action="append", required=True, help="repeatable"
    ),
    Arg(
        "--serves",
        metavar="KEY=VALUE",
        type=_parse_key_value,
        action="append",
        help="such as region=emea; repeatable",
    ),
    define_count("--max-concurrent", 10, "the maximum number of concurrent tasks"),
    define_flag("--external", "the agent runs outside Handrail"),
)
def register_agent(cli: Session, name: str, serves: list[tuple[str, str]] | None, **fields: object) -> None:
    """Add an agent, or replace the one of that name."""
    metadata: dict[str, list[str]] = {}
    for key, value in serves or ():
        metadata.setdefault(key, []).append(value)
    try:
        agent = SwarmAgent(name, metadata=metadata, **fields)
    except ValidationError as error:
        raise InvalidInputError(format_validation_errors(error.errors())) from None
    Swarms(cli.engine).register(agent)
    cli.emit(agent, f"Registered {name}.")


@commands.add("swarm unregister", _AGENT)
def unregister_agent(cli: Session, name: str) -> None:
    """Stop assigning tasks to an agent."""
    Swarms(cli.engine).unregister(name)
    cli.emit({"name": name}, f"Unregistered {name}.")


@commands.add(
    "swarm feedback",
    RUN_ID,
    Arg("actual", metavar="FILE", help="JSON or YAML with the observed values, or - for standard input"),
    Arg("--parallel", metavar="NAME", help="which Parallel, if the run had several"),
)
def record_feedback(cli: Session, run_id: str, actual: str, parallel: str | None) -> None:
    """Record the observed values, from which a Parallel updates the reliability of its sources."""
    observed = structured.loads(sys.stdin.buffer.read()) if actual == "-" else structured.load(actual)
    reliability = Swarms(cli.engine).feedback(run_id, observed, parallel=parallel)
    rows = [(source, f"{value:.3f}") for source, value in reliability.items()]
    cli.print_table(reliability, ["SOURCE", "RELIABILITY"], rows, empty_message="No sources.")
