"""Commands that read run history: `runs`, `show` and `replay`."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, get_args

from handrail.cli import text
from handrail.cli.arguments import (
    REVEAL,
    RUN_ID,
    SEARCH,
    SINCE,
    WORKFLOW_FILTER,
    Arg,
    CommandGroup,
    define_count,
    define_flag,
    parse_positive_int,
)
from handrail.cli.session import FAILED, OK, Session, describe_run
from handrail.cli.terms import format_info_key, format_kind, format_label, format_step, format_tokens
from handrail.engines.run_details import RunDetails
from handrail.engines.timeline import Event, build_timeline, compute_totals
from handrail.engines.views import RunSummary
from handrail.journal.info import NodeInfo
from handrail.journal.kinds import RecordKind
from handrail.journal.records import Status
from handrail.runtime.transitions import UNDO

_HEADINGS = ("TIME", "STEP", "EVENT", "DURATION", "ATTEMPT", "TOKENS", "COST", "DETAIL")
_MAX_DETAIL_LENGTH = 100
_MICROSECOND = timedelta(microseconds=1)  # a datetime rounds a stored time, and no run may be skipped
_MAX_PARTITION_LENGTH = 60
_CALL_ID = re.compile(r".+\.[0-9a-f]{16}\.\d+")  # a branch key that only repeats the name of the callee
_HASH_TAIL = re.compile(r"(?<=^[0-9a-f]{8})[0-9a-f]{8,}$")

commands = CommandGroup()


@commands.add(
    "runs",
    WORKFLOW_FILTER,
    Arg("--status", choices=get_args(Status)),
    SINCE,
    Arg(
        "--until", type=datetime.fromisoformat, metavar="TIME", help="only runs that started before this time"
    ),
    SEARCH,
    define_count("--limit", 50, "the maximum number of runs"),
)
def list_runs(
    cli: Session,
    workflow: str | None,
    status: str | None,
    since: datetime | None,
    until: datetime | None,
    search: str | None,
    limit: int,
) -> None:
    before = (until.timestamp(), "") if until else None
    matches = cli.engine.runs(
        workflow=workflow,
        status=status,
        since=since,
        before=before,
        search=search,
        limit=limit + 1,
        details=True,
    )
    page = matches[:limit]
    cli.print_table(
        [{key: value for key, value in vars(run).items() if key != "page_key"} for run in page],
        ("ID", "WORKFLOW", "STATUS", "STARTED", "DURATION", "COST", "INPUT", "NOTE"),
        map(_format_run_row, page),
        empty_message="No runs.",
    )
    if len(matches) > limit:
        cli.print_warning(f"These are the newest {limit:,}. For more, raise --limit.")
    if (scan := matches.scan) and scan.since and not scan.is_complete:
        cli.print_warning(
            f"Searched the inputs of {text.format_count(scan.count, 'run')}, "
            f"back to {_format_local_time(scan.since)}. "
            "Older runs match only by their id and search_fields. "
            f"To search them: --until {(scan.since + _MICROSECOND).isoformat()}"
        )


def _format_run_row(run: RunSummary) -> list[object]:
    details = run.details or RunDetails()
    error = details.error
    notes = [
        "a record is damaged" if details.is_damaged else None,
        "partial result" if details.is_partial else None,
        f"{error.type}{f' in {error.step}' if error.step else ''}: {error.message}" if error else None,
    ]
    cost = _format_cost(details.cost)
    if details.is_cost_partial:
        cost = f"{cost} (partial)" if details.cost else _format_cost(None)
    return [
        run.id,
        run.workflow,
        "interrupted" if run.interrupted else run.status,
        _format_local_time(run.created),
        None if details.seconds is None else _format_duration(details.seconds * 1000),
        cost if details.tokens else None,
        text.format_input_fields(details.fields),
        text.format_single_line("; ".join(filter(None, notes)), _MAX_DETAIL_LENGTH),
    ]


@commands.add(
    "show", RUN_ID, define_flag("--full", "include every step's input and output, and the traceback"), REVEAL
)
def show_run(cli: Session, run_id: str, full: bool, reveal: bool) -> None:
    run = cli.engine.get(run_id)
    run_json, events = (
        run.as_json(reveal=reveal),
        build_timeline(cli.engine, run_id, data=full, reveal=reveal),
    )
    total, tasks = compute_totals(events), cli.engine.tasks(run_id=run_id, reveal=reveal)
    if cli.json:
        return cli.emit({**run_json, "totals": total, "tasks": tasks, "timeline": events})
    heading, *outcome = describe_run(run, run_json)
    partitions = {event["lane"]: event["partition"] for event in events if "partition" in event}
    events = [event for event in events if full or _is_informative(event)]
    header, *lines = text.format_columns(
        _HEADINGS, [_format_row(event, run.created, partitions) for event in events]
    )
    duration = _format_duration((run.updated - run.created).total_seconds() * 1000)
    usage = f", {format_tokens(total)}, {_format_cost(total['cost'])}" if total["tokens"] else ""
    cli.print_lines(
        heading, f"Started {_format_local_time(run.created)}; {total['steps']:,} step(s) in {duration}{usage}"
    )
    if full:
        lines = [
            part
            for line, event in zip(lines, events, strict=True)
            for part in (line, *_format_payloads(event))
        ]
    cli.print_lines("", header, *lines, "", *outcome)
    if full and run.error and run.error.traceback:
        cli.print_lines(run.error.traceback.rstrip())
    for task in tasks:
        cli.print_lines(f'Task {task.id} ({format_kind(task.kind)}) is open at "{format_step(task.step)}".')
    return cli.print_lines(f"Final hash: {run.final_hash}") if run.final_hash else None


@commands.add(
    "replay",
    RUN_ID,
    Arg("step", metavar="STEP", help="a step's name or path, as `handrail show` prints it"),
    Arg(
        "--nth",
        type=parse_positive_int,
        metavar="N",
        help="which execution, if the step ran more than once (default: the last)",
    ),
    define_flag("--force", "replay a once=True step too"),
    REVEAL,
)
def replay_step(cli: Session, run_id: str, step: str, nth: int | None, force: bool, reveal: bool) -> int:
    """Run one step again in this process, with the current code and its recorded input.

    Nothing is recorded, but the step's side effects occur. An agent is replayed as a whole, with the recorded
    results of its tools. Exits 1 if the step fails, or if its result differs from a recorded result.
    """
    from handrail.engines.replay import Result, replay

    replayed = replay(cli.engine, run_id, step, nth=nth, force=force, reveal=reveal)
    execution_suffix = f" (execution {replayed.nth} of {replayed.times})" if replayed.times > 1 else ""
    comparison = "the same as recorded" if replayed.same else "different from what was recorded"
    lines = [
        f'Replayed "{replayed.step}"{execution_suffix}: {comparison}',
        "input: " + text.format_indented_json(replayed.input),
    ]
    results: dict[str, Result] = {} if replayed.same else {"recorded": replayed.recorded}
    for name, result in {**results, "now": replayed}.items():
        for call in result.tool_calls:
            lines.append(f"{name}: calls {call['tool']} with {text.format_indented_json(call['arguments'])}")
        lines.append(f"{name}: {result.error or result.label or text.format_indented_json(result.output)}")
    if replayed.error and replayed.error.traceback:
        lines.append(replayed.error.traceback.rstrip())
    cli.emit(replayed, *lines)
    is_fixed = replayed.recorded.error is not None  # there is no result to differ from
    return OK if not replayed.error and (replayed.same or is_fixed) else FAILED


def _is_informative(event: Event) -> bool:
    if event["kind"] == RecordKind.STARTED:
        return not event["lane"]
    if NodeInfo.from_stored(event["info"]).is_internal:
        return False
    if event["kind"] == RecordKind.MOVED:
        return bool(event["info"] or event.get("label")) and not (event["step"] or "").startswith(UNDO)
    return True


def _format_row(event: Event, start: datetime, partitions: Mapping[str, str]) -> tuple[object, ...]:
    since = (datetime.fromisoformat(event["at"]) - start).total_seconds()
    branch = event["lane"].rpartition(":")[2] if event["lane"].startswith("/") else None
    if event["lane"] in partitions:
        branch = text.format_single_line(partitions[event["lane"]], _MAX_PARTITION_LENGTH)
    return (
        f"+{_format_duration(max(since, 0) * 1000)}",
        format_step(event["step"]) + (f" [{branch}]" if branch and not _CALL_ID.fullmatch(branch) else ""),
        "copied" if event["copied"] else format_kind(event["kind"]),
        _format_duration(event["ms"]) if "ms" in event else None,
        event.get("attempt"),
        f"{event['tokens']:,}" if event["tokens"] else None,
        _format_cost(event["cost"]) if event["tokens"] else None,
        _format_detail(event),
    )


def _format_detail(event: Event) -> str:
    parts = [event.get("signal"), f"→ {format_label(event)}" if "label" in event else None]
    if actor := event.get("actor"):
        parts.append(f"by {actor['id']}" + (f" as {actor['role']}" if "role" in actor else ""))
    if event["kind"] != RecordKind.STARTED:
        info_items = event["info"].items()
        parts += [
            f"{format_info_key(key)}={_HASH_TAIL.sub('', str(value))}"
            for key, value in info_items
            if isinstance(value, str | int | float)
        ]
    return text.format_single_line(" ".join(filter(None, parts)), _MAX_DETAIL_LENGTH)


def _format_payloads(event: Event) -> list[str]:
    checkpoints = [
        ("checkpoint", checkpoint["output"])
        for checkpoint in event.get("notes", [])
        if "output" in checkpoint
    ]
    payloads: list[tuple[str, Any]] = [("input", event["input"])] if "input" in event else []
    payloads += checkpoints
    if "output" in event:
        payloads.append(("input" if event["kind"] == RecordKind.STARTED else "output", event["output"]))
    return [
        f"    {name}: " + text.format_indented_json(value).replace("\n", "\n    ") for name, value in payloads
    ]


def _format_local_time(timestamp: datetime) -> str:
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M:%S %Z}"


def _format_duration(ms: float) -> str:
    for unit, size in (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000)):
        if ms >= size:
            return f"{ms / size:.1f} {unit}"
    return f"{ms:.1f} ms"


def _format_cost(cost: float | None) -> str:
    return "unpriced" if cost is None else f"${cost:.4f}" if cost >= 0.001 else f"${cost:.6f}"
