"""Restores what a person could not see in a value that they edited: masked parts, and unset fields."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel

from handrail.errors import InvalidInputError
from handrail.serialization import codec
from handrail.serialization.differences import get_attributes
from handrail.serialization.masking import MASK

type FieldPath = tuple[str | int, ...]


class Original(NamedTuple):
    """A part of a stored value, and the JSON data that a reader was shown for it."""

    value: Any
    masked: Any

    @classmethod
    def decode(cls, data: bytes) -> Original:
        """Build from a stored payload."""
        return cls(codec.decode(data), codec.to_masked_json(data))

    def get_child(self, key: Any) -> Original:
        """Return the part at a key or index of `value`. The parts of a masked container are masked."""
        if isinstance(self.value, dict):
            if key not in self.value:
                return MISSING
            value, name = self.value[key], format_key(key)
            return Original(value, self.masked.get(name, MASK) if isinstance(self.masked, dict) else MASK)
        return Original(self.value[key], self.masked[key] if isinstance(self.masked, list) else MASK)

    def index_keys(self) -> dict[str, Any]:
        """Map the JSON spelling of each key of `value` to the key."""
        return {format_key(key): key for key in self.value} if isinstance(self.value, dict) else {}


MISSING = Original(None, None)


def format_key(key: Any) -> str:
    """Return a mapping's key as JSON spells it."""
    return key if type(key) is str else str(next(iter(codec.to_jsonable({key: None}))))


def format_path(path: FieldPath) -> str:
    """Return `path` in dotted form, for an error message."""
    return codec.redact_text(".".join(map(str, path))) or "the value"


def restore_masked(edit: Any, data: bytes) -> Any:
    """Return `edit`, which replaces the stored `data`, with the true value wherever a mask came back."""
    if not contains_mask(edit) or codec.to_masked_json(data) == codec.to_masked_json(data, reveal=True):
        return edit
    return restore_part(edit, Original.decode(data), ())


def restore_part(edit: Any, original: Original, path: FieldPath) -> Any:
    """Like `restore_masked`, for the part at `path`. Raises InvalidInputError for an unidentifiable mask."""
    if not contains_mask(edit):
        return edit
    if isinstance(edit, Mapping) and isinstance(original.value, dict) and edit != original.masked:
        keys = original.index_keys()
        restored = {}
        for name, part in edit.items():
            key = resolve_key(name, keys, path)
            restored[key] = restore_part(part, original.get_child(key), (*path, name))
        return restored
    if isinstance(edit, list | tuple) and isinstance(original.value, list | tuple):
        items = [original.get_child(index) for index in range(len(original.value))]
        matches = _match_items(edit, items, path)
        return [
            restore_part(item, matches.get(index, MISSING), (*path, index)) for index, item in enumerate(edit)
        ]
    if edit == original.masked:
        return original.value
    if (
        isinstance(edit, str)
        and isinstance(original.value, str)
        and original.value == original.masked != MASK
    ):
        return edit  # nothing here was masked, so the asterisks are the user's own text
    raise InvalidInputError(
        f"{format_path(path)}: an edited text or a new field cannot hold masked parts ({MASK}); "
        "give its whole value"
    )


def resolve_key(name: Any, keys: Mapping[str, Any], path: FieldPath) -> Any:
    """Return the stored key that `name` spells, or `name` for a new key."""
    spelling = format_key(name)
    if MASK in spelling and spelling not in keys:
        raise InvalidInputError(f"{format_path(path)}: an edited mapping cannot hold masked keys ({MASK})")
    return keys.get(spelling, name)


def contains_mask(value: Any) -> bool:
    """Whether the mask occurs in any string or key of `value`."""
    if isinstance(value, Mapping):
        return any(map(contains_mask, value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(contains_mask, value))
    return isinstance(value, str) and MASK in value


def restore_unset_fields(original: Any, edited: Any) -> None:
    """Take out of `edited`'s set fields each that `original` left unset and that still has its value.

    Otherwise an edit to a partial update would make it overwrite every other field with its default.
    """
    if type(original) is not type(edited):
        return
    if isinstance(edited, BaseModel):
        for name, attribute in get_attributes(original).items():
            # An attribute that validation has derived from the edited fields keeps its new value.
            declared = edited.__private_attributes__.get(name)
            if declared and (
                declared.default_factory or getattr(edited, name, declared.default) == declared.default
            ):
                setattr(edited, name, attribute)
        for name in type(edited).model_fields:
            before, after = getattr(original, name, None), getattr(edited, name, None)
            restore_unset_fields(before, after)
            if name not in original.model_fields_set and before == after:
                edited.model_fields_set.discard(name)
    elif is_dataclass(edited):
        for field in fields(edited):
            restore_unset_fields(getattr(original, field.name, None), getattr(edited, field.name, None))
    elif isinstance(edited, dict):
        for key in edited.keys() & original.keys():
            restore_unset_fields(original[key], edited[key])
    elif isinstance(edited, list | tuple):
        unchanged = {repr(item): item for item in original}  # these may have moved
        for index, item in enumerate(edited):
            same_index = original[index] if index < len(original) else None
            moved = same_index is None or repr(same_index) != repr(item)
            restore_unset_fields(unchanged.get(repr(item), same_index) if moved else same_index, item)


def _match_items(edit: Sequence[Any], items: list[Original], path: FieldPath) -> dict[int, Original]:
    """Find the original of each edited item that has a mask, one to one, by what is visible in it.

    A wrong match would give one item another's private value, so an ambiguous item is refused.
    """
    masked_indexes = [index for index, item in enumerate(edit) if contains_mask(item)]
    aligned = len(edit) >= len(items) > masked_indexes[-1]
    matches = {i: items[i] for i in masked_indexes if aligned and edit[i] == items[i].masked}
    unmatched = set(range(len(items))) - matches.keys()
    owners: dict[tuple[FieldPath, str], list[int]] = defaultdict(list)
    text_leaves: set[tuple[FieldPath, str]] = set()
    for index in unmatched:
        for leaf in _list_leaves(items[index].masked):
            owners[leaf].append(index)
        text_leaves.update(leaf for leaf in _list_leaves(items[index].value, text_only=True))
    for index in [index for index in masked_indexes if index not in matches]:
        distinctive = [leaf for leaf in _list_leaves(edit[index]) if len(owners.get(leaf, ())) == 1]
        candidates = {owners[leaf][0] for leaf in distinctive}
        # Text such as a name identifies an item. An amount may just have been edited to equal another's.
        if identified := {owners[leaf][0] for leaf in distinctive if leaf in text_leaves}:
            candidates = identified
        elif aligned:
            candidates.add(index)
        else:
            candidates = {other for other in candidates if items[other].masked == edit[index]}
        if len(candidates) != 1 or not candidates <= unmatched:
            raise InvalidInputError(
                f"{format_path((*path, index))}: cannot tell which original item the masked fields ({MASK}) "
                'belong to. Give their values or, in an approval, edit the list by index: {"0": {...}}'
            )
        unmatched -= candidates
        matches[index] = items[candidates.pop()]
    return matches


def _list_leaves(
    value: Any, path: FieldPath = (), *, text_only: bool = False
) -> Iterator[tuple[FieldPath, str]]:
    if isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _list_leaves(part, (*path, str(key)), text_only=text_only)
    elif value != MASK and (isinstance(value, str) or not text_only):
        yield path, repr(value)
