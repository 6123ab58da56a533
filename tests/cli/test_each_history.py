"""Which rows `--each` runs when a file is saved again, corrected or replaced."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from handrail import Pass, WaitFor, Workflow
from handrail.engines.batch.runner import Batch
from handrail.errors import ConflictError
from handrail.formats.rows import Row, read_rows
from tests.cli import shop
from tests.support.cli import invoke


class Invoice(BaseModel):
    number: str
    amount: Decimal
    currency: str = "EUR"
    reference: UUID = Field(default_factory=uuid4)


@dataclass
class Shipment:
    weight: float
    reference: UUID = field(default_factory=uuid4)


invoices = Workflow("invoices", Pass, input=Invoice)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_csv(lines, header="number,amount"):
    Path("due.csv").write_text("\n".join([header, *lines.split()]))
    return list(read_rows("due.csv", Invoice))


def run_batch(engine, rows, workflow=invoices, name="due.csv", **options):
    """Returns whether each row was skipped."""
    rows = read_csv(rows) if isinstance(rows, str) else rows
    results = list(Batch(engine, workflow, name, 2, **options).run(rows))
    assert [result.refusal for result in results if result.refusal] == []
    return [result.skipped for result in results]


def run_format_1_batch(engine, rows, name="due.csv"):
    salt = engine.store.update_document("batches", "salt", lambda _: b'"0123456789abcdef"')
    for row in rows:
        digest = sha256(salt + json.dumps([name, row.data], sort_keys=True, default=str).encode()).hexdigest()
        engine.run(invoices, row.data, run_id=f"invoices-{digest[:24]}")


def test_batch_continues_a_resaved_file_and_stops_at_a_new_export(engine):
    assert run_batch(engine, "A,300.00 B,1.50") == [False, False]
    assert run_batch(engine, "B,1.5 C,7 A,300") == [True, False, True]

    with pytest.raises(ConflictError, match=r"--continue .* --id NAME") as refusal:
        run_batch(engine, "D,1 A,300")

    assert refusal.value.details == {"repeated_rows": 1, "missing_rows": 2}
    assert len(engine.runs()) == 3


@pytest.mark.parametrize(
    ("annotation", "first", "second", "is_equal"),
    [
        (
            Invoice,
            {"number": "A", "amount": "3.0"},
            {"number": "A", "amount": 3, "currency": "EUR", "x": 1},
            True,
        ),
        (Invoice, {"number": "A", "amount": 3}, {"number": "A", "amount": 3, "reference": uuid4()}, False),
        (Shipment, {"weight": 3}, {"weight": "3.00"}, True),
        (dict[str, Any], {"a": [300.0], "b": 1}, {"b": 1, "a": [300]}, True),
        (dict[str, Any], {"a": 1}, {"a": True}, False),
        (datetime, "2026-01-01T12:00:00Z", "2026-01-01T13:00+01:00", True),
        (set[int], [1, 9], [9, 1], True),
        (str, "300.00", "300", False),
        (Decimal, "1" * 40 + "1", "1" * 40 + "2", False),
    ],
)
def test_batch_identifies_a_row_by_its_validated_value(local_engine, annotation, first, second, is_equal):
    workflow = Workflow("values", Pass, input=annotation)
    run_batch(local_engine, [Row(1, first)], workflow)

    assert run_batch(local_engine, [Row(1, second)], workflow) == [is_equal]


def test_batch_skips_unchanged_rows_after_the_input_type_changes(local_engine):
    class DatedInvoice(Invoice):
        day: str

    rows = read_csv("A,1,Monday", "number,amount,day")
    run_batch(local_engine, rows)

    assert run_batch(local_engine, rows, Workflow("invoices", Pass, input=DatedInvoice)) == [True]


@pytest.mark.parametrize(
    ("lines", "skipped"),
    [
        ("A,1 A,1 B,2.0", [True, True, True]),
        ("C,3 A,1 B,2 A,1 D,4 E,5 F,6", [False, True, True, True, False, False, False]),
        ("A,1 A,1 B,9", [True, True, False]),
    ],
    ids=["renamed", "extended", "corrected"],
)
def test_batch_asks_before_it_repeats_a_file_of_another_name(local_engine, lines, skipped):
    run_batch(local_engine, "A,1 A,1 B,2")

    with pytest.raises(ConflictError, match="under another file name"):
        run_batch(local_engine, lines, name="due (1).csv")

    assert len(local_engine.runs()) == 3
    assert run_batch(local_engine, lines, name="due (1).csv", force_continue=True) == skipped
    assert all(run_batch(local_engine, lines, name="due (1).csv"))
    assert not any(run_batch(local_engine, lines, name="february", is_named=True))


def test_batch_runs_a_file_that_shares_few_rows_with_another(engine):
    run_batch(engine, "A,1 B,2 C,3")

    assert run_batch(engine, "A,1 D,4 E,5", name="tuesday.csv") == [False] * 3


def test_batch_compares_with_every_earlier_export(local_engine):
    assert run_batch(local_engine, "A,1 B,1") + run_batch(local_engine, "C,1 D,1") == [False] * 4

    for lines in ("A,1 E,1", "C,1 D,1 B,1"):
        with pytest.raises(ConflictError):
            run_batch(local_engine, lines)
    assert run_batch(local_engine, "A,1 B,1 E,1") == [True, True, False]


def test_batch_stops_when_one_of_two_equal_rows_is_gone(local_engine):
    run_batch(local_engine, "A,1 A,1.0")

    with pytest.raises(ConflictError):
        run_batch(local_engine, "A,1")


def test_batch_continues_a_waiting_row_in_another_spelling(local_engine):
    workflow = Workflow("waiting", WaitFor("paid"), input=Invoice)
    for lines in ("A,300.00", "A,300"):
        run_batch(local_engine, lines, workflow)

    assert [run.status for run in local_engine.runs()] == ["waiting"]


def test_batch_continues_a_format_1_batch(engine):
    run_format_1_batch(engine, read_csv("A,300.00 B,1.50"))
    run_format_1_batch(engine, read_csv("C,7 D,8"), "other.csv")

    with pytest.raises(ConflictError):
        run_batch(engine, "A,300.00 C,7")
    assert run_batch(engine, "A,300 B,1.5 C,7") == [True, True, False]
    assert run_batch(engine, "A,300 B,1.5 C,7") == [True, True, True]
    assert run_batch(engine, "A,300", name="new.csv") == [False]


def test_batch_asks_about_a_format_1_batch_whose_ignored_column_changed(local_engine):
    header = "number,amount,day"
    run_format_1_batch(local_engine, read_csv("A,1,2026-01-31", header))
    resaved = read_csv("A,1,31/01/2026", header)

    with pytest.raises(ConflictError, match="another file"):
        run_batch(local_engine, resaved)
    assert run_batch(local_engine, resaved, force_continue=True) == [True]
    assert run_batch(local_engine, resaved, name="new", is_named=True) == [False]


def test_each_asks_for_continue_or_a_name():
    def run_each(lines, *options):
        Path("orders.csv").write_text("\n".join(["sku,price", *lines.split()]))
        return invoke("run", f"{shop.__file__}:orders", "--each", "orders.csv", *options)

    run_each("A,2 B,lots")
    assert run_each("A,2 B,3").code == 0  # a refused row never started

    assert run_each("A,2 C,4").code == 2
    assert "skipped" not in run_each("A,2 C,4", "--id", "tuesday").out
    first_line, second_line = run_each("A,2 C,4", "--continue").out.splitlines()
    assert first_line.startswith("line 2: skipped (already completed) shop-")
    assert second_line.startswith("line 3: completed shop-")
    assert run_each("A,2 C,4").code == 0
