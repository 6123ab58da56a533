"""Helpers for tests of evaluations."""

import openpyxl
from pydantic import BaseModel


class Refund(BaseModel):
    amount: int


def get_only_case(report):
    [case] = report.cases
    return case.verdict, [str(difference) for difference in case.differences]


def write_rows(path, content):
    """Write `content`: the text of a file, or the rows of a workbook."""
    if isinstance(content, str):
        path.write_text(content, newline="")
        return
    book = openpyxl.Workbook()
    for row in content:
        book.active.append(row)
    book.save(path)


def list_differences(report):
    return [str(difference) for case in report.cases for difference in case.differences]
