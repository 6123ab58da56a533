"""Formatting for a terminal. Control characters in user data are escaped."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from handrail.text_formats import escape_characters, truncate_text

# C0 and C1 controls except tab and newline, and the bidirectional formatting characters.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    return escape_characters(_CONTROLS, text)


def format_json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False)


def format_indented_json(data: Any) -> str:
    from pydantic_core import to_json  # `json` indents in Python, which takes ten times as long

    return to_json(data, indent=2).decode()


def format_single_line(value: object, max_length: int | None = None) -> str:
    text = "" if value is None else escape_controls(str(value)).replace("\n", "\\n").replace("\t", " ")
    return text if max_length is None else truncate_text(text, max_length)


def format_percent(ratio: float) -> str:
    """Format `ratio` in whole percent, but never round it to 0% or 100%."""
    if 0 < ratio < 0.01:
        return "<1%"
    return ">99%" if 0.99 < ratio < 1 else f"{ratio:.0%}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_columns(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Return aligned lines, omitting empty columns. Lines are not wrapped, so that ids can be copied."""
    from rich.cells import cell_len

    body = [[format_single_line(cell) for cell in row] for row in rows]
    columns = [column for column in zip(headings, *body, strict=True) if any(column[1:])]
    widths = [max(map(cell_len, column)) for column in columns]
    return [
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)
        ).rstrip()
        for line in zip(*columns, strict=True)
    ]


def format_input_fields(fields: dict[str, str]) -> str:
    """Format a run's search fields or input summary, by path, for a table cell."""
    pairs = (f"{path}={value}" if path else value for path, value in fields.items())
    return format_single_line(", ".join(pairs), 60)
