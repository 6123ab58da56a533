"""`handrail run --each`: a line for each row, a progress bar and a summary."""

import itertools
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from handrail.cli import text
from handrail.cli.progress import show_progress
from handrail.cli.session import FAILED, OK, Session, get_exit_code, serialize_error
from handrail.engines.batch.runner import Batch, RowResult
from handrail.engines.local import LocalEngine
from handrail.formats.rows import Row

_MAX_OUTPUT_LENGTH = 200


def derive_batch_name(cli: Session, file: str) -> str:
    """Return the file's path, relative to a local store so that a project can move with its store."""
    path = Path(file).resolve()
    return (
        os.path.relpath(path, cli.engine.store.path.parent)
        if isinstance(cli.engine, LocalEngine)
        else str(path)
    )


def run_each(cli: Session, batch: Batch, read_rows: Callable[[], Iterable[Row]]) -> int:
    """Run `batch` over the rows from `read_rows`, and return the exit code."""
    statuses, skipped = Counter[str](), 0
    with (
        _exit_on_second_interrupt(cli),
        _show_progress(read_rows) as advance,
        closing(batch.run(read_rows())) as results,
    ):
        for result in results:
            advance()
            statuses[_print_row(cli, result)] += 1
            skipped += result.skipped
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common()) or "nothing to run"
    skipped_suffix = f"; {skipped:,} of them skipped (already finished)" if skipped else ""
    cli.print_warning(f"{statuses.total():,} row(s): {counts}{skipped_suffix}.")
    if statuses["failed"]:
        cli.print_warning("To resume the failed runs, repeat this command with --retry-failed.")
    codes = {FAILED if status == "refused" else get_exit_code(status) for status in +statuses}
    return min(codes - {OK}, default=OK)


def _print_row(cli: Session, result: RowResult) -> str:
    """Print one row's result and return its status."""
    if result.run:
        run_json = result.run.as_json()
        outcome = result.run.error or (
            text.format_json(run_json["output"]) if run_json["status"] == "completed" else ""
        )
    else:
        assert result.refusal
        run_json = {"id": None, "status": "refused", "output": None, "error": serialize_error(result.refusal)}
        outcome = str(result.refusal)
    detail = text.format_single_line(outcome, None if run_json["error"] else _MAX_OUTPUT_LENGTH)
    status = f"skipped (already {run_json['status']})" if result.skipped else run_json["status"]
    words = [f"line {result.line}:", status, run_json["id"], detail]
    cli.emit({**run_json, "line": result.line, "skipped": result.skipped}, " ".join(filter(None, words)))
    return str(run_json["status"])


@contextmanager
def _show_progress(read_rows: Callable[[], Iterable[Row]]) -> Iterator[Callable[[], None]]:
    if not sys.stderr.isatty():
        yield lambda: None
        return
    total, finished_counts = sum(1 for _ in read_rows()), itertools.count(1)
    with show_progress() as set_progress:
        set_progress(0, total)

        def advance() -> None:
            set_progress(next(finished_counts), total)
            if os.isatty(1):  # the row's line overwrites the bar, which is redrawn below it
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)

        yield advance


@contextmanager
def _exit_on_second_interrupt(cli: Session) -> Iterator[None]:
    def handle_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        cli.print_warning(
            "Waiting for active runs; press Ctrl-C again to exit now. Repeat the command to resume."
        )
        raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
