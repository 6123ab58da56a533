"""Lists the edits between two tables, cell by cell, as their sheets show them."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Literal

from handrail.rules.io.export import iter_rows
from handrail.rules.table import DecisionTable


@dataclass(frozen=True)
class CellEdit:
    """An empty `old` or `new` is an empty cell."""

    column: str
    old: str
    new: str


@dataclass(frozen=True)
class RuleEdit:
    """The changes to one rule. Positions count from 1, and are None in the table that lacks the rule."""

    rule: str
    change: Literal["added", "removed", "edited", "moved"]  # a rule that is also edited counts as moved
    old_position: int | None
    new_position: int | None
    cells: list[CellEdit]


def list_edits(old: DecisionTable, new: DecisionTable) -> list[RuleEdit]:
    """Return the edits in the order of `new`, followed by the removed rules. Rules are matched by id."""
    old_rows, new_rows = _index_rows(old), _index_rows(new)
    old_order = [rule for rule in old_rows if rule in new_rows]
    new_order = [rule for rule in new_rows if rule in old_rows]
    blocks = SequenceMatcher(None, old_order, new_order, autojunk=False).get_matching_blocks()
    unmoved = {rule for start, _, size in blocks for rule in old_order[start : start + size]}
    edits = []
    for rule in new_rows | old_rows:
        old_position, before = old_rows.get(rule, (None, {}))
        new_position, after = new_rows.get(rule, (None, {}))
        pairs = (CellEdit(column, before.get(column, ""), after.get(column, "")) for column in after | before)
        cells = [cell for cell in pairs if cell.old != cell.new]
        if not (old_position and new_position):
            edits.append(
                RuleEdit(rule, "added" if new_position else "removed", old_position, new_position, cells)
            )
        elif cells or rule not in unmoved:
            edits.append(
                RuleEdit(rule, "edited" if rule in unmoved else "moved", old_position, new_position, cells)
            )
    return edits


def _index_rows(table: DecisionTable) -> dict[str, tuple[int, dict[str, str]]]:
    """Return each rule's position and its cells by column title."""
    header, *rows = iter_rows(table)
    return {
        row[0]: (position, dict(zip(header[1:], row[1:], strict=True)))
        for position, row in enumerate(rows, 1)
    }
