"""Finds the decisions that change between two tables."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

from handrail.errors import UnroutableContextError
from handrail.rules import kinds
from handrail.rules.analysis.space import InputSpace, SearchLimitError, intersect_rules
from handrail.rules.conditions import Rule, find_common_kind
from handrail.rules.table import DecisionTable, compute_signature

MAX_CHANGES = 200
_MAX_PAIRS = 100_000
_MAX_LISTED_RUNS = 5
_NO_RULE = Rule("", "", {})


@dataclass(frozen=True)
class Change:
    """A label of None stands for an input that the table cannot route."""

    old_rule: str | None
    old_label: str | None
    new_rule: str | None
    new_label: str | None
    example: dict[str, Any]


@dataclass
class Diff:
    """`complete` is false if there may be more changes than are listed."""

    added: list[str]
    removed: list[str]
    edited: list[str]
    retyped: list[str]  # fields that are now compared as another kind; then no changes are looked for
    changes: list[Change] = field(default_factory=list)
    complete: bool = True


@dataclass(frozen=True)
class Move:
    old_label: str | None
    new_label: str | None
    count: int
    runs: list[str]  # the first few


@dataclass(frozen=True)
class Replay:
    decisions: int
    changed: int
    moves: list[Move]


def diff(old: DecisionTable, new: DecisionTable, lists: Collection[str] = ()) -> Diff:
    """Compare two tables. Each pair of rules between which an input changes label gives one example."""
    before, after = (
        {rule.id: (rule.priority, *_get_rule_identity(rule)) for rule in table.written}
        for table in (old, new)
    )
    fields, retyped = dict(old.fields), []
    for name, kind in new.fields.items():
        try:
            fields[name] = find_common_kind(fields.get(name, kinds.ANYTHING), kind)
        except ValueError:
            retyped.append(name)
    result = Diff(
        [name for name in after if name not in before],
        [name for name in before if name not in after],
        [name for name in after if before.get(name, after[name]) != after[name]],
        retyped,
        complete=not retyped,
    )
    if retyped:
        return result
    old_rules, new_rules = ([*table.rules, *[_NO_RULE] * (not table.default)] for table in (old, new))
    space = InputSpace([*old_rules, *new_rules], fields, lists)
    for pair_count, (first, second) in enumerate(_find_candidate_pairs(space, len(old_rules))):
        if len(result.changes) == MAX_CHANGES or pair_count == _MAX_PAIRS:
            result.complete = False
            break
        excluded_rules = (1 << first) - 1 | (1 << second) - (1 << len(old_rules))
        rules, is_inconclusive = (space.rules[first], space.rules[second]), False
        try:
            for example in space.generate_examples(intersect_rules(*rules), excluded_rules, set()):
                if (_decide_or_none(old, example), _decide_or_none(new, example)) == rules:
                    (old_id, old_label), (new_id, new_label) = (
                        (r.id or None, r.label or None) for r in rules
                    )
                    result.changes.append(Change(old_id, old_label, new_id, new_label, example))
                    is_inconclusive = False
                    break
                is_inconclusive = True
        except SearchLimitError:
            is_inconclusive = True
        result.complete &= not is_inconclusive
    return result


def count_moves(labels: Iterable[tuple[str, str | None, str | None]]) -> Replay:
    """Count the decisions, each a run's id with an old and a new label, whose labels differ."""
    counts: Counter[tuple[str | None, str | None]] = Counter()
    runs: dict[tuple[str | None, str | None], list[str]] = {}
    decisions = 0
    for run_id, old_label, new_label in labels:
        decisions += 1
        if old_label != new_label:
            move = old_label, new_label
            counts[move] += 1
            if counts[move] <= _MAX_LISTED_RUNS:
                runs.setdefault(move, []).append(run_id)
    return Replay(
        decisions, counts.total(), [Move(*move, count, runs[move]) for move, count in counts.most_common()]
    )


def _find_candidate_pairs(space: InputSpace, split: int) -> Iterator[tuple[int, int]]:
    """Yield overlapping rule pairs of which one changed; no input moves between two unchanged rules."""
    identities = list(map(_get_rule_identity, space.rules))
    unchanged = 0
    for first, second, size in SequenceMatcher(
        None, identities[:split], identities[split:], False
    ).get_matching_blocks():
        unchanged |= (1 << size) - 1 << first | (1 << size) - 1 << split + second
    old_rules = (1 << split) - 1
    for index, rule in enumerate(space.rules):
        if not unchanged >> index & 1:
            for other in space.find_overlapping(rule, ~old_rules if index < split else old_rules & unchanged):
                if space.rules[other].label != rule.label:
                    yield min(index, other), max(index, other)


def _get_rule_identity(rule: Rule) -> tuple[Any, ...]:
    return rule.label, compute_signature(rule)


def _decide_or_none(table: DecisionTable, context: Any) -> Rule:
    try:
        return table.decide(context)
    except UnroutableContextError:
        return _NO_RULE
