"""Converts every part of an MCP tool result into the value that the model is shown."""

import mimetypes
import re
from base64 import b64decode
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from handrail.definition.documents import File
from handrail.models.prompts import as_text
from handrail.models.repair import parse_json, repair_strings

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock


_LONG_TEXT_LENGTH = 10_000
_DATA_URL_PREFIX = re.compile(r"\Adata:[^,]*;base64,")
_STANDARD_ALPHABET = str.maketrans("-_", "+/")


def convert_result(result: CallToolResult) -> str:
    """Return the parts of `result`, one per line. Binary parts are stored as files, and named by id."""
    parts = [_convert_part(part) for part in result.content]
    structured = repair_strings(result.structured_content)
    if structured is not None and not _is_duplicate(structured, parts):
        parts.append(structured)
    # Long parts go last, shortest first, since a long result is clipped at its end.
    return "\n".join(sorted(map(as_text, parts), key=lambda text: max(len(text), _LONG_TEXT_LENGTH)))


def _convert_part(part: ContentBlock) -> Any:
    if part.type == "text":
        return part.text
    source = part.resource if part.type == "resource" else part
    fields = source.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"meta", "annotations"})
    encoded = fields.pop("data", "") or fields.pop("blob", "")
    try:
        data = _decode_base64(encoded)
    except ValueError:  # not the tool's failure, which the model would answer by repeating the call
        return fields | {"data": encoded}
    if data:
        media_type = fields.get("mimeType", "").partition(";")[0].strip().lower()
        subtype = re.sub(r"\W", "", media_type.rpartition("/")[2])[:20]
        extension = mimetypes.guess_extension(media_type) or f".{subtype or 'bin'}"
        fields["file"] = File.create(data, f"result{extension}").model_dump()
    return fields


def _decode_base64(text: str) -> bytes:
    """Decode either alphabet, with or without padding or the prefix of a data URL. Raises ValueError."""
    digits = "".join(_DATA_URL_PREFIX.sub("", text).split()).rstrip("=").translate(_STANDARD_ALPHABET)
    return b64decode(digits + "=" * (-len(digits) % 4), validate=True)


def _is_duplicate(structured: Any, parts: list[Any]) -> bool:
    """Servers repeat structured content as text, and wrap a value that is no object in {"result": ...}."""
    if (
        isinstance(structured, dict)
        and list(structured) == ["result"]
        and _matches(structured["result"], parts)
    ):
        return True
    return _matches(structured, parts)


def _matches(value: Any, parts: list[Any]) -> bool:
    for part in parts:
        if part == value:
            return True
        with suppress(ValueError):
            if isinstance(part, str) and parse_json(part)[0] == value:
                return True
    return False
