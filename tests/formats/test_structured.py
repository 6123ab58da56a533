from decimal import Decimal

import pytest
from pydantic import TypeAdapter

from handrail.errors import InvalidInputError, LimitExceededError
from handrail.formats import structured


def test_yaml_scalars_are_not_coerced():
    text = "a: [no, on, 007, 12:30, 2026-01-31, 1e3, -4, TRUE, ~, '5', !!str 6]\n1: x"
    assert structured.loads(text) == {
        "a": ["no", "on", "007", "12:30", "2026-01-31", 1000.0, -4, True, None, "5", "6"],
        "1": "x",
    }


@pytest.mark.parametrize("text", ["[19.90, 12345678901234567.89]", "- 19.90\n- 12345678901234567.89"])
def test_decimal_keeps_its_digits_and_is_a_float(text):
    numbers = structured.loads(text)
    assert list(map(str, TypeAdapter(list[Decimal]).validate_python(numbers))) == [
        "19.90",
        "12345678901234567.89",
    ]
    assert numbers[0] * 0.5 == 9.95


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_parser_accepts_byte_order_marks(encoding):
    assert structured.loads("名: 值\r\n".encode(encoding)) == {"名": "值"}


def test_yaml_anchors_merge():
    assert structured.loads("a: &a {x: 1, y: 1}\nb: {y: 2, <<: *a}")["b"] == {"x": 1, "y": 2}


@pytest.mark.parametrize("text", ["a:\n  - 1\n  - b: 2\n", '{"a":\n[1,\n\t{"b": 2}]}'])
def test_parser_records_source_locations(text):
    parsed = structured.parse(text, "f")
    assert (
        parsed.format_location("a", 1, "b"),
        parsed.format_location("a", 1, "absent"),
        parsed.format_location("a"),
    ) == (
        "f:3",
        "f:3",
        "f:1",
    )


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("a: 1\na: 2", "f.yaml", 'f.yaml:2: the key "a" appears twice'),
        ('{"a": 1, "a": 2}', "f.json", '"a" appears twice'),
        ('{\n"a": 1,}', "f.json", "f.json:2: this is not valid JSON"),
        ("a:\n\tb: 1", "f.yaml", "f.yaml:2: .*tabs"),
        ("a: 1\n---\nb: 2", "f.yaml", "second document"),
        ("a: !custom x", "f.yaml", "tag"),
        ("a: &a [*a]", "f.yaml", "no finished anchor"),
        (b"a: 1\nb: caf\xe9", "f.yaml", "f.yaml:2: this is not UTF-8"),
        ("# nothing\n", "f.yaml", "is empty"),
    ],
)
def test_parser_reports_syntax_errors(text, name, message):
    with pytest.raises(InvalidInputError, match=message):
        structured.loads(text, name)


@pytest.mark.parametrize("inner", ["1", "x"])  # JSON, and YAML
def test_parser_limits_nesting_to_100_levels(inner):
    assert structured.loads("[" * 100 + inner + "]" * 100)
    for depth in (101, 100_000):
        with pytest.raises(LimitExceededError, match="100 levels"):
            structured.loads("[" * depth + inner + "]" * depth)


def test_yaml_aliases_count_towards_the_limits():
    wide = "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
    with pytest.raises(LimitExceededError, match="aliases expanded"):
        structured.loads("a0: &a0 x\n" + wide)
    deep = "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 120))
    with pytest.raises(LimitExceededError, match="100 levels"):
        structured.loads("a0: &a0 x\n" + deep)
