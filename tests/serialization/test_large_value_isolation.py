"""Steps that read the same large field share no objects, and each sees only its own conversions."""

import threading
import weakref
from typing import Annotated, Any

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    StringConstraints,
)

from handrail import (
    Chain,
    Context,
    FixRequest,
    Gathered,
    Loop,
    Swarm,
    Violation,
    WaitFor,
    Workflow,
    step,
)
from handrail.runtime.fragment_cache import clear_fragments
from tests.serialization.generated_values import snapshot
from tests.serialization.large_orders import PADDING, Order, Row, make_order


@pytest.mark.parametrize(
    "get_part",
    [
        lambda order: order,
        lambda order: order.rows,
        lambda order: order.rows[3],
        lambda order: order.rows[3].tags,
        lambda order: order.rows[3].model_fields_set,
        lambda order: vars(order.rows[3]),
    ],
)
def test_part_that_a_step_keeps_is_not_shared_with_the_next_step(local_engine, get_part):
    kept = []

    def return_order(order: Order) -> Order:
        kept.append(get_part(order))
        return order

    def update_note(order: Order) -> None:
        order.rows[3].tags.clear()
        order.rows[3].note = "changed"

    run = local_engine.run(
        Workflow("kept", Chain(return_order, update_note)), make_order().model_dump(exclude_unset=True)
    )

    assert run.error is None
    assert snapshot(kept) == snapshot([get_part(make_order())])


@pytest.mark.parametrize("hold", [weakref.ref, lambda row: [row].pop])
def test_step_cannot_change_the_input_of_a_later_step_through_a_reference(local_engine, hold):
    getters = []

    def return_order(order: Order) -> Order:
        getters.append(hold(order.rows[0]))
        return order

    def read(order: Order, ctx: Context) -> list[int]:
        if row := getters.pop()():
            row.quantity = -1
        del row
        return [order.rows[0].quantity, ctx.input.rows[0].quantity]

    assert local_engine.run(
        Workflow("kept", Chain(return_order, read)), make_order().model_dump()
    ).output == [1, 1]


def test_step_that_mutates_its_input_changes_no_record_and_no_retry(engine):
    seen = []

    def mutate_first_row(order: Order) -> int:
        seen.append(order.rows[0].quantity)
        order.rows[0].quantity = 99
        if len(seen) == 1:
            raise ConnectionError("the first attempt fails")
        return 0

    def read_input(_: int, ctx: Context) -> Order:
        return ctx.input

    flow = Chain(step(mutate_first_row, retries=1, backoff=0), read_input)
    run = engine.run(Workflow("spoil", flow), make_order())

    assert (seen, snapshot(run.output)) == ([1, 1], snapshot(make_order()))


def test_repeated_row_arrives_as_separate_objects(local_engine):
    def repeat(order: Order) -> Order:
        return Order(rows=[order.rows[0]] * 8)

    def change_first(order: Order) -> list[int]:
        order.rows[0].quantity = 5
        return [row.quantity for row in order.rows]

    assert (
        local_engine.run(Workflow("repeat", Chain(repeat, change_first)), make_order()).output
        == [5] + [1] * 7
    )


def test_narrower_reader_does_not_pass_on_the_fields_that_it_dropped(local_engine):
    class Brief(BaseModel):
        padding: str

    class Summary(BaseModel):
        rows: list[Brief]

    def widen(order: Order) -> Order:
        return order

    def narrow(summary: Summary) -> Summary:
        return summary

    run = local_engine.run(Workflow("narrow", Chain(widen, narrow)), make_order())

    assert run.as_json()["output"] == {"rows": [{"padding": PADDING}] * 8}


@pytest.mark.parametrize(
    ("written", "read", "convert"),
    [
        (str, Annotated[str, StringConstraints(strip_whitespace=True)], str.strip),
        (Annotated[str, AfterValidator(str.lower)], Annotated[str, AfterValidator(str.upper)], str.upper),
    ],
    ids=["constraint", "validator"],
)
def test_reader_with_the_same_fingerprint_passes_on_what_it_converted(local_engine, written, read, convert):
    texts = [f" {PADDING} "] * 8
    flow = Chain(
        step(lambda _: texts, name="produce", input=Any, output=list[written]),
        step(lambda converted: converted, name="convert", input=list[read], output=list[read]),
        step(lambda received: received[0], name="consume", input=list[str], output=str),
    )

    assert local_engine.run(Workflow("convert", flow)).output == convert(texts[0])


def test_retry_applies_a_converting_validator_once(local_engine):
    received = []

    def consume(numbers):
        received.append(numbers[0])
        raise ConnectionError("each attempt fails")

    checked = Annotated[list[int], AfterValidator(lambda numbers: numbers)]
    scaled = Annotated[list[int], AfterValidator(lambda numbers: [100 * each for each in numbers])]
    flow = Chain(
        step(lambda _: [1234] * 5000, name="produce", input=Any, output=checked),
        step(consume, input=scaled, output=None, retries=1, backoff=0),
    )
    local_engine.run(Workflow("scale", flow))

    assert received == [123_400] * 2


class SortedOrder(Order):
    def model_post_init(self, context):
        self.rows.sort(key=lambda row: row.quantity)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_rows_that_an_enclosing_model_converted_are_stored_as_returned(local_engine, is_resumed):
    def append_row(order: SortedOrder) -> SortedOrder:
        order.rows.append(Row(quantity=0))
        return order

    def get_rows(order: SortedOrder) -> list[Row]:
        return order.rows

    def list_quantities(rows: list[dict]) -> list[int]:
        return [row["quantity"] for row in rows]

    flow = Chain(append_row, *([WaitFor("go")] if is_resumed else []), get_rows, list_quantities)
    run = local_engine.run(Workflow("sorted", flow), make_order().model_dump())
    clear_fragments()

    assert (local_engine.send(run.id, "go") if is_resumed else run).output == list(range(9))


def test_resumed_run_validates_a_large_field_only_at_its_first_read(local_engine):
    validated = []

    class Watched(Row):
        quantity: Annotated[int, AfterValidator(lambda quantity: validated.append(quantity) or quantity)]

    class Job(BaseModel):
        rows: list[Watched]

    keeps = [step(lambda job: Job(rows=job.rows), name=name, input=Job, output=Job) for name in "abc"]
    run = local_engine.run(
        Workflow("jobs", Chain(WaitFor("go"), *keeps), input=Job), make_order().model_dump()
    )
    clear_fragments()
    validated.clear()

    assert len(local_engine.send(run.id, "go").output.rows) == 8
    assert validated == [1, 2, 3, 4, 5, 6, 7, 8]


def test_swarm_workers_get_their_own_input_without_parsing_it(local_engine):
    validated, barrier = [], threading.Barrier(5, timeout=60)

    class Watched(Row):
        quantity: Annotated[int, AfterValidator(lambda quantity: validated.append(quantity) or quantity)]

    class Job(BaseModel):
        rows: list[Watched]

    def split(job: Job) -> list[int]:
        validated.clear()
        return list(range(20))

    def compute_difference(index: int, ctx: Context) -> int:
        before, ctx.input.rows[0].quantity = ctx.input.rows[0].quantity, index
        barrier.wait()
        return before + ctx.input.rows[0].quantity - index

    def merge(gathered: Gathered[int]) -> list[int]:
        return gathered.results

    run = local_engine.run(
        Workflow("swarm", Swarm(split, compute_difference, merge, concurrency=5)), make_order().model_dump()
    )

    assert (run.output, validated) == ([1] * 20, [])


@pytest.mark.parametrize(
    ("field_path", "expected"), [("$.count", (1, 8)), ("$.rows[7].quantity", (0, 0)), ("$.rows", (0, 0))]
)
def test_loop_confines_a_fix_of_a_large_draft(engine, field_path, expected):
    def check(order: Order) -> list[Violation]:
        is_fixed = order.count or not order.rows[7].quantity
        return [] if is_fixed else [Violation(error_code="BAD", field_path=field_path)]

    def return_draft(request: FixRequest[Order]) -> Order:
        request.current.count, request.current.rows[7].quantity = 1, 0
        assert request.original.rows[7].quantity == 8
        return request.current

    order = engine.run(Workflow("loop", Loop(check, return_draft)), make_order()).output

    assert (order.count, order.rows[7].quantity) == expected


@pytest.mark.parametrize(
    "read_original",
    [
        lambda request: request.original,
        lambda request: dict(request)["original"],
        lambda request: vars(request)["original"],
        lambda request: request.model_copy(deep=True).original,
        lambda request: Order(**request.model_dump(exclude_unset=True)["original"]),
    ],
    ids=["attribute", "iteration", "vars", "copy", "dump"],
)
def test_fixer_gets_the_original_draft_however_it_reads_the_request(local_engine, read_original):
    originals = []

    def check(order: Order) -> list[Violation]:
        return [Violation(error_code="LOW", field_path="$.count", actual=order.count)] * (order.count < 2)

    def return_draft(request: FixRequest[Order]) -> Order:
        request.current.count += 1
        originals.append(snapshot(read_original(request)))
        request.original.rows.clear()
        assert not request.original.rows
        return request.current

    order = local_engine.run(Workflow("loop", Loop(check, return_draft)), make_order()).output

    assert (order.count, len(order.rows), originals) == (2, 8, [snapshot(make_order())] * 2)
