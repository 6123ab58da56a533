from typing import Literal

import pytest

from handrail import Actor, Chain, DecisionTable, Router, Workflow
from handrail.errors import DefinitionError, InvalidInputError
from handrail.runtime.plan import Signal
from statemachines.triage import triage
from tests.support.routers import ROUTES, Order, accept, inspect
from tests.support.rule_oracle import build_table


def to_uppercase(text: str) -> str:
    return text.upper()


def route_by_tier(order: Order) -> Literal["inspect", "accept"]:
    return "accept" if order.tier == "gold" else "inspect"


TABLE = build_table(
    ("inspect", ("value", "gt", 100), ("supplier.certified", "eq", False)),
    ("inspect", ("extra.risk", "gte", 5)),
    default="accept",
)
orders = Workflow("routed", Chain(Router(TABLE, ROUTES), to_uppercase))
nested = Workflow("nested", Router(TABLE, {"inspect": Router(route_by_tier, ROUTES), "accept": accept}))


def get_decision(engine, run):
    return next(record for record in engine.journal(run.id) if record.node == "route")


def test_router_forwards_the_value_and_records_the_decision(engine):
    run = engine.run(orders, {"value": "100.50", "supplier": {"certified": False}})
    assert run.output == "INSPECT 100.50"
    assert get_decision(engine, run).info == {"rule": "r1", "table": TABLE.sha256}
    assert engine.run(orders, {"value": 500}).output == "ACCEPT 500"


def test_router_nests_a_function_inside_a_table(engine):
    assert engine.run(nested, {"value": 1, "tier": "gold", "extra": {"risk": 9}}).output == "accept 1"


def test_router_escalates_an_unroutable_input(engine):
    run = engine.run(orders, {"value": 1, "extra": {"risk": "very high"}})
    assert (run.status, run.error.type) == ("needs_human", "UnroutableContextError")
    assert run.error.details["labels"] == ["inspect", "accept"]
    assert "very high" not in str(run.error)
    [task] = engine.tasks()
    with pytest.raises(InvalidInputError, match="Choose one of: inspect, accept"):
        engine.answer(task.id, Signal("supply", Actor("operator-1"), {"value": "burn"}))
    assert (
        engine.answer(task.id, Signal("supply", Actor("operator-1"), {"value": "inspect"})).output
        == "INSPECT 1"
    )


def test_router_reports_all_errors_of_an_incompatible_table():
    table = build_table(
        ("inspekt", ("valeu", "gt", 1)),
        ("accept", ("supplier.certified", "eq", "iso"), ("tier", "eq", "glod")),
        default=None,
    )
    with pytest.raises(DefinitionError) as caught:
        Workflow("w", Router(table, ROUTES))
    assert [problem.message for problem in caught.value.problems] == [
        "the table has no default rule. Add a last rule without conditions.",
        'rule "r1" gives "inspekt", which has no route. Did you mean "inspect"?',
        'rule "r1" tests "valeu", but Order has no field "valeu". Did you mean "value"?',
        'rule "r2" compares "supplier.certified" as text, but it is bool. Write true or false.',
        '"tier" is never "glod". Did you mean "gold"?',
    ]


def test_router_resolves_a_path_relative_to_the_defining_file():
    with pytest.raises(DefinitionError, match=r"tests/patterns/router/absent.yaml cannot be read"):
        Workflow("w", Router("absent.yaml", ROUTES))


def test_router_function_must_return_exactly_the_routes():
    def return_untyped_label(order: Order) -> str:
        return "accept"

    with pytest.raises(DefinitionError, match="must return a Literal"):
        Workflow("w", Router(return_untyped_label, ROUTES))
    with pytest.raises(DefinitionError, match=r'(?s)"accept", which has no route.*never returns "keep"'):
        Workflow("w", Router(route_by_tier, {"inspect": inspect, "keep": accept}))


def test_router_fails_on_an_undeclared_label(local_engine):
    async def return_undeclared_label(order: Order) -> Literal["inspect", "accept"]:
        return "burn"

    assert (
        local_engine.run(Workflow("w", Router(return_undeclared_label, ROUTES)), {"value": 1}).error.type
        == "ContractError"
    )


def test_router_routes_the_triage_workflow(engine):
    ticket = engine.run(triage, {"text": "My card was STOLEN", "label": "ignored"}).output
    assert (ticket.team, ticket.answer_within_hours) == ("security", 1)


def test_router_escalates_on_a_regex_timeout(local_engine, monkeypatch):
    monkeypatch.setattr("handrail.rules.conditions.MATCH_SECONDS", 0.05)
    table = DecisionTable.loads('text,action\n"matches(""(a|aa)+$"")",a\n-,a\n', "t.csv")

    def return_label(value: dict) -> str:
        return "a"

    run = local_engine.run(Workflow("runaway", Router(table, {"a": return_label})), {"text": "a" * 80 + "!"})
    assert (run.status, run.error.type) == ("needs_human", "UnroutableContextError")
    assert "(a|aa)+$" in run.error.message


def test_router_matches_yes_and_no_to_booleans_and_strings(local_engine):
    def build_router(rules):
        table = DecisionTable.loads(f"supplier.certified,action\n{rules}\n-,accept\n", "routes.csv")
        return table, Workflow("checks", Router(table, routes={"inspect": inspect, "accept": accept}))

    table, flow = build_router("No,inspect")
    run = local_engine.run(flow, {"value": 1, "supplier": {"certified": False}})
    assert run.output == "inspect 1"
    labels = [table.route({"supplier": {"certified": certified}}) for certified in (True, "No", "Yes")]
    assert labels == ["accept", "inspect", "accept"]
    for unclear in ("no,inspect\nNo,accept", "no,inspect\nmaybe,accept", 'starts_with("no"),inspect'):
        with pytest.raises(DefinitionError, match=r"it is bool\. Write true or false"):
            build_router(unclear)


def is_large(order: Order) -> bool:
    return order.value > 100


def test_router_routes_by_bool_function(engine):
    workflow = Workflow("sizes", Router(is_large, {True: inspect, False: count_order}))

    assert engine.run(workflow, {"value": 500}).output == inspect(Order(value=500))
    assert engine.run(workflow, {"value": 5}).output == 1


def test_router_requires_both_bool_routes():
    with pytest.raises(DefinitionError, match='can return "False", which has no route'):
        Workflow("sizes", Router(is_large, {True: inspect}))


def count_order(order: Order) -> int:
    return 1
