"""`handrail eval` and `handrail eval export`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handrail.cli import text
from handrail.cli.arguments import (
    SINCE,
    WORKFLOW,
    Arg,
    CommandGroup,
    define_count,
    define_flag,
    parse_positive_int,
)
from handrail.cli.progress import show_progress
from handrail.cli.session import FAILED, OK, REFUSED, Session
from handrail.definition.discovery import find_project_root, find_workflow, import_file
from handrail.engines.evaluation import report_formats, runner, scorers
from handrail.engines.evaluation.export import export_dataset
from handrail.engines.local import LocalEngine, resolve_store_path
from handrail.errors import InvalidInputError, NotFoundError
from handrail.runtime import transitions
from handrail.stores.sqlite.snapshots import copy_if_outdated

if TYPE_CHECKING:
    from handrail.definition.workflow import Workflow
    from handrail.engines.base import Engine

commands = CommandGroup()

_SELECTION = (
    SINCE,
    Arg("--limit", type=parse_positive_int, metavar="N", help="only the newest N runs, or the first N rows"),
    Arg("--run", dest="run_ids", metavar="ID", action="append", default=[], help="only this run; repeatable"),
)


@commands.add(
    "eval",
    WORKFLOW,
    *_SELECTION,
    Arg("--dataset", metavar="FILE", help="exported runs, or a CSV, xlsx or JSON Lines file of examples"),
    Arg("--sheet", metavar="NAME", help="which sheet of a workbook"),
    Arg("--encoding", metavar="NAME", help="the encoding of a CSV file, such as cp1252"),
    Arg(
        "--scorer",
        dest="scorer_names",
        metavar="MODULE:FUNCTION",
        action="append",
        default=[],
        help='a function that scores the output, or "similarity" or "judge"; repeatable',
    ),
    Arg(
        "--min-score",
        type=float,
        default=runner.DEFAULT_MIN_SCORE,
        metavar="X",
        help="the lowest score that passes (default: %(default)s)",
    ),
    Arg("--model", metavar="NAME", help="replace every model of the workflow"),
    define_flag("--recorded-model", "answer model calls from the recording; a changed request diverges"),
    define_count("--repeat", 1, "how often to rerun each case that calls a model"),
    define_count("--max-tokens", runner.DEFAULT_MAX_TOKENS, "the budget of all model calls together"),
    Arg("--max-dollars", type=float, metavar="X", help="the same in dollars"),
    define_count("--concurrency", runner.DEFAULT_CONCURRENCY, "the number of cases that run at once"),
    Arg("--junit", type=Path, metavar="FILE", help="also write the report as JUnit XML"),
    Arg("--html", type=Path, metavar="FILE", help="also write the report as one HTML page"),
)
def evaluate_workflow(
    cli: Session,
    workflow: str,
    scorer_names: list[str],
    junit: Path | None,
    html: Path | None,
    **options: Any,
) -> int:
    """Rerun recorded runs on today's definition, without side effects, and report what changed.

    Models, routers, validators and pure steps run; every other step returns its recorded result. Exits 1 if a
    case regressed or diverged. To save runs as a data set, see `handrail eval export --help`.
    """
    definition, loaded_scorers = find_workflow(workflow), list(map(_load_scorer, scorer_names))
    outputs = [(junit, report_formats.format_junit), (html, report_formats.format_html)]
    _prepare_report_paths(
        list(filter(None, (junit, html))), options["dataset"], resolve_store_path(cli.store)
    )
    uses_store = options["dataset"] is None or cli.store or cli.stack
    with _open_for_reading(cli) if uses_store else nullcontext() as engine, show_progress() as set_progress:

        def report_progress(finished_count: int, total: int) -> None:
            if not finished_count:
                cli.print_warning(_describe_plan(definition, total, bool(loaded_scorers), options))
            set_progress(finished_count, total)

        report = runner.evaluate(
            definition, engine, scorers=loaded_scorers, on_progress=report_progress, **options
        )
    for output_path, format_report in outputs:
        if output_path:
            output_path.write_text(format_report(report), encoding="utf-8")
    cli.emit(
        report.as_json() if cli.json else None, *([] if cli.json else report_formats.format_text(report))
    )
    return FAILED if report.regressions else OK if report.ok else REFUSED


def _prepare_report_paths(paths: list[Path], dataset: str | None, store_path: Path) -> None:
    """Check each report's path and create its directory, before any model is paid for."""
    uses = {store_path.resolve(): "the store"} | (
        {Path(dataset).resolve(): "the data set"} if dataset else {}
    )
    for path in paths:
        if use := "a directory" if path.is_dir() else uses.get(path.resolve()):
            raise InvalidInputError(f"{path} is {use}; name another file for the report")
        uses[path.resolve()] = "the other report"
        path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def _open_for_reading(cli: Session) -> Iterator[Engine]:
    """Yield the command's engine, without creating or migrating a local store."""
    if cli.stack:
        yield cli.engine
        return
    if not (path := resolve_store_path(cli.store)).exists():
        raise NotFoundError(f"there is no store at {path}. Name one with --store or --stack")
    with copy_if_outdated(path) as readable_path, LocalEngine(readable_path) as engine:
        engine.store.address = str(path)  # for error messages
        yield engine


def _describe_plan(workflow: Workflow, total: int, has_scorers: bool, options: dict[str, Any]) -> str:
    dollars = "" if options["max_dollars"] is None else f" and ${options['max_dollars']:,g}"
    budget = f"Model calls are limited to {options['max_tokens']:,} tokens{dollars} in total."
    if options["recorded_model"]:
        budget = "Model replies come from the recordings." + (
            f" For scorers: {budget}" if has_scorers else ""
        )
    return f"Evaluating {text.format_count(total, 'case')} of {workflow.name}. {budget}"


def _load_scorer(reference: str) -> scorers.Scorer:
    if reference == "similarity":
        return scorers.score_similarity
    if reference == "judge":
        return scorers.ModelJudge()
    location, _, name = reference.rpartition(":")
    if not location:
        raise InvalidInputError(f'--scorer takes MODULE:FUNCTION, "similarity" or "judge", not "{reference}"')
    relative_path = location if location.endswith(".py") else location.replace(".", "/") + ".py"
    directories = [Path()]
    with suppress(NotFoundError):
        directories.append(find_project_root())
    files = (directory / relative_path for directory in directories)
    if (file := next(filter(Path.is_file, files), None)) or location.endswith(".py"):
        module = import_file(file or Path(location))
    else:
        try:
            module = import_module(location)
        except Exception as error:
            raise NotFoundError(f"--scorer {reference}: {transitions.describe_error(error)}") from None
    if not callable(scorer := getattr(module, name, None)):
        raise NotFoundError(f'--scorer {reference}: {location} has no function "{name}"')
    loaded: scorers.Scorer = scorer
    return loaded


@commands.add(
    "eval export",
    WORKFLOW,
    Arg("path", metavar="FILE", help="the JSON Lines file to write"),
    *_SELECTION,
    define_flag("--reveal", "include Sensitive values"),
)
def export_runs(
    cli: Session,
    workflow: str,
    path: str,
    since: datetime | None,
    limit: int | None,
    run_ids: list[str],
    reveal: bool,
) -> None:
    """Write runs, with their recordings, to a file that `handrail eval --dataset` reads without the store."""
    definition = find_workflow(workflow)
    with nullcontext(cli.engine) if reveal else _open_for_reading(cli) as engine:  # a reveal is audited
        result = export_dataset(
            definition, engine, path, since=since, limit=limit, run_ids=run_ids, reveal=reveal
        )
    lines = [f"Wrote {text.format_count(result.case_count, 'case')} to {path}."]
    lines += [
        f"Skipped {text.format_count(count, 'run')}: {reason}." for reason, count in result.skipped.items()
    ]
    if result.masked_count:
        lines.append(f"{result.masked_count:,} of them have placeholders for Sensitive values; see --reveal.")
    data = {
        "file": path,
        "cases": result.case_count,
        "masked": result.masked_count,
        "skipped": result.skipped,
    }
    cli.emit(data, *lines)
