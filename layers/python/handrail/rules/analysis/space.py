"""Searches for an input that passes some conditions and matches none of a set of rules.

The conditions define a box: a set of atoms for each field. The index finds a rule that covers the box's
lowest corner, that rule's box is subtracted, and the search continues in the remaining pieces. An uncovered
corner is an example. If no piece is left, the subtracted rules prove that there is none.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate, islice, product
from operator import or_
from typing import Any

from handrail.rules import kinds
from handrail.rules.analysis import searches
from handrail.rules.analysis.axes import Axis, to_input_value
from handrail.rules.analysis.searches import Conjunction
from handrail.rules.conditions import Condition, Rule, combine_conditions
from handrail.rules.index import Column, Index

MAX_CUTS = 20_000  # in one search; covering is NP-hard, so there must be a bound

Box = dict[str, int]


class SearchLimitError(Exception):
    """The search reached its bound."""


class InputSpace:
    """The possible inputs of `rules`. Sets of rules are bit masks. `lists` are the list-valued fields."""

    def __init__(self, rules: Sequence[Rule], fields: Mapping[str, str], lists: Collection[str] = ()) -> None:
        self.rules, self.index = rules, Index(rules, fields)
        self.lists = {field for field, kind in fields.items() if kind == kinds.LIST or field in lists}
        conditions_by_field: dict[str, list[tuple[int, Condition]]] = defaultdict(list)
        for index, rule in enumerate(rules):
            for field, condition in rule.conditions.items():
                conditions_by_field[field].append((index, condition))
        self.axes = {
            field: Axis(kind, {condition for _, condition in conditions_by_field[field]})
            for field, kind in fields.items()
        }
        self.search_indexes = {
            field: searches.SearchIndex(searching)
            for field, conditions in conditions_by_field.items()
            if (searching := [(index, condition) for index, condition in conditions if condition.searches])
        }
        self._max_keys = [axis.keys[-1] for axis in self.axes.values()]
        self._columns = [{column.slot: column for column in block.columns} for block in self.index.blocks]
        self._sweeps: dict[int, tuple[list[int], list[int]]] = {}

    def is_empty(self, field: str, condition: Condition) -> bool:
        axis = self.axes[field]
        if not condition.searches:
            return not axis.get_atoms(condition)
        try:
            return (
                not self._expand_alternatives(field, condition)
                and axis.get_atoms(condition) == 1 << axis.other
            )
        except SearchLimitError:
            return False

    def generate_examples(
        self, conditions: Mapping[str, Condition], excluded_rules: int, cut: set[int]
    ) -> Iterator[dict[str, Any]]:
        """Yield inputs that pass `conditions` and match none of `excluded_rules`; add to `cut` those hit.

        Yielding nothing proves that there is none. Where text is searched, the caller must verify an example.
        """
        box = {field: self.axes[field].get_atoms(condition) for field, condition in conditions.items()}
        options = {
            field: self._expand_alternatives(field, condition)
            for field, condition in conditions.items()
            if condition.searches
        }
        for field, conjunctions in options.items():
            if not conjunctions:
                box[field] &= ~(1 << self.axes[field].other)
                conjunctions.append(())
        choices = product(*options.values()) if all(box.values()) else iter(())
        for choice in islice(choices, searches.MAX_ALTERNATIVES):
            chosen = dict(zip(options, choice, strict=True))
            if (corner := self._find_uncovered_corner(box, chosen, excluded_rules, cut)) is not None:
                yield self._build_example(corner, chosen)
        if next(choices, None):
            raise SearchLimitError

    def find_overlapping(self, rule: Rule, candidates: int) -> Iterator[int]:
        """Yield the indexes of the `candidates` that may share an input with `rule`, in order."""
        for field, condition in rule.conditions.items():
            if condition.searches:
                candidates &= self.search_indexes[field].find_possible_overlaps(condition)
        ranges = {
            field: self.axes[field].find_ranges(condition)
            for field, condition in rule.conditions.items()
            if not condition.searches
        }
        for block, columns in zip(self.index.blocks, self._columns, strict=True):
            mask = candidates >> block.start & block.all_rules
            for field in ranges:
                if mask and (column := columns.get(self.index.slots[field])):
                    missing = column.exact[None] if rule.conditions[field].matches(None) else 0
                    mask &= self._find_rules_in_ranges(column, self.axes[field], ranges[field]) | missing
            for index in _iter_set_bits(mask):
                other = self.rules[block.start + index].conditions
                shared = (field for field in rule.conditions if field in other)
                if all(
                    (atoms := self.axes[f].get_atoms)(rule.conditions[f]) & atoms(other[f]) for f in shared
                ):
                    yield block.start + index

    def _expand_alternatives(self, field: str, condition: Condition) -> list[Conjunction]:
        try:
            return searches.expand_alternatives(condition, is_list=field in self.lists)
        except searches.TooManyAlternativesError:
            raise SearchLimitError from None

    def _find_uncovered_corner(
        self, start: Box, conjunctions: Mapping[str, Conjunction], excluded_rules: int, cut: set[int]
    ) -> Box | None:
        pieces = [start]
        for _ in range(MAX_CUTS):
            if not pieces:
                return None
            box = dict(pieces.pop())
            corner = {field: (atoms & -atoms).bit_length() - 1 for field, atoms in box.items()}
            index = (
                self._find_covering_rule(box, corner, conjunctions, excluded_rules)
                if excluded_rules
                else None
            )
            if index is None:
                return corner
            cut.add(index)
            for field, condition in self.rules[index].conditions.items():
                atoms, covered = (
                    box.get(field, self.axes[field].all_atoms),
                    self._get_covered_atoms(field, condition, conjunctions),
                )
                if atoms & ~covered:
                    pieces.append(box | {field: atoms & ~covered})
                box[field] = atoms & covered
        raise SearchLimitError

    def _get_covered_atoms(
        self, field: str, condition: Condition, conjunctions: Mapping[str, Conjunction]
    ) -> int:
        axis = self.axes[field]
        if condition.searches and not searches.is_implied(
            condition, conjunctions.get(field, ()), is_list=field in self.lists
        ):
            return axis.get_atoms(condition) ^ 1 << axis.other
        return axis.get_atoms(condition)

    def _find_covering_rule(
        self, box: Box, corner: Box, conjunctions: Mapping[str, Conjunction], excluded_rules: int
    ) -> int | None:
        """Find a rule that covers the corner and spans the box in as many fields as possible."""
        near: list[Any] = [None] * len(self.axes)
        far = list(self._max_keys)
        for field, atom in corner.items():
            axis, slot = self.axes[field], self.index.slots[field]
            near[slot], far[slot] = axis.keys[atom], axis.keys[box[field].bit_length() - 1]
            if field in self.search_indexes and atom == axis.other:
                excluded_rules &= self.search_indexes[field].find_possibly_implied(
                    conjunctions.get(field, ())
                )
        best, min_shortfall = None, len(self.axes) + 1
        for block in self.index.blocks:
            mask = excluded_rules >> block.start & block.all_rules
            mask = mask and block.find_candidates(near, mask)
            for index in _iter_set_bits(mask & block.searching):
                conditions = self.rules[block.start + index].conditions.items()
                if not all(
                    self._get_covered_atoms(f, condition, conjunctions) >> corner.get(f, 0) & 1
                    for f, condition in conditions
                    if condition.searches
                ):
                    mask ^= 1 << index
            if not mask:
                continue
            shortfall = 0
            for column in block.columns:
                reaching = mask & column.match_rules(far[column.slot])
                # The widest of those that fall short, or nested thresholds would be subtracted one at a time.
                mask = reaching or column.find_farthest(mask, near[column.slot], far[column.slot])
                shortfall += not reaching
            if shortfall < min_shortfall:
                best, min_shortfall = block.start + next(_iter_set_bits(mask)), shortfall
            if not shortfall:
                break
        return best

    def _find_rules_in_ranges(self, column: Column, axis: Axis, ranges: list[tuple[int, int]]) -> int:
        """Return a superset of the rules that pass some value in `ranges`."""
        mask = 0
        for first, last in ranges:
            if first == last:
                mask |= column.match_rules(axis.keys[first])
            elif not axis.ordered:
                return -1
            else:
                if id(column) not in self._sweeps:
                    masks = [
                        m
                        for cut, below in zip(column.cuts, column.between, strict=False)
                        for m in (below, column.exact[cut])
                    ]
                    masks.append(column.between[-1])
                    self._sweeps[id(column)] = (
                        [*accumulate(masks, or_)],
                        [*accumulate(masks[::-1], or_)][::-1],
                    )
                begun, not_ended = self._sweeps[id(column)]
                low, high = (
                    bisect_left(column.cuts, key) + bisect_right(column.cuts, key)
                    for key in (axis.keys[first], axis.keys[last])
                )
                mask |= begun[high] & not_ended[low]
        return mask

    def _build_example(self, corner: Box, conjunctions: Mapping[str, Conjunction]) -> dict[str, Any]:
        example: dict[str, Any] = {}
        for field in sorted(
            (field for field in corner if corner[field]), key=lambda field: -field.count(".")
        ):
            axis, value = self.axes[field], self.axes[field].get_example(corner[field])
            if corner[field] == axis.other and (conjunctions.get(field) or field in self.lists):
                value = searches.build_sample(conjunctions.get(field, ()), is_list=field in self.lists)
                if isinstance(value, list):
                    value = [to_input_value(item) for item in value]
                while isinstance(value, str) and value in axis.atom_by_key and value != axis.values[-1]:
                    value += "."
            *parents, last = field.split(".")
            container = example
            for parent in parents:
                container = container.setdefault(parent, {})
            container.setdefault(last, value)
        return example


def intersect_rules(first: Rule, second: Rule) -> dict[str, Condition]:
    """Return the conditions of an input that matches both rules."""
    shared = first.conditions.keys() & second.conditions.keys()
    return (
        first.conditions
        | second.conditions
        | {f: combine_conditions("all_of", [first.conditions[f], second.conditions[f]]) for f in shared}
    )


def _iter_set_bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
