import itertools
import random

import pytest

from handrail import DecisionTable
from handrail.rules import index
from handrail.rules.analysis.diff import diff
from handrail.rules.check import check, explain
from handrail.rules.io.export import dump_table
from tests.support.rule_oracle import DOMAINS, TEXTS, enumerate_inputs, generate_rules, matches, scan

INPUTS = enumerate_inputs()
TEXT_INPUTS = enumerate_inputs({"text": TEXTS, "flag": DOMAINS["flag"]})


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(index, "BLOCK_SIZE", 5)
    monkeypatch.setattr(index, "_MAX_UNINDEXED_SEARCHES", 0)


def filter_findings(findings, *codes):
    return [finding for finding in findings if finding.code in codes]


@pytest.mark.parametrize("seed", range(20))
def test_index_and_explanation_match_a_linear_scan(seed):
    rng = random.Random(seed)
    rules = generate_rules(rng, 25, (*DOMAINS, "text"))
    table = DecisionTable.of({"rules": rules})
    for context in rng.sample(INPUTS, 150):
        context = context | {"text": rng.choice(TEXTS)}
        assert table.decide(context).id == explain(table, context)[-1].rule == scan(rules, context)["id"]


@pytest.mark.parametrize("seed", range(25))
def test_checker_matches_exhaustive_search(seed):
    rules = generate_rules(random.Random(seed), 14)
    findings = check(DecisionTable.of({"rules": rules}))
    matched = {
        rule["id"]: {n for n, context in enumerate(INPUTS) if matches(rule, context)} for rule in rules
    }
    taken, live = set(), []
    for rule in sorted(rules[:-1], key=lambda rule: -rule["priority"]):
        live += [rule] if matched[rule["id"]] - taken else []
        taken |= matched[rule["id"]]

    assert {f.rules[0] for f in filter_findings(findings, "contradiction")} == {
        name for name in matched if not matched[name]
    }
    dead = {f.rules[0] for f in filter_findings(findings, "contradiction", "unreachable")}
    assert dead == {rule["id"] for rule in rules[:-1] if rule not in live}
    for finding in filter_findings(findings, "unreachable"):
        assert matched[finding.rules[0]] <= set().union(*(matched[name] for name in finding.rules[1:]))
    assert {f.rules for f in filter_findings(findings, "overlap")} == {
        (a["id"], b["id"])
        for a, b in itertools.combinations(live, 2)
        if a["priority"] == b["priority"]
        and a["action"] != b["action"]
        and matched[a["id"]] & matched[b["id"]]
    }
    for finding in filter_findings(findings, "overlap"):
        assert all(matches(rule, finding.example) for rule in rules if rule["id"] in finding.rules)


@pytest.mark.parametrize("seed", range(40))
def test_checker_is_sound_for_text_searches(seed):
    rules = generate_rules(random.Random(seed), 10, ("text", "text", "flag"))
    findings = check(DecisionTable.of({"rules": rules}))
    winners = {scan(rules, context)["id"] for context in TEXT_INPUTS}
    assert not winners & {f.rules[0] for f in filter_findings(findings, "contradiction", "unreachable")}
    for finding in filter_findings(findings, "overlap"):
        assert all(matches(rule, finding.example) for rule in rules if rule["id"] in finding.rules)


@pytest.mark.parametrize("seed", range(15))
def test_diff_lists_every_pair_of_rules_between_which_a_label_changes(seed):
    rng = random.Random(seed)
    old = generate_rules(rng, 7)
    new = [rng.choice([kept, kept, other]) for kept, other in zip(old, generate_rules(rng, 7), strict=True)]
    new.insert(rng.randrange(6), new.pop(rng.randrange(7)))
    result = diff(DecisionTable.of({"rules": old}), DecisionTable.of({"rules": new}))

    pairs = ((scan(old, context), scan(new, context)) for context in INPUTS)
    expected = {(a["id"], b["id"]) for a, b in pairs if a["action"] != b["action"]}
    assert result.complete
    assert sorted((change.old_rule, change.new_rule) for change in result.changes) == sorted(expected)
    for change in result.changes:
        assert (scan(old, change.example)["id"], scan(new, change.example)["id"]) == (
            change.old_rule,
            change.new_rule,
        )


@pytest.mark.parametrize("name", ["t.yaml", "t.json", "t.csv", "t.xlsx"])
@pytest.mark.parametrize("seed", range(5))
def test_table_formats_decide_identically(seed, name):
    rng = random.Random(seed)
    rules = generate_rules(rng, 40, (*DOMAINS, "text"))
    table = DecisionTable.loads(dump_table(DecisionTable.of({"rules": rules}), name), name)
    for context in rng.sample(INPUTS, 50):
        context = context | {"text": rng.choice(TEXTS)}
        assert table.decide(context).id == scan(rules, context)["id"]
