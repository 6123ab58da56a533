"""Splits a tagged value into its large parts, as fragments, and the JSON that remains around them."""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from handrail.serialization import codec
from handrail.serialization.fragments import (
    MIN_FRAGMENT_BYTES,
    Fragment,
    format_placeholder,
    list_digests,
    refer_to_fragment,
    replace_placeholders,
)
from handrail.serialization.markers import METADATA_KEY
from handrail.serialization.masking import FIELD_NAMES, SECRETS, StringMatcher, reject_secrets
from handrail.serialization.tags import is_object

type Fragments = dict[str, Fragment]  # by digest

# A value is split below an object or a list of at most this many members, and at most this deep.
MAX_SPLIT_KEYS, MAX_SPLIT_ITEMS, MAX_SPLIT_DEPTH = 32, 16, 6
_MAX_BYTE_SEARCHES = 32
_SPELLED_OTHERWISE_IN_JSON = re.compile(r"True|False|None|-?[\d.]+e[+-]\d+|(.+ days?, )?\d+:\d\d:[\d.]+")


def encode_and_split(
    tagged: Any, data: bytes | None = None, is_field_name: Callable[[str], bool] = FIELD_NAMES.__contains__
) -> tuple[bytes, Fragments]:
    """Like `codec.encode_tagged`, and split the result. `tagged` may hold fragments that exist already."""
    fragments: Fragments = {}
    data = data or to_json(tagged, fallback=partial(refer_to_fragment, fragments))
    matcher = codec.SENSITIVE_STRINGS.get()
    if not fragments:
        stored = codec.encode_tagged(tagged, data, is_field_name)
    else:
        tagged, matcher = from_json(data), matcher or StringMatcher()
        register_sensitive_strings(fragments.values(), matcher)
        stored = codec.encode_tagged(tagged, data, is_field_name, matcher)
        marked = {digest: _mark_quotes(old, matcher, is_field_name) for digest, old in fragments.items()}
        if marked != fragments:
            stored = replace_placeholders(stored, lambda digest: format_placeholder(marked[digest].digest))
            fragments = {fragment.digest: fragment for fragment in marked.values()}
    if len(stored) >= MIN_FRAGMENT_BYTES:
        stored, created = split(tagged if stored is data else from_json(stored), stored)
        for fragment in created.values():
            fragment.marked_strings = frozenset(matcher.known if matcher else ())
        fragments = created | fragments
    return stored, fragments


def split(tagged: Any, data: bytes) -> tuple[bytes, Fragments]:
    """Return the stored form of `tagged`, whose JSON is `data`, and the fragments that were cut from it."""
    fragments: Fragments = {}
    remainder = _split_node(tagged, data, 0, fragments)
    return to_json(remainder) if fragments else data, fragments


def _split_node(tagged: Any, data: bytes, depth: int, fragments: Fragments) -> Any:
    """Replace the innermost large nodes of `tagged` by placeholders. Returns `tagged` if it has none."""
    if len(data) < MIN_FRAGMENT_BYTES:
        return tagged
    is_small_object = is_object(tagged) and len(tagged) - (METADATA_KEY in tagged) <= MAX_SPLIT_KEYS
    if depth < MAX_SPLIT_DEPTH and (
        is_small_object or (type(tagged) is list and len(tagged) <= MAX_SPLIT_ITEMS)
    ):
        remainder = tagged
        for key, child in tagged.items() if is_small_object else enumerate(tagged):
            if (
                key != METADATA_KEY
                and (rest := _split_node(child, to_json(child), depth + 1, fragments)) is not child
            ):
                remainder = tagged.copy() if remainder is tagged else remainder
                remainder[key] = rest
        if remainder is not tagged:
            return remainder
    if (is_small_object and not depth) or list_digests(data):
        return tagged
    return refer_to_fragment(fragments, Fragment(data))


def register_sensitive_strings(fragments: Iterable[Fragment], matcher: StringMatcher | None = None) -> None:
    """Like `codec.register_sensitive_values`, but decode each fragment only once."""
    if matcher := matcher or codec.SENSITIVE_STRINGS.get():
        for fragment in fragments:
            if fragment.sensitive_strings is None:
                codec.register_sensitive_values(fragment.data, found := StringMatcher())
                fragment.sensitive_strings = frozenset(found.known)
            matcher.add(fragment.sensitive_strings - matcher.known)


def _mark_quotes(
    fragment: Fragment, matcher: StringMatcher, is_field_name: Callable[[str], bool]
) -> Fragment:
    """Return `fragment`, or a successor that marks its quotes of strings that have become sensitive."""
    if SECRETS.known:
        reject_secrets(fragment.data)
    known = frozenset(matcher.known)
    if not (unmarked := known - fragment.marked_strings):
        return fragment
    if len(unmarked) > _MAX_BYTE_SEARCHES or any(_may_quote(fragment.data, text) for text in unmarked):
        data = codec.encode_tagged(from_json(fragment.data), fragment.data, is_field_name, matcher)
        if data != fragment.data:
            pools, fragment = fragment.pools, Fragment(data)
            fragment.pools.update(pools)  # marks do not change what is read
    fragment.marked_strings |= known
    return fragment


def _may_quote(data: bytes, text: str) -> bool:
    escaped = json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="surrogatepass")
    return escaped in data or _SPELLED_OTHERWISE_IN_JSON.fullmatch(text) is not None
