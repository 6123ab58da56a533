"""Parses numbers and dates as people type them. An ambiguous form raises ValueError."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal

from handrail.formats.excerpts import format_excerpt

# One character for one, so that a position in the translation is a position in the original.
PLAIN_SIGNS = {
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},
    **str.maketrans("\u3000\xa0\u202f\u2009−“”„‘’、【】￥", '    -"""\'\',[]¥'),
}
CURRENCY = r"(?:US\$|[$€£¥₹₩₽元]|USD|EUR|GBP|CNY|RMB|JPY|CHF)"

_AMOUNT = re.compile(
    rf"(?P<sign>[-+]?)(?:{CURRENCY} ?(?P<late>-?))?(?P<digits>[.]?[0-9](?:[0-9.,' ]*[0-9])?)"
    rf"(?P<exponent>[eE][-+]?[0-9]{{1,3}})? ?(?:(?P<percent>%)|{CURRENCY})?"
)
_NUMBER_PATTERNS = {
    decimal_mark: re.compile(
        rf"(?:0?|[1-9]\d*|[1-9]\d{{0,2}}([{other}' ])\d{{3}}(?:\1\d{{3}})*)(?:[{decimal_mark}]\d+)?"
    )
    for decimal_mark, other in (".,", ",.")
}
_YEAR_FIRST = re.compile(r"(\d{4}) ?[-/.年] ?(\d\d?) ?[-/.月] ?(\d\d?)日?")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})")
_DATE_AND_TIME = re.compile(r"(.{8,20}?)[T ](\d\d?:\d\d[\d:.]*(?:Z|[-+]\d\d:?\d\d)?)")
_MONTH_NAMED = ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y")


def parse_number_candidates(text: str) -> dict[str, Decimal]:
    """Return the number for each decimal mark that `text` could use. A code such as 007 has none."""
    amount = _AMOUNT.fullmatch(text.translate(PLAIN_SIGNS)) if len(text) < 400 else None
    found = {}
    for decimal_mark, pattern in _NUMBER_PATTERNS.items():
        if amount and pattern.fullmatch(amount["digits"]):
            digits = re.sub(rf"[^\d{decimal_mark}]", "", amount["digits"]).replace(",", ".")
            exponent = int((amount["exponent"] or "e0")[1:]) - 2 * bool(amount["percent"])
            found[decimal_mark] = Decimal(f"{amount['late'] or amount['sign']}{digits}e{exponent}")
    return found


def parse_number(text: str, decimal_mark: str | None) -> Decimal | None:
    """Parse a number, with the file's `decimal_mark` if known. Return None if `text` is not one."""
    found = parse_number_candidates(text)
    if len(set(found.values())) < 2:
        return next(iter(found.values()), None)
    if decimal_mark:
        return found[decimal_mark]
    small, large = sorted(found.values(), key=abs)
    cause = "and nothing else in the file shows its decimal mark"
    raise ValueError(
        format_excerpt(
            f'"{text}" could be {small:f} or {large:f}, {cause}. Write {large:f} or {small:f}0',
            f"this number is ambiguous, {cause}. Remove its group mark, or add a decimal place",
        )
    )


def strip_leading_zeros(text: str) -> str:
    """Turn a code such as 007 into a number's digits, where a number is expected."""
    return re.sub(r"^0+(?=\d+$)", "", text)


def parse_typed_number(text: str, locale_mark: str) -> Decimal:
    """Parse a form's field like a cell. `locale_mark` is the decimal mark of the user's locale.

    Raises:
        ValueError: `text` is not a number, or its one separator could be a decimal mark or a group mark.
    """
    text = strip_leading_zeros(text.strip())
    if (number := parse_number(text, ".")) is None:
        raise ValueError(f"{text[:40]!r} is not a number")
    plain_text = text.translate(PLAIN_SIGNS)
    # A fraction is rarely typed with a trailing zero, so 12.000 suggests a group mark in any locale.
    if number != parse_number(text, ",") and (locale_mark != "." or re.search(r"\.\d\d0", plain_text)):
        separator = "comma" if "," in plain_text else "point"
        small, large = sorted((each.normalize() for each in parse_number_candidates(text).values()), key=abs)
        suffix = "0" if small.as_tuple().exponent == -3 else ""  # a fourth decimal rules out a digit group
        raise ValueError(
            f'"{text}" is ambiguous: the {separator} may mark decimals or thousands. '
            f"Write {large:f} or {small:f}{suffix}"
        )
    return number


def detect_decimal_mark(texts: Iterable[str], separator: str | None) -> str | None:
    """Return the mark of the unambiguous numbers. Without any, a semicolon file could use either."""
    marks = {
        decimal_mark
        for text in texts
        if len(found := parse_number_candidates(text)) == 1
        for decimal_mark in found
    }
    if marks:
        return marks.pop() if len(marks) == 1 else None
    return None if separator == ";" else "."


def parse_datetime(text: str) -> date | None:
    """Parse a date, or a datetime if a time follows. Return None if `text` is neither."""
    text = text.translate(PLAIN_SIGNS)
    timed = _DATE_AND_TIME.fullmatch(text)
    day = _parse_date(timed[1] if timed else text)
    if not (day and timed):
        return day
    try:
        return datetime.fromisoformat(f"{day}T{'0' * (timed[2][1] == ':')}{timed[2]}")
    except ValueError:
        raise ValueError(f'"{format_excerpt(text)}" has a time that does not exist') from None


def _parse_date(text: str) -> date | None:
    if found := _YEAR_FIRST.fullmatch(text):
        year, month, day = map(int, found.groups())
    elif found := _YEAR_LAST.fullmatch(text):
        day, month, year = int(found[1]), int(found[3]), int(found[4])
        if found[2] != "." and day != month and max(day, month) <= 12:
            raise ValueError(
                f'"{format_excerpt(text)}" could have the day or the month first. Write it as YYYY-MM-DD'
            )
        if found[2] != "." and month > 12:
            day, month = month, day
    else:
        for date_format in _MONTH_NAMED if text[-4:].isdecimal() and 9 < len(text) < 20 else ():
            with suppress(ValueError):
                return datetime.strptime(text, date_format).date()
        return None
    try:
        return date(year, month, day)
    except ValueError:
        raise ValueError(f'"{format_excerpt(text)}" is not a date that exists') from None
