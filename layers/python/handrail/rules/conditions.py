"""Rules, conditions and the meaning of each operator. The index and the analysis derive from these."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import eq, ge, gt, le, lt, ne
from typing import Any, NamedTuple

from handrail.errors import UnroutableContextError
from handrail.rules import kinds

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": eq,
    "ne": ne,
    "gt": gt,
    "gte": ge,
    "lt": lt,
    "lte": le,
}
RANGES = ("gt", "gte", "lt", "lte", "between")
SEARCHES = ("contains", "starts_with", "matches")
GROUPS = ("any_of", "all_of", "none_of")
OPERATORS = (*COMPARISONS, "between", "in", "not_in", *SEARCHES, "exists", *GROUPS)
MATCH_SECONDS = 1.0


class MixedKindsError(ValueError):
    """One field is compared with values of incompatible kinds."""


class Condition:
    """A condition on one value. `operands` are values or, in a group, nested conditions."""

    __slots__ = ("ignore_case", "keys", "kind", "operands", "operator", "searches")

    def __init__(self, operator: str, operands: Sequence[Any], ignore_case: bool = False) -> None:
        """Raises ValueError if the operands do not suit the operator."""
        self.operator, self.operands, self.ignore_case = operator, tuple(operands), ignore_case
        self.searches: bool = operator in SEARCHES
        self.keys: Any = ()
        self.kind: str = kinds.ANYTHING
        if not operands:
            raise ValueError(f"{operator} needs at least one value")
        if ignore_case and not self.searches:
            raise ValueError(f"ignore_case applies only to {', '.join(SEARCHES)}")
        if operator in GROUPS:
            self.searches = any(condition.searches for condition in operands)
            for condition in operands:
                self.kind = find_common_kind(self.kind, condition.kind)
        elif operator != "exists":
            self._compile_operands()

    def _compile_operands(self) -> None:
        operator, operands = self.operator, self.operands
        self.kind = kinds.get_kind(operands[0])
        for operand in operands[1:]:
            find_common_kind(self.kind, kinds.get_kind(operand))
        try:
            self.keys = tuple(map(kinds.to_key, operands))
        except kinds.WrongKindError:
            raise ValueError("a number must be finite, and within 300 digits of 1") from None
        if operator in RANGES and self.kind not in kinds.ORDERED:
            raise ValueError(f"only numbers and dates have an order, and {operands[0]!r} is {self.kind}")
        if operator in ("in", "not_in"):
            self.keys = frozenset(self.keys)
        elif operator == "contains" and self.kind == kinds.NUMBER:
            self.kind = kinds.LIST
        elif self.searches:
            if self.kind != kinds.TEXT or "" in operands:
                raise ValueError(f"{operator} needs text that is not empty. Put the value in quotes")
            if operator == "matches":
                self.keys = tuple(_compile_pattern(source, self.ignore_case) for source in operands)
            elif self.ignore_case:
                self.keys = tuple(text.casefold() for text in operands)
            if operator == "contains":
                self.kind = kinds.SEARCHED

    def matches(self, key: Any) -> bool:
        """Test a value's comparison key (see `kinds`). None stands for a missing field."""
        operator, keys = self.operator, self.keys
        if operator == "exists":
            return bool(self.operands[0]) is (key is not None)
        if operator in GROUPS:
            return self._combine_outcomes(condition.matches(key) for condition in self.operands) and (
                key is not None or operator != "none_of"
            )
        if key is None:
            return False
        if self.searches:
            return self._search_in(key)
        if operator in COMPARISONS:
            return COMPARISONS[operator](key, keys[0])
        if operator == "between":
            return bool(keys[0] <= key <= keys[1])
        return (key in keys) is (operator == "in")

    def matches_above(self, point: Any) -> bool:
        """Test the values just above `point` that are not operands. None means below, or apart from, all."""
        operator, keys = self.operator, self.keys
        if operator in ("gt", "gte"):
            return point is not None and point >= keys[0]
        if operator in ("lt", "lte"):
            return point is None or point < keys[0]
        if operator == "between":
            return point is not None and keys[0] <= point < keys[1]
        if operator in GROUPS:
            return self._combine_outcomes(condition.matches_above(point) for condition in self.operands)
        return bool(self.operands[0]) if operator == "exists" else operator in ("ne", "not_in")

    def iter_leaves(self) -> Iterator[Condition]:
        if self.operator in GROUPS:
            for condition in self.operands:
                yield from condition.iter_leaves()
        else:
            yield self

    def get_boundary_keys(self) -> Collection[Any]:
        """Return the keys at which the outcome can change."""
        if self.operator in GROUPS:
            return [key for condition in self.operands for key in condition.get_boundary_keys()]
        return () if self.searches else self.keys

    def _combine_outcomes(self, outcomes: Iterator[bool]) -> bool:
        return all(outcomes) if self.operator == "all_of" else any(outcomes) is (self.operator == "any_of")

    def _search_in(self, key: Any) -> bool:
        if self.operator == "matches":
            return any(_matches(pattern, key) for pattern in self.keys)
        if self.ignore_case:
            key = _casefold_key(key)
        if self.operator == "starts_with":
            return bool(key.startswith(self.keys))
        return any(map(key.__contains__, self.keys))


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    """One row of a decision table: `label` applies when all `conditions` match."""

    id: str
    label: str
    conditions: dict[str, Condition]  # by field; none makes it the default
    priority: int = 0
    origin: int = 0  # its position in the file; see DecisionTable.locate_rule
    description: str = ""


class Diagnostic(NamedTuple):
    """An error or warning about a table, with its `location` in the table's file."""

    severity: str  # "error" or "warning"
    code: str
    location: str
    message: str
    rules: tuple[str, ...] = ()
    example: dict[str, Any] | None = None

    def as_json(self) -> dict[str, Any]:
        """Return the fields as JSON data, in which `location` has the key "place"."""
        return {"place" if key == "location" else key: value for key, value in self._asdict().items()}


def combine_conditions(operator: str, conditions: Sequence[Condition]) -> Condition:
    """Build a group in canonical form, so that a table has one SHA-256 whatever its format."""
    inner = "all_of" if operator == "all_of" else "any_of"
    conditions = [
        part
        for condition in conditions
        for part in (condition.operands if condition.operator == inner else [condition])
    ]
    if operator != "all_of":
        members = [
            value
            for condition in conditions
            if condition.operator in ("eq", "in")
            for value in condition.operands
        ]
        conditions = [condition for condition in conditions if condition.operator not in ("eq", "in")]
        if not conditions:
            return make_membership_condition(members, negated=operator == "none_of")
        conditions = [make_membership_condition(members), *conditions] if members else conditions
    return (
        conditions[0] if len(conditions) == 1 and operator != "none_of" else Condition(operator, conditions)
    )


def make_membership_condition(values: Sequence[Any], *, negated: bool = False) -> Condition:
    return Condition((("in", "eq"), ("not_in", "ne"))[negated][len(values) == 1], values)


def find_common_kind(first: str, second: str) -> str:
    if first == second or second == kinds.ANYTHING:
        return first
    if first == kinds.ANYTHING:
        return second
    if {first, second} == {kinds.SEARCHED, kinds.TEXT}:
        return kinds.TEXT
    raise MixedKindsError(f"one field cannot be compared both as {first} and as {second}")


def _compile_pattern(source: str, ignore_case: bool) -> Any:
    import regex  # a search by `re` cannot be stopped, and blocks every thread of the process

    try:
        return regex.compile(source, regex.IGNORECASE if ignore_case else 0)
    except (regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{source!r} is not a regular expression: {error}") from None


def _matches(pattern: Any, text: str) -> bool:
    try:
        return bool(pattern.search(text, timeout=MATCH_SECONDS))
    except TimeoutError:
        raise UnroutableContextError(
            f"the regular expression {pattern.pattern!r:.80} takes over {MATCH_SECONDS:g} s on this input. "
            "Rewrite it without repeats inside repeats."
        ) from None


@lru_cache(maxsize=4)  # every rule of a keyword table asks for the same text
def _casefold_key(key: Any) -> Any:
    if isinstance(key, str):
        return key.casefold()
    return frozenset(item.casefold() for item in key if isinstance(item, str))
