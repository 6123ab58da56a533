"""What an editor of a table needs: errors by cell, old and new values, typed trials and a true history."""

import json

import pytest

from handrail import DecisionTable, Router, Workflow
from handrail.engines.tables import LiveTables
from handrail.errors import DefinitionError, InvalidInputError
from handrail.rules.analysis.edits import CellEdit, RuleEdit
from handrail.rules.io.export import iter_rows
from statemachines.orders import orders
from tests.support.routers import OPERATOR, accept_any, build_threshold_table, deploy


def load_rows(rows):
    return DecisionTable.loads(json.dumps(rows), "rows.json")


def test_review_lists_cell_edits_and_marks_new_warnings(local_engine):
    tables = LiveTables(local_engine.store, orders)
    header, large, dangerous, urgent, default = iter_rows(tables.table())
    assert load_rows([header, large, dangerous, urgent, default]).sha256 == tables.table().sha256
    large[2] = ">= €5,000"
    review = tables.review(
        load_rows([header, ["toys", "", "", "toys", "", "standard"], large, dangerous, default])
    )
    assert review["edits"][1] == RuleEdit(
        large[0], "edited", 1, 2, [CellEdit("value", ">= 10000", ">= 5000")]
    )
    assert [edit.change for edit in review["edits"]] == ["added", "edited", "removed"]
    assert {finding["rules"]: finding["is_new"] for finding in review["findings"]} == {
        ("toys", large[0]): True,
        (large[0], dangerous[0]): False,
    }
    moved = tables.review(load_rows([header, urgent, large, dangerous, default]))["edits"][0]
    assert moved == RuleEdit("urgent", "moved", 3, 1, [])


@pytest.mark.parametrize(
    ("row", "address"),
    [(["b", ">= ", "x"], "B3"), (["a", "2", "x"], "A3"), (["b", "2", ""], "C3")],
)
def test_rows_report_an_error_at_its_cell(row, address):
    with pytest.raises(DefinitionError) as raised:
        load_rows([["id", "value", "action", "# note"], ["a", "1", "x", "two\nlines"], row])
    assert [problem.source for problem in raised.value.problems] == [f"rows.json!{address}"]


@pytest.mark.parametrize("value", ["12,000", "€12000", "12 000", "12.000,50"])
def test_try_input_reads_cells_as_an_upload_does(local_engine, value):
    table = DecisionTable.loads("order.value,rush,code,action\n> 11000,true,007,hit\n,,,miss\n", "t.csv")
    untyped = LiveTables(
        local_engine.store, Workflow("w", Router(table, {"hit": accept_any, "miss": accept_any}))
    )
    assert (
        untyped.try_input({"order": {"value": value}, "rush": "yes", "code": "007"}, cells=True)["label"]
        == "hit"
    )
    typed = LiveTables(local_engine.store, orders)
    assert typed.try_input({"sku": "12", "value": value, "urgent": "yes"}, cells=True)["label"] == "large"
    row = {"sku": "12", "value": value}
    assert typed.try_input(row | {"urgent": " "}, cells=True) == typed.try_input(row, cells=True)
    with pytest.raises(InvalidInputError, match="value: 'many' is not a number"):
        typed.try_input({"sku": "12", "value": "many"}, cells=True)


@pytest.mark.parametrize(
    ("target_limit", "action", "recorded_limit"),
    [
        (None, "canary stopped", 2),
        (1, "canary stopped", 2),
        (2, "promoted", 2),
        (100, "canary stopped and rolled back", 100),
    ],
)
def test_history_names_the_end_of_a_canary(local_engine, target_limit, action, recorded_limit):
    tables = LiveTables(local_engine.store, deploy(build_threshold_table(100)))
    tables.publish(build_threshold_table(1), OPERATOR)
    tables.publish(build_threshold_table(2), OPERATOR, percent=10)
    last = tables.rollback(OPERATOR, to=target_limit and build_threshold_table(target_limit).sha256)["last"]
    assert (last["action"], last["table"]) == (action, build_threshold_table(recorded_limit).sha256)


@pytest.mark.parametrize("percent", [None, 10])
def test_status_reports_the_publication_that_a_deploy_deactivated(local_engine, percent):
    published = build_threshold_table(1)
    tables = LiveTables(local_engine.store, deploy(build_threshold_table(100)))
    assert tables.publish(published, OPERATOR, percent=percent)["set_aside"] is None
    status = LiveTables(local_engine.store, deploy(build_threshold_table(70))).status()
    assert status["set_aside"] == {
        "table": published.sha256,
        "cause": "replaced",
        "was_canary": bool(percent),
    }
    assert LiveTables(local_engine.store, deploy(published)).status()["set_aside"] is None
