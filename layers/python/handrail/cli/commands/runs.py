"""Commands that control runs: `run`, `resume`, `pause`, `cancel` and `fork`."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handrail.cli.arguments import RUN_ID, WORKFLOW, Arg, CommandGroup, define_flag, parse_positive_int
from handrail.cli.inputs import DATA_HELP, read_data, read_file
from handrail.cli.session import Session
from handrail.definition.discovery import find_workflow
from handrail.definition.workflow import Workflow
from handrail.errors import InvalidInputError
from handrail.formats.excerpts import mask_excerpts
from handrail.runtime.private_values import has_private_types
from handrail.serialization.type_compatibility import get_fields

if TYPE_CHECKING:
    from handrail.engines.views import Run

_DEFAULT_CONCURRENCY = 8

commands = CommandGroup()


@commands.add(
    "run",
    WORKFLOW,
    Arg("input", nargs="?", metavar="INPUT", help="a JSON or YAML file, or - for standard input"),
    Arg("--id", help="the run's id; with --each, the batch's name (default: the file's path)"),
    Arg("--each", metavar="FILE", help="run once for each row of a CSV, JSON Lines or xlsx file"),
    Arg(
        "--concurrency",
        type=parse_positive_int,
        metavar="N",
        help=f"concurrent rows (default: {_DEFAULT_CONCURRENCY})",
    ),
    Arg(
        "--continue",
        dest="continue_",
        action="store_true",
        help="continue the earlier batch although rows that it started were changed or removed",
    ),
    define_flag("--retry-failed", "also resume the rows whose runs failed before"),
    Arg("--sheet", metavar="NAME", help="which sheet of a workbook"),
    Arg("--encoding", metavar="NAME", help="of a file of rows that is not UTF-8, such as gbk or cp1252"),
)
def run_workflow(
    cli: Session, workflow: str, input: str | None, id: str | None, each: str | None, **batch_options: Any
) -> int:
    """Run a workflow until it ends or waits.

    Exits 0 if it is completed, 1 if failed or cancelled, and 3 if waiting, paused or needs_human.
    """
    if each is not None and input is not None:
        raise InvalidInputError("INPUT and --each FILE cannot be used together")
    if each is None and (
        batch_option := next((option for option, value in batch_options.items() if value), None)
    ):
        raise InvalidInputError(f"--{batch_option.rstrip('_').replace('_', '-')} requires --each")
    definition = find_workflow(workflow)
    if each is not None:
        return _run_rows(cli, definition, each, id, **batch_options)
    value = _read_input(definition, input)
    if cli.json or not sys.stderr.isatty():
        return cli.print_run(cli.engine.run(definition, value, run_id=id, actor=cli.actor))
    return cli.print_run(_run_with_progress(cli, definition, value, id))


def _run_with_progress(cli: Session, workflow: Workflow, value: Any, run_id: str | None) -> Run:
    from handrail.cli.streams import ProgressPrinter, follow_run
    from handrail.engines.streaming.cursor import NOW
    from handrail.engines.streaming.source import View
    from handrail.runtime.lane import Lane
    from handrail.runtime.lifecycle import validate_run_id

    engine, run_id, show_event = cli.engine, validate_run_id(run_id), ProgressPrinter(sys.stderr).show_event
    after = NOW if Lane.find(engine.store, run_id) else None
    with follow_run(engine, run_id, show_event, View(), after) as follower, follower.expect_events():
        return engine.run(workflow, value, run_id=run_id, actor=cli.actor)


def _read_input(workflow: Workflow, source: str | None) -> Any:
    if source is None:  # so that a model's defaults apply, and its required fields are named
        return None if get_fields(workflow.plan.input.annotation) is None else {}
    if source.startswith(("{", "[")):
        raise InvalidInputError("INPUT names a file. To pass JSON text, pipe it in and use - as INPUT.")
    if source.lower().endswith((".csv", ".tsv", ".xlsx")):
        raise InvalidInputError(f"INPUT is JSON or YAML. To run once for each row, use --each {source}")
    with mask_excerpts(has_private_types(workflow.plan)):
        return read_file(source)


def _run_rows(
    cli: Session,
    workflow: Workflow,
    file: str,
    name: str | None,
    concurrency: int | None,
    retry_failed: bool,
    continue_: bool,
    **read_options: str | None,
) -> int:
    from handrail.cli.each import derive_batch_name, run_each
    from handrail.engines.batch.runner import Batch
    from handrail.formats.rows import read_rows

    if not Path(file).is_file():
        raise InvalidInputError(f"--each requires a regular file, and there is no file {file}")
    batch = Batch(
        cli.engine,
        workflow,
        name or derive_batch_name(cli, file),
        concurrency or _DEFAULT_CONCURRENCY,
        retry_failed,
        cli.actor,
        force_continue=continue_,
        is_named=bool(name),
        inode=Path(file).stat().st_ino,
    )
    input_type, is_sensitive = workflow.plan.input.annotation, has_private_types(workflow.plan)
    return run_each(
        cli, batch, partial(read_rows, file, input_type, is_sensitive=is_sensitive, **read_options)
    )


@commands.add(
    "resume",
    Arg("run_id", nargs="?", metavar="ID", help="the run's id"),
    define_flag("--upgrade", "move the run to the workflow's current definition"),
    define_flag("--all", "instead of ID: upgrade every run that is running, waiting or needs_human"),
    Arg("--workflow", metavar="NAME", help="instead of ID: those of one workflow"),
    Arg("--release", metavar="ID", help="instead of ID: those on one release"),
    Arg(
        "--status",
        choices=("running", "waiting", "needs_human", "paused", "failed"),
        help="instead of ID: those with this status",
    ),
)
def resume_run(cli: Session, run_id: str | None, upgrade: bool, all: bool, **filters: str | None) -> int:
    """Resume an interrupted, failed or paused run.

    With --upgrade and a filter, upgrade every matching run to the current definition, and exit 1 if any is
    incompatible.
    """
    has_filter = all or any(filters.values())
    if run_id and not has_filter:
        return cli.print_run(cli.engine.resume(run_id, upgrade=upgrade, actor=cli.actor))
    if run_id or not (has_filter and upgrade):
        raise InvalidInputError("pass ID, or --upgrade with --all, --workflow, --release or --status")
    from handrail.cli.commands.releases import upgrade_matching_runs

    return upgrade_matching_runs(cli, **filters)


@commands.add("pause", RUN_ID)
def pause_run(cli: Session, run_id: str) -> None:
    cli.print_run(cli.engine.pause(run_id, actor=cli.actor))


@commands.add("cancel", RUN_ID, Arg("--reason", metavar="TEXT", help="kept in the run's journal"))
def cancel_run(cli: Session, run_id: str, reason: str | None) -> None:
    cli.print_run(cli.engine.cancel(run_id, reason=reason, actor=cli.actor))


@commands.add(
    "fork",
    RUN_ID,
    Arg("--from", dest="step", required=True, metavar="STEP", help="a step, a pattern, or a record's number"),
    Arg("--value", metavar="DATA", help=f"the step's input, instead of the recorded one: {DATA_HELP}"),
    Arg("--id", help="the new run's id"),
)
def fork_run(cli: Session, run_id: str, step: str, value: str | None, id: str | None) -> int:
    """Start a new run from the last execution of a step in another run. Exit codes are those of `run`."""
    edited = ... if value is None else read_data(value)
    return cli.print_run(cli.engine.fork(run_id, step, value=edited, new_id=id, actor=cli.actor))
