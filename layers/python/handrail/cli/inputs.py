"""Reading of the JSON and YAML data that commands accept."""

import sys
from typing import Any

from handrail.formats import structured
from handrail.serialization.codec import MAX_VALUE_BYTES

DATA_HELP = "a JSON or YAML file, - for standard input, or JSON text"


def read_file(source: str) -> Any:
    if source == "-":
        return structured.loads(sys.stdin.buffer.read(MAX_VALUE_BYTES + 1), "standard input")
    return structured.load(source)


def read_data(source: str) -> Any:
    if (
        source.lstrip().startswith(("{", "[", '"'))
        or source in ("null", "true", "false")
        or _is_number(source)
    ):
        return structured.loads(source, "the argument")
    return read_file(source)


def _is_number(source: str) -> bool:
    return source.removeprefix("-").replace(".", "", 1).isdecimal()
