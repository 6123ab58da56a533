"""Wrappers that carry sensitivity and metadata on decoded values."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from handrail.serialization.masking import MASK

METADATA_KEY = "$meta"
VALUE_KEY = "$value"


class SensitiveValue:
    """Marks a value that is unmasked for steps and masked for readers, also where another value quotes it."""

    __slots__ = ("value",)
    tag = "$private"

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SensitiveValue) and self.value == other.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return MASK


class RedactedValue(SensitiveValue):
    """Masks a value that may contain sensitive data, such as a model's raw reply. Quotes stay unmasked."""

    __slots__ = ()
    tag = "$withheld"


class Metadata(TypedDict, total=False):
    """What a value's data and its annotation do not determine."""

    cls: str  # "module:qualname", where validation would produce another class
    member: str  # the class name, for a reader whose union has that class beside a similar one
    argument: Any  # for the constructor of `cls`: a deque's maxlen, or the name of a defaultdict's factory
    hidden: dict[str, Any]  # fields that pydantic's serializer omits, such as those of a subclass
    unset: list[str]  # to remove from model_fields_set
    set: list[str]  # to add to model_fields_set
    attributes: dict[str, Any]  # private attributes
    children: list[list[Any]]  # [key, metadata] of parts that a serializer stored in another structure


class AnnotatedDict(dict[str, Any]):
    """A decoded object with metadata. `|` preserves the metadata and marks the new fields as set."""

    __slots__ = ("metadata",)

    metadata: Metadata

    @classmethod
    def create(cls, fields: Mapping[str, Any], metadata: Metadata) -> AnnotatedDict:
        annotated = cls(fields)
        annotated.metadata = metadata
        return annotated

    def __or__(self, changes: Mapping[str, Any]) -> AnnotatedDict:  # type: ignore[override]
        metadata = self.metadata.copy()
        if "unset" in metadata:
            metadata["unset"] = [name for name in metadata["unset"] if name not in changes]
        if "hidden" in metadata:
            metadata["hidden"] = {name: v for name, v in metadata["hidden"].items() if name not in changes}
        if "children" in metadata:
            metadata["children"] = [pair for pair in metadata["children"] if pair[0] not in changes]
        return AnnotatedDict.create({**self, **changes}, metadata)


class AnnotatedValue(NamedTuple):
    """A decoded value, other than an object, with its metadata."""

    value: Any
    metadata: Metadata

    def __hash__(self) -> int:
        return hash(self.value)


class Tagged:
    """A part of a value that `add_tags` has already converted."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value
