"""Converts between a table and the data that YAML and JSON hold."""

import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

from handrail.errors import DefinitionError, LimitExceededError, Problem
from handrail.formats.structured import Keys, Parsed
from handrail.rules import kinds
from handrail.rules.conditions import (
    GROUPS,
    OPERATORS,
    SEARCHES,
    Condition,
    Rule,
    combine_conditions,
    make_membership_condition,
)
from handrail.suggestions import suggest_name

MAX_RULES = 100_000
ID_CELL = "\0id"  # in place of a field, locates the id of a rule
MAX_PROBLEMS = 100

_encode = json.JSONEncoder(ensure_ascii=False).encode


class _LocatedError(ValueError):
    def __init__(self, message: str, *keys: str | int) -> None:
        super().__init__(message)
        self.keys: Keys = keys


def check_count(count: int, name: str) -> None:
    if count > MAX_RULES:
        raise LimitExceededError(f"{name} has more than {MAX_RULES:,} rules, the limit")


def read_rules(parsed: Parsed) -> tuple[list[Rule], list[str] | None]:
    """Return the rules and the declared labels, or raise DefinitionError with every rule's problems."""
    data = parsed.data
    try:
        _expect_keys(data, "a table", ("rules",), ("labels", "name", "description", "version"))
        if not isinstance(data["rules"], list) or not data["rules"]:
            raise _LocatedError('"rules" must be a list of at least one rule', "rules")
        labels = data.get("labels")
        if labels is not None:
            if not isinstance(labels, list):
                raise _LocatedError('"labels" must be a list', "labels")
            labels = [_parse_name(label, "labels") for label in labels]
    except _LocatedError as error:
        raise DefinitionError([Problem(parsed.format_location(*error.keys), str(error))]) from None
    check_count(len(data["rules"]), parsed.name)
    rules, problems = [], []
    known: dict[str, Condition] = {}
    for index, entry in enumerate(data["rules"]):
        try:
            rules.append(_parse_rule(entry, index, known))
        except _LocatedError as error:
            problems.append(Problem(parsed.format_location("rules", index, *error.keys), str(error)))
            if len(problems) == MAX_PROBLEMS:
                break
    if problems:
        raise DefinitionError(problems)
    return rules, labels


def as_data(rules: Iterable[Rule], labels: Sequence[str] | None = None) -> dict[str, Any]:
    entries = [
        {
            "id": rule.id,
            **({"description": rule.description} if rule.description else {}),
            **({"priority": rule.priority} if rule.priority else {}),
            "conditions": [
                {"field": field, **serialize_condition(part)}
                for field, condition in rule.conditions.items()
                for part in (condition.operands if condition.operator == "all_of" else [condition])
            ],
            "action": rule.label,
        }
        for rule in rules
    ]
    return {"labels": list(labels), "rules": entries} if labels else {"rules": entries}


def serialize_condition(condition: Condition) -> dict[str, Any]:
    value = (
        [serialize_condition(part) for part in condition.operands]
        if condition.operator in GROUPS
        else list(condition.operands)
    )
    single = len(value) == 1 and condition.operator not in GROUPS
    data = {"operator": condition.operator, "value": value[0] if single else value}
    return data | {"ignore_case": True} if condition.ignore_case else data


def as_json(data: Any) -> str:
    """Format one line of JSON with each Decimal as an exact number, which `json` cannot write."""
    if isinstance(data, dict):
        return "{" + ", ".join(f"{as_json(key)}: {as_json(value)}" for key, value in data.items()) + "}"
    if isinstance(data, list | tuple):
        return "[" + ", ".join(map(as_json, data)) + "]"
    if isinstance(data, Decimal):
        return format(data, "f")
    return _encode(data.isoformat() if isinstance(data, date) else data)


def _parse_rule(entry: Any, index: int, known: dict[str, Condition]) -> Rule:
    _expect_keys(entry, "a rule", ("action",), ("id", "priority", "conditions", "description"))
    priority, entries = entry.get("priority", 0), entry.get("conditions") or []
    if type(priority) is not int:
        raise _LocatedError(
            f"the priority must be a whole number without quotes, not {priority!r}", "priority"
        )
    if not isinstance(entries, list):
        raise _LocatedError('"conditions" must be a list: start each with "- "', "conditions")
    conditions: dict[str, Condition] = {}
    for number, item in enumerate(entries):
        try:
            _expect_keys(item, "a condition", ("field", "operator"), ("value", "ignore_case"))
            field, value = _parse_name(item["field"], "field"), item.get("value", ...)
            # Tables repeat themselves; equal conditions are built, stored and indexed once.
            cache_key = repr((item["operator"], value, item.get("ignore_case")))
            condition = known[cache_key] = known.get(cache_key) or _parse_condition(item)
            conditions[field] = (
                combine_conditions("all_of", [conditions[field], condition])
                if field in conditions
                else condition
            )
        except ValueError as error:
            raise _LocatedError(str(error), "conditions", number, *getattr(error, "keys", ())) from None
    rule_id = _parse_name(entry.get("id", f"rule_{index + 1}"), "id")
    label = _parse_name(entry["action"], "action")
    return Rule(rule_id, label, conditions, priority, index, str(entry.get("description") or ""))


def _parse_condition(item: Mapping[str, Any]) -> Condition:
    operator, ignore_case = item["operator"], item.get("ignore_case", False)
    if operator not in OPERATORS:
        suggestion = suggest_name(str(operator), OPERATORS) or f" Known: {', '.join(OPERATORS)}."
        if "contains" in str(operator):
            suggestion += " To ignore case, add ignore_case: true."
        raise _LocatedError(f'"{operator}" is not an operator.{suggestion}', "operator")
    value = item.get("value", True if operator == "exists" else None)
    if not isinstance(ignore_case, bool) or (operator == "exists" and not isinstance(value, bool)):
        raise ValueError("exists and ignore_case take true or false, without quotes")
    values = value if isinstance(value, list) else [value]
    if operator in GROUPS:
        for inner in values:
            _expect_keys(inner, f"a part of {operator}", ("operator",), ("value", "ignore_case"))
        return combine_conditions(operator, [_parse_condition(inner) for inner in values])
    if operator in ("in", "not_in") and not isinstance(value, list):
        raise ValueError(f"{operator} needs a list, such as [a, b]")
    if operator == "between" and len(values) != 2:
        raise ValueError("between needs the lowest and the highest value, such as [10, 20]")
    if isinstance(value, list) and operator not in ("in", "not_in", "between", *SEARCHES):
        raise ValueError(f"{operator} takes one value. For a list, use in or not_in")
    operands = [_parse_operand(value, dates=operator not in SEARCHES) for value in values]
    if operator in ("in", "not_in") and not ignore_case:
        return make_membership_condition(operands, negated=operator == "not_in")
    return Condition(operator, operands, ignore_case)


def _parse_operand(value: Any, *, dates: bool) -> Any:
    if isinstance(value, str):
        return (dates and kinds.parse_iso_datetime(value)) or unicodedata.normalize("NFC", value)
    if isinstance(value, float):
        return Decimal(str(value))
    if value is None:
        raise ValueError('the condition needs a value. To test for a missing field, use "exists" with false')
    if not isinstance(value, int | Decimal | date):
        raise ValueError(
            f"a value is text, a number, a date, true or false, and not {kinds.describe_value(value)}"
        )
    return value


def _parse_name(value: Any, key: str) -> str:
    if type(value) not in (str, int) or not str(value).strip():
        raise _LocatedError(f'"{key}" needs a name, and has {"none" if value is None else repr(value)}', key)
    return unicodedata.normalize("NFC", str(value).strip())


def _expect_keys(entry: Any, description: str, required: tuple[str, ...], optional: tuple[str, ...]) -> None:
    if not isinstance(entry, dict):
        raise _LocatedError(f"{description} must be a mapping with {' and '.join(required)}")
    for key in entry:
        if key not in required and key not in optional:
            known = (*required, *optional)
            suggestion = suggest_name(str(key), known) or f" It has: {', '.join(known)}."
            raise _LocatedError(f'{description} has no "{key}".{suggestion}', key)
    for key in required:
        if key not in entry:
            raise _LocatedError(f'{description} needs "{key}"')
