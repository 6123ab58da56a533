"""Commands that report on usage: `stats` and `cost`."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from handrail.cli import text
from handrail.cli.arguments import RUN_ID, SINCE, WORKFLOW_FILTER, Arg, CommandGroup, parse_positive_int
from handrail.cli.session import Session
from handrail.cli.terms import format_info_key, format_step, format_tokens

commands = CommandGroup()


@commands.add(
    "stats",
    WORKFLOW_FILTER,
    SINCE,
    Arg("--runs", type=parse_positive_int, metavar="N", help="only the newest N runs (default: all)"),
)
def show_stats(cli: Session, workflow: str | None, since: datetime | None, runs: int | None) -> None:
    """Show volume, failures, latency, cost and route shares over all runs of a period."""
    from handrail.engines import stats

    statistics = stats.stats(cli.engine.store, workflow=workflow, since=since, runs=runs)
    lines = [line for entry in statistics["workflows"] for line in _describe_workflow(entry)]
    cli.emit(statistics, *lines[:-1] or ["No runs."])


@commands.add("cost", RUN_ID)
def estimate_cost(cli: Session, run_id: str) -> None:
    """Estimate a run's AWS bill from its journal and list prices. The run may be a local one."""
    from handrail.engines.costs import estimate_bill

    result = estimate_bill(cli.engine, run_id)
    rows = [
        (entry["item"], f"{entry['amount']:,g}", f"${entry['dollars'] * 1e6:,.2f}")
        for entry in result["items"]
    ]
    rows.append(("AWS total", "", f"${result['total'] * 1e6:,.2f}"))
    rows += [("Model calls", "", f"${result['models'] * 1e6:,.2f}")] if result["models"] else []
    cli.emit(
        result,
        *text.format_columns(("Item", "One run", "A million runs"), rows),
        f"An estimate at list prices ({result['prices']}). Storage and monthly charges are not included.",
    )


def _describe_workflow(workflow: dict[str, Any]) -> Iterator[str]:
    statuses = "".join(f", {count} {status}" for status, count in workflow["statuses"].items())
    usage = f"; {format_tokens(workflow)}, {_format_cost(workflow)}" if workflow["tokens"] else ""
    yield f"{workflow['workflow']}: {text.format_count(workflow['runs'], 'run')}{statuses}{usage}"
    if workflow["unpriced_calls"]:
        calls = text.format_count(workflow["unpriced_calls"], "call")
        yield f"The cost omits {calls} of a model without a price."
    if workflow["damaged_runs"]:
        yield f"The figures omit the damaged records of {text.format_count(workflow['damaged_runs'], 'run')}."
    headings = ("Step", "Attempts", "Failed", "Retries", "P50 ms", "P95 ms", "P99 ms", "Tokens", "Cost")
    yield from text.format_columns(
        headings, [_format_step_row(step) for step in workflow["steps"] if step["attempts"]]
    )
    for step in workflow["steps"]:
        step_name = format_step(step["step"])
        for key in ("routes", "tiers", "stopped"):
            if shares := step.get(key):
                yield f"{step_name} {format_info_key(key)}: " + ", ".join(
                    f"{name} {text.format_percent(share)}" for name, share in shares.items()
                )
        for key in ("iterations", "dispatch_ms", "skew", "disagreement", "degradation"):
            if percentiles := step.get(key):
                yield f"{step_name} {key}: mean {percentiles['mean']:g}, P99 {percentiles['p99']:g}"
    if workflow["agents"]:
        yield "Tasks per agent: " + ", ".join(f"{agent} {load}" for agent, load in workflow["agents"].items())
    states = [
        (
            entry["state"],
            entry["count"],
            entry["entered"],
            f"{entry['seconds']['p95']:,.0f}" if entry["seconds"] else "",
        )
        for entry in workflow["states"]
    ]
    yield from text.format_columns(("State", "Now", "Entered", "P95 time in state, s"), states)
    if workflow["open_tasks"]:
        yield f"Open tasks: {workflow['open_tasks']}, the oldest for {workflow['oldest_task_seconds']:,} s"
    yield ""


def _format_cost(totals: dict[str, Any]) -> str:
    if not totals["is_cost_partial"]:
        return f"${totals['cost']:,.4f}"
    return f"${totals['cost']:,.4f} (partial)" if totals["cost"] else "unpriced"


def _format_step_row(step: dict[str, Any]) -> list[object]:
    latencies = [f"{step['ms'][rank]:,.1f}" if step["ms"] else "" for rank in ("p50", "p95", "p99")]
    usage = [step["tokens"] or "", _format_cost(step) if step["cost"] or step["is_cost_partial"] else ""]
    return [
        format_step(step["step"]),
        step["attempts"],
        "" if step["failure_rate"] is None else text.format_percent(step["failure_rate"]),
        step["retries"],
        *latencies,
        *usage,
    ]
