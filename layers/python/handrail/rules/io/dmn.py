"""Recognizes the header conventions of DMN and of similar tools, which would otherwise load as rules."""

import re
from collections.abc import Sequence

from handrail.suggestions import normalize_name

# Titles of a first column that numbers the rules. Under a first-match policy, the table decides as ours does.
_FIRST_MATCH_TITLES = re.compile(
    r"(?:hitpolicy:?)?(?:u|f|unique|first)|rule(?:#|no\.?|nr\.?|number)?|no|nr\.?|row"
)
_OTHER_POLICY_NAMES = r"any|priority|collect\w*|(?:rule|output)order"
_OTHER_POLICY_TITLES = re.compile(rf"[aprco]|c[+<>#]|hitpolicy.*|{_OTHER_POLICY_NAMES}")
_OTHER_POLICY_CAPTION = re.compile(rf"hitpolicy\W*(?:[prco]\b|(?!any)(?:{_OTHER_POLICY_NAMES}))")
_INPUT_GROUP = re.compile(r"(?i:inputs?|when|if|conditions)|CONDITION")
_OUTPUT_GROUP = re.compile(r"(?i:(?:outputs?|then|conclusions?) ?\d*|actions)|ACTION")
_TYPE_NAME = re.compile(
    r"string|text|number|integer|long|double|boolean|date|time|date ?(?:and )?time", re.IGNORECASE
)

UNSUPPORTED_POLICY = "only the hit policies U and F are supported: the first matching rule gives the label"


def is_rule_number_column(title: str, cells: Sequence[str]) -> bool:
    """Whether the first column, with this `title` and these `cells`, numbers the rules.

    Raises:
        ValueError: `title` is a hit policy under which the first match does not decide.
    """
    name = normalize_name(title)
    numbers = [cell for cell in cells if cell not in ("", title)]
    is_numbered = len(set(numbers)) == len(numbers) and all(re.fullmatch(r"[Rr]?\d+", n) for n in numbers)
    if _FIRST_MATCH_TITLES.fullmatch(name):
        starts_at_one = title in ("U", "F") and cells[:1] == ["1"]
        return starts_at_one or (is_numbered and bool(numbers) and cells[-1] != "")
    if _OTHER_POLICY_TITLES.fullmatch(name) and name != "priority" and is_numbered:
        is_sequence = numbers == [str(number) for number in range(1, len(numbers) + 1)]
        if len(name) > 1 or (title.isupper() and is_sequence and (not numbers or cells[-1] != "")):
            raise ValueError(f'{UNSUPPORTED_POLICY}. To test a field, call it "$.{title}"')
    return False


def has_unsupported_policy(cells: Sequence[str]) -> bool:
    """Whether a caption above the header names a hit policy other than first match."""
    return bool(_OTHER_POLICY_CAPTION.search(normalize_name(":".join(cells))))


def is_group_title(title: str, label_title: str) -> bool:
    """Whether a condition column's `title` marks inputs or a second output, and names no field."""
    marks_inputs = _INPUT_GROUP.fullmatch(title) and _OUTPUT_GROUP.fullmatch(label_title)
    return bool(marks_inputs or _OUTPUT_GROUP.fullmatch(title))


def is_type_row(cells: Sequence[str]) -> bool:
    """Whether the condition and label `cells` of a row give the type of each column."""
    return len(cells) > 1 and all(map(_TYPE_NAME.fullmatch, cells))
