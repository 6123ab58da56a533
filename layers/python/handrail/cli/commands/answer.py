"""`handrail answer`: resolve a step that was escalated to a human."""

from datetime import datetime
from typing import TYPE_CHECKING, Any

from handrail.cli import text
from handrail.cli.arguments import SINCE, TASK_ID, WORKFLOW_FILTER, Arg, CommandGroup, define_flag
from handrail.cli.inputs import DATA_HELP, read_data
from handrail.cli.session import FAILED, OK, Session
from handrail.errors import InvalidInputError

if TYPE_CHECKING:
    from handrail.engines.parts.bulk_tasks import BulkResult

commands = CommandGroup()

_SELECTION = (
    Arg(*TASK_ID.names, **TASK_ID.settings, nargs="?"),
    WORKFLOW_FILTER,
    Arg("--run", dest="run_id", metavar="ID", help="only this run's tasks"),
    Arg("--step", metavar="STEP", help="only tasks at the step with this name or path"),
    Arg("--error", metavar="CLASS", help="only tasks with this error class, base class or cause"),
    SINCE,
    Arg("--before", type=datetime.fromisoformat, metavar="TIME", help="only tasks opened before this time"),
    define_flag("--all", "every escalated step; approvals are never included"),
    define_flag("--dry-run", "list the matching tasks, and change nothing"),
)


@commands.add(
    "answer supply",
    TASK_ID,
    Arg("value", metavar="DATA", help=f"{DATA_HELP}; a route's label needs quotes, as in '\"large\"'"),
)
def supply_result(cli: Session, task_id: str, value: str) -> None:
    """Supply the step's result."""
    cli.print_run(cli.engine.supply(task_id, read_data(value), actor=cli.actor))


@commands.add("answer retry", *_SELECTION)
def retry_step(cli: Session, task_id: str | None, all: bool, dry_run: bool, **filters: Any) -> int:
    """Run the step again. With filters or --all, do so for every matching task."""
    if _check_selection(task_id, filters, has_all=all, dry_run=dry_run):
        result = cli.engine.retry_tasks(**filters, dry_run=dry_run, actor=cli.actor)
        return _print_bulk_result(cli, result, "Would retry" if dry_run else "Retried")
    cli.print_run(cli.engine.retry(task_id or "", actor=cli.actor))
    return OK


@commands.add("answer fail", *_SELECTION, Arg("--reason", metavar="TEXT", help="kept with the failure"))
def fail_step(
    cli: Session, task_id: str | None, reason: str | None, all: bool, dry_run: bool, **filters: Any
) -> int:
    """Fail the run with the step's error. With filters or --all, do so for every matching task."""
    if _check_selection(task_id, filters, has_all=all, dry_run=dry_run):
        result = cli.engine.fail_tasks(reason, **filters, dry_run=dry_run, actor=cli.actor)
        return _print_bulk_result(cli, result, "Would fail" if dry_run else "Failed")
    cli.print_run(cli.engine.fail(task_id or "", reason, actor=cli.actor))
    return OK


def _check_selection(task_id: str | None, filters: dict[str, Any], *, has_all: bool, dry_run: bool) -> bool:
    """Return whether the arguments select tasks in bulk, or raise if they are ambiguous."""
    is_bulk = has_all or any(value is not None for value in filters.values())
    if task_id is not None and (is_bulk or dry_run):
        raise InvalidInputError("TASK cannot be combined with filters, --all or --dry-run")
    if task_id is None and not is_bulk:
        raise InvalidInputError("give a TASK, a filter such as --workflow or --error, or --all")
    return is_bulk


def _print_bulk_result(cli: Session, result: BulkResult, verb: str) -> int:
    skipped = [f"Skipped {task_id}: {reason}" for task_id, reason in result.skipped.items()]
    summary = f"{verb} {text.format_count(len(result.answered), 'task')}."
    cli.emit(vars(result), *result.answered, *skipped, summary)
    return FAILED if skipped else OK
