"""JSON and YAML as the same plain data: mappings with text keys, lists, text, numbers, booleans and null.

YAML scalars are read as JSON would have them, so `no`, `007`, `12:30` and `2024-01-31` stay text.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from handrail.errors import InvalidInputError, LimitExceededError
from handrail.formats.excerpts import format_excerpt
from handrail.serialization.codec import MAX_VALUE_BYTES
from handrail.serialization.tags import MAX_DEPTH

Keys = tuple[str | int, ...]

_NUMBER = re.compile(
    r"[-+]?(?:(0|[1-9][0-9]*)|(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,4})?)"
)
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


class WrittenFloat(float):
    """A float that remembers its digits, so that a Decimal field gets 19.90 and not 19.9."""

    __slots__ = ("_digits",)
    _digits: str

    def __new__(cls, digits: str) -> Self:
        number = super().__new__(cls, digits)
        number._digits = str(digits)
        return number

    def __repr__(self) -> str:
        return self._digits


def parse_float(digits: str) -> float:
    number = float(digits)
    if len(digits.lower().partition("e")[2]) > 5:  # an exponent that no Decimal should be given
        return number
    return number if repr(number) == digits else WrittenFloat(digits)


@dataclass(frozen=True)
class Parsed:
    data: Any
    name: str
    text: str

    def format_location(self, *keys: str | int) -> str:
        """Return `name:line` of the value at `keys`, or of the nearest enclosing value."""
        known = (self._lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in self._lines)
        return f"{self.name}:{next(known, 1)}"

    @cached_property
    def _lines(self) -> dict[Keys, int]:
        # A second pass, since only a file with mistakes needs its lines. YAML's parser reads JSON too.
        lines: dict[Keys, int] = {}
        with suppress(InvalidInputError):
            _YamlReader(self.text, self.name, 4 * len(self.text) + MAX_VALUE_BYTES, lines).read_document()
        return lines


def load(path: str | Path) -> Any:
    """Return the data in a file, or raise InvalidInputError with the line."""
    return read(path).data


def loads(text: str | bytes, name: str = "input") -> Any:
    """Parse `text` as JSON if `name` ends in .json, else as JSON or YAML. `name` appears in errors."""
    return parse(text, name).data


def read(path: str | Path, limit: int = MAX_VALUE_BYTES) -> Parsed:
    return parse(read_bytes(path, limit), format_path(path), limit)


def parse(text: str | bytes, name: str, limit: int = MAX_VALUE_BYTES) -> Parsed:
    if len(text) > limit:
        raise make_size_error(name, limit)
    if isinstance(text, bytes):
        try:
            text = text.decode(json.detect_encoding(text))
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InvalidInputError(f"{name}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None
    text = text.removeprefix("\ufeff")
    if not text.strip():
        raise InvalidInputError(f"{name} is empty")
    if fence := re.match(r"\s*```", text):
        raise InvalidInputError(f"{name}:{fence[0].count(chr(10)) + 1}: remove the ``` code fence lines")
    try:
        return Parsed(parse_json(text, name), name, text)
    except json.JSONDecodeError as error:
        if name.lower().endswith(".json"):
            raise InvalidInputError(f"{name}:{error.lineno}: {describe_json_error(error)}") from None
    return Parsed(_YamlReader(text, name, limit).read_document(), name, text)


def parse_json(text: str, name: str) -> Any:
    """Parse JSON. JSONDecodeError propagates, since only the caller knows the line where `text` starts."""

    def build_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise InvalidInputError(f'{name}: the key "{format_excerpt(key)}" appears twice in one object')
        return fields

    try:
        data = json.loads(text, parse_float=parse_float, object_pairs_hook=build_mapping)
    except RecursionError:
        raise _make_depth_error(name) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise LimitExceededError(f"{name}: a number has too many digits") from None
    level = [data] if text.count("[") + text.count("{") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        if not level:
            break
        inner = (
            item
            for container in level
            if isinstance(container, dict | list)
            for item in _get_children(container)
        )
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise _make_depth_error(name)
    return data


def describe_json_error(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 12].partition("\n")[0]
    return f"this is not valid JSON: {error.msg} at column {error.colno}" + (
        format_excerpt(f", at {found!r}", "") if found else ""
    )


def read_bytes(path: str | Path, limit: int) -> bytes:
    try:
        with Path(path).open("rb") as file:
            if Path(path).stat().st_size > limit:
                raise make_size_error(format_path(path), limit)
            return file.read(limit + 1)
    except OSError as error:
        raise make_read_error(path, error) from None


def format_path(path: str | Path) -> str:
    return str(path).removeprefix(f"{Path.cwd()}/")


def make_read_error(path: str | Path, error: OSError) -> InvalidInputError:
    return InvalidInputError(f"{format_path(path)} cannot be read: {error.strerror}")


def make_size_error(name: str, limit: int) -> LimitExceededError:
    return LimitExceededError(f"{name} holds more than {limit >> 20} MB, the limit")


def _make_depth_error(location: str) -> LimitExceededError:
    return LimitExceededError(f"{location}: nested more than {MAX_DEPTH} levels deep, the limit")


def _get_children(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


class _YamlReader:
    """Builds data from the parser's events, so that a limit is enforced before memory is used."""

    def __init__(self, text: str, name: str, limit: int, lines: dict[Keys, int] | None = None) -> None:
        import yaml

        self.yaml: Any = yaml
        self.name, self.limit, self.lines = name, limit, lines
        self.next_event: Callable[[], Any] = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text).get_event
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # value, size, height
        self.size = self.max_depth = 0
        self.has_no_break_spaces = ":\xa0" in text

    def read_document(self) -> Any:
        try:
            self.next_event()
            if isinstance(self.next_event(), self.yaml.StreamEndEvent):
                raise InvalidInputError(f"{self.name} is empty")
            data = self.read_value(self.next_event(), ())
            self.next_event()
            if not isinstance(event := self.next_event(), self.yaml.StreamEndEvent):
                raise self.make_error(event, "a second document starts here; a file holds one")
            return data
        except self.yaml.MarkedYAMLError as error:
            line = getattr(error.problem_mark, "line", 0) + 1
            cause = ", ".join(filter(None, (error.context, error.problem)))
            if "nesting depth" in cause:  # the scanner reads ahead, and has a limit of its own
                raise _make_depth_error(f"{self.name}:{line}") from None
            if "cannot start any token" in cause:
                cause += ". Indent with spaces, not tabs, and quote text that starts with a sign"
            elif self.has_no_break_spaces:
                cause += ". The file has a no-break space after a colon; type an ordinary one"
            raise InvalidInputError(f"{self.name}:{line}: this is not valid YAML: {cause}") from None
        except self.yaml.YAMLError as error:
            raise InvalidInputError(f"{self.name} is not valid YAML: {str(error).splitlines()[0]}") from None

    def read_value(self, event: Any, keys: Keys) -> Any:
        if self.lines is not None:
            self.lines.setdefault(keys, event.start_mark.line + 1)
        event_type, size_before, previous_max_depth = type(event), self.size, self.max_depth
        if event_type is self.yaml.AliasEvent:
            return self.resolve_alias(event, len(keys))
        if event.tag and not event.tag.endswith(":str"):
            raise self.make_error(
                event, f"the tag {format_excerpt(event.tag)} is not supported. If it is text, quote it"
            )
        self.max_depth = len(keys)
        if event_type is self.yaml.ScalarEvent:
            self.size += len(event.value) + 8
            data = event.value if event.style or event.tag else self.parse_scalar(event)
        else:
            self.check_depth(event, len(keys) + 1)
            self.size += 8
            data = (
                self.read_mapping(keys)
                if event_type is self.yaml.MappingStartEvent
                else self.read_sequence(keys)
            )
        if event.anchor:
            self.anchors[event.anchor] = data, self.size - size_before, self.max_depth - len(keys)
        self.max_depth = max(self.max_depth, previous_max_depth)
        return data

    def parse_scalar(self, event: Any) -> Any:
        text = event.value
        if number := _NUMBER.fullmatch(text):
            if len(text) > 4000:
                raise self.make_error(event, "this number has too many digits")
            return int(text) if number[1] else parse_float(text)
        return _WORDS.get(text.lower(), text)

    def read_sequence(self, keys: Keys) -> list[Any]:
        items: list[Any] = []
        while type(event := self.next_event()) is not self.yaml.SequenceEndEvent:
            items.append(self.read_value(event, (*keys, len(items))))
        return items

    def read_mapping(self, keys: Keys) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while type(event := self.next_event()) is not self.yaml.MappingEndEvent:
            if type(event) is not self.yaml.ScalarEvent:
                raise self.make_error(event, "a key must be text. If this is a value with braces, quote it")
            key = sys.intern(event.value)  # a long list of records repeats its keys
            if key in fields:
                raise self.make_error(event, f'the key "{format_excerpt(key)}" appears twice')
            if ":\xa0" in key and not event.style:
                raise self.make_error(event, "a no-break space follows the colon. Type an ordinary space")
            if self.lines is not None:
                self.lines[*keys, key] = event.start_mark.line + 1
            self.size += len(key)
            value = self.read_value(self.next_event(), (*keys, key))
            if key != "<<" or event.style:
                fields[key] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise self.make_error(event, "<< merges mappings only")
                merged = base | merged
        return merged | fields if merged else fields

    def resolve_alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self.anchors:
            anchor = format_excerpt(event.anchor)
            raise self.make_error(event, f"*{anchor} names no finished anchor. If it is text, quote it")
        data, size, height = self.anchors[event.anchor]
        self.check_depth(event, depth + height)
        self.size += size
        if self.size > self.limit:
            raise make_size_error(f"{self.name}, with its aliases expanded,", self.limit)
        return data

    def check_depth(self, event: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _make_depth_error(f"{self.name}:{event.start_mark.line + 1}")
        self.max_depth = max(self.max_depth, depth)

    def make_error(self, event: Any, cause: str) -> InvalidInputError:
        return InvalidInputError(f"{self.name}:{event.start_mark.line + 1}: {cause}")
