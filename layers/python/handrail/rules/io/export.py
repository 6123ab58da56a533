"""Writes a table in any format that it can be read from."""

import csv
import io
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from handrail.errors import InvalidInputError, RefusedError
from handrail.formats.workbook import import_openpyxl
from handrail.rules.io.cells import write_cell
from handrail.rules.io.document import as_json
from handrail.rules.io.headers import format_field_title
from handrail.rules.table import DecisionTable

_BARE_WORD = re.compile(r"(?!(?:true|false|null|yes|no|on|off|y|n)\Z)[^\W\d][\w.-]*", re.IGNORECASE)


def dump_table(table: DecisionTable, name: str) -> bytes:
    """Serialize a table in the format of `name`, and read it back to verify that it decides the same."""
    writers = {
        ".yaml": _write_yaml,
        ".yml": _write_yaml,
        ".json": _write_json,
        ".csv": _write_csv,
        ".xlsx": _write_xlsx,
    }
    suffix = Path(name).suffix.lower()
    if suffix not in writers:
        raise InvalidInputError(f"{name}: a table can be written as {', '.join(writers)}")
    content = writers[suffix](table)
    try:
        is_equivalent, cause = (
            DecisionTable.loads(content, name).sha256 == table.sha256,
            "it would decide differently",
        )
    except RefusedError as error:
        is_equivalent, cause = False, str(error)
    if not is_equivalent:
        raise InvalidInputError(f"{table.name} cannot be written as {suffix}: {cause}")
    return content


def iter_rows(table: DecisionTable) -> Iterator[list[str]]:
    """Yield the table's rows as a sheet shows them, the header first."""
    notes = ["# description"] * any(rule.description for rule in table.written)
    yield ["id", "priority", *map(format_field_title, table.fields), "action", *notes]
    for rule in table.written:
        cells = [
            write_cell(rule.conditions[path]) if path in rule.conditions else "" for path in table.fields
        ]
        yield [rule.id, str(rule.priority or ""), *cells, rule.label, *[rule.description] * len(notes)]


def _write_json(table: DecisionTable) -> bytes:
    data = table.as_data()
    labels = f'  "labels": {as_json(data["labels"])},\n' if "labels" in data else ""
    rules = ",\n".join(f"    {as_json(rule)}" for rule in data["rules"])
    return f'{{\n{labels}  "rules": [\n{rules}\n  ]\n}}\n'.encode()


def _write_yaml(table: DecisionTable) -> bytes:
    data = table.as_data()
    lines = [f"labels: {_format_yaml_flow(data['labels'])}", "rules:"] if "labels" in data else ["rules:"]
    for rule in data["rules"]:
        for key, value in rule.items():
            start = f"{'  - ' if key == 'id' else '    '}{key}:"
            if key == "conditions" and value:
                lines += [start, *(f"      - {_format_yaml_flow(condition)}" for condition in value)]
            else:
                lines.append(f"{start} {_format_yaml_flow(value)}")
    return "\n".join([*lines, ""]).encode()


def _format_yaml_flow(value: Any) -> str:
    """Format inline YAML. PyYAML follows YAML 1.1 and would leave text such as 1e3 unquoted."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_format_yaml_flow(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_yaml_flow, value)) + "]"
    if isinstance(value, str):
        return (
            value
            if _BARE_WORD.fullmatch(value)
            else re.sub("[\x7f-\x9f\u2028\u2029\ufeff]", _escape, as_json(value))
        )
    return as_json(value) if isinstance(value, int | Decimal) else str(value.isoformat())


def _escape(character: re.Match[str]) -> str:
    return json.dumps(character[0]).strip('"').replace("\x7f", "\\x7f")


def _write_csv(table: DecisionTable) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    for number, row in enumerate(iter_rows(table)):
        conditions = range(1, 2 + len(table.fields)) if number else ()
        writer.writerow(
            _escape_formula(cell, is_condition=column_index in conditions)
            for column_index, cell in enumerate(row)
        )
    return text.getvalue().encode("utf-8-sig")  # Excel needs the mark to read UTF-8


def _escape_formula(cell: str, *, is_condition: bool) -> str:
    if is_condition:
        return f"any({cell})" if cell.startswith("-") and not re.fullmatch(r"-[\d.]+", cell) else cell
    return f"'{cell}" if re.match(r"\s*'*[-=+@]", cell) else cell


def _write_xlsx(table: DecisionTable) -> bytes:
    openpyxl = import_openpyxl()
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Rules")
    sheet.freeze_panes = "B2"
    grid = list(iter_rows(table))
    for column_index in range(len(grid[0])):
        width = min(50, 2 + max(len(row[column_index]) for row in grid))
        sheet.column_dimensions[openpyxl.utils.get_column_letter(column_index + 1)].width = width
    for row in grid:
        if any(map(openpyxl.cell.cell.ILLEGAL_CHARACTERS_RE.search, row)):
            raise InvalidInputError(f"rule {row[0]!r} holds a control character, which xlsx cannot")
    for row in grid:
        cells = [openpyxl.cell.WriteOnlyCell(sheet, text or None) for text in row]
        for cell in cells:
            # Text, whatever it starts with. The format also keeps an edited cell from becoming a formula.
            cell.data_type, cell.number_format = "s", "@"
        sheet.append(cells)
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()
