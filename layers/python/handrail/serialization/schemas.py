"""Inspects pydantic core schemas: their fields, validators, serializers and Sensitive positions."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from hashlib import sha256
from typing import Any, get_args

from pydantic import BaseModel

from handrail.serialization.markers import AnnotatedDict, AnnotatedValue, SensitiveValue

type Schema = dict[str, Any]

STORING = {"handrail": "storing"}  # the serialization context under which private fields mark themselves
RECORD_TYPES = frozenset({"model", "dataclass", "definition-ref"})
_FIELD_LIST_TYPES = frozenset({"model-fields", "typed-dict", "dataclass-args"})
_WRAPPER_TYPES = frozenset(
    {"model", "dataclass", "default", "nullable", "definitions", "custom-error"}
    | {"function-before", "function-after", "function-wrap"}
)


def mark_private(value: Any, serialize: Callable[[Any], Any], info: Any) -> Any:
    """Serialize a `Sensitive` field, wrapping it in `SensitiveValue` when it is being stored."""
    return SensitiveValue(serialize(value)) if info.context is STORING else serialize(value)


class PrivateMarker:
    """The base of the annotation behind `Sensitive`."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Callable[[Any], Any]) -> Any:
        # Pydantic lists this method in the schema's metadata, which no serializer or validator replaces.
        return handler(schema)


def is_private(schema: Schema) -> bool:
    """Return whether `schema` is that of a `Sensitive` annotation or of one of pydantic's secret types."""
    if _is_secret_serializer(_get_serializer(schema)):
        return True
    metadata = schema.get("metadata") if isinstance(schema.get("type"), str) else None
    functions = metadata.get("pydantic_js_annotation_functions", ()) if metadata else ()
    return any(isinstance(getattr(function, "__self__", None), PrivateMarker) for function in functions)


def has_serializer(schema: Schema) -> bool:
    """Whether `schema` has a serializer other than `mark_private` and those of the secret types."""
    serializer = _get_serializer(schema)
    is_own = serializer is mark_private or _is_secret_serializer(serializer)
    return isinstance(schema.get("serialization"), dict) and not is_own


def _get_serializer(schema: Schema) -> Any:
    serialization = schema.get("serialization")
    return serialization.get("function") if isinstance(serialization, dict) else None


def _is_secret_serializer(function: Any) -> bool:
    # The schema of `Secret[T]` names no class, so only its serializer identifies it.
    return getattr(function, "__module__", None) == "pydantic.types" and "secret" in function.__name__


def index_definitions(parts: Iterable[Schema]) -> dict[str, Schema]:
    """Return the schemas in `parts` that can be referred to, by reference."""
    return {part["ref"]: part for part in parts if isinstance(part.get("ref"), str)}


def walk_schemas(schema: Any, until: frozenset[str] = frozenset()) -> Iterator[Schema]:
    """Yield `schema` and all schemas in it, without entering those whose type is in `until`."""
    if isinstance(schema, dict):
        yield schema
        for key, inner in () if str(schema.get("type")) in until else schema.items():
            if key not in ("default", "metadata") or (isinstance(inner, dict) and "schema" in inner):
                yield from walk_schemas(inner, until)
    elif isinstance(schema, list | tuple):
        for inner in schema:
            yield from walk_schemas(inner, until)


def list_fields(schema: Schema) -> list[tuple[str, Schema]]:
    if schema.get("type") in ("model-fields", "typed-dict"):
        return list(schema["fields"].items())
    if schema.get("type") == "dataclass-args":
        return [(field["name"], field) for field in schema["fields"]]
    return []


def list_alias_keys(field: Schema) -> list[str]:
    """List the first keys of the validation aliases of `field`, including AliasPath and AliasChoices."""
    alias = field.get("validation_alias")
    if not isinstance(alias, list):
        return [alias] if alias else []
    return [path[0] for path in alias] if isinstance(alias[0], list) else alias[:1]


def compute_fingerprint(schema: object) -> str:
    """Return a digest of the types, classes and field names in `schema`."""
    outline = [
        (part["type"], getattr(part.get("cls"), "__name__", None), [name for name, _ in list_fields(part)])
        for part in walk_schemas(schema)
        if isinstance(part.get("type"), str)
    ]
    return sha256(repr(outline).encode()).hexdigest()[:12]


def has_sensitive_annotation(annotation: Any, visited: frozenset[Any] = frozenset()) -> bool:
    """Whether `annotation` has a Sensitive part, judged without its schema."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = () if annotation in visited else annotation.model_fields.values()
        parts = [part for field in fields for part in (field.annotation, *field.metadata)]
        return any(has_sensitive_annotation(part, visited | {annotation}) for part in parts)
    return isinstance(annotation, PrivateMarker) or any(
        has_sensitive_annotation(argument, visited) for argument in get_args(annotation)
    )


class PrivateLayout:
    """The positions of a type's Sensitive parts. Marks them in data that `mark_private` has not seen."""

    def __init__(self, schema: Schema, annotation: Any) -> None:
        self._schema = schema
        parts = list(walk_schemas(schema))
        self._definitions = index_definitions(parts)
        self._contains_cache: dict[int, bool] = {}
        # A PlainValidator discards the schema that it replaces, and with it the Sensitive parts inside.
        self._opaque_ids: set[int] = set()
        for part in parts:
            if part.get("type") == "model" and not part.get("root_model"):
                fields = next(filter(None, map(list_fields, walk_schemas(part["schema"]))), [])
                for name, field in fields:
                    if info := part["cls"].model_fields.get(name):
                        self._record_opaque(field["schema"], info.annotation)
        self._record_opaque(schema, annotation)

    def _record_opaque(self, schema: Schema, annotation: Any) -> None:
        parts = walk_schemas(schema, until=RECORD_TYPES)
        plain = [part for part in parts if part.get("type") == "function-plain" and "info_arg" not in part]
        if plain and has_sensitive_annotation(annotation):
            self._opaque_ids.update(map(id, plain))

    @cached_property
    def has_private(self) -> bool:
        return self._contains_private(self._schema)

    def mark(self, data: Any) -> Any:
        """Return a copy of the plain `data` with `SensitiveValue` around each Sensitive part."""
        return self._mark(self._schema, data, reshaped=False)

    def _is_private(self, schema: Schema) -> bool:
        return is_private(schema) or id(schema) in self._opaque_ids

    def _contains_private(self, schema: Schema) -> bool:
        if id(schema) not in self._contains_cache:
            pending, visited, found = [schema], set[str](), False
            while pending and not found:
                parts = list(walk_schemas(pending.pop()))
                found = any(map(self._is_private, parts))
                references = {part["schema_ref"] for part in parts if part.get("type") == "definition-ref"}
                pending += [self._definitions[reference] for reference in references - visited]
                visited |= references
            self._contains_cache[id(schema)] = found
        return self._contains_cache[id(schema)]

    def _mark(self, schema: Schema | None, data: Any, reshaped: bool) -> Any:
        """`reshaped` is set below a serializer, where data of an unexpected shape is marked whole."""
        if schema is None or isinstance(data, SensitiveValue) or not self._contains_private(schema):
            return data
        if self._is_private(schema):  # `add_tags` marks an instance of a secret type
            return data if hasattr(data, "get_secret_value") else SensitiveValue(data)
        if data is None:
            return None
        if isinstance(data, AnnotatedValue):
            return AnnotatedValue(self._mark(schema, data.value, reshaped), data.metadata)
        schema_type, reshaped = schema["type"], reshaped or has_serializer(schema)
        if schema_type in _WRAPPER_TYPES:
            return self._mark(schema["schema"], data, reshaped)
        if schema_type == "definition-ref":
            return self._mark(self._definitions[schema["schema_ref"]], data, reshaped)
        if schema_type == "json-or-python":
            return self._mark(schema["json_schema"], data, reshaped)
        if schema_type in ("union", "tagged-union"):
            choices = schema["choices"]
            for choice in choices.values() if isinstance(choices, dict) else choices:
                data = self._mark(choice[0] if isinstance(choice, tuple) else choice, data, reshaped)
            return data
        if schema_type in _FIELD_LIST_TYPES or "keys_schema" in schema or "values_schema" in schema:
            if isinstance(data, dict):
                marked = self._mark_mapping(schema, data, reshaped)
                return (
                    AnnotatedDict.create(marked, data.metadata) if isinstance(data, AnnotatedDict) else marked
                )
        elif "items_schema" in schema or schema_type == "named-tuple":
            if not isinstance(data, str | bytes | dict) and hasattr(data, "__iter__"):
                return self._mark_items(schema, data, reshaped)
        else:
            return SensitiveValue(data)
        return SensitiveValue(data) if reshaped else data

    def _mark_mapping(self, schema: Schema, data: dict[Any, Any], reshaped: bool) -> dict[Any, Any]:
        if schema["type"] not in _FIELD_LIST_TYPES:
            keys, items = schema.get("keys_schema"), schema.get("values_schema")
            return {self._mark(keys, k, reshaped): self._mark(items, v, reshaped) for k, v in data.items()}
        marked, unknown = dict(data), set(data)
        for name, field in list_fields(schema):
            alias_keys = list_alias_keys(field)
            for key in data.keys() & {name, field.get("serialization_alias"), *alias_keys}:
                nested = key in alias_keys and isinstance(field["validation_alias"], list)
                marked[key] = self._mark(field["schema"], marked[key], reshaped or nested)
                unknown.discard(key)
        for key in unknown:  # a serializer may have renamed a Sensitive field
            extra = self._mark(schema.get("extras_schema"), data[key], reshaped)
            marked[key] = (
                SensitiveValue(extra) if reshaped and not isinstance(extra, SensitiveValue) else extra
            )
        return marked

    def _mark_items(self, schema: Schema, data: Any, reshaped: bool) -> Any:
        items = schema.get("items_schema") or [field["schema"] for field in schema["fields"]]
        items = items if isinstance(items, list) else [items]
        marked = [
            self._mark(items[min(index, len(items) - 1)], item, reshaped) for index, item in enumerate(data)
        ]
        return type(data)(marked) if type(data) in (tuple, set, frozenset) else marked
