"""Builds CSV files and Excel workbooks for decision tables."""

import csv
import io
import re
import zipfile

import openpyxl

from handrail import DecisionTable


def load_single_cell(cell, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["v", "action"], [cell, "hit"], ["-", "other"]])
    return DecisionTable.loads(text.getvalue(), "t.csv")


def build_workbook(*rows, prepare=lambda sheet: None):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    prepare(book.active)
    book.save(content)
    return content.getvalue()


def rewrite_workbook(content, old, new):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(old, new, source.read(name)))
    return result.getvalue()
