from dataclasses import dataclass
from typing import Any, Literal

import pytest
from pydantic import BaseModel
from typing_extensions import TypedDict

from handrail import (
    Chain,
    Fail,
    Finish,
    FixRequest,
    Gathered,
    Loop,
    Pass,
    Router,
    Sensitive,
    Swarm,
    Violation,
    WaitFor,
    Workflow,
    step,
)
from handrail.errors import DefinitionError, Failure, NeedsHumanError, StepTimeoutError


class Order(BaseModel):
    account: str
    items: int
    total: float | None = None


class Quoted(Order):
    quote: float


class DeclinedError(Exception):
    pass


class StolenCardError(DeclinedError):
    pass


@step
def price(order: Order) -> float:
    return order.items * 2.5


def build_failing_step(error):
    @step
    def charge(order: Order) -> str:
        raise error

    return charge


def format_error(order: Order, error: Failure) -> str:
    return f"{order.account}: {error.type} in {error.step}: {error.message}"


ORDER = {"account": "A-1", "items": 4}


def collect_problems(flow, **options):
    with pytest.raises(DefinitionError) as refusal:
        Workflow("wrong", flow, **options)
    return str(refusal.value)


def test_into_fills_a_declared_field_or_adds_one(engine):
    def send_bill(order: Quoted) -> str:
        return f"{order.account} {order.total} {order.quote}"

    workflow = Workflow("into", Chain(price.into("total"), price.into("quote"), send_bill))
    assert engine.run(workflow, ORDER).output == "A-1 10.0 10.0"


def test_into_keeps_the_class_and_the_fields_that_its_flow_does_not_read(local_engine):
    @dataclass
    class Basket:
        account: str
        items: int
        note: str = "none"

    assert local_engine.run(Workflow("a", price.into("total")), ORDER).output == Order(**ORDER, total=10)
    grown = local_engine.run(Workflow("b", price.into("quote"), input=Basket), ORDER).output
    assert vars(grown) == {**ORDER, "note": "none", "quote": 10}
    plain = Workflow("c", price.into("quote"), input=dict[str, Any])
    assert local_engine.run(plain, {**ORDER, "x": 1}).output == {**ORDER, "x": 1, "quote": 10}


def test_into_is_checked_at_definition():
    def send_bill(order: Quoted) -> str: ...
    def compute_double(n: int) -> int: ...

    assert 'into("account") needs str, but "price" returns float' in collect_problems(price.into("account"))
    assert 'needs field "quote"' in collect_problems(price.into("qoute").then(send_bill))
    assert "needs an input with fields, not int" in collect_problems(step(compute_double).into("twice"))


def test_pass_continues_and_finish_ends_the_run(engine):
    def classify_size(order: Order) -> Literal["empty", "some"]:
        return "some" if order.items else "empty"

    workflow = Workflow(
        "exits", Chain(Router(classify_size, routes={"empty": Finish(), "some": Pass}), price)
    )
    assert engine.run(workflow, ORDER).output == 10
    assert engine.run(workflow, {**ORDER, "items": 0}).output == Order(account="A-1", items=0)
    assert "can never run" in collect_problems(Chain(price, Finish, price))


def test_error_handler_receives_the_input_and_error(engine):
    def to_uppercase(text: str) -> str:
        return text.upper()

    flow = Chain(price.into("total"), build_failing_step(StolenCardError("no"))).on_error(
        DeclinedError, format_error
    )
    run = engine.run(Workflow("caught", flow.then(to_uppercase)), ORDER)
    assert run.output == "A-1: STOLENCARDERROR IN CHARGE: NO"


def test_error_handlers_match_like_except_clauses(local_engine):
    def run(error):
        flow = (
            build_failing_step(error).on_error(StolenCardError, Fail).on_error([DeclinedError, OSError], Pass)
        )
        return local_engine.run(Workflow("ordered", flow), ORDER)

    assert run(OSError()).output == Order(**ORDER)
    assert (run(StolenCardError("x")).error.type, run(StolenCardError()).error.step) == (
        "StolenCardError", "charge",
    )  # fmt: skip
    assert run(KeyError()).error.type == "KeyError"


def test_catch_all_handles_timeouts_but_not_escalations(local_engine):
    def run(error):
        return local_engine.run(
            Workflow("all", build_failing_step(error).on_error(Exception, format_error)), ORDER
        )

    assert "StepTimeoutError" in run(StepTimeoutError("slow")).output
    assert run(NeedsHumanError("look")).status == "needs_human"


def test_failure_in_a_branch_is_caught_around_its_swarm(engine):
    def split(order: Order) -> list[Order]:
        return [order]

    def merge(gathered: Gathered[str]) -> str:
        return "merged"

    flow = Swarm(split, build_failing_step(DeclinedError("no")), merge, minimum=1).on_error(
        Exception, format_error
    )
    assert engine.run(Workflow("around", flow), ORDER).output.startswith("A-1: ")


def test_caught_loop_leaves_no_state_behind(local_engine):
    def check(order: Order) -> list[Violation]:
        if order.items == 5:
            raise DeclinedError
        return [Violation(error_code="few", field_path="$.items")]

    def update_items(request: FixRequest[Order]) -> Order:
        return request.current.model_copy(update={"items": 5})

    local_engine.run(
        Workflow("tidy", Loop(check, update_items).on_error(DeclinedError, Pass)), ORDER, run_id="r"
    )
    cursor = local_engine.store.get_head("r", "").cursor
    assert cursor.state == "completed"
    assert not cursor.loops
    assert not [slot for slot in cursor.slots if slot.startswith("check_loop:")]


def test_error_handlers_are_checked_at_definition():
    def count(n: int) -> str: ...

    assert "not in the handler of an on_error" in collect_problems(format_error)
    assert "Fail belongs in the handler" in collect_problems(price.then(Fail))
    assert "needs a subclass of Exception" in collect_problems(price.on_error("DeclinedError", Pass))
    assert 'step "count" needs int' in collect_problems(price.on_error(DeclinedError, count))


@dataclass(frozen=True)
class Patient:
    smoker: Sensitive[bool]
    ward: str = "A"


class Chart(TypedDict, total=False):
    smoker: Sensitive[bool]
    ward: str


@pytest.mark.parametrize(("kind", "rest"), [(Patient, {"ward": "A"}), (Chart, {})])
def test_into_keeps_the_marks_and_optional_fields_of_any_record(local_engine, kind, rest):
    bed = step(lambda _: 7, name="bed", input=kind, output=int)
    run = local_engine.run(Workflow("beds", bed.into("bed")), {"smoker": True})
    assert run.as_json()["output"] == {"smoker": "********", "bed": 7, **rest}


def test_input_of_unknown_type_cannot_contain_sensitive_fields():
    def register_patient(patient: Patient) -> None: ...

    flow = Chain(WaitFor("bed", payload=int).into("bed"), register_patient)
    with pytest.raises(DefinitionError, match="would be recorded unmasked as Any"):
        Workflow("beds", flow)
    assert Workflow("beds", flow, input=Patient).plan.input.private
