"""Checks a table statically. Every error is certain, and every overlap comes with an example input."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from handrail.errors import UnroutableContextError
from handrail.rules import kinds
from handrail.rules.analysis.space import InputSpace, SearchLimitError, intersect_rules
from handrail.rules.conditions import Diagnostic, Rule
from handrail.rules.io.cells import write_cell
from handrail.rules.io.document import as_json
from handrail.rules.table import DecisionTable
from handrail.suggestions import normalize_name

MAX_EXHAUSTIVE_OVERLAPS = 1000  # after that many, only the first for each rule
_MAX_GUESSES = 25  # failed examples per rule; regular expressions can defeat them
_MAX_LISTED_RULES = 8


class RuleTrace(NamedTuple):
    """The result of trying one rule on one input."""

    rule: str
    label: str
    matched: bool
    reasons: list[str]  # one for each condition that failed


def check(table: DecisionTable, lists: Collection[str] = ()) -> list[Diagnostic]:
    """Find the rules that contradict themselves, can never match, or overlap.

    Args:
        table: The table to check.
        lists: The fields in which `contains` looks for a list item, not for a substring.

    Returns:
        The errors, followed by the warnings.
    """
    space = InputSpace(table.rules, table.fields, lists)
    diagnostics = [
        *table.find_errors(),
        *table.check_default(),
        *_check_default_position(table),
        *_find_lookalikes(table),
    ]
    by_label: dict[str, int] = defaultdict(int)
    peers = overlap_count = 0  # `peers` are the earlier rules of the same priority
    for index, rule in enumerate(table.rules):
        if index and rule.priority != table.rules[index - 1].priority:
            peers = 0
        defect = _check_reachability(table, space, index)
        diagnostics += [defect] if defect else []
        if rule.conditions and not (defect and defect.severity == "error"):
            found = _find_overlaps(table, space, rule, peers & ~by_label[rule.label])
            for overlap in islice(found, max(1, MAX_EXHAUSTIVE_OVERLAPS - overlap_count)):
                diagnostics.append(overlap)
                overlap_count += 1
            peers |= 1 << index
            by_label[rule.label] |= 1 << index
    return sorted(diagnostics, key=lambda diagnostic: diagnostic.severity != "error")


def explain(table: DecisionTable, context: Any) -> list[RuleTrace]:
    """Trace each rule that is tried for an input, down to the one that matches.

    Args:
        table: The table that decides.
        context: A mapping, model or dataclass.

    Returns:
        One trace per rule tried, with the conditions that failed.

    Raises:
        UnroutableContextError: A field of `context` has a type that the table cannot compare.
    """
    keys, traces = dict(zip(table.fields, table.extract_keys(context), strict=True)), []
    for rule in table.rules:
        reasons = [
            f"{field} is {_format_key(keys[field])}, but the rule needs {write_cell(condition)}"
            for field, condition in rule.conditions.items()
            if not condition.matches(keys[field])
        ]
        traces.append(RuleTrace(rule.id, rule.label, not reasons, reasons))
        if not reasons:
            break
    return traces


def _check_reachability(table: DecisionTable, space: InputSpace, index: int) -> Diagnostic | None:
    rule = table.rules[index]
    for field, condition in rule.conditions.items():
        if space.is_empty(field, condition):
            message = f'rule "{rule.id}" contradicts itself: no {field} is {write_cell(condition)}'
            return Diagnostic("error", "contradiction", table.locate_rule(rule, field), message, (rule.id,))
    if rule is table.default:  # needed even where the rules before it leave nothing
        return None
    covering_rules: set[int] = set()
    try:
        if next(space.generate_examples(rule.conditions, (1 << index) - 1, covering_rules), None) is not None:
            return None
    except SearchLimitError:
        message = f'rule "{rule.id}" is too complex to prove that it can fire'
        return Diagnostic("warning", "undecided", table.locate_rule(rule), message, (rule.id,))
    ids = [table.rules[covering_index].id for covering_index in sorted(covering_rules)]
    listed = ", ".join(f'"{name}"' for name in ids[:_MAX_LISTED_RULES])
    listed += f" and {len(ids) - _MAX_LISTED_RULES} more" if len(ids) > _MAX_LISTED_RULES else ""
    explanation = (
        f"rule {listed} comes first and matches"
        if len(ids) == 1
        else f"rules {listed} come first and together match"
    )
    message = f'rule "{rule.id}" can never fire: {explanation} all that it matches'
    return Diagnostic("error", "unreachable", table.locate_rule(rule), message, (rule.id, *ids))


def _find_overlaps(
    table: DecisionTable, space: InputSpace, rule: Rule, candidates: int
) -> Iterator[Diagnostic]:
    guess_count = 0
    for index in space.find_overlapping(rule, candidates) if candidates else ():
        earlier_rule = table.rules[index]
        conditions = intersect_rules(earlier_rule, rule)
        with suppress(SearchLimitError, UnroutableContextError):
            for example in space.generate_examples(conditions, 0, set()):
                keys = table.extract_keys(example)
                if all(
                    condition.matches(keys[space.index.slots[field]])
                    for field, condition in conditions.items()
                ):
                    message = (
                        f'rules "{earlier_rule.id}" ({earlier_rule.label}) and "{rule.id}" ({rule.label}) '
                        f"have the same priority and both match {as_json(example)}; "
                        f'"{earlier_rule.id}" wins because it comes first'
                    )
                    yield Diagnostic(
                        "warning",
                        "overlap",
                        table.locate_rule(rule),
                        message,
                        (earlier_rule.id, rule.id),
                        example,
                    )
                    break
                guess_count += 1
        if guess_count > _MAX_GUESSES:
            return


def _check_default_position(table: DecisionTable) -> Iterator[Diagnostic]:
    default = table.default
    before = table.rules[: table.rules.index(default)] if default else ()
    if default and any((-r.priority, r.origin) > (-default.priority, default.origin) for r in before):
        message = f'the default rule "{default.id}" is tried last, though it is listed earlier. Move it down'
        yield Diagnostic("warning", "early_default", table.locate_rule(default), message, (default.id,))


def _find_lookalikes(table: DecisionTable) -> Iterator[Diagnostic]:
    """Warn about texts that differ only in case, width or spacing, which are usually typos."""
    first: dict[tuple[str | None, str], str] = {}
    seen = set()
    for rule in table.written:
        conditions = (
            (field, condition) for field, condition in rule.conditions.items() if condition.kind == kinds.TEXT
        )
        for field, text in [
            (None, rule.label),
            *((field, text) for field, condition in conditions for text in condition.get_boundary_keys()),
        ]:
            if (field, text) in seen:
                continue
            seen.add((field, text))
            other = first.setdefault((field, normalize_name(text).rstrip(".")), text)
            # One rule that lists both spellings means them.
            if other != text and not (field and other in rule.conditions[field].get_boundary_keys()):
                message = (
                    f'{field or "the label"} is "{text}" here and "{other}" earlier, which are not the same'
                )
                yield Diagnostic("warning", "lookalike", table.locate_rule(rule, field), message, (rule.id,))


def _format_key(key: Any) -> str:
    if key is None:
        return "missing"
    if isinstance(key, frozenset):
        return f"[{', '.join(sorted(map(_format_key, key)))}]"
    is_number = kinds.get_kind(key) == kinds.NUMBER
    return str(key if isinstance(key, int) else float(key)) if is_number else f"{as_json(key):.200}"
