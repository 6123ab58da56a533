import json
from decimal import Decimal

import pytest

from functions.reconcile import parse_amount
from statemachines.reconcile import reconcile
from tests.support import PROJECT_ROOT

SAMPLE = PROJECT_ROOT / "statemachines/inputs/reconcile.json"


def build_books(ledger, statement):
    header = "date,reference,amount\n"
    return {"ledger": header + ledger, "statement": header + statement}


def test_reconcile_finds_each_kind_of_difference_in_the_sample(engine):
    report = engine.run(reconcile, json.loads(SAMPLE.read_bytes())).output

    assert [(found.kind, found.reference, found.ledger, found.statement) for found in report.differences] == [
        ("amounts_differ", "INV-1002", Decimal("8800.00"), Decimal("8080.00")),
        ("only_in_ledger", "INV-1003", Decimal("560.00"), None),
        ("only_in_statement", "FEE-03", None, Decimal("-15.00")),
    ]
    assert (report.balanced, report.agreed, report.gap) == (False, 2, Decimal("-1295.00"))


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("¥1,234.56", "1234.56"),
        ("￥１，２３４．５６", "1234.56"),
        ("CNY 1,000,000", "1000000"),
        ("-¥0.10", "-0.10"),
        ("¥−5", "-5"),
        ("(¥120.00)", "-120.00"),
        ("88元", "88"),
    ],
)
def test_reconcile_parses_common_amount_formats(text, amount):
    assert str(parse_amount(text, "CNY")) == amount


@pytest.mark.parametrize(
    "text", ["1.234,56", "1,23", "1.234", "0,123", "$5", "(-5)", "NaN", "1e3", "", "3元5"]
)
def test_reconcile_rejects_an_ambiguous_amount(text):
    with pytest.raises(ValueError, match="not an amount"):
        parse_amount(text, "CNY")


def test_reconcile_matches_instalments_and_unreferenced_entries(local_engine):
    run_input = build_books(
        "2026-03-01,A,10\n2026-03-02,A,20\n2026-03-03,,5\n",
        "2026-03-03,,5\n2026-03-04,a,20\n2026-03-05,A,10\n",
    )
    report = local_engine.run(reconcile, run_input).output
    assert (report.balanced, report.agreed) == (True, 3)


def test_reconcile_reports_an_unreadable_line_as_unbalanced(local_engine):
    report = local_engine.run(reconcile, build_books("", "2026-03-01,A,ten\n01/02/2026,B,5\n")).output

    assert not report.balanced
    assert [(found.book, found.line) for found in report.unreadable] == [("statement", 2), ("statement", 3)]


def test_reconcile_unquoted_thousands_separator_is_not_misread(local_engine):
    run = local_engine.run(reconcile, build_books("2026-03-01,A,¥1,234.56\n", ""))
    assert "line 2 of the ledger has 4 cells" in run.error.message
