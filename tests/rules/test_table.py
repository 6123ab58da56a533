from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum

import pytest
from pydantic import BaseModel

from handrail import DecisionTable
from handrail.errors import DefinitionError, LimitExceededError, UnroutableContextError
from handrail.rules.analysis.diff import diff
from handrail.rules.check import check
from tests.support.rule_oracle import build_table


class Colour(Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("condition", "passing", "failing"),
    [
        (("eq", 0.1), [0.1, Decimal("0.10")], [Decimal("0.100000000000000001"), 1]),
        (("gt", 0.1), [Decimal("0.100000000000000001"), 10**30], [0.1, Decimal("0.099999999999999999999")]),
        (("eq", 2**53 + 1), [2**53 + 1], [2**53, 2**53 + 2]),
        (("between", [1, 5]), [1, 5.0], [0.999, 6]),
        (("ne", "a"), ["b", ""], ["a"]),
        (("not_in", [1, 2]), [3], [1.0]),
        (("eq", "red"), [Colour.RED], ["Red"]),
        (("eq", "café"), ["cafe\u0301"], ["cafe"]),
        (("contains", "urgent"), ["not urgent", ["urgent", "x"]], ["URGENT", ["not urgent"]]),
        (("contains", ["straße", "x"], True), ["STRASSE 1"], ["road"]),
        (("contains", 5), [[5.0]], [[55], []]),
        (("starts_with", "A-"), ["A-1"], ["xA-"]),
        (("matches", r"\d{3}$"), ["no. 123"], ["123 x"]),
        (("exists", True), [0, False, "", {}], []),
        (("lte", "2026-01-31"), [date(2026, 1, 31), datetime(2026, 1, 31, 23), "2025-12-01"], ["2026-02-01"]),
        (
            ("gt", "2026-01-31T12:00:00+01:00"),
            [datetime(2026, 1, 31, 11, 1, tzinfo=UTC)],
            ["2026-01-31T11:00Z"],
        ),
    ],
)
def test_table_evaluates_operators(condition, passing, failing):
    table = build_table(("hit", ("v", *condition)))
    assert [table.route({"v": value}) for value in passing] == ["hit"] * len(passing)
    assert {table.route(context) for context in [{}, {"v": None}, *({"v": v} for v in failing)]} == {"other"}


@pytest.mark.parametrize(
    ("condition", "value"),
    [
        (("gt", 5), "6"),
        (("gt", 5), True),
        (("gt", 5), float("nan")),
        (("gt", 5), Decimal("sNaN")),
        (("eq", True), 1),
        (("ne", "a"), 1),
        (("in", ["a", "b"]), ["a"]),
        (("contains", "a"), {"a": 1}),
        (("lt", "2026-01-31"), "soon"),
        (("lt", "2026-01-31T00:00:00Z"), datetime(2026, 1, 1)),
    ],
)
def test_table_never_defaults_on_a_type_mismatch(condition, value):
    with pytest.raises(UnroutableContextError, match='field "v" is') as caught:
        build_table(("hit", ("v", *condition))).route({"v": value})
    assert caught.value.details["field"] == "v"


def test_table_paths_reach_into_mappings_models_dataclasses_and_lists():
    @dataclass
    class Line:
        sku: str

    class Order(BaseModel):
        order_lines: list[Line]

    table = build_table(("hit", ("Order Lines.0.sku", "eq", "a")))
    assert table.route(Order(order_lines=[Line("a")])) == table.route({"orderLines": [{"SKU": "a"}]}) == "hit"
    assert table.route(Order(order_lines=[])) == "other"
    with pytest.raises(UnroutableContextError, match="has no fields"):
        table.route({"order_lines": ["a"]})
    with pytest.raises(UnroutableContextError, match="could be any of"):
        table.route({"order_lines": [], "ORDER_LINES": []})


def test_table_dotted_field_also_finds_a_flat_key():
    assert build_table(("hit", ("a.b", "eq", 1))).route({"a.b": 1}) == "hit"


def test_table_tries_the_default_last_unless_prioritized():
    rules = [{"action": "rest"}, {"action": "hit", "conditions": [{"field": "x", "operator": "exists"}]}]
    table = DecisionTable.of({"rules": rules})
    assert (table.route({"x": 1}), [f.code for f in check(table)]) == ("hit", ["early_default"])
    rules[0]["priority"] = 9
    table = DecisionTable.of({"rules": rules})
    assert (table.route({"x": 1}), [f.code for f in check(table)]) == ("rest", ["unreachable"])


def test_table_without_a_default_is_unroutable_on_no_match():
    with pytest.raises(UnroutableContextError, match="no default"):
        build_table(("hit", ("x", "eq", 1)), default=None).route({"x": 2})


def test_table_reports_every_error_with_its_line():
    text = """\
rules:
  - conditions: [{field: x, operator: gtee, value: 1}]
    action: a
  - condition: []
    action: a
  - conditions:
      - {field: x, operator: gt, value: "5"}
    action: a
  - conditions: [{field: x, operator: matches, value: "("}]
    action: a
  - action:
"""
    with pytest.raises(DefinitionError) as caught:
        DecisionTable.loads(text, "t.yaml")
    assert [problem.source for problem in caught.value.problems] == [f"t.yaml:{n}" for n in (2, 4, 7, 9, 11)]
    assert 'Did you mean "gte"?' in str(caught.value)
    assert 'Did you mean "conditions"?' in str(caught.value)


def test_table_duplicate_ids_unknown_labels_and_mixed_types_are_rejected():
    with pytest.raises(DefinitionError, match=r'(?s)"a" is already used.*"ok2", which is not among'):
        DecisionTable.of(
            {"labels": ["ok"], "rules": [{"id": "a", "action": "ok"}, {"id": "a", "action": "ok2"}]}
        )
    with pytest.raises(DefinitionError, match="compared as text here, but as a number"):
        build_table(("a", ("x", "gt", 1)), ("b", ("x", "eq", "n/a")))


def test_table_too_many_rules_are_rejected():
    with pytest.raises(LimitExceededError, match="100,000"):
        DecisionTable.of({"rules": [{"action": "a"}] * 100_001})


def test_table_digest_ignores_formatting():
    digest = build_table(("a", ("x", "in", [Decimal("1.50")]))).sha256
    assert (
        digest == build_table(("a", ("x", "eq", 1.5))).sha256 != build_table(("a", ("x", "eq", "1.5"))).sha256
    )


@pytest.mark.parametrize(
    ("conditions", "dead"),
    [
        ([("lt", 10), ("gte", 10), ("between", [5, 15])], ("r3", "r1", "r2")),
        ([("lt", 10), ("gt", 10), ("between", [5, 15])], None),
        ([("lte", "2026-01-31"), ("gte", "2026-02-01"), ("gt", "2026-01-01")], ("r3", "r1", "r2")),
        ([("contains", "card", True), ("contains", "lost Card")], ("r2", "r1")),
        ([("contains", "card"), ("contains", "lost card", True)], None),
        ([("contains", "a"), ("starts_with", "b"), ("starts_with", ["xa", "bc"])], ("r3", "r1", "r2")),
        ([("starts_with", "A-"), ("in", ["A-1", "A-2"])], ("r2", "r1")),
        ([("matches", "a+"), ("matches", "a+")], ("r2", "r1")),
    ],
)
def test_check_names_the_rules_that_shadow_a_dead_rule(conditions, dead):
    findings = check(build_table(*(("same", ("v", *condition)) for condition in conditions)))
    assert [finding.rules for finding in findings] == ([dead] if dead else [])


def test_check_does_not_treat_a_prefix_item_as_covering():
    table = build_table(("a", ("tags", "contains", "urgent")), ("b", ("tags", "contains", "not_urgent")))
    [overlap] = check(table, lists=["tags"])
    assert overlap.example == {"tags": ["urgent", "not_urgent"]}


def test_check_reports_overlaps_and_confusable_values():
    [overlap] = check(build_table(("a", ("v", "matches", r"^INV-\d{4}")), ("b", ("v", "contains", "late"))))
    assert overlap.example == {"v": "INV-0000 late"}
    [lookalike] = check(build_table(("a", ("v", "eq", "Gold")), ("b", ("v", "eq", "gold"))))
    assert lookalike.code == "lookalike"


def test_diff_reports_lost_routes_and_changed_types():
    old = build_table(("a", ("x", "gt", 1)))
    [change] = diff(old, build_table(("a", ("x", "gt", 1)), default=None)).changes
    assert (change.old_label, change.new_label) == ("other", None)
    retyped = diff(old, build_table(("a", ("x", "eq", "one"))))
    assert (retyped.retyped, retyped.complete) == (["x"], False)
