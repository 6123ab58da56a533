"""Support for `from __future__ import annotations`."""

from __future__ import annotations

from pydantic import BaseModel

from handrail import Context, Workflow, step


def test_step_resolves_string_annotations_in_its_local_scope(local_engine):
    class Order(BaseModel):
        count: int

    @step
    def add_input_count(order: Order, ctx: Context) -> Order:
        return Order(count=order.count + ctx.input.count)

    assert local_engine.run(Workflow("doubling", add_input_count), {"count": "2"}).output == Order(count=4)
