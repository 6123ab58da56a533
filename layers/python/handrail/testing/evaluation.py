"""The pytest helper over `handrail.evaluate`."""

from pathlib import Path
from typing import Any

from handrail.definition.workflow import Workflow
from handrail.engines.base import Engine
from handrail.engines.evaluation.report import Report


def assert_no_regressions(workflow: Workflow[Any, Any], cases: Engine | str | Path, **options: Any) -> Report:
    """Evaluate a workflow, and fail the test with the report if a case regresses.

    Args:
        workflow: Today's definition.
        cases: A data set's file, or the engine whose runs are the cases.
        **options: The options of `evaluate`, such as `recorded_model` and `scorers`.

    Returns:
        The report.

    Raises:
        AssertionError: A case regressed or diverged, or the evaluation is incomplete.
    """
    from handrail.engines.evaluation.report_formats import format_text  # these import several patterns
    from handrail.engines.evaluation.runner import evaluate

    __tracebackhide__ = True
    source: dict[str, Any] = {"engine": cases} if isinstance(cases, Engine) else {"dataset": cases}
    report = evaluate(workflow, **source, **options)
    if not report.ok:
        raise AssertionError("\n".join(format_text(report)))
    return report
