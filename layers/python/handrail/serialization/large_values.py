"""Keeps the large fields of a value out of validation and encoding while they are unchanged.

The rest of the value takes the usual path, with an empty list, dict or text in place of each large field.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from weakref import ref

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, from_json, to_json

from handrail.serialization import codec
from handrail.serialization.copies import Copy, CopyPool
from handrail.serialization.differences import is_record
from handrail.serialization.fragments import MIN_FRAGMENT_BYTES, Fragment
from handrail.serialization.layouts import Kind, Layout
from handrail.serialization.markers import AnnotatedDict
from handrail.serialization.plain_columns import tag_column
from handrail.serialization.plain_reading import read_column
from handrail.serialization.plain_scalars import SCALAR_TYPES, NotPlainError
from handrail.serialization.snapshots import Containers, capture
from handrail.serialization.splitting import MAX_SPLIT_DEPTH, MAX_SPLIT_ITEMS, MAX_SPLIT_KEYS

type Path = tuple[Any, ...]
type FoundFragment = tuple[Path, Site | None, Fragment]
type RemovedField = tuple[Path, str, CopyPool]  # with the digest of its fragment
type RecentFragments = dict[int, dict[tuple[int, ...], list[ref[Fragment]]]]  # by length and by signature

# What the lane has read, which a step's output may repeat; see runtime/current_lane.py.
RECENT_FRAGMENTS: ContextVar[RecentFragments | None] = ContextVar("recent_fragments", default=None)

_EMPTIABLE_TYPES = (list, dict, str, bytes, tuple)
_MAX_SIGNATURES, _MAX_PER_SIGNATURE = 1024, 4
_MEMBER_BYTES = 8  # an estimate for a key, or for a scalar other than a text


class Site(NamedTuple):
    """A position in a value. With `is_checked`, validating the rest of the value needs its real content."""

    path: Path
    layout: Layout
    is_checked: bool = False

    def get_child(self, container: Any, key: Any) -> Site | None:
        """Return the site at `key`, if the type passes that part of the dict or list `container` on."""
        layout, kind = self.layout, self.layout.kind
        if layout.is_sensitive or (isinstance(container, dict) and (type(key) is not str or key[:1] == "$")):
            return None
        if not isinstance(container, dict):
            child = layout.item if kind in (Kind.LIST, Kind.ANY) else None
        elif kind in (Kind.MODEL, Kind.DATACLASS, Kind.TYPED_DICT):
            child = layout.fields.get(key) if layout.alias_keys.isdisjoint(container) else None
        else:
            child = (
                layout.item if kind in (Kind.DICT, Kind.ANY) and str in layout.key.verbatim_types else None
            )
        if not child:
            return None
        return Site((*self.path, key), child, self.is_checked or layout.reads_children)

    @property
    def needs_content(self) -> bool:
        return self.is_checked or self.layout.reads_content

    @property
    def is_separable(self) -> bool:
        """Whether a value that was validated here once can be put here again, beside other data."""
        return self.layout.is_emptiable and not (self.needs_content and self.layout.converts_input)


class LargeField(NamedTuple):
    """A part of a value that is known to be valid, and to be stored exactly as `fragment`."""

    site: Site
    fragment: Fragment
    pool: CopyPool
    copy: Copy
    value_type: type

    @property
    def empty_value(self) -> Any:
        return self.value_type()


def find_large_fields(layout: Layout, value: Any) -> list[LargeField]:
    """Find the parts of `value` that are unchanged since the lane read them, or large and plain."""
    found: list[LargeField] = []
    if may_have_large_fields(value):
        _find_in(Site((), layout), value, RECENT_FRAGMENTS.get() or {}, found)
    return found


def may_have_large_fields(value: Any) -> bool:
    return bool(RECENT_FRAGMENTS.get()) or _estimate_size(value) >= MIN_FRAGMENT_BYTES


def _find_in(site: Site, value: Any, recent: RecentFragments, found: list[LargeField]) -> bool:
    """Returns whether `value` is large."""
    is_separable = type(value) in _EMPTIABLE_TYPES and bool(value) and site.is_separable
    for earlier in found if is_separable else ():
        if earlier.copy.value is value and earlier.site.layout.identity == site.layout.identity:
            found.append(earlier._replace(site=site))
            return True
    if is_separable and len(value) in recent and (field := _match_recent(site, value, recent)):
        found.append(field)
        return True
    is_large, has_large_child = _estimate_size(value) >= MIN_FRAGMENT_BYTES, False
    # The estimate samples one item of a list, so the outer fields are always searched.
    if len(site.path) < (MAX_SPLIT_DEPTH if is_large else 2):
        members = _get_members(site.layout, value)
        if members and len(members) <= (MAX_SPLIT_KEYS if isinstance(members, dict) else MAX_SPLIT_ITEMS):
            for key, member in members.items() if isinstance(members, dict) else enumerate(members):
                if not _is_small_scalar(member) and (child := site.get_child(members, key)):
                    has_large_child |= _find_in(child, member, recent, found)
            is_separable &= bool(site.path) or not isinstance(members, dict)
    if is_large and is_separable and not has_large_child and (field := _encode_plain(site, value)):
        found.append(field)
    return is_large or has_large_child


def _is_small_scalar(value: Any) -> bool:
    return (
        len(value) < MIN_FRAGMENT_BYTES // 8 if type(value) in (str, bytes) else type(value) in SCALAR_TYPES
    )


def _get_members(layout: Layout, value: Any) -> dict[Any, Any] | list[Any] | None:
    """Return the dict or list with the parts of `value`, if it has exactly the type of `layout`."""
    if layout.kind in (Kind.MODEL, Kind.DATACLASS):
        return vars(value) if type(value) is layout.cls else None
    return value if type(value) in (dict, list) else None


def _match_recent(site: Site, value: Any, recent: RecentFragments) -> LargeField | None:
    for reference in recent.get(len(value), {}).get(_compute_signature(value), ()):
        pool = (fragment := reference()) and fragment.pools.get(site.layout.identity)
        if fragment and pool and pool.is_exact and (copy := pool.match(value)):
            return LargeField(site, fragment, pool, copy, type(value))
    return None


def _encode_plain(site: Site, value: Any) -> LargeField | None:
    containers: Containers = []
    try:
        snapshot = capture([value], containers)
        data = to_json(tag_column(site.layout, snapshot, [value])[0])
    except NotPlainError, PydanticSerializationError, UnicodeError:
        return None
    if len(data) < MIN_FRAGMENT_BYTES or codec.may_have_long_integer(data):
        return None
    fragment, pool = Fragment(codec.check_size_limit(data)), CopyPool(snapshot, is_exact=True)
    fragment.pools[site.layout.identity] = pool
    return LargeField(site, fragment, pool, pool.adopt(value, containers), type(value))


def remove_large_fields(value: Any, fields: Sequence[LargeField]) -> Any:
    """Return `value` with each of `fields` emptied, without changing `value`."""
    for field in fields:
        value = replace_at(value, field.site.path, field.empty_value)
    return value


def restore_large_fields(
    remainder: Any, fields: Sequence[RemovedField], fragments: Mapping[str, Fragment]
) -> Any:
    """Invert `remove_large_fields`, with copies that no one else can reach."""
    for path, digest, pool in fields:
        remember_fragment(fragments[digest], value := pool.lend())
        remainder = replace_at(remainder, path, value)
    return remainder


def find_fragments(site: Site | None, content: Any, path: Path = ()) -> Iterator[FoundFragment]:
    """Yield the path of each fragment in the dicts and lists of decoded `content`, its site, and itself."""
    if type(content) is Fragment:
        yield path, site if site and site.is_separable else None, content
    elif isinstance(content, dict | list):
        if isinstance(content, AnnotatedDict) and not content.metadata.keys() <= {"set", "unset"}:
            site = None  # another class reads the content
        for key, member in content.items() if isinstance(content, dict) else enumerate(content):
            if isinstance(member, Fragment | dict | list):
                yield from find_fragments(site and site.get_child(content, key), member, (*path, key))


def read_exact_pool(site: Site, fragment: Fragment) -> CopyPool | None:
    """Give `fragment` a pool for the type at `site`, if that type reads it without converting anything."""
    key = site.layout.identity
    if key in fragment.converting_layouts:
        return None
    try:
        tagged = codec.call_without_gc(partial(from_json, cache_strings="keys"), fragment.data)
        snapshot = read_column(site.layout, [tagged])
    except NotPlainError, ValueError:  # which `from_json` raises at a depth that `codec.decode` allows
        fragment.converting_layouts.add(key)
        return None
    pool = fragment.pools[key] = CopyPool(snapshot, is_exact=True)
    return pool


def add_pool(
    fragment: Fragment, key: Hashable, value: Any, *, is_exact: bool, has_classes: bool = False
) -> None:
    """Keep a snapshot of `value`, which was read from `fragment`, if one can be taken."""
    containers: Containers = []
    if type(value) in _EMPTIABLE_TYPES and value:
        with suppress(NotPlainError):
            pool = CopyPool(capture([value], containers), is_exact=is_exact, has_classes=has_classes)
            pool.adopt(value, containers)
            fragment.pools[key] = pool


def remember_fragment(fragment: Fragment, value: Any) -> None:
    """Note that the lane read `fragment` as `value`, so that `find_large_fields` recognizes it."""
    if type(value) in _EMPTIABLE_TYPES and (recent := RECENT_FRAGMENTS.get()) is not None:
        if max(len(recent), len(recent.get(len(value), ()))) >= _MAX_SIGNATURES:
            recent.clear()
        signature, references = _compute_signature(value), recent.setdefault(len(value), {})
        others = (reference for reference in references.get(signature, ()) if reference() is not fragment)
        references[signature] = [ref(fragment), *islice(others, _MAX_PER_SIGNATURE - 1)]


def _compute_signature(value: Any) -> tuple[int, ...]:
    """Return the ids of a few scalars in `value`, which all its copies share."""
    signature, pending = [], [value]
    part: Any
    for _ in range(24):
        if not pending:
            break
        part = pending.pop()
        part = getattr(part, "__dict__", None) if is_record(part) else part
        if type(part) in (dict, list, tuple):
            pending += islice(part.values() if type(part) is dict else part, 4)
        elif type(part) in SCALAR_TYPES:
            signature.append(id(part))
    return tuple(signature)


def _estimate_size(value: Any, depth: int = 0) -> int:
    """Estimate the length of the JSON of `value` from a sample. The count may stop at the fragment size."""
    value_type = type(value)
    if value_type is str or value_type is bytes:
        return len(value) + 2
    if value_type in SCALAR_TYPES or depth > 2 * MAX_SPLIT_DEPTH:
        return _MEMBER_BYTES
    if value_type is list or value_type is tuple:
        return len(value) * (_estimate_size(value[0], depth + 1) + 1) if value else 2
    if value_type is not dict:
        if not (is_record(value) and value_type.__dictoffset__):
            return _MEMBER_BYTES
        value = value.__dict__
    if len(value) > MAX_SPLIT_KEYS:
        return len(value) * (_estimate_size(next(iter(value.values())), depth + 1) + _MEMBER_BYTES)
    size = 2
    for member in value.values():
        if type(member) is str:
            size += len(member)
        elif type(member) is not int:
            size += _estimate_size(member, depth + 1)
        size += _MEMBER_BYTES
        if size >= MIN_FRAGMENT_BYTES:
            break
    return size


def get_at(value: Any, path: Path) -> Any:
    """Return the part of `value` at `path`, or None if it has none."""
    try:
        for key in path:
            value = (vars(value) if is_record(value) else value)[key]
    except LookupError, TypeError:
        return None
    return value


def replace_at(value: Any, path: Path, part: Any) -> Any:
    """Return `value` with `part` at `path`. The containers on the way are copied, not changed."""
    if not path:
        return part
    copy: Any
    members: Any
    if isinstance(value, AnnotatedDict):
        copy = members = AnnotatedDict.create(value, value.metadata)
    elif type(value) in (dict, list):
        copy = members = value.copy()
    elif isinstance(value, BaseModel):
        members = vars(copy := BaseModel.__copy__(value))
    else:
        members = vars(copy := object.__new__(type(value)))
        members.update(vars(value))
    members[path[0]] = replace_at(members[path[0]], path[1:], part)
    return copy
