from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import wraps
from typing import Any
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from handrail import Chain, Context, Workflow, step
from handrail.errors import ConflictError, InvalidInputError


class Order(BaseModel):
    sku: str
    quantity: int = Field(gt=0)


@dataclass
class Quote:
    sku: str
    cents: int


@step
def price(order: Order) -> Quote:
    return Quote(order.sku, order.quantity * 250)


async def split(quote: Quote) -> list[int]:
    return [quote.cents // 2] * 2


def test_steps_pass_typed_values_through_sync_async_and_plain_functions(engine):
    @step(input=list[int], output=Order)
    def reorder(halves):
        return {"sku": "B-2", "quantity": sum(halves)}

    run = engine.run(Workflow("typed", price.then(split).then(reorder)), {"sku": "A-1", "quantity": "2"})

    assert (run.status, run.error) == ("completed", None)
    assert run.output == Order(sku="B-2", quantity=500)
    steps = [record.node for record in engine.journal(run.id) if record.kind == "step"]
    assert steps == ["price", "split", "reorder"]


def test_step_is_callable_as_a_function():
    assert price(Order(sku="A-1", quantity=1)) == Quote("A-1", 250)


def test_invalid_input_starts_no_run(engine):
    with pytest.raises(InvalidInputError) as raised:
        engine.run(Workflow("priced", price), {"quantity": 0})

    assert [error["loc"] for error in raised.value.details["errors"]] == [["sku"], ["quantity"]]
    assert engine.runs() == []


def test_invalid_output_reports_step_position_and_errors(engine):
    reached = []

    def expand(quote: Quote) -> list[Order]:
        return [{"quantity": -1}] * 4

    def record_orders(orders: list[Order]) -> None:
        reached.append(orders)

    run = engine.run(Workflow("bad", Chain(price, expand, record_orders)), {"sku": "A-1", "quantity": 1})

    assert (run.status, run.output, reached) == ("failed", None, [])
    assert (run.error.type, run.error.step, run.error.position) == ("ContractError", "expand", 2)
    assert len(run.error.details["errors"]) == 8
    assert run.error.details["errors"][-1]["loc"] == [3, "quantity"]


def test_input_is_validated_at_each_step(local_engine):
    def return_untyped() -> Any:
        return {"sku": "A-1"}

    run = local_engine.run(Workflow("loose", Chain(return_untyped, price)))

    assert (run.error.type, run.error.step) == ("ContractError", "price")


def test_step_output_mutated_after_validation_is_rejected(local_engine):
    def invalidate_order(order: Order) -> Order:
        order.quantity = -5
        return order

    run = local_engine.run(Workflow("spoilt", Chain(invalidate_order, price)), {"sku": "A-1", "quantity": 1})

    assert (run.error.type, run.error.step) == ("ContractError", "invalidate_order")


def test_later_step_reads_the_input_and_earlier_outputs_as_recorded(engine):
    def mutate_inputs(quote: Quote, ctx: Context) -> int:
        quote.cents = ctx.input.quantity = ctx.output_of(price).cents = 0
        assert (ctx.input.quantity, ctx.output_of(price).cents) == (0, 0)  # one copy for each attempt
        return 0

    def look_back(_: int, ctx: Context) -> tuple[Order, Quote, str]:
        assert timedelta(0) < ctx.deadline - datetime.now(UTC) <= timedelta(seconds=60)
        return ctx.input, ctx.output_of(price), ctx.run_id

    workflow = Workflow("looking", Chain(price, mutate_inputs, look_back))
    run = engine.run(workflow, {"sku": "A-1", "quantity": 2}, run_id="order-17")

    assert run.output == (Order(sku="A-1", quantity=2), Quote("A-1", 500), "order-17")


def test_idempotency_keys_differ_between_steps_and_runs(local_engine):
    def collect(keys: list[str], ctx: Context) -> list[str]:
        return [*keys, ctx.idempotency_key]

    workflow = Workflow("keys", Chain(collect, collect))

    assert len({key for _ in range(2) for key in local_engine.run(workflow, []).output}) == 4


def test_run_id_is_idempotent_unless_the_input_differs(engine):
    class Ticket(BaseModel):
        text: str
        id: UUID = Field(default_factory=uuid4)

    calls = []

    def create_ticket(ticket: Ticket) -> UUID:
        calls.append(ticket.id)
        return ticket.id

    workflow = Workflow("tickets", create_ticket)
    outputs = [engine.run(workflow, {"text": "hello"}, run_id="t-1").output for _ in range(2)]

    assert outputs == calls * 2
    with pytest.raises(ConflictError, match="another input"):
        engine.run(workflow, {"text": "goodbye"}, run_id="t-1")


def test_failed_run_resumes_from_its_failed_step(engine):
    calls, service = [], {"up": False}

    def first(number: int) -> int:
        calls.append("first")
        return number + 1

    def second(number: int, ctx: Context) -> int:
        calls.append(ctx.idempotency_key)
        if not service["up"]:
            raise ConnectionError("the service is down")
        return number * 10

    run = engine.run(Workflow("flaky", Chain(first, second)), 1)
    assert str(run.error) == 'ConnectionError in step "second" (position 2): the service is down'
    assert "raise ConnectionError" in run.error.traceback

    service["up"] = True
    assert engine.resume(run.id).output == 20
    assert engine.resume(run.id).output == 20
    assert calls == ["first", calls[1], calls[1]]


@pytest.mark.parametrize(("control", "status"), [("pause", "paused"), ("cancel", "cancelled")])
def test_pause_and_cancel_stop_a_run_at_the_next_step(engine, control, status):
    calls = []

    def first(number: int, ctx: Context) -> int:
        calls.append("first")
        getattr(engine, control)(ctx.run_id)
        return number + 1

    def second(number: int) -> int:
        calls.append("second")
        return number * 10

    run = engine.run(Workflow("stopped", Chain(first, second)), 1)
    assert (run.status, calls) == (status, ["first"])

    if control == "pause":
        assert (engine.resume(run.id).output, calls) == (20, ["first", "second"])
    else:
        with pytest.raises(ConflictError, match="cancelled"):
            engine.resume(run.id)


def test_upgrade_moves_a_failed_run_to_the_new_definition(engine):
    def refuse(quote: Quote) -> Quote:
        raise NotImplementedError

    run = engine.run(Workflow("growing", Chain(price, refuse)), {"sku": "A-1", "quantity": 2})
    fixed_step = step(lambda quote: quote, name="refuse", input=Quote, output=Quote)
    engine.run(Workflow("growing", Chain(price, fixed_step, split)), {"sku": "B-2", "quantity": 1})

    assert engine.resume(run.id, upgrade=True).output == [250, 250]
    assert [record.node for record in engine.journal(run.id)].count("price") == 1


def test_output_of_a_method_can_be_read(local_engine):
    class Till:
        def double(self, cents: int) -> int:
            return cents * 2

        def recall(self, _: int, ctx: Context) -> int:
            return ctx.output_of(self.double)

    till = Till()
    assert local_engine.run(Workflow("till", Chain(till.double, till.recall)), 2).output == 4


def test_wrapper_may_give_the_input_another_name(local_engine):
    @wraps(price.function)
    def wrap_price(value):
        return price(value)

    assert local_engine.run(Workflow("logs", wrap_price), {"sku": "A-1", "quantity": 2}).output == Quote(
        "A-1", 500
    )


def test_change_to_a_computed_field_is_not_silently_lost(local_engine):
    @dataclass
    class Bill:
        net: int
        gross: int = field(init=False)

        def __post_init__(self) -> None:
            self.gross = self.net * 2

    def add_tip(bill: Bill) -> Bill:
        bill.gross += bill.net - 1
        return bill

    workflow = Workflow("tips", add_tip)
    assert local_engine.run(workflow, {"net": 1}).output.gross == 2
    assert "would come back changed at gross" in local_engine.run(workflow, {"net": 2}).error.message


def test_engine_suggests_fixes_for_invalid_arguments(engine):
    def return_input(n: int) -> int:
        return n

    run = engine.run(Workflow("same", return_input), 1)
    for operation in (engine.get, engine.resume, engine.cancel, engine.task, engine.approve):
        with pytest.raises(InvalidInputError, match=r"got Run; pass its \.id"):
            operation(run)
    for operation in (engine.resume, engine.cancel, engine.approve):
        with pytest.raises(InvalidInputError, match="actor takes an Actor"):
            operation(run.id, actor="manager-1")
    with pytest.raises(InvalidInputError, match="key must be a string"):
        engine.send(run.id, "paid", key=17)
