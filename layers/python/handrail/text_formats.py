"""Shortens and escapes text for display."""

import re


def truncate_text(text: str, max_length: int) -> str:
    """Return `text`, cut to `max_length` characters with a final ellipsis if it is longer."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def escape_characters(characters: re.Pattern[str], text: str) -> str:
    """Escape each match of `characters` in JSON's syntax, so that escaped JSON remains equivalent."""
    return characters.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
