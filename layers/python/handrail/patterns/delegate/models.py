"""The goals that a manager assigns to coordinators, and their acceptance criteria."""

from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal, InvalidOperation
from operator import eq, ge, le
from typing import Any, Literal, Self

from pydantic import BaseModel, field_validator, model_validator

from handrail.patterns.loop.models import Violation
from handrail.rules import kinds

Protocol = Literal["retry", "alternative", "human"]


class Criterion(BaseModel, extra="forbid"):
    """A test of a coordinator's result. `field` is a path into it, such as "price" or "legs[*].hours"."""

    field: str
    at_least: Decimal | float | date | datetime | None = None
    at_most: Decimal | float | date | datetime | None = None
    equals: bool | Decimal | float | date | datetime | str | None = None

    @field_validator("at_least", "at_most", "equals", mode="before")
    @classmethod
    def _parse_datetime(cls, bound: Any) -> Any:
        """Parse an ISO datetime here, since pydantic would coerce a time at midnight to a date."""
        return kinds.parse_iso_datetime(bound) or bound if isinstance(bound, str) else bound

    @model_validator(mode="after")
    def _require_bound(self) -> Self:
        if self.at_least is self.at_most is self.equals is None:
            raise ValueError("a criterion needs at_least, at_most or equals")
        return self

    def is_satisfied_by(self, value: Any) -> bool:
        """Test a value against this criterion.

        Args:
            value: The value at `field` in a coordinator's result.

        Returns:
            Whether `value` meets every bound that is set. A value of another type meets none.
        """
        tests = ((eq, self.equals), (ge, self.at_least), (le, self.at_most))
        return all(_compare_to_bound(compare, value, bound) for compare, bound in tests if bound is not None)


class Goal[T](BaseModel):
    """One domain's part of a request. A protocol that is not listed is never used."""

    task: T
    constraints: list[str] = []
    criteria: list[Criterion] = []
    protocols: list[Protocol] = []


class Setback(BaseModel):
    """The business error that made the manager turn to an alternative."""

    type: str
    message: str
    details: dict[str, Any] = {}


class Assignment[T](Goal[T]):
    """All that a coordinator is told.

    To read the result of a coordinator that this one comes `after`, subclass it with a field of that name.
    """

    feedback: list[Violation] = []  # the violations of the previous result
    previous: Any = None
    setback: Setback | None = None


def _compare_to_bound(compare: Callable[[Any, Any], bool], value: Any, bound: Any) -> bool:
    if isinstance(bound, date):
        try:
            return compare(kinds.KEYS[kinds.get_kind(bound)](value), bound)
        except kinds.WrongKindError:
            return False
    number, expected = _to_decimal(value), _to_decimal(bound)
    if number is not None and isinstance(bound, str):  # as JSON writes a Decimal
        with suppress(InvalidOperation):
            expected = _to_decimal(Decimal(bound))
    if expected is None:
        return compare is eq and str(value) == str(bound)
    return number is not None and compare(number, expected)


def _to_decimal(value: Any) -> Decimal | None:
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return None
    number = Decimal(str(value))  # through its text, so that the float 0.1 equals the Decimal 0.1
    return None if number.is_nan() else number
