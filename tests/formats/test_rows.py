import tracemalloc
from datetime import date
from decimal import Decimal

import openpyxl
import pytest
from pydantic import BaseModel

from handrail.errors import InvalidInputError
from handrail.formats import encodings
from handrail.formats.rows import read_rows


class Buyer(BaseModel):
    name: str


class Sale(BaseModel):
    sku: str
    unit_price: Decimal
    day: date
    buyer: Buyer
    paid: bool = False


HEADER = "sku,unit_price,day,buyer.name,paid\n"
SALE = Sale(sku="007", unit_price="1234.50", day="2026-01-31", buyer={"name": "Café Zürich"}, paid=True)


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, expected=Sale, name="f.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(name, expected, **options))

    return read


@pytest.mark.parametrize(
    "content",
    [
        HEADER + "007,1234.50,2026-01-31,Café Zürich,true",
        HEADER + '007, "$1,234.50", 1/31/2026, Cafe\u0301\xa0Zürich ,TRUE\n,,,,\n',
        "Sales\r\n\r\nSKU;Unit Price ;Day;Buyer.Name;Paid;Other\r\n"
        "007;1.234,50 €;31.01.2026;Café Zürich;yes;#N/A\r\n".encode("utf-8-sig"),
        (HEADER + "007,１２３４.５０,31 Jan 2026,Café Zürich,1\n").replace(",", "\t").encode("utf-16"),
    ],
)
def test_rows_load_from_common_csv_dialects(rows, content):
    [row] = rows(content)
    assert Sale(**row.data) == SALE


def test_rows_in_an_ambiguous_code_page_need_its_name(rows):
    content = (HEADER.replace(",", ";") + "007;1.234,50 €;31.01.2026;Café Zürich;yes\r\n").encode("cp1252")
    with pytest.raises(InvalidInputError, match="ambiguous"):
        rows(content)

    assert [Sale(**row.data) for row in rows(content, encoding="cp1252")] == [SALE]


def test_rows_report_each_invalid_row_and_continue(rows):
    good = "007,1,2026-01-31,Z"
    lines = [
        '1,2,2026-01-31,"open',
        good,
        "1,n/a,2026-01-31,Z",
        "1,2,01/02/2026,Z",
        f"{good},true,x",
        '1,2,2026-01-31,"a\nb"',
        good,
        "Total,9",
    ]
    result = rows(HEADER + "\n".join(lines))
    assert [row.line for row in result if not row.error] == [3, 7, 9]
    assert [row.error.split(": ")[0] for row in result if row.error] == [
        "f.csv:2", "f.csv:B4 (unit_price)", "f.csv:C5 (day)", "f.csv:F6", "f.csv:10",
    ]  # fmt: skip


def test_rows_infer_or_require_the_decimal_separator(rows):
    assert [row.data["n"] for row in rows("n;t\n1.234;a\n2,5;b\n", {"n": "number"})] == [1234, 2.5]
    assert [row.data["n"] for row in rows("n;t\n1.234;a\n2.5;b\n", {"n": "number"})] == [1.234, 2.5]
    assert "could be 1.234 or 1234" in rows("n;t\n1.234;a\n", {"n": "number"})[0].error


def test_untyped_rows_keep_codes_as_text(rows):
    [row] = rows("a,b,c,d.e,f,g\n007,12,true,1.5,,+4930123\n", None)
    assert row.data == {"a": "007", "b": 12, "c": True, "d": {"e": 1.5}, "g": "+4930123"}


@pytest.mark.parametrize("cell", ["a, b", "a\r\nb", "a；b", "a;\nb"])
def test_rows_parse_a_list_in_one_cell(rows, cell):
    assert rows(f'id,tags\n1,"{cell}"\n', {"tags": "list"})[0].data["tags"] == ["a", "b"]


def test_rows_map_a_single_column_to_a_scalar_type(rows):
    assert [row.data for row in rows('text\n12\n"a, b"\n', str)] == ["12", "a, b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sku,day\n1,2\n", "no column for unit_price, buyer.name"),
        (HEADER[:-1] + ",SKU\n", "F1: .*repeats"),
        ("", "is empty"),
    ],
)
def test_rows_reject_an_unusable_file(rows, content, message):
    with pytest.raises(InvalidInputError, match=message):
        rows(content)


def test_rows_decode_utf8_after_a_long_ascii_prefix(rows, monkeypatch, caplog):
    monkeypatch.setattr(encodings, "_SAMPLE_BYTES", 40)
    assert rows("id,urgent,action\n" + "rush,true,fast\n" * 5 + "é,,\n", None)[-1].data == {"id": "é"}
    assert not caplog.text


def test_rows_load_from_json_lines(rows):
    result = rows(b'{"a": 1}\n\n{"a": \n{"a": "\xff"}\n[2]', name="f.jsonl", encoding="utf-8")
    assert [(row.line, row.data) for row in result if not row.error] == [(1, {"a": 1}), (5, [2])]
    assert [row.error[:9] for row in result if row.error] == ["f.jsonl:3", "f.jsonl:4"]


def test_rows_load_from_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me", "first"])
    sheet = book.create_sheet("Sales")
    sheet.append(HEADER.strip().split(","))
    sheet.append([7, 1234.5, date(2026, 1, 31), "Café Zürich", True])
    sheet.append([8, "=1+1", date(2026, 1, 31), "Z"])
    sheet["A2"].number_format = "000"
    book.save(tmp_path / "f.xlsx")
    good, bad = read_rows(tmp_path / "f.xlsx", Sale)
    assert Sale(**good.data) == SALE
    assert "Sales!B3 (unit_price): the formula has no saved result" in bad.error


def test_rows_stream_in_constant_memory(tmp_path):
    (tmp_path / "f.csv").write_text("text\n" + ("x" * 2000 + "\n") * 5000)
    tracemalloc.start()
    count = sum(1 for _ in read_rows(tmp_path / "f.csv", ["text"], encoding="utf-8"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000
    assert peak < 4_000_000
