"""Another tool's syntax in a sheet is read as that tool reads it, or refused with the cell's address."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail import DecisionTable
from handrail.errors import DefinitionError
from handrail.rules.io.export import dump_table
from tests.support.rule_oracle import build_table
from tests.support.sheets import build_workbook, load_single_cell, rewrite_workbook

FOREIGN_CELLS = {
    "regex": r"a|b;sil.*;sil.+;^sil;ver$;/sil/;/sil/i;\d+;colou?r;a{2};(a|b);~sil;!~ a;=~ a;regex:sil;[a-z]",
    "other": '1...5;[1...5];matches(/a/i);matches("a", "i");a // note;IN a;&a;5 and over;from 1 to 5',
    "wildcard": "sil*;*ver;s?lver;sil%;%ver;AB1%;any;ANY;All;otherwise;_;--;@example.com",
    "sql": "LIKE 'sil%';like silver;NOT LIKE a;IS NULL;is not null;NOT NULL;NULL;BETWEEN a AND c;a OR b;"
    "v IS NULL;v in (a, b);N'a';#2026-01-01#;:tier;a || b",
    "python": "None;is None;not a;a or b;r'a';v.startswith(a);(a, b);{a, b};"
    "lambda v: v == 1;v is a;!a;a && b",
    "feel": '? > 5;starts with(?, "a");contains(?, "a");matches(?, "a");contains(v, "a");instance of string;'
    'list contains(a, b);duration("P1D");@"P1D";date("soon");today();not(null);some x in a satisfies x > 1',
    "zen": "$ == 'a';$ in ['a'];$.tier;len($) > 1;endsWith($, 'a');`a`;${a};$tier",
    "excel": "=A1;=Sheet1!A1;ISBLANK();=IF(A1,1,2);+A1;{=A1};<>*a*;Lower(a);5 + 2;5 % 2;5*2",
    "prose": "starts with sil;Ends with ver;contains sil;does not contain a;equals a;except a;one of a, b;"
    "greater than 5;at least 5;-eq a;ne a;∈ a;≈ 5;¬a;a｜b",
    "prefix": "in gold;In gold;in gold, silver;a, in gold;notin gold;nin gold;within a;oneOf a;memberOf a;"
    "either a;unless a;before 2026-01-01;v in gold;customer.tier is gold;gold AND silver",
    "keyword": "default;Default;missing;exists;empty;not_null;isEmpty;upper case (a);len (a)",
    "control": "a\0;a\x01b;\x1b[0ma;a\x7f;a\x9fb;sil\u200bver;sil\xadver;a\u202eb;a\tb;a\rb;a\u2028b;a\ufffd;"
    '"a\0";si\u200dlver',
}
FOREIGN_HEADERS = (
    "in:tier;Input: tier;tier (string);tier: string;tier [text];[tier];`tier`;'tier';$tier;${tier};{{tier}};"
    "$.lines[0].sku;$..tier;lower(tier);a + b;a - b;a/b;tier ==;tier?;=A1;when tier;a and b;ti\0er;output1;1"
)
PLAIN_VALUES = (
    "R&D;Food & Drink;C++;C#;AB+;Yahoo!;a+b@example.com;N/A;#1;50% off;St. John's;"
    "Côte d’Ivoire;.pdf;/api/orders;US$;Gold - legacy;"
    "https://example.com/a;12:30;in progress;In Stock;Made in Italy;India;After sales;"
    "Like New;none;Missing parts;OR;IS;IN;SKU_1-A;Type: A;"
    "Trinidad and Tobago;北京（朝阳）;VIP（金）;می\u200cخواهم;हिन्दी;👩\u200d💻;€;m²;Over the counter;+49 30 1"
)


def load_rows(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return DecisionTable.loads(text.getvalue(), "t.csv")


@pytest.mark.parametrize("dialect", FOREIGN_CELLS)
def test_foreign_cell_is_rejected_with_its_address(dialect):
    def read_error(cell):
        try:
            return f"loaded as {load_single_cell(cell).as_data()['rules'][0]['conditions']}"
        except DefinitionError as error:
            return str(error)

    errors = {cell: read_error(cell) for cell in FOREIGN_CELLS[dialect].split(";")}
    assert {cell: error for cell, error in errors.items() if "t.csv:A2: " not in error} == {}


@pytest.mark.parametrize("value", PLAIN_VALUES.split(";"))
def test_plain_value_needs_no_quotes(value):
    assert load_single_cell(value).route({"v": value}) == "hit"


@pytest.mark.parametrize("value", ["a|b", "sil*", "not a", "None", "a or b"])
def test_quoted_cell_is_literal(value):
    assert [load_single_cell(f'"{value}"').route({"v": v}) for v in (value, "a")] == ["hit", "other"]


def test_zero_width_padding_is_ignored():
    table = load_rows(["tier\u200b", "action"], ["\ufeffgold\u200e", "a\u200b"], ["\u200b", "b"])
    assert [table.route({"tier": tier}) for tier in ("gold", "silver")] == ["a", "b"]


def test_workbook_control_character_escapes_are_decoded():
    content = build_workbook(["tier", "action"], ["gold", "a"])
    assert (
        DecisionTable.loads(rewrite_workbook(content, b"gold", b"gold_x000D_"), "t.xlsx").route(
            {"tier": "gold"}
        )
        == "a"
    )
    with pytest.raises(DefinitionError, match=r"Sheet!A2: .*U\+0001"):
        DecisionTable.loads(rewrite_workbook(content, b"gold", b"go_x0001_ld"), "t.xlsx")


@pytest.mark.parametrize("title", FOREIGN_HEADERS.split(";"))
def test_foreign_header_is_rejected_with_its_address(title):
    with pytest.raises(DefinitionError, match=r"t\.csv:B1: "):
        load_rows(["region", title, "queue"], ["north", "silver", "priority"], ["", "", "standard"])


@pytest.mark.parametrize(
    ("text", "address"),
    [
        *(
            (f"{policy},tier,queue\n1,a,x\n2,-,y\n", "A1")
            for policy in ("C", "C+", "P", "R", "O", "A", "Collect")
        ),
        ("Hit policy:,COLLECT\ntier,size,queue\na,1,x\n-,-,y\n", "A1"),
        ('U,tier,queue\n,"a, b","x, y"\n1,a,x\n2,-,y\n', "A2"),
        ('tier,queue\n"""a"",""b""","""x"",""y"""\na,x\n-,y\n', "B2"),
        ("tier,queue\nstring,string\na,x\n-,y\n", "B2"),
        ("Input,Output\ntier,queue\na,x\n-,y\n", "A1"),
        ("When,Then\ntier,queue\na,x\n-,y\n", "A1"),
        ("CONDITION,ACTION\ntier,queue\na,x\n-,y\n", "A1"),
        ("tier,queue\na,x\x01\n-,y\n", "B2"),
    ],
)
def test_foreign_layout_is_rejected_with_its_address(text, address):
    with pytest.raises(DefinitionError, match=rf"t\.csv:{address}: "):
        DecisionTable.loads(text, "t.csv")


@pytest.mark.parametrize("title", ["U", "F", "Unique", "FIRST", "Rule", "Rule #", "Hit policy: F"])
@pytest.mark.parametrize("first_number", [1, 10])
def test_rule_number_column_provides_the_ids(title, first_number):
    table = load_rows([title, "tier", "out:queue"], [first_number, '"a"', "'x'"], [20, "-", '"y"'])
    rule = table.decide({"tier": "a"})
    assert (rule.id, rule.label, table.route({"tier": "b"})) == (str(first_number), "x", "y")


@pytest.mark.parametrize(
    ("title", "field"),
    [
        ('"Weight (kg)"', "Weight (kg)"),
        ("A", "A"),
        ("condition", "condition"),
        ("owner's age", "owner's age"),
    ],
)
def test_header_names_its_field(title, field):
    assert load_rows([title, "action"], [1, "x"], [2, "y"], ["", "z"]).route({field: 2}) == "y"


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.text("ab1 _|*?%()$:/#!'\"-", min_size=1, max_size=6).filter(str.strip)
    | st.sampled_from(["None", "all", "output"])
)
def test_export_quotes_every_value_and_field_that_needs_it(text):
    table = build_table(("hit", (text.strip(), "eq", text)), default="other")
    assert DecisionTable.loads(dump_table(table, "t.csv"), "t.csv").route({text.strip(): text}) == "hit"
