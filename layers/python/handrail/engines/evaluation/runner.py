"""`evaluate`: reruns cases concurrently, and collects the report."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

from handrail.definition.workflow import Workflow
from handrail.engines.base import Engine
from handrail.engines.evaluation import datasets
from handrail.engines.evaluation.cases import CaseEvaluator, CaseOutcome
from handrail.engines.evaluation.journals import read_recording
from handrail.engines.evaluation.playback import RerunOptions
from handrail.engines.evaluation.recording import Recording, SkippedRunError
from handrail.engines.evaluation.report import CaseResult, Report, StatisticsBuilder
from handrail.engines.evaluation.scorers import Scorer
from handrail.engines.evaluation.selection import select_run_ids
from handrail.engines.evaluation.spending import SpendingLimit
from handrail.engines.handles import expect_workflow
from handrail.errors import InvalidInputError
from handrail.models.base import Model, ModelNotConfiguredError
from handrail.models.registry import find_model
from handrail.runtime.frame import get_step_name

DEFAULT_MAX_TOKENS = 1_000_000
DEFAULT_CONCURRENCY = 8
DEFAULT_MIN_SCORE = 0.5
_QUEUED_CASES_PER_THREAD = 4

_Case = tuple[str, Callable[[], Recording]]  # the id, and a function that loads the recording


def evaluate(
    workflow: Workflow[Any, Any],
    engine: Engine | None = None,
    *,
    dataset: str | Path | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    since: datetime | None = None,
    limit: int | None = None,
    run_ids: Sequence[str] = (),
    scorers: Sequence[Scorer] = (),
    min_score: float = DEFAULT_MIN_SCORE,
    model: str | Model | None = None,
    recorded_model: bool = False,
    repeat: int = 1,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    max_dollars: float | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    on_progress: Callable[[int, int], object] | None = None,
) -> Report:
    """Rerun recorded runs, or the rows of a file, on today's definition, and report what changed.

    Only models and pure code run. Every other step returns its recorded result, and the store is only read.

    Args:
        workflow: Today's definition.
        engine: The engine whose runs are the cases. With `dataset`, it supplies published tables and files.
        dataset: A file from `export_dataset`, or inputs and expected outputs as CSV, xlsx or JSON Lines.
        sheet: The sheet of `dataset`, if that is a workbook.
        encoding: The encoding of `dataset`; by default it is detected.
        since: The earliest start of a run.
        limit: The maximum number of cases: the newest runs, or the first rows.
        run_ids: The runs to evaluate, instead of all runs of the workflow.
        scorers: Functions of the input, the recorded output and the new output that return a bool or a
            number from 0 to 1.
        min_score: The lowest score that passes.
        model: A model, or its name, that replaces every model of the definition.
        recorded_model: Whether to answer model requests from the recording too.
        repeat: How often to rerun each case that calls a model. It regresses only if every rerun differs.
        max_tokens: The limit of all model calls together, including those of judges.
        max_dollars: The limit of their cost.
        concurrency: The number of cases that run at once.
        on_progress: Called with the number of finished cases and the total, first with zero.

    Returns:
        The report. A regression raises nothing; see `Report.ok`.

    Raises:
        InvalidInputError: An option or the data set is invalid, a scorer fails, or a model is not configured.
        NotFoundError: There is no case, or one of `run_ids` does not exist.
    """
    expect_workflow(workflow)
    _check_options(
        min_score, max_dollars, repeat=repeat, max_tokens=max_tokens, concurrency=concurrency, limit=limit
    )
    if model:
        _check_model(model, recorded_model)
    cases: Iterable[_Case]
    if dataset is not None:
        if since or run_ids:
            raise InvalidInputError(
                "since and run_ids select runs of a store, so they cannot be used with dataset"
            )
        read_dataset = partial(datasets.read_dataset, workflow.plan, dataset, sheet=sheet, encoding=encoding)
        # The whole file is validated before any model is called.
        total = datasets.check_dataset(islice(read_dataset(), limit), dataset, bool(scorers), recorded_model)
        cases = ((recording.id, partial(_identity, recording)) for recording in islice(read_dataset(), limit))
    elif engine:
        ids = select_run_ids(engine.store, workflow.name, since, limit, run_ids)
        total, cases = len(ids), ((run_id, partial(read_recording, engine.store, run_id)) for run_id in ids)
    else:
        raise InvalidInputError("evaluate needs an engine, whose runs are the cases, or a dataset")
    spending = SpendingLimit(max_tokens, max_dollars)
    evaluator = CaseEvaluator(
        workflow.plan,
        RerunOptions(spending, model, recorded_model),
        engine.store if engine else None,
        f"evaluation:{uuid4().hex}",
        _name_scorers(scorers),
        min_score,
        repeat,
    )
    report, before, after = Report(workflow.name), StatisticsBuilder(), StatisticsBuilder()
    if on_progress:
        on_progress(0, total)
    for outcome in _run_cases(evaluator, cases, concurrency):
        report.cases.append(outcome.result)
        report.unscored_count += outcome.has_unscored_text
        before.add_case(outcome.before)
        after.add_case(outcome.after)
        if on_progress:
            on_progress(len(report.cases), total)
    report.before, report.after = before.build(), after.build()
    report.spent_tokens, report.spent_dollars = round(spending.spent.tokens), round(spending.spent.dollars, 6)
    return report


def _identity(recording: Recording) -> Recording:
    return recording


def _check_options(min_score: float, max_dollars: float | None, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise InvalidInputError(f"{name} must be an int of at least 1, got {count!r:.40}")
    if not 0 <= min_score <= 1:
        raise InvalidInputError(f"min_score must be from 0 to 1, got {min_score}")
    if max_dollars is not None and not max_dollars > 0:
        raise InvalidInputError(f"max_dollars must be above zero, got {max_dollars}")


def _check_model(model: str | Model, recorded_model: bool) -> None:
    if recorded_model:
        raise InvalidInputError("--model and --recorded-model cannot be used together")
    try:
        find_model(model)
    except ModelNotConfiguredError as error:
        raise InvalidInputError(str(error)) from None


def _name_scorers(scorers: Sequence[Scorer]) -> dict[str, Scorer]:
    if not isinstance(scorers, Sequence) or not all(map(callable, scorers)):
        raise InvalidInputError(f"scorers must be a list of functions, got {scorers!r:.80}")
    named: dict[str, Scorer] = {}
    for index, scorer in enumerate(scorers, 1):
        name = get_step_name(scorer)
        named[name if isinstance(name, str) and name not in named else f"scorer {index}"] = scorer
    return named


def _run_cases(evaluator: CaseEvaluator, cases: Iterable[_Case], concurrency: int) -> Iterator[CaseOutcome]:
    """Yield the outcomes in order. The queue is bounded, so memory does not grow with the recordings."""

    def run_case(case_id: str, load_recording: Callable[[], Recording]) -> CaseOutcome:
        try:
            return evaluator.evaluate_case(load_recording())
        except SkippedRunError as reason:
            return CaseOutcome(CaseResult(case_id, "skipped", reason=str(reason)), [], [])

    executor, futures = ThreadPoolExecutor(concurrency, "handrail-eval"), deque[Future[CaseOutcome]]()
    try:
        for case in cases:
            futures.append(executor.submit(run_case, *case))
            if len(futures) >= concurrency * _QUEUED_CASES_PER_THREAD:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:  # after an error or an interrupt, the cases in progress end at their next model call
        evaluator.options.spending.close()
        executor.shutdown(cancel_futures=True)
