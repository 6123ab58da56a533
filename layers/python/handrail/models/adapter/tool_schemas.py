"""Rewrites a tool's name and JSON schema to the subset that every provider accepts.

An MCP server may use any valid schema. Arguments are validated against the original, so these rewrites may
loosen a schema. Pydantic AI then applies each model's own rules.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any

from jsonpointer import JsonPointerException, resolve_pointer
from pydantic_core import to_json

_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # Gemini restricts the first character
_PROPERTY_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")  # Claude's rule for top-level properties
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_SCHEMA_LISTS = (*_COMBINATORS, "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties")
_SUBSCHEMAS = ("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")


def encode_tool_name(name: str) -> str:
    """Return `name`, or a deterministic substitute if a provider would reject it."""
    if _TOOL_NAME.fullmatch(name):
        return name
    return f"t_{re.sub(r'[^A-Za-z0-9_]', '_', name)[:50]}_{sha256(name.encode()).hexdigest()[:8]}"


def normalize_tool_schema(schema: Mapping[str, Any], *, allows_recursion: bool) -> dict[str, Any]:
    """Return `schema` as a plain object schema whose references all point into its `$defs`.

    Unless `allows_recursion`, a reference that closes a cycle allows any value instead.
    """
    definitions: dict[str, Any] = {}
    names_by_pointer: dict[str, str] = {}
    open_pointers: set[str] = set()

    def define(pointer: str) -> dict[str, str]:
        if pointer in open_pointers and not allows_recursion:
            return {}
        if pointer not in names_by_pointer:
            name = re.sub(r"\W", "_", pointer.rpartition("/")[2])
            while name in definitions:
                name += "_"
            names_by_pointer[pointer], definitions[name] = name, {}
            open_pointers.add(pointer)
            with suppress(JsonPointerException):  # an external or dangling reference allows any value
                definitions[name] = convert(resolve_pointer(schema, pointer.removeprefix("#")))
            open_pointers.remove(pointer)
        return {"$ref": f"#/$defs/{names_by_pointer[pointer]}"}

    def convert(node: Any) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in node.items() if isinstance(node, Mapping) else ():
            if key == "$ref":
                result |= define(str(value))
            elif key in (*_SCHEMA_LISTS, "items") and isinstance(value, list):
                result["prefixItems" if key == "items" else key] = list(map(convert, value))
            elif key in _SCHEMA_MAPS and isinstance(value, Mapping):
                result[key] = {name: convert(child) for name, child in value.items()}
            elif key in _SUBSCHEMAS and isinstance(value, Mapping):
                result[key] = convert(value)
            elif key not in ("$defs", "definitions", "$schema", "$id") and (
                key != "required" or isinstance(value, list)
            ):
                result[key] = value
        if "properties" in result:
            result.setdefault("type", "object")  # Pydantic AI adapts only a typed object's properties
        if "array" in str(result.get("type")) and not isinstance(result.get("items"), dict):
            result["items"] = {}  # OpenAI rejects an array without it
        return result

    root = _flatten_root(convert(schema), definitions)
    # Such a property cannot be declared, but the model can still pass it.
    if undeclared := {k: v for k, v in root["properties"].items() if not _PROPERTY_NAME.fullmatch(k)}:
        required = [name for name in root.get("required", ()) if name in undeclared]
        note = f"Also takes these properties: {to_json(undeclared).decode()}. Required: {required}."
        root["description"] = f"{root.get('description', '')} {note}".strip()
        root["properties"] = {k: v for k, v in root["properties"].items() if k not in undeclared}
        root["additionalProperties"] = True
    if required := [name for name in root.pop("required", ()) if name in root["properties"]]:
        root["required"] = required
    return {**root, "$defs": definitions} if definitions else root


def _flatten_root(node: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Merge the references and combinators of a root schema, where providers reject them, into one object."""
    root = {k: v for k, v in node.items() if k not in (*_COMBINATORS, "$ref", "enum", "const", "not")}
    properties, required = dict(root.get("properties") or {}), list(root.get("required", ()))
    groups = [(key, node[key]) for key in _COMBINATORS if node.get(key)]
    if "$ref" in node:
        name = node["$ref"].rpartition("/")[2]
        groups.append(("allOf", [definitions[name]]))
        definitions = {**definitions, name: {}}  # ends a cycle of references
    for combinator, group in groups:
        branches = [_flatten_root(branch, definitions) for branch in group]
        for branch in branches:
            for name, child in branch["properties"].items():
                if properties.setdefault(name, child) != child:
                    properties[name] = {"anyOf": [properties[name], child]}
            required += (
                name
                for name in branch["required"]
                if combinator == "allOf" or all(name in other["required"] for other in branches)
            )
    return {**root, "type": "object", "properties": properties, "required": list(dict.fromkeys(required))}
