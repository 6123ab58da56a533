"""The rules that a supply contract must meet before it is signed."""

from collections.abc import Iterator
from datetime import date
from decimal import Decimal

from pydantic import BaseModel, Field

from handrail import FixAgent, Violation, step

MAX_PENALTY_RATE = Decimal("0.3")


class Clause(BaseModel):
    title: str
    text: str
    penalty_rate: Decimal | None = Field(default=None, ge=0)
    due: date | None = None


class Contract(BaseModel):
    buyer: str
    supplier: str
    signed: date
    starts: date
    ends: date
    clauses: list[Clause]


@step
def check_contract(contract: Contract) -> list[Violation]:
    return [*_find_term_violations(contract), *_find_clause_violations(contract)]


def _find_term_violations(contract: Contract) -> Iterator[Violation]:
    if contract.starts < contract.signed:
        yield Violation(
            error_code="STARTS_BEFORE_SIGNING",
            field_path="$.starts",
            expected=f"{contract.signed} or later",
            actual=contract.starts,
            reference="policy 2",
        )
    if contract.ends <= contract.starts:
        yield Violation(
            error_code="NO_TERM",
            field_path="$.ends",
            expected=f"after {contract.starts}",
            actual=contract.ends,
            reference="policy 3",
            fixable=False,  # only the parties know how long they meant it to run
        )


def _find_clause_violations(contract: Contract) -> Iterator[Violation]:
    for index, clause in enumerate(contract.clauses):
        if clause.penalty_rate is not None and clause.penalty_rate > MAX_PENALTY_RATE:
            yield Violation(
                error_code="PENALTY_TOO_HIGH",
                field_path=f"$.clauses[{index}].penalty_rate",
                expected=f"{MAX_PENALTY_RATE} or less",
                actual=clause.penalty_rate,
                reference="policy 1",
            )
        if clause.due and clause.due > contract.ends:
            yield Violation(
                error_code="DUE_AFTER_END",
                field_path=f"$.clauses[{index}].due",
                expected=f"{contract.ends} or earlier",
                actual=clause.due,
                reference="policy 4",
            )


fix_contract = FixAgent(
    "Move each value to the nearest one that the policy allows.",
    source=f"""
Policy 1. A penalty is at most {MAX_PENALTY_RATE} of the contract's value.
Policy 2. A contract does not start before it is signed.
Policy 3. A contract ends after it starts.
Policy 4. Nothing falls due after the contract ends.
""",
    name="fix_contract",
    temperature=0,
    max_tokens=500,
)
