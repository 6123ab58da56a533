"""Locates the user's code that called the library, for error messages."""

import sys
from pathlib import Path
from types import FrameType

LIBRARY_DIRECTORY = f"{Path(__file__).parent}/"


def find_defining_frame() -> FrameType:
    """Return the innermost stack frame outside Handrail."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(LIBRARY_DIRECTORY) or frame.f_globals.get("__name__") == "typing"
    ):
        frame = frame.f_back
    return frame


def locate_definition() -> str:
    """Return the `file:line` of `find_defining_frame`."""
    frame = find_defining_frame()
    return format_source_location(frame.f_code.co_filename, frame.f_lineno)


def format_source_location(file: str, line: int) -> str:
    """Return `file:line`, with `file` relative to the working directory if it is inside it."""
    return f"{file.removeprefix(f'{Path.cwd()}/')}:{line}"
