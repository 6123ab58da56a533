"""Commands for human tasks: `tasks`, `approve` and `reject`."""

from typing import TYPE_CHECKING, Any

from handrail.cli import text
from handrail.cli.arguments import REVEAL, SEARCH, TASK_ID, WORKFLOW_FILTER, Arg, CommandGroup, define_count
from handrail.cli.inputs import DATA_HELP, read_data
from handrail.cli.session import Session
from handrail.cli.terms import format_step
from handrail.engines.run_details import load_details
from handrail.journal.kinds import WaitKind

if TYPE_CHECKING:
    from handrail.engines.views import Task

commands = CommandGroup()


@commands.add(
    "tasks",
    Arg("task_id", nargs="?", metavar="TASK", help="show this task in full"),
    Arg("--run", metavar="ID", help="only this run's tasks"),
    WORKFLOW_FILTER,
    SEARCH,
    define_count("--limit", 100, "the maximum number of tasks"),
    REVEAL,
)
def list_tasks(
    cli: Session,
    task_id: str | None,
    run: str | None,
    workflow: str | None,
    search: str | None,
    limit: int,
    reveal: bool,
) -> None:
    """List open tasks, soonest deadline first. With --as and --role, omit other users' approvals."""
    if task_id:
        task, form = cli.engine.task(task_id, reveal=reveal), cli.engine.task_form(task_id)
        cli.emit({**task.as_json(), **form}, *_describe_task(task, form))
        return
    open_tasks = cli.engine.tasks(
        run_id=run, workflow=workflow, search=search, actor=cli.actor, limit=limit + 1, reveal=reveal
    )
    page = open_tasks[:limit]
    rows = [
        (
            task.id,
            task.workflow,
            _format_deadline(task),
            text.format_input_fields(details.fields),
            text.format_single_line(task.why, 90),
        )
        for task, details in zip(
            page, load_details(cli.engine.store, [task.run_id for task in page]), strict=True
        )
    ]
    cli.print_table(
        [task.as_json() for task in page],
        ("TASK", "WORKFLOW", "DEADLINE", "INPUT", "REASON"),
        rows,
        "No tasks.",
    )
    if len(open_tasks) > limit:
        cli.print_warning(f"There are more than {limit}; raise --limit to see them.")
    if open_tasks.scan and not open_tasks.scan.is_complete:
        cli.print_warning(
            f"Searched the inputs of the first {open_tasks.scan.count:,} tasks. "
            "The others match only by their search_fields."
        )


def _format_deadline(task: Task) -> str:
    return f"{task.deadline:%Y-%m-%d %H:%M} UTC" if task.deadline else ""


def _describe_task(task: Task, form: dict[str, Any]) -> list[str]:
    lines = [f"Task {task.id} of {task.workflow}, at {format_step(task.step)}", task.why]
    if task.deadline:
        lines.append(f"Deadline: {_format_deadline(task)}")
    lines += ["", "Value:", text.format_indented_json(task.data)]
    if "editable" in form:
        lines.append(f"Editable: {', '.join(form['editable']) or 'nothing'}")
    if task.kind == WaitKind.APPROVAL:
        for vote in task.evidence["approvals"]:
            lines.append(f"Approved by {vote['by']}" + (f": {vote['comment']}" if vote["comment"] else ""))
    elif task.kind == WaitKind.NEEDS_HUMAN and task.evidence["details"]:
        lines += ["Evidence:", text.format_indented_json(task.evidence["details"])]
    group = "" if task.kind == WaitKind.APPROVAL else "answer "
    return [*lines, "", f"To answer: handrail {group}{'|'.join(form['answers'])} {task.id}"]


@commands.add(
    "approve",
    TASK_ID,
    Arg("--comment", metavar="TEXT", help="later steps can read it"),
    Arg("--edits", metavar="DATA", help=f"the fields to change: {DATA_HELP}"),
)
def approve_task(cli: Session, task_id: str, comment: str | None, edits: str | None) -> None:
    changes = None if edits is None else read_data(edits)
    cli.print_run(cli.engine.approve(task_id, comment=comment, edits=changes, actor=cli.actor))


@commands.add("reject", TASK_ID, Arg("--reason", metavar="TEXT", help="later steps can read it"))
def reject_task(cli: Session, task_id: str, reason: str | None) -> None:
    cli.print_run(cli.engine.reject(task_id, reason, actor=cli.actor))
