"""Commands for state machines and events: `send`, `states` and `stubs`."""

from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from handrail.cli.arguments import (
    MACHINE_SUFFIXES,
    RUN_ID,
    WORKFLOW_OR_MACHINE,
    Arg,
    CommandGroup,
    define_count,
)
from handrail.cli.inputs import DATA_HELP, read_data
from handrail.cli.session import Session
from handrail.definition.discovery import find_workflow

commands = CommandGroup()


@commands.add(
    "send",
    RUN_ID,
    Arg("event", nargs="?", metavar="EVENT", help="without it, list the allowed events"),
    Arg("--payload", metavar="DATA", help=DATA_HELP),
    Arg("--key", help="an idempotency key: the same event sent again is applied once"),
    Arg("--at", metavar="ADDRESS", help="the partition value or path of the branch that receives the event"),
)
def send_event(
    cli: Session, run_id: str, event: str | None, payload: str | None, key: str | None, at: str | None
) -> None:
    """Send an event to a state machine or a WaitFor. Exits 2 if it is refused."""
    if event is None:
        allowed_events = cli.engine.legal_events(run_id, actor=cli.actor, at=at)
        cli.emit(allowed_events, *(allowed_events or ["No event is allowed now."]))
        return
    payload_value = None if payload is None else read_data(payload)
    cli.print_run(cli.engine.send(run_id, event, payload_value, key=key, at=at, actor=cli.actor))


@commands.add(
    "states",
    Arg("workflow", nargs="?", metavar="WORKFLOW", help="a workflow's name (default: all)"),
    Arg("state", nargs="?", metavar="STATE", help="list the runs in this state, oldest first"),
    define_count("--limit", 50, "the maximum number of runs"),
)
def list_states(cli: Session, workflow: str | None, state: str | None, limit: int) -> None:
    if workflow and state:
        occupancies = cli.engine.in_state(workflow, state, limit=limit)
        rows = [
            (occupancy.run_id, occupancy.status, _format_duration(occupancy.seconds))
            for occupancy in occupancies
        ]
        cli.print_table(
            [asdict(occupancy) for occupancy in occupancies],
            ("RUN", "STATUS", "TIME IN STATE"),
            rows,
            f'No run is in "{state}".',
        )
        return
    counts = cli.engine.states(workflow)
    lines = [
        (
            c.workflow,
            c.state,
            c.count,
            c.longest and f"{_format_duration(c.longest.seconds)} ({c.longest.run_id})",
        )
        for c in counts
    ]
    headings = ("WORKFLOW", "STATE", "RUNS", "OLDEST")
    cli.print_table([asdict(count) for count in counts], headings, lines, "No run is in a state machine.")


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@commands.add("stubs", WORKFLOW_OR_MACHINE)
def generate_stubs(cli: Session, source: str) -> None:
    """Print typed stubs for a state machine's unimplemented guards and actions."""
    from handrail.patterns.state_machine.flow import StateMachine
    from handrail.patterns.state_machine.stubs import UnwrittenCodeError

    try:
        if source.lower().endswith(MACHINE_SUFFIXES):
            StateMachine.load(Path(source).resolve())
        else:
            find_workflow(source)
    except UnwrittenCodeError as error:
        stubs_json = {"guards": error.guards, "actions": error.actions, "code": error.stubs}
        cli.emit(stubs_json, error.stubs.rstrip())
    else:
        cli.emit({"guards": [], "actions": [], "code": ""})
        cli.print_warning("Every guard and action is implemented.")
