"""A field's values as a finite list of atoms: sets of values that no rule tells apart."""

import math
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal, localcontext
from functools import lru_cache
from itertools import count, pairwise
from typing import Any

from handrail.formats.structured import parse_float
from handrail.rules import kinds
from handrail.rules.conditions import Condition

_CACHED_SETS = 2000


class Axis:
    """Atom 0 is the missing value. A set of atoms is an int with one bit for each.

    Numbers and dates have an atom for each named value and for each gap. Text has one for each named value,
    and a last one, `other`, for all the rest.
    """

    def __init__(self, kind: str, conditions: Iterable[Condition]) -> None:
        self.ordered = kind in kinds.ORDERED
        leaves = (leaf for condition in conditions for leaf in condition.iter_leaves() if not leaf.searches)
        operands = {
            kinds.to_key(value): value
            for leaf in leaves
            if leaf.operator != "exists"
            for value in leaf.operands
        }
        values = [operands[key] for key in sorted(operands)]
        if self.ordered:
            gaps = [_find_value_between(low, high) for low, high in pairwise([None, *values, None])]
            values = [
                value
                for pair in zip(gaps, [*values, None], strict=True)
                for value in pair
                if value is not None
            ]
        elif kind == kinds.BOOLEAN:
            values = [False, True]
        else:
            values.append(next(text for n in count() if (text := f"other{n or ''}") not in operands))
        self.values = [None, *values]
        self.keys: list[Any] = [None, *map(kinds.to_key, values)]
        self.atom_by_key = {key: atom for atom, key in enumerate(self.keys)}
        self.other = len(values)
        self.all_atoms = (1 << len(self.values)) - 1
        self.get_atoms = lru_cache(_CACHED_SETS)(self._compute_atoms)

    def find_ranges(self, condition: Condition) -> list[tuple[int, int]]:
        """Return the first and last atom of each range of present values that passes `condition`."""
        operands = [self.atom_by_key[key] for key in condition.get_boundary_keys()]
        edges = sorted({1, len(self.keys), *operands, *(atom + 1 for atom in operands)})
        return [(start, stop - 1) for start, stop in pairwise(edges) if condition.matches(self.keys[start])]

    def get_example(self, atom: int) -> Any:
        return to_input_value(self.values[atom])

    def _compute_atoms(self, condition: Condition) -> int:
        """Return the atoms that can pass. For a search that includes `other`, as it depends on the text."""
        if condition.searches:
            return (
                sum(condition.matches(key) << atom for atom, key in enumerate(self.keys[:-1]))
                | 1 << self.other
            )
        return sum(
            (2 << last) - (1 << first) for first, last in self.find_ranges(condition)
        ) | condition.matches(None)


def to_input_value(value: Any) -> Any:
    """Convert an operand to its JSON value."""
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else parse_float(kinds.format_number(value))
    return value.isoformat() if isinstance(value, date) else value


def _find_value_between(low: Any, high: Any) -> Any:
    """Return a value strictly between two, an integer if possible; None if there is none."""
    if isinstance(low or high, date):
        steps = [timedelta(days=1)] + [timedelta(microseconds=1)] * (type(low or high) is not date)
        for step in steps:
            with suppress(OverflowError):
                value = low + step if low else high - step
                if not (low and high) or value < high:
                    return value
        return None
    if low is None:
        return math.ceil(high) - 1
    if high is None or math.floor(low) + 1 < high:
        return math.floor(low) + 1
    with localcontext(prec=5000):
        return (Decimal(low) + Decimal(high)) / 2
