"""Annotations as current Python writes them: `type` statements, type parameters and names defined later."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest
from pydantic import BaseModel

from handrail import Chain, Context, Sensitive, Workflow
from handrail.errors import DefinitionError

if TYPE_CHECKING:
    from decimal import Decimal

type Decision = Accepted | Declined
type Maybe[T] = T | None
type Swapped[Value, Key] = dict[Key, Value]
type Tree = int | list[Tree]
type Ctx = Context
type Card = Sensitive[str]


def decide(amount: int) -> Decision:
    return Declined(amount=amount)


class Accepted(BaseModel):
    amount: int


class Declined(BaseModel):
    amount: int


@dataclass
class Page[T]:
    rows: list[T]
    card: Card


def test_aliases_and_type_parameters_are_contracts(engine):
    def label(decision: Maybe[Decision], ctx: Ctx) -> Swapped[Tree, str]:
        return {type(decision).__name__: [ctx.input, [2]]}

    def build_page(trees: dict[str, Tree]) -> Page[Tree]:
        return Page(rows=trees["Declined"], card="4111-1111")

    run = engine.run(Workflow("aliased", Chain(decide, label, build_page)), 7)

    assert run.output == Page(rows=[7, [2]], card="4111-1111")
    assert b'"card":{"$private"' in list(engine.journal(run.id))[-1].payload


def test_type_mismatch_behind_an_alias_is_a_definition_error():
    def count_characters(text: str) -> Maybe[int]: ...
    def to_uppercase(text: Maybe[str]) -> str: ...

    with pytest.raises(DefinitionError, match='"to_uppercase" needs'):
        Workflow("aliased", Chain(count_characters, to_uppercase))


def test_type_checking_only_name_is_reported():
    def compute_price(count: int) -> Decimal: ...

    with pytest.raises(DefinitionError, match=r"'Decimal' is not defined. Import it at run time"):
        Workflow("unseen", compute_price)
