"""The `handrail` command. A command's module is imported only when that command is used."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from types import ModuleType
from typing import TextIO

# command name: (its module in cli/commands, its line of help)
COMMANDS = {
    "init": ("init", "Create a project"),
    "check": ("workflows", "Find the problems in a project's workflows"),
    "graph": ("workflows", "Draw a workflow as a Mermaid flowchart"),
    "run": ("runs", "Run a workflow on one input, or on each row of a file"),
    "chat": ("chat", "Talk to a conversation in the terminal"),
    "resume": ("runs", "Resume an interrupted, failed or paused run"),
    "pause": ("runs", "Pause a run before its next step"),
    "cancel": ("runs", "Cancel a run permanently"),
    "fork": ("runs", "Start a new run from a step of an earlier one"),
    "runs": ("history", "List runs, newest first"),
    "show": ("history", "Show a run's timeline"),
    "replay": ("history", "Run one step again on its recorded input, recording nothing"),
    "eval": ("evaluation", "Test today's definition against recorded runs, without side effects"),
    "tasks": ("tasks", "List open human tasks"),
    "approve": ("tasks", "Approve a task"),
    "reject": ("tasks", "Reject a task"),
    "answer": ("answer", "Resolve a step that was escalated to a human"),
    "send": ("state_machines", "Send an event to a waiting run"),
    "states": ("state_machines", "Count the runs in each state of a state machine"),
    "stubs": ("state_machines", "Generate stubs for a state machine's guards and actions"),
    "table": ("table", "Check, test, convert or publish a decision table"),
    "intents": ("intents", "Evaluate and train an intent router"),
    "swarm": ("swarm", "Manage fan-outs: branches, agents, backfills, deadlines, feedback"),
    "audit": ("audit", "Export or verify a run's audit trail"),
    "upload": ("store", "Store a photo or document for a workflow's runs"),
    "erase": ("store", "Erase a run's data and keep its audit trail"),
    "serve": ("serve", "Serve the HTTP API and the console"),
    "stats": ("stats", "Summarise runs, latency and cost"),
    "limits": ("limits", "Show the use and queues of budgets and limits across runs"),
    "cost": ("stats", "Estimate what a run costs on AWS"),
    "prune": ("store", "Delete old finished runs"),
    "backup": ("store", "Copy the local store to one file"),
    "doctor": ("stack", "Check that a deployed stack works"),
    "releases": ("releases", "List a stack's releases"),
    "destroy": ("stack", "Delete a stack with all its releases"),
}


def main() -> int:
    """Execute the process's command line and return the exit code."""
    if name := _find_command_name(sys.argv[1:]):
        # Modules last until exit, so no collection needs to traverse them, not even the final ones.
        gc.disable()
        _import_command_module(name)
        gc.freeze()
        gc.enable()
    # Results use a duplicate of stdout, so that `--json` can redirect descriptor 1 to stderr. That also
    # redirects the output of C libraries, child processes and timed-out steps.
    output = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
    if "--json" in sys.argv:
        os.dup2(2, 1)
    try:
        return execute(sys.argv[1:], output)
    except BrokenPipeError:  # as in `handrail runs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
        return 141


def execute(arguments: Sequence[str], output: TextIO) -> int:
    """Execute one command line, write its results to `output`, and return the exit code."""
    parser = argparse.ArgumentParser(
        prog="handrail",
        usage="handrail COMMAND [ARGUMENTS]",
        description="Typed, durable, bounded agent workflows.\n\ncommands:\n"
        + "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items()),
        epilog="`handrail COMMAND --help` describes a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    if not (name := _find_command_name(arguments)):
        return _print_help_or_version(parser, arguments, output)

    from handrail.cli.session import Session

    commands, summary = _import_command_module(name).commands, COMMANDS[name][1]
    remaining = list(arguments)
    remaining.remove(name)
    command, options = commands.parse_arguments(name, summary, remaining)
    with redirect_stdout(sys.stderr if options["json"] else sys.stdout):
        return Session(options, output).execute_command(command)


def _find_command_name(arguments: Sequence[str]) -> str | None:
    name = next((argument for argument in arguments if argument in COMMANDS), None)
    return name if name and (arguments[0] == name or arguments[0].startswith("--")) else None


def _import_command_module(name: str) -> ModuleType:
    return import_module(f"handrail.cli.commands.{COMMANDS[name][0]}")


def _print_help_or_version(parser: argparse.ArgumentParser, arguments: Sequence[str], output: TextIO) -> int:
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        from difflib import get_close_matches

        suggestion = "".join(
            f' Did you mean "{name}"?' for name in get_close_matches(unknown[0], COMMANDS, 1)
        )
        parser.error(f"{unknown[0]!r} is not a command.{suggestion}")
    if options.version:
        from importlib.metadata import version

        print("handrail", version("handrail"), file=output, flush=True)
    else:
        print(parser.format_help(), end="", file=output, flush=True)
    return 0
