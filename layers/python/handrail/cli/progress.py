"""A progress bar on standard error, if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def show_progress() -> Iterator[Callable[[int, int], None]]:
    """Yield a function that takes the finished count and the total. The bar appears at its first call."""
    if not sys.stderr.isatty():
        yield lambda finished_count, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task("")

    def set_progress(finished_count: int, total: int) -> None:
        bar.update(task, completed=finished_count, total=total)
        if not bar.live.is_started:
            bar.start()

    try:
        yield set_progress
    finally:
        if bar.live.is_started:
            bar.stop()
