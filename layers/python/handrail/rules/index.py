"""Finds the first matching rule without visiting the others.

Each field maps a value to a bit mask of the rules that it satisfies, and a decision ANDs one mask a field.
Masks cover a block of rules, not the table, so that memory grows linearly.
"""

from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from handrail.rules import kinds
from handrail.rules.conditions import Condition, Rule

BLOCK_SIZE = 16_384
_MAX_KEYS_PER_BLOCK = 12_000  # each costs a mask, so this bounds the memory that a rule takes
_MAX_UNINDEXED_SEARCHES = 16  # up to this many, a linear scan is as fast


class Column(NamedTuple):
    slot: int  # the field's position among the keys
    exact: dict[Any, int]  # for each boundary key, and None
    cuts: list[Any]  # the boundary keys in order, if the field has an order
    between: list[int]  # for what lies below, between and above the cuts

    def match_rules(self, key: Any) -> int:
        return self.exact[key] if key in self.exact else self.between[bisect(self.cuts, key)]

    def find_farthest(self, mask: int, near: Any, far: Any) -> int:
        """Return the range rules in `mask` that extend farthest from `near` towards `far`."""
        if not self.cuts:
            return mask
        gaps = range(0 if near is None else bisect(self.cuts, near), bisect(self.cuts, far) + 1)
        reached = bisect_left(gaps, True, key=lambda gap: not mask & self.between[gap])
        return mask & self.between[gaps[reached - 1]] if reached else mask


class Keywords:
    """Excludes the rules whose `contains` or `starts_with` operands do not occur in a text."""

    def __init__(self, slot: int, conditions: Mapping[int, Condition]) -> None:
        self.slot, self.others = slot, ~sum(1 << index for index in conditions)
        self.rule_indexes: dict[str, list[int]] = defaultdict(list)
        for index, condition in conditions.items():
            for word in condition.operands:
                self.rule_indexes[word.casefold()].append(index)
        self.lengths = set(map(len, self.rule_indexes))

    def match_rules(self, key: Any) -> int:
        if not isinstance(key, str):  # missing, or a list
            return self.others if key is None else -1
        text, mask = key.casefold(), self.others
        if len(text) * len(self.lengths) < len(self.rule_indexes):
            parts = {text[i : i + n] for n in self.lengths for i in range(len(text) - n + 1)}
            words: Iterable[str] = self.rule_indexes.keys() & parts
        else:
            words = filter(text.__contains__, self.rule_indexes)
        for word in words:
            for index in self.rule_indexes[word]:
                mask |= 1 << index
        return mask


class Block(NamedTuple):
    start: int
    all_rules: int
    columns: list[Column]
    searching: int  # rules that search text, which masks cannot decide
    keywords: list[Keywords]

    def find_candidates(self, keys: Sequence[Any], mask: int) -> int:
        for slot, exact, cuts, between in self.columns:  # Column.match_rules, inlined for speed
            key = keys[slot]
            matching = exact.get(key)
            mask &= between[bisect(cuts, key)] if matching is None else matching
            if not mask:
                break
        return mask


class Index:
    def __init__(self, rules: Sequence[Rule], fields: Mapping[str, str]) -> None:
        self.rules, self.fields = rules, fields
        self.slots = {field: slot for slot, field in enumerate(fields)}
        self.blocks = list(self._build_blocks())

    def find_first_match(self, keys: Sequence[Any]) -> Rule | None:
        for block in self.blocks:
            mask = block.find_candidates(keys, block.all_rules)
            for keywords in block.keywords if mask & block.searching else ():
                mask &= keywords.match_rules(keys[keywords.slot])
            while mask:
                lowest = mask & -mask
                rule = self.rules[block.start + lowest.bit_length() - 1]
                if not block.searching or self._match_searches(rule, keys):
                    return rule
                mask ^= lowest
        return None

    def _match_searches(self, rule: Rule, keys: Sequence[Any]) -> bool:
        for field, condition in rule.conditions.items():
            if condition.searches and not condition.matches(keys[self.slots[field]]):
                return False
        return True

    def _build_blocks(self) -> Iterator[Block]:
        start, boundary_keys = 0, set[tuple[str, Any]]()
        for stop, rule in enumerate(self.rules, 1):
            boundary_keys.update(
                (field, key)
                for field, condition in rule.conditions.items()
                for key in condition.get_boundary_keys()
            )
            if stop in (start + BLOCK_SIZE, len(self.rules)) or len(boundary_keys) >= _MAX_KEYS_PER_BLOCK:
                yield self._build_block(start, self.rules[start:stop])
                start, boundary_keys = stop, set()

    def _build_block(self, start: int, rules: Sequence[Rule]) -> Block:
        all_rules, searching = (1 << len(rules)) - 1, 0
        rule_masks: dict[str, dict[Condition, int]] = defaultdict(lambda: defaultdict(int))
        keyword_conditions: dict[str, dict[int, Condition]] = defaultdict(dict)
        for index, rule in enumerate(rules):
            for field, condition in rule.conditions.items():
                rule_masks[field][condition] |= 1 << index
                searching |= condition.searches << index
                if condition.operator in ("contains", "starts_with") and condition.kind != kinds.LIST:
                    keyword_conditions[field][index] = condition
        keywords = [
            Keywords(self.slots[field], conditions)
            for field, conditions in keyword_conditions.items()
            if len(conditions) > _MAX_UNINDEXED_SEARCHES
        ]
        columns = [
            self._build_column(field, conditions, all_rules) for field, conditions in rule_masks.items()
        ]
        # The most selective field first, so that a block without a match is left early.
        columns.sort(key=lambda column: column.between[len(column.between) // 2].bit_count())
        return Block(start, all_rules, columns, searching, keywords)

    def _build_column(self, field: str, conditions: Mapping[Condition, int], all_rules: int) -> Column:
        ordered = self.fields[field] in kinds.ORDERED
        missing = other_values = all_rules
        changes_at: dict[Any, int] = defaultdict(
            int
        )  # rules whose outcome at a key differs from that below it
        changes_above: dict[Any, int] = defaultdict(int)  # and those whose outcome above it does
        for condition, rule_masks in conditions.items():
            if not condition.matches(None):
                missing ^= rule_masks
            if condition.searches:
                continue
            below = condition.matches_above(None)
            if not below:
                other_values ^= rule_masks
            for key in sorted(set(condition.get_boundary_keys())):
                changes_at[key] ^= rule_masks if condition.matches(key) != below else 0
                if ordered and condition.matches_above(key) != below:
                    changes_above[key] ^= rule_masks
                    below = not below
        cuts, between = sorted(changes_at) if ordered else [], [other_values]
        exact = {None: missing}
        for key in cuts or changes_at:
            change_at, change_above = changes_at[key], changes_above.get(key)
            exact[key] = between[-1] ^ change_at if change_at else between[-1]
            if ordered:  # equal masks are shared, which halves the memory
                between.append(
                    exact[key]
                    if change_above == change_at
                    else between[-1] ^ change_above
                    if change_above
                    else between[-1]
                )
        return Column(self.slots[field], exact, cuts, between)
