"""A run stops if a changed type would drop or alter its stored data."""

from contextlib import nullcontext
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any

import pytest
from pydantic import BeforeValidator, ConfigDict, Field, create_model

from handrail import Actor, Approval, Chain, Context, Gathered, Pass, Swarm, WaitFor, Workflow, step
from handrail.errors import ConflictError

MANAGER = Actor("manager-1", ("manager",))
REFUND = {"amount": 50000, "currency": "JPY"}


def define_refund(extra="ignore", **fields):
    return create_model("Refund", __config__=ConfigDict(extra=extra), amount=int, **fields)


def define_workflow(refund, source="input"):
    gate = Approval("sign_off", roles=["manager"], timeout=None)
    load = step(lambda _: REFUND, name="load", input=Any, output=refund)
    load_all = step(lambda _: [REFUND], name="load_all", input=Any, output=list[refund])
    pay = step(lambda value: repr(value), name="pay", input=Any, output=str)
    if source == "input":
        return Workflow("refunds", Chain(gate, step(pay, input=refund)), input=refund)
    if source == "output":
        return Workflow("refunds", Chain(load, gate, step(pay, input=refund)))
    if source == "list":
        return Workflow("refunds", Chain(load_all, gate, step(pay, input=list[refund])))

    def read_earlier_output(ctx: Context) -> str:
        return repr(ctx.output_of(load))

    def split(_: Any) -> list[int]:
        return [1]

    split_in_two = step(lambda _: [1, 2], name="split", input=Any, output=list[int])
    is_two = step(lambda number: number == 2, name="is_two", input=int, output=bool)
    gate_for_two = Approval("sign_off", roles=["manager"], when=is_two, timeout=None)
    flows = {
        "output_of": lambda: Chain(load, pay, gate, read_earlier_output),
        "early_event": lambda: Chain(
            gate, WaitFor("refund", payload=refund, timeout=None), step(pay, input=refund)
        ),
        "finished_branch": lambda: Swarm(
            split_in_two, Chain(gate_for_two, load), step(pay, input=Gathered[refund])
        ),
        "branch": lambda: Swarm(split, Chain(load, gate, Pass), step(pay, input=Gathered[refund])),
    }
    return Workflow("refunds", flows[source](), input=Any)


def suspend_and_redefine(engine, changed, source, extra="ignore"):
    run = engine.run(define_workflow(define_refund(extra, currency=(str, "USD")), source), REFUND)
    if source == "early_event":
        engine.send(run.id, "refund", REFUND)
    engine.run(define_workflow(changed, source), {"amount": 1})
    return run.id, engine.tasks(run_id=run.id)[0].id


@pytest.mark.parametrize(
    ("source", "extra"),
    [("input", "ignore"), ("input", "allow"), ("output", "ignore"), ("list", "ignore"), ("branch", "ignore")],
)
def test_approve_rejects_a_renamed_field_until_it_is_restored(local_engine, source, extra):
    renamed = define_refund(extra, currency_code=(str, "USD"))
    _, task_id = suspend_and_redefine(local_engine, renamed, source, extra)

    with pytest.raises(ConflictError, match='currency", which'):
        local_engine.approve(task_id, actor=MANAGER)

    local_engine.run(define_workflow(define_refund(extra, currency=(str, "USD")), source), REFUND)
    assert "JPY" in local_engine.approve(task_id, actor=MANAGER).output


@pytest.mark.parametrize("source", ["output_of", "early_event", "finished_branch"])
def test_run_fails_when_it_reads_a_renamed_field(local_engine, source):
    _, task_id = suspend_and_redefine(local_engine, define_refund(currency_code=(str, "USD")), source)

    error = local_engine.approve(task_id, actor=MANAGER).error

    assert (error.type, error.details["field"]) == ("ContractError", "currency")


def test_upgrade_rejects_a_renamed_field(engine):
    run_id, _ = suspend_and_redefine(engine, define_refund(currency_code=(str, "USD")), "output")

    with pytest.raises(ConflictError, match=r'cannot be upgraded.*"currency"'):
        engine.resume(run_id, upgrade=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"currency": (str, "USD"), "note": (str, "")},
        {"currency_code": (str, Field("USD", validation_alias="currency"))},
    ],
)
def test_approve_accepts_an_added_field_or_an_aliased_rename(local_engine, fields):
    _, task_id = suspend_and_redefine(local_engine, define_refund(**fields), "input")

    assert "JPY" in local_engine.approve(task_id, actor=MANAGER).output


def define_untyped_workflow(refund):
    load = step(lambda _: REFUND | {"ignored": 1}, name="load", input=Any, output=dict)
    pay = step(lambda value: repr(value), name="pay", input=refund, output=str)
    return Workflow("refunds", Chain(load, Approval("sign_off", roles=["manager"]), pay))


def test_upgrade_refuses_a_renamed_field_of_a_dict(engine):
    run = engine.run(define_untyped_workflow(define_refund(currency=(str, "USD"))), 0)
    engine.run(define_untyped_workflow(define_refund(currency_code=(str, "USD"))), 0)

    with pytest.raises(ConflictError, match='"currency", which step "pay" no longer reads'):
        engine.resume(run.id, upgrade=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"currency": (str, "USD"), "note": (str, "")},
        {"currency_code": (str, Field("USD", validation_alias="currency"))},
    ],
)
def test_approve_accepts_a_reader_of_a_dict_that_loses_no_field(local_engine, fields):
    run = local_engine.run(define_untyped_workflow(define_refund(currency=(str, "USD"))), 0)
    local_engine.run(define_untyped_workflow(define_refund(**fields)), 0)

    assert "JPY" in local_engine.approve(local_engine.tasks(run_id=run.id)[0].id, actor=MANAGER).output


def split_names(names):
    return names.split(",") if isinstance(names, str) else names


@pytest.mark.parametrize(
    ("value", "old_type", "new_type", "is_lossy"),
    [
        ("007", str, int, True),
        ("0.12345678901234567891", Decimal, float, True),
        ("1.50", Decimal, float, False),
        (20300101, int, datetime, True),
        ([5, 5], list[int], set[int], True),
        ([5, 6], list[int], set[int], False),
        ("2030-01-01T00:00:00+09:00", datetime, date, True),
        ("2030-01-01T00:00:00", datetime, date, False),
        ("2030-01-01T09:30:00+00:00", str, datetime, False),
        ("2030-01-01T00:00:00+09:00", str, date, True),
        ("true", str, bool, False),
        (2**53 + 1, int, float, True),
        (2**53, int, float, False),
        ("a,b", str, Annotated[list[str], BeforeValidator(split_names)], False),
    ],
)
def test_approve_refuses_a_new_type_only_if_it_loses_data(local_engine, value, old_type, new_type, is_lossy):
    run = local_engine.run(define_workflow(define_refund(rate=old_type)), {"amount": 1, "rate": value})
    local_engine.run(define_workflow(define_refund(rate=new_type)), {"amount": 1, "rate": value})
    [task] = local_engine.tasks(run_id=run.id)

    with pytest.raises(ConflictError, match="changed at rate") if is_lossy else nullcontext():
        assert local_engine.approve(task.id, actor=MANAGER).status == "completed"
