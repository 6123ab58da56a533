"""Random tables, and a plain scan that shares no code with the index or the prover."""

import itertools
import operator

from handrail import DecisionTable

WORDS = ["a", "b", "ab"]
# Every value that the rules below can tell apart. None is a missing field.
DOMAINS = {
    "x": [None, *(n / 2 for n in range(-1, 10))],
    "y": [None, *(n / 2 for n in range(-1, 10))],
    "tier": [None, *WORDS, "zzz"],
    "flag": [None, True, False],
}
TEXTS = [
    None,
    "zzz",
    *("".join(letters) for n in (1, 2, 3) for letters in itertools.product("abA ", repeat=n)),
]
_COMPARE = {
    name: getattr(operator, name.replace("te", "e")) for name in ("eq", "ne", "gt", "gte", "lt", "lte")
}


def build_table(*rules, default="other"):
    """Each rule is (label, condition, ...), and each condition (field, operator, value)."""
    entries = [
        {
            "id": f"r{n}",
            "action": label,
            "conditions": [
                dict(zip(("field", "operator", "value", "ignore_case"), c, strict=False)) for c in conditions
            ],
        }
        for n, (label, *conditions) in enumerate(rules, 1)
    ]
    return DecisionTable.of({"rules": entries + [{"id": "default", "action": default}] * bool(default)})


def generate_condition(rng, field, depth=0):
    if rng.random() < 0.12 and depth < 2:
        parts = [generate_condition(rng, field, depth + 1) for _ in range(rng.randint(1, 2))]
        return {"operator": rng.choice(["any_of", "none_of", "all_of"]), "value": parts}
    if rng.random() < 0.08:
        return {"operator": "exists", "value": rng.random() < 0.5}
    if field == "text" and rng.random() < 0.7:
        name = rng.choice(["contains", "contains", "starts_with", "matches"])
        return {
            "operator": name,
            "value": rng.sample([*WORDS, "A"], rng.randint(1, 2)),
            "ignore_case": rng.random() < 0.3,
        }
    values = {"tier": WORDS, "text": WORDS, "flag": [True, False]}.get(field, range(5))
    name = rng.choice(
        ["eq", "ne", "in", "not_in", *["gt", "gte", "lt", "lte", "between"] * (field in "xy") * 2]
    )
    several = name in ("in", "not_in", "between")
    return {"operator": name, "value": sorted(rng.sample(values, 2)) if several else rng.choice(values)}


def generate_rules(rng, count, fields=tuple(DOMAINS)):
    return [
        {
            "id": f"r{n}",
            "priority": rng.choice([0, 0, 0, 1, 5]),
            "conditions": [
                {"field": f, **generate_condition(rng, f)} for f in rng.choices(fields, k=rng.randint(1, 3))
            ],
            "action": rng.choice("pqr"),
        }
        for n in range(count)
    ] + [{"id": "default", "priority": 0, "conditions": [], "action": "p"}]


def enumerate_inputs(domains=DOMAINS):
    return [dict(zip(domains, values, strict=True)) for values in itertools.product(*domains.values())]


def is_satisfied(test, value):
    name, expected = test["operator"], test["value"]
    if name == "exists":
        return expected == (value is not None)
    if name in ("any_of", "all_of"):
        return (any if name == "any_of" else all)(is_satisfied(part, value) for part in expected)
    if value is None:
        return False
    if name == "none_of":
        return not any(is_satisfied(part, value) for part in expected)
    if name in _COMPARE:
        return _COMPARE[name](value, expected)
    if name == "between":
        return expected[0] <= value <= expected[1]
    if name in ("in", "not_in"):
        return (value in expected) == (name == "in")
    if test["ignore_case"]:
        value, expected = value.lower(), [word.lower() for word in expected]
    return any(value.startswith(word) if name == "starts_with" else word in value for word in expected)


def matches(rule, context):
    return all(is_satisfied(condition, context.get(condition["field"])) for condition in rule["conditions"])


def scan(rules, context):
    return max((rule for rule in rules if matches(rule, context)), key=lambda rule: rule["priority"])
