"""A core schema as a tree of positions, each with what the codec's fast paths may assume about it."""

from collections.abc import Callable, Hashable, Mapping
from decimal import Decimal
from enum import Enum, auto
from functools import cached_property
from types import NoneType
from typing import Any, cast

from pydantic_core import SchemaValidator, core_schema

from handrail.serialization.schemas import (
    RECORD_TYPES,
    Schema,
    has_serializer,
    index_definitions,
    is_private,
    list_alias_keys,
    list_fields,
    walk_schemas,
)

_VERBATIM_TYPES: dict[str, frozenset[type]] = {
    "any": frozenset({str, int, bool, NoneType}),
    "bool": frozenset({bool}),
    "int": frozenset({int}),
    "none": frozenset({NoneType}),
    "str": frozenset({str}),
}
_STRUCTURAL_KEYS = frozenset(
    {"type", "ref", "metadata", "strict", "serialization", "fail_fast", "coerce_numbers_to_str"}
    | {"items_schema", "keys_schema", "values_schema", "variadic_item_index"}
)
_CONVERTING_TYPES = ("function-before", "function-plain", "function-wrap", "json", "chain", "generator")
_ANY_SCHEMA: Schema = {"type": "any"}


class Kind(Enum):
    ANY = auto()
    LIST = auto()
    TUPLE = auto()  # of any length, with one item type
    DICT = auto()
    TYPED_DICT = auto()
    MODEL = auto()
    DATACLASS = auto()
    TAGGED_UNION = auto()
    OTHER = auto()  # a scalar, or a type that only the general path handles


_KINDS = {
    "any": Kind.ANY,
    "dataclass": Kind.DATACLASS,
    "dict": Kind.DICT,
    "list": Kind.LIST,
    "model": Kind.MODEL,
    "tagged-union": Kind.TAGGED_UNION,
    "tuple": Kind.TUPLE,
    "typed-dict": Kind.TYPED_DICT,
}


class _Reference:
    """Compares by identity, and keeps its object alive so that the id stays unique."""

    def __init__(self, target: object) -> None:
        self._target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Reference) and self._target is other._target

    def __hash__(self) -> int:
        return id(self._target)


class Layout:
    """One position in a type. Children are built on first use, so a recursive type is finite.

    Attributes:
        schema: The position's schema, with its wrappers.
        inner: `schema` without defaults, references, nullability and after-validators.
        validators: The `function` entry of each after-validator around `inner`, innermost first.
    """

    def __init__(self, schema: Schema, definitions: Mapping[str, Schema], config: Any = None) -> None:
        self.is_nullable = self.is_serialized = self.is_sensitive = False
        self.validators: list[Schema] = []
        inner = schema
        while True:
            self.is_serialized |= has_serializer(inner)
            self.is_sensitive |= "serialization" in inner and not has_serializer(inner)
            if inner["type"] == "definition-ref":
                inner = definitions[inner["schema_ref"]]
                continue
            if inner["type"] not in ("default", "definitions", "function-after", "nullable"):
                break
            self.is_nullable |= inner["type"] == "nullable"
            if inner["type"] == "function-after":
                self.validators.insert(0, inner["function"])
            inner = inner["schema"]
        self.schema, self.inner, self._definitions = schema, inner, definitions
        self.config = inner.get("config", config)
        self.cls: Any = inner.get("cls")
        self.kind = _KINDS.get(inner["type"], Kind.OTHER)
        if self.is_serialized or not self._is_regular():
            self.kind = Kind.OTHER

    @classmethod
    def from_schema(cls, schema: Any) -> Layout:
        return cls(schema, index_definitions(walk_schemas(schema)))

    def _is_regular(self) -> bool:
        """Whether `inner` is stored as its children, under their own names or indexes."""
        inner = self.inner
        if self.kind is Kind.TUPLE:
            return inner.get("variadic_item_index") == 0 and len(inner["items_schema"]) == 1
        if self.kind not in (Kind.MODEL, Kind.DATACLASS, Kind.TYPED_DICT):
            return True
        body = self._body
        if body["type"] not in ("model-fields", "dataclass-args", "typed-dict") or "serialization" in body:
            return False
        if any(map(inner.get, ("root_model", "custom_init", "slots"))):
            return False
        if "allow" in (body.get("extra_behavior"), (self.config or {}).get("extra_fields_behavior")):
            return False
        return not any(
            name[:1] == "$"
            or field.get("init") is False
            or any(map(field.get, ("serialization_exclude", "serialization_exclude_if", "init_only")))
            for name, field in list_fields(body)
        )

    @property
    def _body(self) -> Schema:
        return self.inner if self.inner["type"] == "typed-dict" else self.inner["schema"]

    def _create_child(self, schema: Schema | None) -> Layout:
        return Layout(schema or _ANY_SCHEMA, self._definitions, self.config)

    @cached_property
    def fields(self) -> dict[str, Layout]:
        """The fields of a model, dataclass or TypedDict."""
        return {name: self._create_child(field["schema"]) for name, field in list_fields(self._body)}

    @cached_property
    def field_names(self) -> tuple[str, ...]:
        return tuple(self.fields)

    @cached_property
    def required_names(self) -> frozenset[str]:
        """The keys without which a TypedDict is invalid, or gets a default."""
        return frozenset(
            name
            for name, field in list_fields(self._body)
            if field.get("required", self._body.get("total", True)) or field["schema"]["type"] == "default"
        )

    @cached_property
    def alias_keys(self) -> frozenset[str]:
        fields = list_fields(self._body)
        return frozenset(key for name, field in fields for key in list_alias_keys(field) if key != name)

    @cached_property
    def item(self) -> Layout:
        """The items of a list or tuple, or the values of a dict. Under `Any`, they are `Any`."""
        if self.kind is Kind.TUPLE:
            return self._create_child(self.inner["items_schema"][0])
        if self.schema is _ANY_SCHEMA:
            return self
        return self._create_child(self.inner.get("items_schema") or self.inner.get("values_schema"))

    @cached_property
    def key(self) -> Layout:
        return self._create_child(self.inner.get("keys_schema"))

    @cached_property
    def choices(self) -> dict[type, Layout]:
        """The models of a tagged union whose discriminator is a field."""
        if callable(self.inner["discriminator"]):
            return {}
        layouts = map(self._create_child, self.inner["choices"].values())
        return {layout.cls: layout for layout in layouts if layout.kind is Kind.MODEL}

    @cached_property
    def is_constrained(self) -> bool:
        """Whether validation does more here than check the type: a bound, a pattern or a post-init hook."""
        if self.kind in (Kind.MODEL, Kind.DATACLASS):
            return bool(self.inner.get("post_init"))
        if self.inner["type"] == "str" and any(key.startswith("str_") for key in self.config or ()):
            return True
        is_structural = self.kind in (Kind.TYPED_DICT, Kind.TAGGED_UNION)
        return not is_structural and not self.inner.keys() <= _STRUCTURAL_KEYS

    @cached_property
    def is_plain(self) -> bool:
        """Whether a container of the declared type is valid, and stored unmarked, if its children are."""
        return not (self.kind is Kind.OTHER or self.is_sensitive or self.is_constrained or self.validators)

    @cached_property
    def is_emptiable(self) -> bool:
        """Whether the position holds a container or a text, and stores it without a custom serializer."""
        is_text = self.inner["type"] in ("str", "bytes") and not self.is_serialized
        return is_text or self.kind in (Kind.ANY, Kind.LIST, Kind.TUPLE, Kind.DICT)

    @cached_property
    def reads_content(self) -> bool:
        """Whether an empty value may be invalid here, or its validators may depend on other fields."""
        return bool(self.validators) or self.is_constrained or self._reads_other_fields

    @cached_property
    def reads_children(self) -> bool:
        """Whether validating this container passes one of its children to more than the child's own type."""
        has_fields = self.kind in (Kind.MODEL, Kind.DATACLASS, Kind.TYPED_DICT)
        children = self.fields.values() if has_fields else ()
        return self.reads_content or any(child._reads_other_fields for child in children)

    @cached_property
    def _reads_other_fields(self) -> bool:
        return any(
            part.get("type") == "with-info" or part.get("default_factory_takes_data")
            for part in self.local_schemas
        )

    @cached_property
    def converts_input(self) -> bool:
        """Whether validation here may treat a validated value otherwise than its stored form."""
        return any(part.get("type") in _CONVERTING_TYPES for part in self.local_schemas)

    @cached_property
    def identity(self) -> Hashable:
        """Equal for two positions, in any types, that validate and store their values alike."""
        schema = self.schema
        while schema["type"] in ("default", "definitions") and "serialization" not in schema:
            schema = schema["schema"]
        config = {key: value for key, value in (self.config or {}).items() if key != "title"}
        return self._freeze([schema, config], frozenset())

    def _freeze(self, part: Any, visited: frozenset[str]) -> Hashable:
        if isinstance(part, list | tuple):
            return tuple(self._freeze(member, visited) for member in part)
        if not isinstance(part, dict):
            if type(part) in (str, int, bool, float, NoneType):
                return repr(part)
            return _Reference(part)
        schema_type = part.get("type")
        if not isinstance(schema_type, str):
            return tuple((key, self._freeze(member, visited)) for key, member in part.items())
        frozen = {key: member for key, member in part.items() if key not in ("metadata", "ref")}
        if schema_type in ("model", "dataclass", "enum"):
            frozen = {key: part.get(key) for key in ("cls", "generic_origin", "serialization", "strict")}
            frozen["ref"] = part.get("ref")  # which names a generic dataclass's arguments
        elif schema_type == "definition-ref" and (reference := part["schema_ref"]) not in visited:
            target = self._freeze(self._definitions[reference], visited | {reference})
            if frozen.keys() == {"type", "schema_ref"} and not is_private(part):
                return target
        return is_private(part), *((key, self._freeze(member, visited)) for key, member in frozen.items())

    def has_valid_length(self, min_length: int, max_length: int) -> bool:
        lower, upper = self.inner.get("min_length", 0), self.inner.get("max_length", max_length)
        return bool(lower <= min_length and max_length <= upper)

    @cached_property
    def verbatim_types(self) -> frozenset[type]:
        """The types whose every instance is valid here, and is its own stored form."""
        if self.validators or self.is_serialized or self.is_sensitive:
            return frozenset()
        types = frozenset() if self.is_constrained else _VERBATIM_TYPES.get(self.inner["type"], frozenset())
        return types | {NoneType} if self.is_nullable else types

    @cached_property
    def unconstrained_number_type(self) -> type | None:
        """`float` or `Decimal`, if each finite instance of it is valid here and is stored unmarked."""
        if self.validators or self.is_serialized or self.is_sensitive or self.is_constrained:
            return None
        return {"any": float, "float": float, "decimal": Decimal}.get(self.inner["type"])

    @cached_property
    def local_schemas(self) -> list[Schema]:
        """The schemas at and below this position, down to the nearest models and dataclasses."""
        found, pending, visited = list[Schema](), [self.schema], set[str]()
        while pending:
            for part in walk_schemas(pending.pop(), until=RECORD_TYPES):
                found.append(part)
                if part.get("type") == "definition-ref" and part["schema_ref"] not in visited:
                    visited.add(part["schema_ref"])
                    pending.append(self._definitions[part["schema_ref"]])
        return found

    @cached_property
    def validate_scalars(self) -> Callable[..., list[Any]] | None:
        """Validates a list of values for this position. None if they cannot be judged out of context."""
        if any("serialization" in part or part.get("type") == "with-info" for part in self.local_schemas):
            return None
        schema: Any = self.schema
        while schema["type"] in ("default", "definitions"):
            schema = schema["schema"]
        parts = walk_schemas(schema)
        schema = core_schema.list_schema(schema)
        if any(part.get("type") == "definition-ref" for part in parts):
            schema = core_schema.definitions_schema(schema, cast("Any", [*self._definitions.values()]))
        return SchemaValidator(schema, self.config).validate_python
