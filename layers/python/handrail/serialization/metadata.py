"""Writes the metadata that makes a stored value exact, and applies it when the value is read."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from operator import attrgetter, le
from typing import Any, Protocol

from pydantic import BaseModel
from pydantic_core import to_json

from handrail.errors import ContractError
from handrail.serialization import classes
from handrail.serialization.codec import decode
from handrail.serialization.differences import (
    Difference,
    FieldsSetDifferences,
    find_difference,
    get_attributes,
    get_field_values,
    is_record,
)
from handrail.serialization.markers import (
    METADATA_KEY,
    VALUE_KEY,
    AnnotatedDict,
    AnnotatedValue,
    Metadata,
    SensitiveValue,
    Tagged,
)
from handrail.serialization.tags import add_metadata, add_tags, is_object

type Path = tuple[Any, ...]

_MISSING: Any = object()
_GET_FIELDS_SET = attrgetter("__pydantic_fields_set__")
_BUILTIN_CONTAINERS = (list, tuple, set, frozenset)
_SENSITIVE_TAG = f'{{"{SensitiveValue.tag}"'.encode()


class InexactValueError(Exception):
    """No metadata can restore the part of the value at `path`."""

    def __init__(self, path: Path, cause: str) -> None:
        self.path, self.cause = path, cause


class InstanceCodec(Protocol):
    """Converts single values through the contracts of their own classes."""

    def encode_record(self, record: Any) -> Any: ...
    def dump_untyped(self, value: Any) -> Any: ...
    def read_untyped(self, tagged: Any) -> Any: ...


class MetadataWriter:
    """Adds metadata to the tagged form of a value, for each difference that reading it back showed."""

    def __init__(self, codec: InstanceCodec) -> None:
        self._codec = codec
        self._described_paths: set[Path] = set()
        self.needs_reread = False  # set fields are corrected in the restored copy; all else needs a new one
        self.revalidated: list[tuple[Path, Difference]] = []  # stored exactly, then changed by validation

    def annotate(self, difference: Difference, tagged: Any, path: Path = ()) -> Any:
        """Return `tagged` with metadata. Raises InexactValueError if a difference cannot be removed."""
        if self._described_paths and path in self._described_paths:
            self.revalidated.append((path, difference))
            return tagged
        if difference.mismatch:
            return self._resolve_mismatch(difference, tagged, path)
        if type(tagged) is dict and SensitiveValue.tag in tagged:
            return {SensitiveValue.tag: self.annotate(difference, tagged[SensitiveValue.tag], path)}
        metadata = self._restore_record_state(difference, path)
        if difference.children and getattr(difference.original, "__pydantic_root_model__", False):
            tagged = self.annotate(difference.children["root"], tagged, (*path, "root"))
        elif difference.children:
            tagged = self._annotate_children(difference, tagged, metadata, path)
        return add_metadata(tagged, metadata) if metadata else tagged

    def _annotate_children(self, difference: Difference, tagged: Any, metadata: Metadata, path: Path) -> Any:
        original, get_slot = difference.original, index_children(difference.original, tagged)
        if isinstance(difference.children, FieldsSetDifferences) and _annotate_rows(
            difference.children, tagged
        ):
            return tagged
        keyed_by_data = isinstance(original, dict)
        for key, child in (difference.children or {}).items():
            slot = get_slot(key)
            child_path = (*path, _DataKey(key) if keyed_by_data else key)
            if (
                is_dataclass(original)
                and not original.__dataclass_fields__[key].init
                and child.has_mismatch()
            ):
                raise InexactValueError(child_path, "Set no field that has init=False.")
            if slot:
                container, index = slot
                container[index] = self.annotate(child, container[index], child_path)
            elif not child.has_mismatch():
                pair = [add_tags(key)[0], self._build_detached_metadata(child)]
                metadata.setdefault("children", []).append(pair)
            elif is_object(tagged) and type(key) is str and child_path not in self._described_paths:
                hidden = metadata.setdefault("hidden", tagged.get(METADATA_KEY, {}).get("hidden", {}))
                hidden[key] = self._describe_at(child.original, child_path)
            else:
                raise InexactValueError(child_path, _SERIALIZER_SUGGESTION)
        return tagged

    def _restore_record_state(self, difference: Difference, path: Path) -> Metadata:
        original, restored, metadata = difference.original, difference.restored, Metadata()
        if hasattr(original, "__pydantic_fields_set__"):
            if restored is _MISSING:
                restored, self.needs_reread = original.model_construct(set(get_field_values(original))), True
            metadata = _restore_fields_set(original, restored)
        for name in difference.attributes:
            value, attribute_path = get_attributes(original)[name], (*path, name)
            try:
                if attribute_path not in self._described_paths:
                    metadata.setdefault("attributes", {})[name] = self._describe_at(value, attribute_path)
            except InexactValueError:
                # An attribute that each instance recreates, such as a client or lock, need not be stored.
                if type(get_attributes(restored).get(name)) is not type(value) or isinstance(
                    value, list | dict
                ):
                    raise
        if metadata.get("attributes") == {}:
            del metadata["attributes"]
        return metadata

    def _build_detached_metadata(self, difference: Difference) -> Metadata:
        """Describe the set fields of a value and its parts, independently of the stored structure."""
        metadata = self._restore_record_state(difference, ())
        for key, child in (difference.children or {}).items():
            metadata.setdefault("children", []).append(
                [add_tags(key)[0], self._build_detached_metadata(child)]
            )
        return metadata

    def _resolve_mismatch(self, difference: Difference, tagged: Any, path: Path) -> Any:
        original = difference.original
        if not is_record(original) and not find_difference(original, self._codec.read_untyped(tagged)):
            self.revalidated.append((path, difference))
            return tagged
        described, stored = self._describe_at(original, path), to_json(tagged)
        if is_record(original):
            if is_object(described) and is_object(tagged):
                _hide_new_fields(described, tagged)
        elif not _has_records(original) and find_difference(decode(to_json(described)), decode(stored)):
            raise InexactValueError(path, _SERIALIZER_SUGGESTION)
        lost_marks = to_json(described).count(_SENSITIVE_TAG) < stored.count(_SENSITIVE_TAG)
        return (
            {SensitiveValue.tag: described} if lost_marks or stored.startswith(_SENSITIVE_TAG) else described
        )

    def _describe_at(self, value: Any, path: Path) -> Any:
        try:
            described = self._describe(value)
        except (ContractError, ValueError, TypeError, RecursionError) as error:
            cause = f" {error}" if isinstance(error, ContractError) else ""
            raise InexactValueError(path, f"Its {type(value).__name__} cannot be stored.{cause}") from None
        self._described_paths.add(path)
        self.needs_reread = True
        return described

    def _describe(self, value: Any) -> Any:
        """Return the tagged form from which `value` can be read without an annotation."""
        value_type, content = type(value), value
        if is_record(value):
            return add_metadata(self._codec.encode_record(value), {"cls": classes.register_class(value_type)})
        if isinstance(value, Mapping):
            content = {
                key if type(key) is str else Tagged(self._describe(key)): Tagged(self._describe(item))
                for key, item in value.items()
            }
        elif isinstance(value, (*_BUILTIN_CONTAINERS, deque)):
            base = next((base for base in _BUILTIN_CONTAINERS if isinstance(value, base)), list)
            content = base(Tagged(self._describe(item)) for item in value)
        else:
            content = self._codec.dump_untyped(value)
        tagged, exact = add_tags(content)
        if value_type is dict or value_type in _BUILTIN_CONTAINERS or (exact and type(content) is value_type):
            return tagged
        metadata = Metadata(cls=classes.register_class(value_type))
        if (argument := classes.get_argument(value)) is not None:
            metadata["argument"] = argument
        tagged = add_metadata(tagged, metadata)
        if (difference := find_difference(value, self._codec.read_untyped(tagged))) and difference.mismatch:
            raise TypeError(f"{value_type.__name__} cannot be rebuilt from its stored form")
        return tagged


_SERIALIZER_SUGGESTION = 'Give a serializer that rounds, shortens or omits data when_used="json".'


class _DataKey(tuple[Any]):
    """A dict key in a path. It may be private, so messages omit it unless it reads as a field name."""

    def __new__(cls, key: Any) -> _DataKey:
        return super().__new__(cls, (key,))

    def __str__(self) -> str:
        key = self[0]
        return key if type(key) is str and key.replace("_", "a").isalpha() and key.islower() else "*"


def describe_unreadable(value: Any, annotation: Any) -> Difference:
    """Build a difference that stores the classes of `value`'s parts, for data that fails validation."""
    if not is_record(value) or type(value) is not annotation:
        return Difference(value, _MISSING, mismatch=True)
    children = {
        name: Difference(part, _MISSING, mismatch=True) for name, part in get_field_values(value).items()
    }
    return Difference(value, _MISSING, children)


def _restore_fields_set(original: BaseModel, restored: BaseModel) -> Metadata:
    """Give `restored` the set fields of `original`, and return the metadata that does so at a later read."""
    expected, actual = original.__pydantic_fields_set__, restored.__pydantic_fields_set__
    metadata: Metadata = {"unset": sorted(unset)} if (unset := actual - expected) else {}
    actual -= unset
    if len(actual) != len(expected):
        metadata["set"] = sorted(expected - actual)
        actual |= expected
    return metadata


def _annotate_rows(differences: FieldsSetDifferences, tagged: Any) -> bool:
    """Apply `_restore_fields_set` to all rows. Returns False unless `tagged` has an object for each."""
    if type(tagged) is not list or len(tagged) != len(differences.original):
        return False
    rows, original, restored = (
        list(map(items.__getitem__, differences.indexes))
        for items in (tagged, differences.original, differences.restored)
    )
    if set(map(type, rows)) != {dict} or not original[0].__dict__.keys() >= set().union(*rows):
        return False
    expected, actual = (list(map(_GET_FIELDS_SET, models)) for models in (original, restored))
    if not all(map(le, expected, actual, strict=True)):
        return False
    previous, unset, metadata = None, set[str](), Metadata()
    for row, expected_names, actual_names in zip(rows, expected, actual, strict=True):
        if (expected_names, actual_names) != previous:  # adjacent rows are mostly alike
            previous, unset = (expected_names, actual_names.copy()), actual_names - expected_names
            metadata = {"unset": sorted(unset)}
        row[METADATA_KEY] = metadata
        actual_names -= unset
    return True


def _has_records(value: Any) -> bool:
    if isinstance(value, (*_BUILTIN_CONTAINERS, deque, dict)):
        return any(map(_has_records, value.values() if isinstance(value, dict) else value))
    return is_record(value)


def _hide_new_fields(described: dict[str, Any], serialized: dict[str, Any]) -> None:
    """Move a subclass's fields to metadata: applications rely on pydantic omitting them, for secrets."""
    new_names = [name for name in described if name not in serialized and name != METADATA_KEY]
    if new_names and serialized.keys() <= described.keys():
        hidden = described[METADATA_KEY].setdefault("hidden", {})
        hidden.update({name: described.pop(name) for name in new_names})


def index_children(original: Any, tagged: Any) -> Callable[[Any], tuple[Any, Any] | None]:
    """Return a function from a child's key in `original` to its container and index in `tagged`."""
    if type(tagged) is dict:
        tagged = tagged.get(VALUE_KEY, tagged)
    if isinstance(original, list | tuple | deque):
        items = tagged.get("$tuple") if type(tagged) is dict else tagged
        if type(items) is list and len(items) == len(original):
            return lambda index: (items, index)
    elif is_object(tagged):
        return lambda key: (tagged, key) if key in tagged else None
    elif type(tagged) is dict and "$map" in tagged:
        keys = original if isinstance(original, dict) else get_field_values(original)
        if len(keys) == len(tagged["$map"]):
            return {key: (pair, 1) for key, pair in zip(keys, tagged["$map"], strict=True)}.get
    return lambda key: None


class MetadataReader:
    """Turns annotated data into input for validation, and applies the rest of its metadata to the result."""

    def __init__(self, build: Callable[[Metadata, Any], Any], members: Mapping[str, str]) -> None:
        self._build = build
        self._members = members  # the `cls` for each `member` that the reader's type needs
        # For each instance that `build` made, by id: the instance, and the id of its annotated data.
        self._instances: dict[int, tuple[Any, int]] = {}
        self._plain_ids: set[int] = set()
        self._omits_unset = False

    def extract(self, data: Any) -> tuple[Any, Metadata | None]:
        """Return the input for validation, and the metadata for `apply_metadata`."""
        value_type = type(data)
        if value_type is not AnnotatedDict and value_type is not AnnotatedValue:
            return self._extract_children(data) if value_type in _NESTING_TYPES else (data, None)
        own = data.metadata
        if value_type is AnnotatedDict:
            content = {**data, **own["hidden"]} if "hidden" in own else {**data}
            if self._omits_unset:
                content = {name: item for name, item in content.items() if name not in own.get("unset", ())}
            nested = None
            if not _NESTING_TYPES.isdisjoint(map(type, content.values())):
                content, nested = self._extract_children(content)
        else:
            content, nested = self.extract(data.value)
        metadata: Metadata = own
        if nested:
            metadata = own | nested | {"children": [*own.get("children", ()), *nested.get("children", ())]}
        if "attributes" in own:
            attributes, attribute_metadata = self._extract_children(own["attributes"])
            metadata = metadata | {"attributes": apply_metadata(attributes, attribute_metadata)}
        if "cls" not in own and own.get("member") in self._members:
            own = own | {"cls": self._members[own["member"]]}
        if "cls" not in own or id(data) in self._plain_ids:
            return content, metadata
        instance = apply_metadata(self._build(own, content), metadata)
        self._instances[id(instance)] = instance, id(data)
        return instance, None

    def _extract_children(self, data: Any) -> tuple[Any, Metadata | None]:
        children: list[list[Any]] = []
        if type(data) is dict:
            content: Any = {}
            for key, item in data.items():
                if type(key) is not str:
                    key = self.extract(key)[0]
                if type(item) in _NESTING_TYPES:
                    item, metadata = self.extract(item)
                    if metadata:
                        children.append([key, metadata])
                content[key] = item
        else:
            pairs = [self.extract(item) for item in data]
            content = type(data)([item for item, _ in pairs])
            children = [[index, metadata] for index, (_, metadata) in enumerate(pairs) if metadata]
        return content, {"children": children} if children else None

    def relax(self, rejected_inputs: list[Any]) -> bool:
        """Make `extract` more lenient after a failed validation. Returns False if no option is left."""
        # Typing is structural, so a reader that rejects an instance of the stored class gets its fields.
        data_ids = {
            self._instances[id(value)][1] for value in rejected_inputs if id(value) in self._instances
        }
        if not data_ids <= self._plain_ids:
            self._plain_ids |= data_ids
            return True
        # A validator may depend on which fields are set, and a default need not be valid.
        tried, self._omits_unset = self._omits_unset, True
        return not tried


_NESTING_TYPES = frozenset({dict, AnnotatedDict, AnnotatedValue, *_BUILTIN_CONTAINERS})


def apply_metadata[T](value: T, metadata: Metadata | None) -> T:
    """Restore set fields and private attributes in `value`, which may be of another type than was stored."""
    if not metadata:
        return value
    target: Any = value
    children = metadata.get("children", ())
    is_root_model = getattr(target, "__pydantic_root_model__", None)  # None unless it is a model
    if is_root_model:
        apply_metadata(target.root, dict(children).get("root") or metadata)
        children = ()
    if is_root_model is not None:
        target.__pydantic_fields_set__.difference_update(metadata.get("unset", ()))
        if "set" in metadata:
            target.__pydantic_fields_set__.update(get_field_values(target).keys() & metadata["set"])
        for name, attribute in metadata["attributes"].items() if "attributes" in metadata else ():
            if name in target.__private_attributes__:
                target.__pydantic_private__[name] = attribute
    elif "attributes" in metadata and is_record(target) and hasattr(target, "__dict__"):
        vars(target).update(metadata["attributes"])
    if children:
        if isinstance(target, list | tuple | deque):
            target = dict(enumerate(target))
        parts = (
            get_field_values(target) if is_record(target) else target if isinstance(target, Mapping) else {}
        )
        for key, child in children:
            apply_metadata(parts.get(key), child)
    return value
