"""Exported recordings, and plain files of inputs and expected outputs."""

from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel

from handrail import Agent, Chain, File, Workflow, evaluate, step
from handrail.engines.evaluation.export import export_dataset
from handrail.errors import InvalidInputError
from handrail.testing import ScriptedModel
from tests.support.evaluation import write_rows


class Order(BaseModel):
    sku: str
    quantity: int


class Quote(BaseModel):
    size: Literal["small", "large"]
    total: Decimal


@step(pure=True)
def compute_quote(order: Order) -> Quote:
    return Quote(size="large" if order.quantity > 9 else "small", total=Decimal("1.25") * order.quantity)


quotes = Workflow("quotes", compute_quote)


def list_results(report):
    return [(case.id, case.verdict, *map(str, case.differences)) for case in report.cases]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "sku,quantity,expected.size,expected.total\n007,2,small,2.5\nB,10,small,\n"),
        ("a.csv", "SKU;Quantity;Expected size;Expected total\r\n007;2;small;2,50\r\nB;10;small;\r\n"),
        (
            "a.jsonl",
            '\n{"input": {"sku": "007", "quantity": 2}, "expected": {"total": "2.50"}}\n'
            '{"sku": "B", "quantity": 10, "expected.size": "small"}\n',
        ),
        ("a.xlsx", [["sku", "quantity", "expected.size"], ["007", 2, "small"], ["B", 10, "small"]]),
    ],
)
def test_plain_dataset_checks_the_expected_fields(name, content, tmp_path):
    write_rows(tmp_path / name, content)

    report = evaluate(quotes, dataset=tmp_path / name)

    assert list_results(report) == [
        ("line 2", "same"),
        ("line 3", "regressed", 'the output differs at $.size: "small" -> "large"'),
    ]
    assert (report.before, report.after.pass_rate) == (None, 0.5)


def test_plain_dataset_compares_expected_text_and_runs_no_effect(tmp_path):
    def send(text: str) -> str:
        raise AssertionError("this step has an effect")

    (path := tmp_path / "a.csv").write_text("input,expected\nWhere is it?,delivery\nRefund me,billing\n")
    agent = Agent("sort", prompt="Sort.", input=str, model=ScriptedModel(lambda request: "billing"))

    assert [case.verdict for case in evaluate(Workflow("sorting", agent), dataset=path).cases] == [
        "regressed",
        "same",
    ]
    assert list_results(evaluate(Workflow("sorting", Chain(agent, send)), dataset=path, limit=1)) == [
        ("line 2", "diverged", "send: has no recorded result, and is not pure")
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "sku,quantity,expected.size\nA,1,small\nB,many,small\n", r"a\.csv.*3.*not a number"),
        ("a.csv", "sku,quantity,expected.sise\nA,1,small\n", r'a\.csv:2.*Did you mean "expected.size"'),
        (
            "a.csv",
            "sku,quantity,expected.size\nA,1,Small\n",
            r'a\.csv:2.*expected\.size.*Did you mean "small"',
        ),
        ("a.jsonl", '{"sku": "A", "quantity": 1, "expected.total": "2,50"}', r"a\.jsonl:1.*expected\.total"),
        ("a.csv", "sku,quantity,answer\nA,1,small\n", "no expected outputs"),
        ("a.jsonl", '{"input": {"sku": "A"}, "expected": {}}\n', r"a\.jsonl:1.*quantity"),
        ("a.jsonl", '{"handrail": 2, "workflow": "quotes", "id": "r"}\n', r"a\.jsonl:1.*malformed"),
        (
            "a.jsonl",
            '{"handrail": 2, "workflow": "quotes", "id": "r", "input": 1, "status": "failed", "seconds": []}',
            r"a\.jsonl:1.*malformed.*seconds",
        ),
        ("a.jsonl", '{"handrail": 2, "workflow": "other"}\n', 'of workflow "other"'),
    ],
)
def test_invalid_dataset_is_refused_with_its_location(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InvalidInputError, match=message):
        evaluate(quotes, dataset=tmp_path / name)


def test_export_includes_the_files_of_a_run(engine, tmp_path):
    @step(pure=True)
    def read_text(file: File) -> str:
        return file.read().decode()

    flow = Workflow("reading", read_text)
    engine.run(flow, engine.upload(flow, b"hello", "note.txt"))
    export_dataset(flow, engine, tmp_path / "runs.jsonl")

    assert (evaluate(flow, engine).ok, evaluate(flow, dataset=tmp_path / "runs.jsonl").ok) == (
        True,
        True,
    )


def test_row_without_an_expected_output_does_not_count_as_a_pass(tmp_path):
    write_rows(path := tmp_path / "a.csv", "sku,quantity,expected.size\nA,2,large\nB,3,\nC,4,\n")

    report = evaluate(quotes, dataset=path)
    assert (report.after.pass_rate, report.skipped) == (0, {"without an expected output": 2})
    assert evaluate(quotes, dataset=path, scorers=[lambda *_: True]).skipped == {}
