"""Declaration of commands. A handler receives a `Session`, then each argument by keyword."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from inspect import cleandoc
from typing import Any, NoReturn

Handler = Callable[..., int | None]  # returns the exit code; None is 0


class Arg:
    """The arguments of one call to `ArgumentParser.add_argument`."""

    def __init__(self, *names: str, **settings: Any) -> None:
        self.names, self.settings = names, settings


def define_flag(name: str, help: str) -> Arg:
    return Arg(name, action="store_true", help=help)


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def define_count(name: str, default: int, help: str) -> Arg:
    """Define an option that takes a positive integer."""
    return Arg(
        name, type=parse_positive_int, default=default, metavar="N", help=f"{help} (default: {default})"
    )


RUN_ID = Arg("run_id", metavar="ID", help="the run's id")
WORKFLOW = Arg("workflow", metavar="WORKFLOW", help="a name in statemachines/, or path/to/file.py:variable")
WORKFLOW_OR_MACHINE = Arg(
    "source", metavar="WORKFLOW|FILE", help="a workflow, or a state machine's YAML file"
)
WORKFLOW_FILTER = Arg("--workflow", metavar="NAME", help="only runs of this workflow")
SEARCH = Arg("--search", metavar="TEXT", help="a run's id, or text in its search fields or its input")
TASK_ID = Arg("task_id", metavar="TASK", help="a task's id, from `handrail tasks`")
SINCE = Arg(
    "--since", type=datetime.fromisoformat, metavar="TIME", help="such as 2030-01-31 or 2030-01-31T09:00"
)
REVEAL = define_flag("--reveal", "show sensitive fields unmasked")
MACHINE_SUFFIXES = (".yaml", ".yml", ".json")

_JSON = define_flag("--json", "print JSON, and send everything else to standard error")
_ENGINE_OPTIONS = (
    Arg("--store", metavar="FILE", help="the local store (default: HANDRAIL_STORE, or .handrail/runs.db)"),
    Arg("--stack", metavar="NAME", help="use a deployed stack instead of a local store"),
    Arg("--as", dest="user", metavar="USER", help="the acting user, on a local store (default: your login)"),
    Arg("--role", dest="roles", metavar="ROLE", action="append", help="a role of that user; repeatable"),
)


@dataclass(frozen=True)
class Command:
    handler: Handler
    arguments: tuple[Arg, ...]

    def parse_options(self, name: str, summary: str, words: list[str]) -> dict[str, Any]:
        description = cleandoc(self.handler.__doc__ or summary)
        parser = argparse.ArgumentParser(f"handrail {name}", description=description, allow_abbrev=False)
        for argument in self.arguments:
            parser.add_argument(*argument.names, **argument.settings)
        shared = parser.add_argument_group("options of every command")
        for argument in (_JSON, *_ENGINE_OPTIONS):
            shared.add_argument(*argument.names, **argument.settings)
        return vars(parser.parse_intermixed_args(words))


class CommandGroup:
    """The commands of one module, by their full names, such as "pause" or "table check"."""

    def __init__(self) -> None:
        self._commands: dict[str, Command] = {}

    def add(self, name: str, *arguments: Arg) -> Callable[[Handler], Handler]:
        """Return a decorator that registers its function as the command `name`. Its docstring is the help."""

        def register(handler: Handler) -> Handler:
            self._commands[name] = Command(handler, arguments)
            return handler

        return register

    def parse_arguments(self, name: str, summary: str, words: list[str]) -> tuple[Command, dict[str, Any]]:
        """Return the command `name`, or its subcommand in `words`, with the parsed options."""
        # If `name` is a command itself, the word after an option is that option's value.
        is_group = name not in self._commands
        pairs = zip(["--json", *words], words, strict=False)
        candidates = (word for before, word in pairs if is_group or before == "--json" or before[:2] != "--")
        if subcommand := next((word for word in candidates if f"{name} {word}" in self._commands), None):
            words.remove(subcommand)
            name = f"{name} {subcommand}"
        elif is_group:
            self._exit_with_usage(name, summary, words)
        return self._commands[name], self._commands[name].parse_options(name, summary, words)

    def _exit_with_usage(self, name: str, summary: str, words: list[str]) -> NoReturn:
        parser = argparse.ArgumentParser(f"handrail {name}", description=summary)
        choices = parser.add_subparsers(title="commands", required=True)
        for full_name, command in self._commands.items():
            first_line = cleandoc(command.handler.__doc__ or "").partition("\n")[0]
            choices.add_parser(full_name.removeprefix(f"{name} "), help=first_line)
        parser.parse_args(words)
        parser.error("a subcommand is required")
