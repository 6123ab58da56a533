"""An order that is large enough to be a fragment, and a workflow that passes a value through steps."""

from decimal import Decimal
from typing import Any

from pydantic import (
    BaseModel,
    Field,
)

from handrail import (
    Chain,
    Workflow,
    step,
)
from handrail.runtime.fragment_cache import clear_fragments
from tests.serialization.generated_values import Mode, snapshot

PADDING = "x" * 2500  # so that eight rows make a fragment


class Line(BaseModel):
    quantity: int = Field(ge=0)
    mode: Mode | str = "fast"
    padding: str = PADDING


class PricedLine(Line):
    price: Decimal = Decimal(0)


class Row(BaseModel):
    quantity: int = Field(ge=0)
    extra: Any = 1
    note: str | None = None
    tags: list[str] = []
    padding: str = PADDING


class PricedRow(Row):
    price: Decimal = Decimal(0)


class Order(BaseModel):
    count: int = 0
    rows: list[Row]


def make_order():
    return Order(rows=[Row(quantity=index + 1, tags=["a"]) for index in range(8)])


def pass_through(engine, annotation, value, change):
    """Return the run, and what the step after `change` received both directly and after a resume."""
    received = []

    def apply_change(value):
        change(value)
        return value

    def consume(value):
        received.append(snapshot(value))
        if len(received) == 1:
            raise ConnectionError("the first attempt fails")

    flow = Chain(
        step(lambda _: value, name="produce", input=Any, output=annotation),
        step(lambda kept: kept, name="keep", input=annotation, output=annotation),
        step(apply_change, input=annotation, output=annotation),
        step(consume, input=annotation, output=None),
    )
    run = engine.run(Workflow("values", flow))
    clear_fragments()
    return (engine.resume(run.id) if received else run), received


def set_last(name, value):
    return lambda order: setattr(order.rows[-1], name, value)
