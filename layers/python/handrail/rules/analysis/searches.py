"""Reasons about conditions that search text, whose values cannot be enumerated.

A condition is expanded to disjunctive normal form. What does not follow from a conjunction's terms is taken
to be false, so the analysis may miss an error here but never reports a false one.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice, product
from typing import Any

from handrail.rules.conditions import Condition
from handrail.rules.table import format_condition

Conjunction = tuple[Condition, ...]  # each term is a search for one thing, or a none_of
MAX_ALTERNATIVES = 2000


class TooManyAlternativesError(Exception):
    """A condition expands to more than `MAX_ALTERNATIVES` conjunctions."""


def expand_alternatives(condition: Condition, *, is_list: bool) -> list[Conjunction]:
    """Return the conjunctions under which a text that is no rule's operand passes `condition`."""
    if not condition.searches:
        return [()] if condition.matches_above(None) else []
    if condition.operator == "none_of":
        return [(condition,)]
    if condition.operator == "any_of":
        return [
            conjunction
            for part in condition.operands
            for conjunction in expand_alternatives(part, is_list=is_list)
        ]
    if condition.operator != "all_of":
        return [
            (Condition(condition.operator, [needle], condition.ignore_case),) for needle in condition.operands
        ]
    choices = product(*(expand_alternatives(part, is_list=is_list) for part in condition.operands))
    conjunctions: list[Conjunction] = [sum(choice, ()) for choice in islice(choices, MAX_ALTERNATIVES + 1)]
    if len(conjunctions) > MAX_ALTERNATIVES:
        raise TooManyAlternativesError
    return [conjunction for conjunction in conjunctions if _is_satisfiable(conjunction, is_list)]


def is_implied(condition: Condition, conjunction: Conjunction, *, is_list: bool) -> bool:
    """Return whether every value that satisfies `conjunction` passes `condition`."""
    if not condition.searches:
        return condition.matches_above(None)
    if condition.operator in ("any_of", "all_of"):
        outcomes = (is_implied(part, conjunction, is_list=is_list) for part in condition.operands)
        return any(outcomes) if condition.operator == "any_of" else all(outcomes)
    return any(_is_implied_by_term(term, condition, is_list) for term in conjunction)


def build_sample(conjunction: Conjunction, *, is_list: bool) -> Any:
    """Build a value that probably satisfies `conjunction`. The caller verifies it."""
    terms = [term for term in conjunction if term.operator != "none_of"]
    if is_list:
        return [term.operands[0] for term in terms]
    starts = [term.operands[0] for term in terms if term.operator == "starts_with"]
    text = max(starts, key=len, default="")
    for term in sorted(terms, key=lambda term: not term.operands[0].startswith("^")):
        if not term.matches(text):
            part = (
                _generate_matching_text(term.operands[0]) if term.operator == "matches" else term.operands[0]
            )
            text = f"{text} {part}" if text else part
    return text or "other"


class SearchIndex:
    """The searches of one field by operand, so that a rule is compared with few others."""

    def __init__(self, conditions: Iterable[tuple[int, Condition]]) -> None:
        self.searching = self.always = self.prefixed = 0  # masks of rules
        self.by_needle: dict[str, list[int]] = defaultdict(list)
        self.prefixes: list[tuple[str, int]] = []
        for index, condition in conditions:
            self.searching |= 1 << index
            if condition.operator == "starts_with":
                self.prefixed |= 1 << index
                self.prefixes += [(prefix.casefold(), index) for prefix in condition.operands]
            if condition.operator in ("contains", "starts_with", "matches") and isinstance(
                condition.operands[0], str
            ):
                for needle in condition.operands:
                    self.by_needle[needle.casefold()].append(index)
            else:
                self.always |= 1 << index
        self.prefixes.sort()
        self.lengths = set(map(len, self.by_needle))

    def find_possibly_implied(self, conjunction: Conjunction) -> int:
        """Return a mask without the rules whose search cannot follow from `conjunction`."""
        mask = ~self.searching | self.always
        for text in (
            term.operands[0].casefold() for term in conjunction if isinstance(term.operands[0], str)
        ):
            parts = {text[start : start + n] for n in self.lengths for start in range(len(text) - n + 1)}
            for part in parts & self.by_needle.keys():
                for index in self.by_needle[part]:
                    mask |= 1 << index
        return mask

    def find_possible_overlaps(self, condition: Condition) -> int:
        if condition.operator != "starts_with":
            return -1
        mask = ~self.prefixed
        for prefix in map(str.casefold, condition.operands):
            longer = slice(
                bisect_left(self.prefixes, (prefix,)), bisect_left(self.prefixes, (prefix + "\U0010ffff",))
            )
            shorter = (index for n in range(len(prefix)) for index in self.by_needle.get(prefix[:n], ()))
            for index in (*shorter, *(index for _, index in self.prefixes[longer])):
                mask |= 1 << index
        return mask


def _is_implied_by_term(term: Condition, condition: Condition, is_list: bool) -> bool:
    if "none_of" in (term.operator, condition.operator):
        return format_condition(term) == format_condition(condition)
    needle = term.operands[0]
    if term.ignore_case and not condition.ignore_case and needle.casefold() != needle.upper():
        return False
    if "matches" in (term.operator, condition.operator):
        return (
            term.operator == condition.operator
            and term.ignore_case == condition.ignore_case
            and needle in condition.operands
        )
    if condition.operator == "starts_with" and term.operator != "starts_with":
        return False
    return condition.matches(frozenset(term.keys) if is_list else needle)


def _is_satisfiable(conjunction: Conjunction, is_list: bool) -> bool:
    starts = sorted(
        (term.operands[0].casefold() for term in conjunction if term.operator == "starts_with"), key=len
    )
    banned = (part for term in conjunction if term.operator == "none_of" for part in term.operands)
    return all(starts[-1].startswith(start) for start in starts) and not any(
        is_implied(part, conjunction, is_list=is_list) for part in banned
    )


def _generate_matching_text(pattern: str) -> str:
    """Guess a text that a simple regular expression matches."""
    text = re.sub(r"\(\?[a-z]+\)|\\[bAZ]|^\^|\$$", "", pattern)
    text = re.sub(r"\[(\\?.)[^\]]*\]", r"\1", text)
    text = re.sub(r"\((?:\?:)?([^()|]*)[^()]*\)", r"\1", text).partition("|")[0]
    text = re.sub(r"(\\?.)\{(\d{1,2})[\d,]*\}", lambda match: match[1] * int(match[2]), text)
    text = re.sub(r"(?<!\\)[*+?]", "", text)
    return re.sub(
        r"\\(.)", lambda match: {"d": "0", "w": "a", "s": " ", "S": "a"}.get(match[1], match[1]), text
    )
