"""Finds and masks sensitive values, and the secrets of this process, inside text."""

import logging
import traceback
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from pydantic_core import from_json, to_json

from handrail.errors import ContractError

MASK = "********"
_MIN_PATTERN_LENGTH = 2
_MIN_INFIX_LENGTH = 4  # a shorter pattern occurs inside words by accident
_MAX_LINEAR_SCAN_COUNT = 32
_FIRST_WINDOW_LENGTH = 16
_MAX_COMPARISONS_PER_CHARACTER = 1024
# The connection fields of a JSON secret, whose values may also occur in business data.
_ADDRESS_FIELDS = frozenset({"database", "dbname", "engine", "host", "region", "user", "username"})


class StringMatcher:
    """A multi-pattern matcher that uses binary search. Time is linear in the length of the searched text."""

    __slots__ = ("_added", "_prefixes", "_sorted", "known")

    def __init__(self) -> None:
        self.known: set[str] = set()
        self._prefixes: set[str] = set()
        # `_added` is append-only and `_sorted` is replaced whole, so threads need no lock.
        self._added: list[str] = []
        self._sorted: list[str] = []

    def add(self, texts: Iterable[str]) -> None:
        for text in texts:
            if len(text) >= _MIN_PATTERN_LENGTH and text not in self.known:
                self._prefixes.add(text[:_MIN_PATTERN_LENGTH])
                self._added.append(text)
                self.known.add(text)

    def split(self, text: str) -> list[str]:
        """Split `text` so that the pieces at odd indexes are the matches."""
        if text in self.known:
            return ["", text, ""]
        if len(self.known) <= _MAX_LINEAR_SCAN_COUNT and not any(
            known in text for known in tuple(self.known)
        ):
            return [text]
        pieces, offset = [], 0
        for start, end in self._iter_matches(text):
            if start >= offset:
                pieces += [text[offset:start], text[start:end]]
            else:
                pieces[-1] += text[offset:end]
            offset = max(offset, end)
        return [*pieces, text[offset:]]

    def mask(self, text: str) -> str:
        return MASK.join(self.split(text)[::2])

    def mask_prefix(self, text: str, start: int) -> tuple[str, int]:
        """Mask `text` from `start` as far as no continuation of it can change the result.

        Returns:
            The masked part, and the index in `text` at which it ends.
        """
        if not self.known:
            return text[start:], len(text)
        end = next((i for i in range(start, len(text)) if self._may_continue(text, i)), len(text))
        matches = [match for match in self._iter_matches(text) if match[0] >= start]
        for match_start, match_end in reversed(matches):
            if match_start < end < match_end:
                end = match_start
        pieces, offset = [], start
        for match_start, match_end in matches:
            if offset <= match_start < end:
                pieces += [text[offset:match_start], MASK]
            if match_start < end:
                offset = max(offset, match_end)
        return "".join([*pieces, text[offset:end]]), end

    def _may_continue(self, text: str, start: int) -> bool:
        """Return whether a pattern starts with all of `text` from `start`."""
        patterns = self._get_sorted()
        window = _read_window(patterns, text, start)
        index = bisect_left(patterns, window)
        return (
            start + len(window) == len(text) and index < len(patterns) and patterns[index].startswith(window)
        )

    def _iter_matches(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the start and end of the maximal match at each index."""
        patterns, prefixes = self._get_sorted(), self._prefixes
        comparisons_left = _MAX_COMPARISONS_PER_CHARACTER * len(text)
        for start in range(len(text) - 1):
            if text[start : start + _MIN_PATTERN_LENGTH] not in prefixes:
                continue
            window = _read_window(patterns, text, start)
            while len(window) >= _MIN_PATTERN_LENGTH and (index := bisect_right(patterns, window)):
                comparisons_left -= len(window)
                if comparisons_left < 0:
                    # Only a long periodic text that matches at every period costs this much.
                    yield start, len(text)
                    return
                # Any pattern that is a prefix of `window` is also a prefix of its predecessor.
                predecessor = patterns[index - 1]
                if not window.startswith(predecessor):
                    window = window[: _measure_common_prefix(window, predecessor)]
                elif _is_accidental_match(text, start, start + len(predecessor)):
                    window = predecessor[:-1]
                else:
                    yield start, start + len(predecessor)
                    break

    def _get_sorted(self) -> list[str]:
        patterns = self._sorted
        if new_patterns := self._added[len(patterns) :]:
            if len(new_patterns) > _MAX_LINEAR_SCAN_COUNT:
                patterns = sorted(patterns + new_patterns)
            else:
                patterns = patterns.copy()
                for pattern in new_patterns:
                    insort(patterns, pattern)
            self._sorted = patterns
        return patterns


def _read_window(patterns: list[str], text: str, start: int) -> str:
    """Return a slice of `text` from `start` that contains every pattern that matches there."""
    length = _FIRST_WINDOW_LENGTH
    while len(window := text[start : start + length]) == length:
        index = bisect_right(patterns, window)
        if index == len(patterns) or not patterns[index].startswith(window):
            break
        length *= 2
    return window


def _measure_common_prefix(first: str, second: str) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: not first.startswith(second[:length]))


def _is_accidental_match(text: str, start: int, end: int) -> bool:
    return end - start < _MIN_INFIX_LENGTH and (
        text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
    )


# The field names of every contract in this process. Any other key of a user's value is data.
FIELD_NAMES: set[str] = set()
SECRETS = StringMatcher()
_stored_secrets: dict[bytes, str] = {}  # each secret's name, by its bytes in a payload or file


def register_secret(name: str, value: str) -> None:
    """Mask `value`, and its fields if it is JSON, in errors and logs, and reject payloads that contain it."""
    if not SECRETS.known:
        _mask_logs()
    parts = [("", value.strip()), ("", value)]
    with suppress(ValueError):
        parts += _iter_json_fields(from_json(value), "")
    for field, text in parts:
        SECRETS.add([text, repr(text)[1:-1], quote(text, safe="")])
        # A word such as "password", common in development, would block ordinary text.
        if len(text) >= (12 if text.isalpha() else 8) and field.lower() not in _ADDRESS_FIELDS:
            _stored_secrets[to_json(text)[1:-1]] = _stored_secrets[text.encode()] = name


def _iter_json_fields(value: Any, field: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else ((field, item) for item in value):
            yield from _iter_json_fields(part, key)
    elif not isinstance(value, bool | None):
        yield field, str(value)


def reject_secrets(data: bytes) -> None:
    for secret, name in tuple(_stored_secrets.items()):
        if secret in data:
            raise ContractError(
                f'the value holds the secret "{name}", which must not be recorded. '
                "Ask for the secret in the step that needs it."
            )


def _mask_logs() -> None:
    """Wrap the log record factory, because a logging filter would miss other libraries' loggers."""
    make_record = logging.getLogRecordFactory()

    def make_masked_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        try:
            message = record.getMessage()
        except TypeError, ValueError, KeyError:  # a bad format, which the handler reports
            return record
        if record.exc_info and record.exc_info[1]:
            message += "\n" + "".join(traceback.format_exception(record.exc_info[1]))
        if (masked := SECRETS.mask(message)) != message:
            record.msg, record.args, record.exc_info = masked, (), None
        return record

    logging.setLogRecordFactory(make_masked_record)
