"""A fix changes nothing but the violated fields, also in ways that equality does not show."""

from decimal import Decimal

import pytest
from pydantic import BaseModel, Field

from handrail import FixRequest, Loop, Violation, Workflow


class Line(BaseModel):
    price: Decimal
    note: str | None = None


class Update(BaseModel):
    discount: int = Field(10, exclude_if=lambda discount: discount == 0)
    email: str | None = None
    lines: list[Line] = []


def run_loop(engine, draft, field_path, fix_draft):
    def check(update: Update) -> list[Violation]:
        return [Violation(error_code="WRONG", field_path=field_path)] if update == draft else []

    def apply_fix(request: FixRequest[Update]) -> Update:
        return fix_draft(request.current)

    run = engine.run(Workflow("updates", Loop(check, apply_fix)), draft)
    assert run.status == "completed", run.error
    return run.output.model_dump(exclude_unset=True) | {"discount": run.output.discount}


def test_loop_keeps_unnamed_fields_unset(engine):
    draft = Update(discount=45, lines=[Line(price=1)])
    output = run_loop(engine, draft, "$.discount", lambda old: Update(**old.model_dump() | {"discount": 20}))
    assert output == {"discount": 20, "lines": [{"price": 1}]}


@pytest.mark.parametrize("removes_item", [False, True])
def test_loop_keeps_the_exact_value_of_unnamed_items(local_engine, removes_item):
    def fix_lines(old):
        last = [] if removes_item else [Line(price=3)]
        return Update(lines=[Line(price=Decimal("1.5"), note=None), *last])

    draft = Update(lines=[Line(price=Decimal("1.50")), Line(price=9)])
    lines = run_loop(local_engine, draft, "$.lines[1]", fix_lines)["lines"]
    assert repr(lines) == repr([{"price": Decimal("1.50")}, {"price": Decimal(3)}][: 2 - removes_item])


def test_loop_lets_a_fix_unset_the_named_field(local_engine):
    output = run_loop(local_engine, Update(email="none"), "$.email", lambda _: Update(discount=5))
    assert output == {"discount": 10}


@pytest.mark.parametrize("email", [None, "other@example.com"])
def test_loop_accepts_a_named_field_that_the_serializer_omits(local_engine, email):
    output = run_loop(
        local_engine, Update(discount=45), "$.discount", lambda _: Update(discount=0, email=email)
    )
    assert output == {"discount": 0}
