"""Compares stored values, and describes their differences with sensitive parts masked."""

import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from handrail.serialization import codec
from handrail.serialization.contracts import Payload
from handrail.serialization.masking import MASK
from handrail.text_formats import truncate_text

UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese, as regex ranges
MAX_VALUE_CHARACTERS = 300
_CONTEXT_CHARACTERS = 60
_ABSENT: Any = object()

DifferenceKind = Literal["input", "route", "step", "tool", "model", "status", "output", "score"]


@dataclass(frozen=True, slots=True)
class Difference:
    """One way in which a rerun differs from its recording.

    Attributes:
        kind: What differs.
        step: The path of the node, or "" for the run as a whole.
        message: The description.
        recorded: The recorded value as text, masked and truncated.
        new: The new value, in the same form.
    """

    kind: DifferenceKind
    step: str
    message: str
    recorded: str | None = None
    new: str | None = None

    def __str__(self) -> str:
        has_values = self.recorded is not None or self.new is not None
        values = f": {self.recorded or 'nothing'} -> {self.new or 'nothing'}" if has_values else ""
        return f"{self.step}: {self.message}{values}" if self.step else f"{self.message}{values}"


class ValueChange(NamedTuple):
    """A changed part of a value. `recorded` and `new` are masked text, or None if the part is absent."""

    path: str
    recorded: str | None
    new: str | None


def canonicalize(value: Any) -> Hashable:
    """Return a hashable form of decoded data that ignores the order of keys and of set members."""
    match value:
        case bool():
            return bool, value
        case Mapping():
            return frozenset((canonicalize(key), canonicalize(item)) for key, item in value.items())
        case list() | tuple():
            return tuple(map(canonicalize, value))
        case set() | frozenset():
            return frozenset(map(canonicalize, value))
    if hasattr(value, "get_secret_value"):
        return canonicalize(value.get_secret_value())
    return value if isinstance(value, Hashable) and value == value else repr(value)  # NaN is unequal to NaN


def are_equal(first: Payload, second: Payload) -> bool:
    return first.data == second.data or canonicalize(first.decode()) == canonicalize(second.decode())


def format_value(value: Any) -> str:
    """Return `value`, which is already masked, as truncated JSON."""
    return truncate_text(json.dumps(codec.to_jsonable(value), ensure_ascii=False), MAX_VALUE_CHARACTERS)


def format_payload(payload: Payload) -> str:
    return format_value(codec.to_masked_json(payload.data))


def format_text_change(recorded: str, new: str) -> tuple[str, str]:
    """Format two texts from shortly before their first difference, so that truncation cannot hide it."""
    pairs = enumerate(zip(recorded, new, strict=False))
    index = next((index for index, (left, right) in pairs if left != right), min(len(recorded), len(new)))
    start = max(index - _CONTEXT_CHARACTERS, 0)
    prefix = "…" if start else ""
    return format_value(prefix + recorded[start:]), format_value(prefix + new[start:])


def iter_changes(
    recorded: Payload, new: Payload, is_ignored: Callable[[str, str, str], bool] = lambda *_: False
) -> Iterator[ValueChange]:
    """Yield the changed parts. `is_ignored` takes the path and both sides of a changed string."""

    def compare(path: str, values: list[Any], masked: list[Any]) -> Iterator[ValueChange]:
        before, after = values
        keys: Any = None
        if isinstance(before, dict) and isinstance(after, dict):
            keys = before | after
        elif isinstance(before, list) and isinstance(after, list):
            keys = range(max(len(before), len(after)))
        if keys is not None:
            # The keys and the length of a sensitive container are sensitive too.
            is_visible = all(map(_has_same_keys, values, masked, strict=True))
            for key in keys:
                suffix = f"[{key}]" if isinstance(key, int) else f".{key}"
                changes = compare(
                    path + suffix,
                    [_get_item(value, key) for value in values],
                    [_get_item(value, key) if is_visible else MASK for value in masked],
                )
                if is_visible:
                    yield from changes
                elif next(changes, None):
                    yield ValueChange(path, MASK, MASK)
                    return
        elif canonicalize(before) != canonicalize(after):
            if isinstance(before, str) and isinstance(after, str):
                if not is_ignored(path, before, after):
                    # One side may quote the other's sensitive value without a mark of its own.
                    texts = format_text_change(*masked) if masked == values else (MASK, MASK)
                    yield ValueChange(path, *texts)
            else:
                yield ValueChange(path, *(None if side is _ABSENT else format_value(side) for side in masked))

    if recorded.data != new.data:
        payloads = recorded, new
        yield from compare(
            "$",
            [payload.decode() for payload in payloads],
            [codec.decode(payload.data, lambda _: MASK) for payload in payloads],
        )


def _has_same_keys(value: Any, masked: Any) -> bool:
    return type(value) is type(masked) and (not isinstance(value, dict) or value.keys() == masked.keys())


def _get_item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except LookupError:
        return _ABSENT
