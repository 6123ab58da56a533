"""Fragments: the large parts of values, which a run stores once and its payloads refer to by digest."""

import re
from collections.abc import Callable, Hashable
from hashlib import sha256
from typing import Any

MIN_FRAGMENT_BYTES = 16_384
FRAGMENT_TAG = "$fragment"
# A user's key that starts with "$" is stored in a "$map", and a quote in a string is escaped.
_PLACEHOLDER = re.compile(rb'\{"\$fragment":"([0-9a-f]{64})"\}')
PLACEHOLDER_BYTES = 80


class Fragment:
    """One JSON value, which has no placeholder in it.

    Attributes:
        data: The JSON.
        digest: The SHA-256 of `data`, in hexadecimal.
        pools: The `CopyPool` for each type that has read or written `data` in this process.
        converting_layouts: The identities of the types that are known not to read `data` as it is.
        marked_strings: The sensitive strings whose quotes in `data` are known to be marked.
        sensitive_strings: The strings that `data` marks as sensitive; None until they are first needed.
    """

    __slots__ = (
        "__weakref__",
        "converting_layouts",
        "data",
        "digest",
        "marked_strings",
        "pools",
        "sensitive_strings",
    )

    def __init__(self, data: bytes) -> None:
        self.data, self.digest = data, sha256(data).hexdigest()
        self.pools: dict[Hashable, Any] = {}
        self.converting_layouts: set[Hashable] = set()
        self.marked_strings: frozenset[str] = frozenset()
        self.sensitive_strings: frozenset[str] | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fragment) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<Fragment {self.digest}>"


def format_placeholder(digest: str) -> bytes:
    return b'{"$fragment":"%b"}' % digest.encode()


def refer_to_fragment(referenced: dict[str, Fragment], fragment: Fragment) -> dict[str, str]:
    """Add `fragment` to `referenced`, and return its placeholder as JSON data."""
    referenced[fragment.digest] = fragment
    return {FRAGMENT_TAG: fragment.digest}


def list_digests(stored: bytes) -> list[str]:
    """List the digest in each placeholder of `stored`, in order and with repeats."""
    return [digest.decode() for digest in _PLACEHOLDER.findall(stored)] if b"$" in stored else []


def replace_placeholders(stored: bytes, get_data: Callable[[str], bytes]) -> bytes:
    """Return `stored` with `get_data(digest)` in place of each placeholder."""
    return _PLACEHOLDER.sub(lambda match: get_data(match[1].decode()), stored)


def list_spans(stored: bytes, get_data: Callable[[str], bytes]) -> list[tuple[int, int]]:
    """List the start and end of each fragment in the bytes that `replace_placeholders` returns."""
    spans, shift = [], 0
    for match in _PLACEHOLDER.finditer(stored):
        length = len(get_data(match[1].decode()))
        spans.append((match.start() + shift, match.start() + shift + length))
        shift += length - PLACEHOLDER_BYTES
    return spans


def restore_placeholders(data: bytes, spans: list[tuple[int, int]]) -> bytes:
    """Invert `replace_placeholders`. Raises ValueError if `spans` are not in order inside `data`."""
    pieces, offset = [], 0
    for start, end in spans:
        if not offset <= start < end <= len(data):
            raise ValueError(f"the span {start}:{end} is out of order or out of range")
        pieces += [data[offset:start], format_placeholder(sha256(data[start:end]).hexdigest())]
        offset = end
    return b"".join([*pieces, data[offset:]])
