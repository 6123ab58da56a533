import csv
import io
import json
import re
from datetime import date
from decimal import Decimal

import openpyxl
import pytest

from handrail import DecisionTable
from handrail.errors import DefinitionError, InvalidInputError, LimitExceededError
from handrail.rules import table as table_module
from handrail.rules.io.export import dump_table
from tests.support.rule_oracle import build_table
from tests.support.sheets import build_workbook, load_single_cell, rewrite_workbook

CLEAN = 'id,category,value,action\nbig,"电池, café",> 1234.5,inspect\nrest,,,accept\n'


@pytest.mark.parametrize(
    ("cell", "passing", "failing"),
    [
        ("> 10", [10.5], [10]),
        ("＞＝１０", [10], [9]),
        ("≤5", [5], [6]),
        ("[25..60]", [25, 60], [61]),
        ("(0..1]", [1], [0]),
        ("]0.5..1.5[", [1], [0.5, 1.5]),
        ("25..60", [25], [24]),
        ("a, b", ["a", "b"], ["a, b"]),
        ('"a, b","c"', ["a, b", "c"], ["a"]),
        ("电池、药品，“（北京）”", ["电池", "药品", "（北京）"], ["(北京)"]),
        ("not(a, b)", ["c"], ["a"]),
        ("not([1..5], > 9)", [0, 9], [1, 10]),
        ("!= x", ["y"], ["x"]),
        ("TRUE", [True], [False]),
        ("not applicable", ["not applicable"], ["x"]),
        ("Research and Development", ["Research and Development"], ["Research"]),
        ("Gold (legacy), O'Neil", ["Gold (legacy)", "O'Neil"], ["Gold"]),
        ("007", ["007"], ["7"]),
        ("007, 123", ["007", "123"], ["7"]),
        ("1,2", [1, 2], [1.2]),
        ("40,000", [40000], [40]),
        ("> 1,500", [1501], [2]),
        ("[1,000..2,500.50]", [2500.5], [999]),
        (">= ¥1,234.56", [Decimal("1234.56")], [1234]),
        ("< 5 €", [4], [5]),
        ("> 12.5%", [0.126], [0.125]),
        ("> 5 and < 10, 20", [6, 20], [10]),
        (">= 2026-01-31", [date(2026, 1, 31)], [date(2026, 1, 30)]),
        ('[date("2026-01-01")..31/01/2026]', ["2026-01-31"], ["2026-02-01"]),
        ("< 2026年2月1日", ["2026-01-31"], ["2026-02-01"]),
        ('"18-25"', ["18-25"], ["20"]),
        ("2026-10", ["2026-10"], ["2026"]),
        ('icontains(refund, "money back")', ["MONEY BACK"], ["money"]),
    ],
)
def test_sheet_parses_cell_syntax(cell, passing, failing):
    table = load_single_cell(cell)
    assert [table.route({"v": v}) for v in passing + failing] == ["hit"] * len(passing) + ["other"] * len(
        failing
    )


@pytest.mark.parametrize(
    ("cell", "separator", "cause"),
    [
        ("100,200", ",", "one number or several"),
        ("> 1.234", ";", "could be 1.234 or 1234"),
        ("> 40.000", "\t", "could be 40.000 or 40000"),
        ("< 01/02/2026", ",", "day or the month first"),
        ("< 2026-02-30", ",", "not a date that exists"),
        ("> ten", ",", "only numbers and dates have an order"),
        ("[1..", ",", "neither a condition nor a plain value"),
        ("> 5 < 10", ",", "neither a condition nor a plain value"),
        ("not(a", ",", "ends too soon"),
        ("a\nb", ",", "line break"),
        ("=B7*2", ",", "formula"),
        ("1000-5000", ",", r"range or text. Write \[1000..5000\]"),
        ("5000+", ",", "range or text. Write >= 5000"),
        ("*", ",", "any value or a star"),
        ("#REF!", ",", "shows the error"),
        ("not(" * 50, ",", "nested"),
    ],
)
def test_sheet_ambiguous_cell_is_rejected_with_its_address(cell, separator, cause):
    with pytest.raises(DefinitionError, match=f"t.csv:A2: .*{cause}"):
        load_single_cell(cell, separator)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        "Routing rules,,,\nExported:,today\n\n" + CLEAN.replace("\nrest", "\n,,,\n  \nrest"),
        "sep=;\nID ;category;value; Action\nbig;电池, café;> 1.234,5;inspect\nrest;-;-;accept\n",
        "action\tvalue\tComment\tcategory\tid\n"
        "inspect\t>1\xa0234.5\tsee policy\t电池,cafe\u0301\tbig\naccept\t\t\t\trest",
    ],
)
def test_sheet_loads_identically_from_common_dialects(content):
    assert DecisionTable.loads(content, "t.CSV").sha256 == DecisionTable.loads(CLEAN, "t.csv").sha256


def test_sheet_decodes_a_western_code_page_and_ignores_header_case():
    table = DecisionTable.loads("City ;Order Value;Team\nZürich;> 5,5 €;a\n;;b\n".encode("cp1252"), "t.csv")
    assert table.route({"city": "Zürich", "order_value": 5.6}) == "a"


def test_sheet_reports_or_accepts_a_chinese_code_page(caplog):
    content = "类别,金额,动作\n电池、药品,＞100,检查\n,,通过\n".encode("gbk")
    assert DecisionTable.loads(content, "t.csv").route({"类别": "药品", "金额": 101}) == "检查"
    assert "read as GB18030" in caplog.text
    assert (
        DecisionTable.loads(CLEAN.encode("gbk"), "t.csv", encoding="gbk").route(
            {"category": "café", "value": 2000}
        )
        == "inspect"
    )


ENGLISH = "city,action\n" + "".join(f"Boston{n},review\n" for n in range(100))


@pytest.mark.parametrize(
    ("encoding", "city"),
    [("cp1252", "Zürich"), ("cp1250", "Wrocław"), ("cp1251", "Москва"), ("cp949", "서울")],
)
def test_sheet_decodes_a_single_non_ascii_word(encoding, city):
    table = DecisionTable.loads(f"{ENGLISH}{city},far\n,near\n".encode(encoding), "t.csv")
    assert table.route({"city": city}) == "far"


@pytest.mark.parametrize(
    ("encoding", "city"),
    [
        ("cp1252", "España"),
        ("cp1250", "Gdańsk"),
        ("cp1250", "Děčín"),
        ("cp1250", "Łotwa"),
        ("gbk", "北京"),
        ("cp1251", "Київ"),
        ("cp1251", "КНДР"),
        ("big5", "梵蒂岡"),
        ("cp1254", "Muğla"),
    ],
)
def test_ambiguous_code_page_is_rejected_unless_it_is_given(encoding, city):
    content = f"{ENGLISH}{city},far\n,near\n".encode(encoding)
    with pytest.raises(InvalidInputError, match=r"ambiguous: .* reads .* where .* reads .*--encoding"):
        DecisionTable.loads(content, "t.csv")
    assert DecisionTable.loads(content, "t.csv", encoding=encoding).route({"city": city}) == "far"


def test_sheet_decodes_a_pound_sign():
    table = DecisionTable.loads("v,action\n> £5,a\n,b\n".encode("cp1252"), "t.csv")
    assert table.route({"v": 6}) == "a"


@pytest.mark.parametrize(
    "above", ["Routing rules,Sales", "Routing,v2", "Routing,2026-01-31\n", "Routing,v2\nIssued,31.01.2026"]
)
def test_sheet_skips_a_full_width_title(above):
    rules = "country,team\nDE,berlin\n-,london\n"
    assert (
        DecisionTable.loads(f"{above}\n{rules}", "t.csv").sha256 == DecisionTable.loads(rules, "t.csv").sha256
    )


def test_sheet_fields_named_like_versions_are_fields():
    assert list(DecisionTable.loads("v1,v2,team\na,b,c\n-,-,d\n", "t.csv").fields) == ["v1", "v2"]


def test_sheet_skips_repeated_headers():
    assert DecisionTable.loads("x,action\n1,a\nx,action\n-,b\n", "t.csv").labels == ("a", "b")


@pytest.mark.parametrize(
    ("text", "cause"), [("> 5,a\n> 2,b\n-,c\n", "A1: this is a condition"), ("x|y\n1|a\n-|b\n", "one column")]
)
def test_sheet_requires_a_header(text, cause):
    with pytest.raises(DefinitionError, match=cause):
        DecisionTable.loads(text, "t.csv")


@pytest.mark.parametrize(
    ("cell", "hit", "other"),
    [
        ("in (a, b)", "b", "c"),
        ("not in (a, b)", "c", "b"),
        ("Paris (FR, EU)", "Paris (FR, EU)", "Paris (FR"),
        ("Zone (1,2)", "Zone (1,2)", "2)"),
    ],
)
def test_sheet_parses_commas_inside_brackets(cell, hit, other):
    assert [load_single_cell(cell).route({"v": value}) for value in (hit, other)] == ["hit", "other"]


def test_sheet_rejects_a_comma_separated_range():
    with pytest.raises(DefinitionError, match=r"A2: .*Write >= 10 and < 20"):
        load_single_cell(">=10, <20")
    meant = load_single_cell(">=10 or <20")
    assert DecisionTable.loads(dump_table(meant, "t.csv"), "t.csv").sha256 == meant.sha256


def test_sheet_keeps_numeric_codes_as_text():
    table = DecisionTable.loads("code,action\n123,a\n007,b\n,c\n", "t.csv")
    assert [table.route({"code": code}) for code in ("123", "007", "7")] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,action\n> 1,a\nabout 5,b\n", "A3: .*as text here, but as a number at t.csv:A2"),
        ("x,action\n> 1,a\nTotal,\n", "B3: this row has no label"),
        ("x,action\n1,a\n2,b,stray\n3,c\n", "C3: this cell has no header"),
        ("x,x,action\n1,2,a\n", "B1: .*repeats column A"),
        ("priority,action\nhigh,a\n", r"A2: .*\$.priority"),
        ("x,action\n> $5,a\n> €9,b\n", "A3: this column mixes currencies"),
        ("team,x\na,> 5\n", "B2: this is a condition, not a label"),
        ("description,action\nrefund,a\n-,b\n", "A1: this could be notes or a field"),
        ("x,action\n", "no rules"),
    ],
)
def test_sheet_rejects_an_ambiguous_layout(text, message):
    with pytest.raises(DefinitionError, match=message):
        DecisionTable.loads(text, "t.csv")


def test_workbook_is_read_as_displayed():
    def prepare(sheet):
        sheet.merge_cells("A1:E1")
        sheet.merge_cells("A3:A4")
        sheet["B3"].number_format, sheet["C3"].number_format = "000", "0%"

    content = build_workbook(
        ["Rules"],
        ["tier", "code", "rate", "day", "team"],
        ["gold", 7, 0.1 + 0.2, date(2026, 1, 31), "a"],
        [None, "=A9", None, None, "b"],
        [None, None, None, None, "c"],
        prepare=prepare,
    )
    with pytest.raises(DefinitionError, match=r"t.xlsx:Sheet!B4: the formula has no saved result"):
        DecisionTable.loads(content, "t.xlsx")
    table = DecisionTable.loads(
        rewrite_workbook(content, rb"</f><v ?/>|</f><v></v>", b"</f><v>123</v>"), "t.xlsx"
    )
    assert table.route({"tier": "gold", "code": "007", "rate": 0.3, "day": "2026-01-31"}) == "a"
    assert [table.route({"tier": tier, "code": "123"}) for tier in ("gold", "silver")] == ["b", "c"]


def test_workbook_with_two_tables_requires_a_choice():
    def prepare(sheet):
        sheet.parent.create_sheet("Read me", 0).append(["Owner", "Sales"])
        sheet.parent.copy_worksheet(sheet)["B2"] = "new"

    content = build_workbook(["x", "action"], [1, "old"], prepare=prepare)
    with pytest.raises(InvalidInputError, match='several sheets that could be meant: "Sheet", "Sheet Copy"'):
        DecisionTable.loads(content, "t.xlsx")
    assert DecisionTable.loads(content, "t.xlsx", sheet="sheet copy").route({"x": 1}) == "new"


def test_workbook_is_rejected_if_corrupt_or_oversized(monkeypatch):
    content = build_workbook(["x", "action"], [1, "a"])
    for damaged in (content[:500], rewrite_workbook(content, b"</sheetData>", b"")):
        with pytest.raises(InvalidInputError, match="damaged"):
            DecisionTable.loads(damaged, "t.xlsx")
    monkeypatch.setattr(table_module, "MAX_TABLE_BYTES", len(content))
    with pytest.raises(LimitExceededError, match="unpacked"):
        DecisionTable.loads(content, "t.xlsx")


@pytest.mark.parametrize("name", ["t.yaml", "t.json", "t.csv", "t.xlsx"])
def test_conversion_preserves_edge_case_values(name):
    texts = [
        "007",
        "12",
        "1e3",
        "true",
        "no",
        "-",
        "",
        " a ",
        'say "hi"',
        "a, b",
        "“x”",
        "＂",
        "it's",
        "a\nb",
        "null",
        "😀",
    ]
    table = build_table(
        *((f"t{n}", ("priority", "eq", text)) for n, text in enumerate(texts)),
        ("n", ("action", "in", [Decimal("-1.234"), 1500, Decimal("12345678901234567.89"), 1e-7])),
        ("d", ("at", "between", ["2026-01-01T00:00:00+02:00", "2026-02-01T10:30:00Z"])),
    )
    copy = DecisionTable.loads(dump_table(table, name), name)
    assert [copy.route({"priority": text}) for text in texts] == [f"t{n}" for n in range(len(texts))]
    assert copy.route({"action": Decimal("12345678901234567.89")}) == "n"


def test_export_escapes_formulas():
    table = build_table(("=1+1", ("@x", "eq", "=SUM(A1)"), ("n", "in", [-1, -2])), default="+y")
    cells = [cell for row in csv.reader(io.StringIO(dump_table(table, "t.csv").decode())) for cell in row]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    sheet = openpyxl.load_workbook(io.BytesIO(dump_table(table, "t.xlsx"))).active
    assert {cell.data_type for row in sheet for cell in row if cell.value} == {"s"}
    assert sheet["E2"].value == "=1+1"


@pytest.mark.parametrize(
    ("name", "context", "label"),
    [
        ("camunda-test1", {"input1": "bar", "input2": 10}, "bar"),
        ("camunda-test3", {"input1": "foo", "input2": 11, "input3": 500}, "foofoo"),
        ("pydmnrules-example1", {"Applicant Age": 61, "Medical History": "bad"}, "High"),
        ("pydmnrules-example1", {"applicant_age": 24, "medical_history": "bad"}, "Medium"),
    ],
)
def test_public_workbooks_load(public_data, name, context, label):
    assert DecisionTable.load(public_data / "tables" / f"{name}.xlsx").route(context) == label


def test_zen_cell_tests_are_decided_alike_or_rejected(public_data):
    lines = (public_data / "tables" / "zen-unary.csv").read_text().splitlines()[1:]
    decided = 0
    for cell, context, expected in (line.split(";") for line in lines if line.strip() and line[0] != "#"):
        try:
            table = load_single_cell(cell)
        except DefinitionError:  # zen's arithmetic and functions
            continue
        value = json.loads(re.search(r":(.*)}", context)[1].replace("'", '"'))
        assert (table.route({"v": value}) == "hit") == json.loads(expected), cell
        decided += 1
    assert decided == 42
