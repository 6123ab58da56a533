"""Formats a report as text, as JUnit XML and as one HTML page."""

import re
from collections.abc import Callable, Iterator
from html import escape
from xml.etree import ElementTree

from handrail.engines.evaluation.report import CaseResult, Report, Statistics
from handrail.text_formats import escape_characters

_MAX_TEXT_CASES = 10
_MAX_HTML_CASES = 1000
# What XML 1.0 forbids, and what would move a terminal's cursor or reorder the text around it.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; margin: 0.5rem 0 1.5rem }
th, td { padding: 0.3rem 0.8rem; border-bottom: 1px solid #8884; text-align: left; vertical-align: top }
td { overflow-wrap: anywhere; font-variant-numeric: tabular-nums }
h3 + table { width: 100%; table-layout: fixed }
.failed { color: light-dark(#b3261e, #f2b8b5) }
.passed { color: light-dark(#146c2e, #6dd58c) }
"""


def _escape_unsafe(text: str) -> str:
    return escape_characters(_UNSAFE_CHARACTERS, text)


def format_summary(report: Report) -> str:
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in report.counts.items() if count)
    return f"{report.workflow}: {len(report.cases):,} case(s): {counts}."


def _iter_notes(report: Report) -> Iterator[str]:
    if report.skipped:
        yield f"Skipped: {', '.join(f'{count:,} {reason}' for reason, count in report.skipped.items())}."
    if report.unscored_count:
        yield f"Free text changed in {report.unscored_count:,} case(s). To compare it, pass --scorer."
    if count := report.counts["diverged"]:
        yield f"{count:,} diverged case(s) ended early, which lowers the tokens, cost and P95 after."
    if report.spent_tokens:
        cost = f" (${report.spent_dollars:,.4f})" if report.spent_dollars else ""
        yield f"The evaluation used {report.spent_tokens:,} tokens{cost}."
    if report.incomplete_reason:
        yield f"Incomplete: {report.incomplete_reason}."


def _list_statistics(report: Report) -> list[tuple[str, str, str]]:
    """Return the name of each measure, with its value before and after."""
    sides = report.before, report.after
    present = [side for side in sides if side]
    rows: list[tuple[str, str, str]] = []

    def add_row(name: str, format_side: Callable[[Statistics], str]) -> None:
        before, after = (format_side(side) if side else "-" for side in sides)
        rows.append((name, before, after))

    def format_mean(means: dict[str, float], name: str) -> str:
        return f"{means[name]:.2f}" if name in means else "-"

    if not present:
        return rows
    add_row("pass rate (95% CI)", lambda s: "{:.1%} ({:.1%} to {:.1%})".format(s.pass_rate, *s.pass_interval))
    routes = {(path, route) for s in present for path, shares in s.route_shares.items() for route in shares}
    for path, route in sorted(routes):
        add_row(f"{path} -> {route}", lambda s: f"{s.route_shares.get(path, {}).get(route, 0):.1%}")  # noqa: B023
    for path in sorted({path for side in present for path in side.mean_iterations}):
        add_row(f"iterations of {path}", lambda s: format_mean(s.mean_iterations, path))  # noqa: B023
    for name in sorted({name for side in present for name in side.mean_scores}):
        add_row(f"score {name}", lambda s: format_mean(s.mean_scores, name))  # noqa: B023
    add_row("tokens", lambda s: f"{s.tokens:,}")
    add_row("cost", lambda s: f"${s.dollars:,.4f}")
    add_row("P95", lambda s: f"{s.p95_seconds:,.3f} s")
    return rows


def _format_verdict(case: CaseResult) -> str:
    is_repeated = case.repeat_count > 1
    return f"{case.verdict} ({case.failed_count} of {case.repeat_count})" if is_repeated else case.verdict


def format_text(report: Report) -> list[str]:
    """Return the lines of the table that the command prints."""
    from rich.cells import cell_len, set_cell_size

    lines, worst = [format_summary(report), *_iter_notes(report)], report.list_worst_cases()
    if rows := _list_statistics(report):
        table = [[_escape_unsafe(cell) for cell in row] for row in [("", "before", "after"), *rows]]
        widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
        lines += ["", *("  ".join(map(set_cell_size, row, widths, strict=True)).rstrip() for row in table)]
    for case in worst[:_MAX_TEXT_CASES]:
        lines += ["", f"{case.id}: {_format_verdict(case)}", *(f"  {change}" for change in case.differences)]
    if len(worst) > _MAX_TEXT_CASES:
        lines += ["", f"{len(worst) - _MAX_TEXT_CASES:,} more are listed by --json, --junit and --html."]
    return list(map(_escape_unsafe, lines))


def format_junit(report: Report) -> str:
    """Return a JUnit XML document with one test case for each case, and an error if it is incomplete."""
    error_count = int(bool(report.incomplete_reason))
    counts = {
        "name": report.workflow,
        "tests": str(len(report.cases) + error_count),
        "failures": str(len(report.regressions)),
        "errors": str(error_count),
        "skipped": str(report.counts["skipped"]),
    }
    root = ElementTree.Element("testsuites", counts)
    suite, regressions = ElementTree.SubElement(root, "testsuite", counts), set(map(id, report.regressions))
    for case in report.cases:
        element = ElementTree.SubElement(
            suite, "testcase", classname=report.workflow, name=_escape_unsafe(case.id)
        )
        lines = [_escape_unsafe(str(difference)) for difference in case.differences]
        if case.reason:
            ElementTree.SubElement(element, "skipped", message=case.reason)
        elif id(case) in regressions:
            failure = ElementTree.SubElement(element, "failure", type=case.verdict, message=lines[0])
            failure.text = "\n".join(lines)
        elif lines:
            ElementTree.SubElement(element, "system-out").text = "\n".join([_format_verdict(case), *lines])
    if report.incomplete_reason:
        element = ElementTree.SubElement(suite, "testcase", classname=report.workflow, name="evaluation")
        ElementTree.SubElement(element, "error", type="incomplete", message=report.incomplete_reason)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def format_html(report: Report) -> str:
    """Return a page that loads nothing and runs no script."""

    def format_element(tag: str, text: str | None, attributes: str = "") -> str:
        return f"<{tag}{attributes}>{escape(_escape_unsafe(text or ''))}</{tag}>"

    def format_table(headings: tuple[str, ...], rows: list[tuple[str | None, ...]]) -> str:
        head = "".join(format_element("th", heading, ' scope="col"') for heading in headings)
        body = "\n".join(f"<tr>{''.join(format_element('td', cell) for cell in row)}</tr>" for row in rows)
        return f"<table><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table>"

    title, worst = f"Evaluation of {report.workflow}", report.list_worst_cases()
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{format_element('title', title)}<style>{_STYLE}</style></head><body><main>",
        format_element("h1", title),
        format_element("p", format_summary(report), f' class="{"passed" if report.ok else "failed"}"'),
        *(format_element("p", note) for note in _iter_notes(report)),
        format_table(("Measure", "Before", "After"), [*_list_statistics(report)]),
    ]
    if worst:
        parts.append("<h2>Cases that differ, worst first</h2>")
    for case in worst[:_MAX_HTML_CASES]:
        rows: list[tuple[str | None, ...]] = [
            (d.step, d.message, d.recorded, d.new) for d in case.differences
        ]
        parts.append(format_element("h3", f"{case.id}: {_format_verdict(case)}"))
        parts.append(format_table(("Step", "Difference", "Recorded", "New"), rows))
    if len(worst) > _MAX_HTML_CASES:
        parts.append(format_element("p", f"{len(worst) - _MAX_HTML_CASES:,} more are listed by --json."))
    return "\n".join([*parts, "</main></body></html>\n"])
