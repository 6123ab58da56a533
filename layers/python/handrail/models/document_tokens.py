"""Bounds a document's tokens by its content: one per byte of its text, and a fixed number per image."""

import math
import re
from functools import lru_cache
from io import BytesIO
from zipfile import ZipFile

from handrail.models.base import Document
from handrail.serialization.codec import MAX_VALUE_BYTES

_DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
_XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
_TOKENS_PER_ELEMENT = 8  # for the separators or the markup of a paragraph, a row or a cell
_TOKENS_PER_NUMBER = 24  # a cell's number may be rendered as a date and time
_TAG = re.compile(rb"<[^<>]*+>")
_ELEMENT = re.compile(rb"<(?:\w+:)?(?:p|tr|tc|br|tab|row|c)[ />]")
_IMAGE = re.compile(rb"<(?:\w+:)?(?:blip|imagedata)[ />]")
_IMPORTED_CONTENT = re.compile(rb"<(?:\w+:)?altChunk[ />]")  # HTML, RTF or a whole document, in another part
_CELL = re.compile(rb"<(?:\w+:)?c[ />]")
_STRING_START = re.compile(rb"<(?:\w+:)?si[ />]")
_STRING_CELL = re.compile(rb"""t=["']s["'][^<>]*+>\s*+<(?:\w+:)?v>\s*+(\d+)""")
_CELL_REFERENCE = re.compile(rb"""\sr=["']([A-Z]{1,3})(\d+)""")


@lru_cache(maxsize=4)  # each attempt of a call measures the same documents
def bound_document_tokens(document: Document, tokens_per_page: int, limit: int) -> float:
    """Return the bound for `document`, or any larger number than `limit` once it is known to exceed that.

    The result is infinite for a format that is not read here, and for a file that cannot be parsed.
    """
    try:
        if document.media_type == "application/pdf":
            return _bound_pdf_tokens(document.data, tokens_per_page, limit)
        if document.media_type in (_DOCX, _XLSX):
            return _bound_office_tokens(document.data, tokens_per_page)
    except ImportError:
        raise
    except Exception:  # the parsers raise arbitrary exceptions for a damaged file
        return math.inf
    return math.inf


def _bound_pdf_tokens(data: bytes, tokens_per_page: int, limit: int) -> float:
    from pypdf import PdfReader  # slow to import

    pages = PdfReader(BytesIO(data)).pages
    token_count = len(pages) * tokens_per_page
    for page in pages:
        if token_count > limit:
            break
        token_count += len(page.extract_text().encode(errors="replace"))
    return token_count or math.inf


def _bound_office_tokens(data: bytes, tokens_per_image: int) -> float:
    with ZipFile(BytesIO(data)) as archive:
        entries = [entry for entry in archive.infolist() if entry.filename.endswith(".xml")]
        if not entries or sum(entry.file_size for entry in entries) > MAX_VALUE_BYTES:
            return math.inf
        parts = {entry.filename: archive.read(entry) for entry in entries}
    if any(map(_IMPORTED_CONTENT.search, parts.values())):
        return math.inf
    # A workbook stores each string once, however many cells have it.
    strings = _STRING_START.split(parts.get("xl/sharedStrings.xml", b""))[1:]
    string_lengths = [len(_TAG.sub(b"", string)) for string in strings]
    token_count = 0
    for name, xml in parts.items():
        token_count += len(_TAG.sub(b"", xml)) + _TOKENS_PER_ELEMENT * len(_ELEMENT.findall(xml))
        token_count += tokens_per_image * len(_IMAGE.findall(xml))
        if name.startswith("xl/worksheets/"):
            indexes = _STRING_CELL.findall(xml)
            token_count += sum(string_lengths[int(index)] for index in indexes)
            token_count += _TOKENS_PER_NUMBER * max(len(_CELL.findall(xml)) - len(indexes), 0)
            # An empty cell inside the used range still takes a separator. A cell need not state its address.
            if cells := _CELL_REFERENCE.findall(xml):
                column_count = max(_parse_column_number(column) for column, _ in cells)
                token_count += column_count * max(int(row) for _, row in cells)
    return token_count


def _parse_column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1]))
