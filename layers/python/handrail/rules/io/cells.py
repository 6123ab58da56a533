"""Parses and formats the condition in a spreadsheet cell."""

import re
import unicodedata
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from itertools import pairwise
from typing import Any

from handrail.formats import scalars
from handrail.rules import kinds
from handrail.rules.conditions import (
    Condition,
    MixedKindsError,
    combine_conditions,
    make_membership_condition,
)
from handrail.rules.io import literals

ANY = ("", "-", "–", "—", "－")

_SIGNS = {
    ">=": "gte",
    "<=": "lte",
    "!=": "ne",
    "==": "eq",
    "<>": "ne",
    "=>": "gte",
    "=<": "lte",
    ">": "gt",
    "<": "lt",
    "=": "eq",
    "≥": "gte",
    "≤": "lte",
    "≠": "ne",
    "≧": "gte",
    "≦": "lte",
}
_SIGN_BY_OPERATOR = {operator: sign for sign, operator in reversed(_SIGNS.items())}
_SIGN = "|".join(_SIGNS)
_CALL = r"(not in|not|in|any|exists|missing|i?(?:contains|starts_?with|matches))\s*\("
_QUOTED = r""""(?:[^"]|"")*"|'(?:[^']|'')*'"""
_BOUND = r"""(?:date\("[^"]*"\)|[^\[\]()\s][^\[\]()]{0,60}?)"""
_MAX_DEPTH = 20

_SIGN_AHEAD = re.compile(rf"\s*({_SIGN})")
_CALL_AHEAD = re.compile(rf"\s*{_CALL}(?:\s*\$\s*,)?", re.IGNORECASE)
_RANGE_AHEAD = re.compile(rf"\s*([\[(\]])\s*({_BOUND})\s*\.\.\s*({_BOUND})\s*([\])\[])")
_QUOTED_AHEAD = re.compile(rf"\s*(?:({_QUOTED})|date(?: and time)?\(\s*({_QUOTED})\s*\))(?!\w)")
_OR, _AND = re.compile(r"\s*(?:[,;]|or\b)", re.IGNORECASE), re.compile(r"\s*and\b", re.IGNORECASE)
_CLOSE, _END = re.compile(r"\s*\)"), re.compile(r"\s*\Z")
# "and" and "or" are ordinary words unless a condition follows them, and a comma may be part of a number.
_BARE_AHEAD = re.compile(
    rf"""(?:(?!\s(?:and|or)\s+(?:{_SIGN}|[\[\]("']|{_CALL}))(?:\([^()]*\)|(?<=\d),(?=\d)|[^,;()]))*""",
    re.IGNORECASE,
)
_BRACKETS_OR_COMMA = re.compile(r"[(（][^(（)）]*[)）]|(?<=\d)([,，、])(?=\d)")
_STRAY_SYNTAX = re.compile(r"""[<>=≤≥"`\[\]]|\.\.|^'|^\?$|^/.+/\w*$""")  # in an unquoted regular expression


def read_cell(
    text: str, decimal_mark: str | None, *, comma_lists: bool = False, as_text: bool = False
) -> Condition:
    """Parse a cell's condition, or raise ValueError with the cause.

    `comma_lists` says that 1,5 is two numbers. `as_text` reads bare numbers as codes, as in a text column.
    """
    literals.check_characters(text)
    try:
        return _CellParser(text, decimal_mark, comma_lists, as_text).parse()
    except MixedKindsError:
        if as_text:
            raise
        return read_cell(text, decimal_mark, as_text=True)


def write_cell(condition: Condition) -> str:
    """Format a condition as a cell's text, which never starts like a formula."""
    operator, operands = condition.operator, condition.operands
    if operator in ("eq", "in"):
        return _format_values(operands)
    if operator == "not_in":
        return f"not({_format_values(operands)})"
    if operator in _SIGN_BY_OPERATOR:
        return f"{_SIGN_BY_OPERATOR[operator]} {_format_values(operands)}"
    if operator == "between":
        return f"[{_format_value(operands[0])}..{_format_value(operands[1])}]"
    if operator == "exists":
        return "exists()" if operands[0] else "missing()"
    if operator == "all_of":
        parts = ((part.operator in ("any_of", "in"), write_cell(part)) for part in operands)
        return " and ".join(
            f"any({text})" if needs_group or (text[0].isalnum() and text[-1] != ")") else text
            for needs_group, text in parts
        )
    if operator in ("any_of", "none_of"):
        joined = (" or " if _is_range_by_comma(condition) else ", ").join(map(write_cell, operands))
        return joined if operator == "any_of" else f"not({joined})"
    arguments = ", ".join(_format_value(value, quote=True) for value in operands)
    return f"{'i' * condition.ignore_case}{operator}({arguments})"


def _is_range_by_comma(condition: Condition) -> bool:
    """Detect a disjunction such as `>= 10, < 20`, which was probably meant as a range."""
    if condition.operator != "any_of" or len(condition.operands) != 2:
        return False
    low, high = sorted(condition.operands, key=lambda part: part.operator)
    return low.operator in ("gt", "gte") and high.operator in ("lt", "lte") and low.keys < high.keys


def _format_values(values: tuple[Any, ...]) -> str:
    return ", ".join(map(_format_value, values))


def _format_value(value: Any, *, quote: bool = False) -> str:
    if isinstance(value, str):
        is_word = re.fullmatch(r"(?i)(?!(?:true|false|and|or)$)[^\W\d]\w*", value)
        plain = is_word and literals.is_literal_value(value)
        is_stable = value.translate(scalars.PLAIN_SIGNS) == value and not scalars.parse_number_candidates(
            value
        )
        return value if plain and is_stable and not quote else literals.quote_text(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, date):
        return value.isoformat()
    digits = kinds.format_number(value)
    return digits + "0" if re.search(r"\.\d{3}$", digits) else digits  # 1.2340 cannot be taken for 1234


def _split_between_digits(text: str) -> list[str]:
    """Split at each comma that is between two digits and outside brackets."""
    commas = [match.start() for match in _BRACKETS_OR_COMMA.finditer(text) if match[1]]
    if not commas:
        return [text]
    return [text[start + 1 : end] for start, end in pairwise([-1, *commas, len(text)])]


def _require_literal(text: str) -> str:
    if not literals.is_literal_value(text):
        raise ValueError(
            f"{text!r:.80} is neither a condition nor a plain value. Write a condition such as a, b or "
            'not(a), >= 5, starts_with("a"), matches("a.*"), missing(), or - for any value. '
            "If it is text, put it in quotes"
        )
    return text


class _CellParser:
    def __init__(self, text: str, decimal_mark: str | None, comma_lists: bool, as_text: bool) -> None:
        self.original = unicodedata.normalize("NFC", text)
        self.text = self.original.translate(scalars.PLAIN_SIGNS)
        self.decimal_mark, self.comma_lists, self.as_text = decimal_mark, comma_lists, as_text
        self.offset = self.depth = 0

    def parse(self) -> Condition:
        if "..." in self.text and re.match(r"""[^"']*\d\.{3}\d""", self.text):
            raise ValueError("three dots could exclude the end or start a fraction. Write [1..5] or [1..5)")
        if (
            (bounds := self.text.split(".."))
            and len(bounds) == 2
            and all(scalars.parse_number_candidates(b.strip()) for b in bounds)
        ):
            return Condition("between", [self.parse_scalar(bound.strip()) for bound in bounds])
        condition = combine_conditions("any_of", self.parse_list(self.parse_conjunction))
        if not self.consume(_END):
            raise self.make_syntax_error()
        if _is_range_by_comma(condition) and not re.search(r"(?i)\bor\b|any", self.text):
            low, high = map(write_cell, condition.operands)
            raise ValueError(f'a comma means "or", so every value would pass. Write {low} and {high}')
        return condition

    def consume(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.offset):
            self.offset = match.end()
        return match

    def parse_list(self, read: Callable[[], Any]) -> list[Any]:
        items = [read()]
        while self.consume(_OR):
            items.append(read())
        return items

    def parse_conjunction(self) -> Condition:
        conditions = [self.parse_condition()]
        while self.consume(_AND):
            conditions.append(self.parse_condition())
        return combine_conditions("all_of", conditions)

    def parse_condition(self) -> Condition:
        if match := self.consume(_RANGE_AHEAD):
            low, high = (
                self.parse_scalar(bound.removeprefix('date("').removesuffix('")'))
                for bound in match.group(2, 3)
            )
            if (match[1], match[4]) == ("[", "]"):
                return Condition("between", [low, high])
            ends = [
                Condition("gte" if match[1] == "[" else "gt", [low]),
                Condition("lte" if match[4] == "]" else "lt", [high]),
            ]
            return Condition("all_of", ends)
        if match := self.consume(_CALL_AHEAD):
            return self.parse_call(match[1].lower().replace("startswith", "starts_with"))
        if match := self.consume(_SIGN_AHEAD):
            if match[1] == "=" and re.match(r"\$?[A-Z]{1,3}\$?\d|[A-Z.]+\(", self.text[self.offset :]):
                raise ValueError(
                    "this is a formula, not its result. Save the values, or put the text in quotes"
                )
            return Condition(_SIGNS[match[1]], self.parse_values(allow_list=False))
        return make_membership_condition(self.parse_values(allow_list=True))

    def parse_call(self, name: str) -> Condition:
        self.depth += 1
        if self.depth > _MAX_DEPTH:
            raise ValueError(f"brackets are nested more than {_MAX_DEPTH} deep")
        if name in ("exists", "missing"):
            condition = Condition("exists", [name == "exists"])
        elif name in ("not", "not in", "in", "any"):
            condition = combine_conditions(
                "none_of" if "not" in name else "any_of", self.parse_list(self.parse_conjunction)
            )
        else:
            needles = self.parse_list(lambda: self.parse_search_operand(name))
            if name.endswith("matches") and len(needles) > 1 and re.fullmatch("[imsx]+", needles[-1]):
                raise ValueError("matches takes patterns, not flags. To ignore case, write imatches")
            condition = Condition(name.removeprefix("i"), needles, ignore_case=name[0] == "i")
        if not self.consume(_CLOSE):
            raise self.make_syntax_error()
        self.depth -= 1
        return condition

    def parse_search_operand(self, function: str) -> Any:
        if match := self.consume_quoted():
            return self.strip_quotes(match)
        text = self.consume_bare_text()
        if function.endswith("matches") and not _STRAY_SYNTAX.search(text):
            return text
        if function == "contains" and not self.as_text and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", text):
            return Decimal(text)
        return _require_literal(text)

    def parse_values(self, *, allow_list: bool) -> list[Any]:
        if match := self.consume_quoted():
            text = self.strip_quotes(match)
            if match[2] and not kinds.parse_iso_datetime(text):
                raise ValueError(f"{text!r:.80} is not a date in the form YYYY-MM-DD")
            return [kinds.parse_iso_datetime(text) or text]
        text = self.consume_bare_text()
        parts = _split_between_digits(text)  # `consume_bare_text` has stopped at any other comma
        if len(parts) > 1 and allow_list and self.is_list(text, parts):
            return [self.parse_scalar(part) for part in parts]
        return [self.parse_scalar(text)]

    def is_list(self, text: str, parts: list[str]) -> bool:
        """Whether the commas between digits separate values."""
        candidates = scalars.parse_number_candidates(text)
        if self.as_text or not candidates or "、" in text:
            return True
        if not re.fullmatch(r"-?[\d,]+", text.translate(scalars.PLAIN_SIGNS)) or not all(
            map(scalars.parse_number_candidates, parts)
        ):
            return False
        if self.decimal_mark == "," and "," in candidates:
            return False
        if self.comma_lists and "." not in candidates:
            return True
        number = candidates.get(".", candidates.get(","))
        raise ValueError(f'"{text}" could be one number or several. Write {number:f} or {", ".join(parts)}')

    def consume_quoted(self) -> re.Match[str] | None:
        """Consume a quoted text. Within plain quotes, curly quotes are part of the text."""
        if match := _QUOTED_AHEAD.match(self.original, self.offset):
            self.offset = match.end()
        return match or self.consume(_QUOTED_AHEAD)

    def strip_quotes(self, match: re.Match[str]) -> str:
        start, end = match.span(match.lastindex or 0)
        quote = self.original[start]
        return self.original[start + 1 : end - 1].replace(quote * 2, quote)

    def consume_bare_text(self) -> str:
        start = self.offset
        self.consume(_BARE_AHEAD)
        text = self.original[start : self.offset].strip()
        if not text:
            raise self.make_syntax_error()
        if re.search(r"[\t\n\r]", text):
            raise ValueError(
                "a tab or line break could separate values or belong to one. Use commas, or quotes"
            )
        return text.replace("\xa0", " ")

    def parse_scalar(self, text: str) -> Any:
        if not self.as_text:
            if (word := text.translate(scalars.PLAIN_SIGNS).lower()) in ("true", "false"):
                return word == "true"
            if (number := scalars.parse_number(text, self.decimal_mark)) is not None:
                return number
            if timestamp := scalars.parse_datetime(text):
                return timestamp
        if text == "*":
            raise ValueError("* could mean any value or a star. Write - for any, or put it in quotes")
        if text in ("null", *ANY):
            raise ValueError(
                f'"{text}" is not a value. For a missing field write missing(); for text, use quotes'
            )
        return _require_literal(text)

    def make_syntax_error(self) -> ValueError:
        rest = self.original[self.offset :].strip()
        return ValueError(
            f"{self.original!r:.80} " + (f"cannot be read from {rest!r:.40}" if rest else "ends too soon")
            + ". If it is text, put it in quotes"
        )  # fmt: skip
