"""Parses a typed value from a reply. Only surrounding text is removed; no value is guessed."""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from handrail.formats.structured import parse_float
from handrail.models.field_names import FieldNameChecker
from handrail.models.reasoning import REASONING_TAG, strip_reasoning
from handrail.models.repair import BYTE_ORDER_MARK, JSON_STRING, parse_json
from handrail.serialization.contracts import Contract
from handrail.serialization.validation_errors import format_validation_errors

_SPAN_START = re.compile(rf"[\[{{]|</?{REASONING_TAG}>", re.IGNORECASE)
_REASONING_END = re.compile(rf"</{REASONING_TAG}>", re.IGNORECASE)
# Reasoning comes first, and a chat template may have opened it.
_LEADING_REASONING = re.compile(
    rf"\A(?:\s*+<({REASONING_TAG})>.*?(?:</\1>|\Z)|(?:[^<]++|<(?!/?{REASONING_TAG}>))*+</{REASONING_TAG}>)*",
    re.DOTALL | re.IGNORECASE,
)
_BRACKETED_REASONING = re.compile(r"\A\s*+\[THINK\].*?(?:\[/THINK\]|\Z)", re.DOTALL)  # Mistral's spelling
_SPAN_TOKEN = re.compile(rf'{JSON_STRING}|[\[\]{{}}"]|</{REASONING_TAG}>', re.DOTALL | re.IGNORECASE)
_FENCE = re.compile(r"\A```\w*\n|```\Z")
_MAX_SPANS, _MAX_ERRORS = 200, 20


class UnusableError(ValueError):
    """A reply is invalid. The message is sent to the model as feedback."""


class AnswerShape[T]:
    """The schema and parser of an answer. Providers require objects, so other types use {"value": ...}."""

    def __init__(self, contract: Contract[T]) -> None:
        self.contract = contract
        self.is_text = contract.annotation is str
        self._type_schema = contract.adapter.json_schema()
        self._is_wrapped = self._type_schema.get("type") != "object" and "$ref" not in self._type_schema
        self._field_names = FieldNameChecker(contract.adapter.core_schema)
        self._has_decimals = "'type': 'decimal'" in repr(contract.adapter.core_schema)

    @property
    def schema(self) -> dict[str, Any] | None:
        return None if self.is_text else self.object_schema

    @cached_property
    def object_schema(self) -> dict[str, Any]:
        inner = dict(self._type_schema)
        definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
        if self._is_wrapped:
            return {"type": "object", "properties": {"value": inner}, "required": ["value"], **definitions}
        if "$ref" in inner:  # a recursive model
            return {**definitions["$defs"][inner["$ref"].rpartition("/")[2]], **definitions}
        return self._type_schema

    @cached_property
    def instruction(self) -> str:
        if self.is_text:
            return ""
        return f"Give your final answer as JSON only, following this schema:\n{to_json(self.schema).decode()}"

    def read(self, text: str) -> T:
        if self.is_text:
            if not (answer := strip_reasoning(text)):
                raise UnusableError("the reply is empty")
            return answer  # type: ignore[return-value]
        values: list[T] = []
        errors_by_length: list[tuple[int, str]] = []
        for candidate in self._find_candidates(_BRACKETED_REASONING.sub("", text.lstrip(BYTE_ORDER_MARK))):
            try:
                value = self.validate(candidate)
            except UnusableError as error:
                errors_by_length.append((len(candidate), str(error)))
                continue
            if not values or self._dump_set_fields(value) != self._dump_set_fields(values[0]):
                values.append(value)
        if len(values) > 1:
            raise UnusableError("the reply holds several different answers; give exactly one")
        # A fragment such as "[1]" in the prose must not be accepted in place of a longer, invalid answer.
        if errors_by_length and (
            not values or max(errors_by_length)[0] > 2 * len(self._dump_set_fields(values[0]))
        ):
            raise UnusableError(max(errors_by_length)[1])
        if not values:
            raise UnusableError("the reply holds no complete JSON value" if text else "the reply is empty")
        return values[0]

    def _dump_set_fields(self, value: T) -> bytes:
        return self.contract.adapter.dump_json(value, exclude_unset=True, warnings=False)

    def _find_candidates(self, text: str) -> list[str]:
        stripped = _FENCE.sub("", _LEADING_REASONING.sub("", text).strip()).strip()
        for candidate in (text, stripped):
            with suppress(ValueError):
                return [parse_json(candidate)[1]]
        if stripped in self._type_schema.get("enum", ()):
            return [to_json(stripped).decode()]
        return _find_bracketed_spans(text)

    def read_arguments(self, text: str) -> T:
        """Validate a tool call's arguments. An empty `text`, or null for an object, stands for none."""
        text = text.strip().lstrip(BYTE_ORDER_MARK).strip()
        return self.validate("{}" if not text or (text == "null" and not self._is_wrapped) else text)

    def validate(self, candidate: str) -> T:
        try:
            data, candidate = parse_json(candidate)
        except ValueError as error:
            raise UnusableError(f"this is not valid JSON: {error}") from None
        exact_data = json.loads(
            candidate, parse_float=parse_float, object_pairs_hook=_reject_conflicting_keys
        )
        if self._is_wrapped and isinstance(data, dict) and list(data) == ["value"]:
            data, exact_data = data["value"], exact_data["value"]
            candidate = to_json(data).decode()
        adapter = self.contract.adapter
        try:
            value = adapter.validate_json(candidate, by_alias=True, by_name=True)
        except ValidationError as error:
            raise UnusableError(format_errors(error)) from None
        if "true" in candidate or "false" in candidate:
            self._reject_boolean_numbers(candidate)
        if problem := self._field_names.find_problem(data):
            raise UnusableError(problem)
        if self._has_decimals:  # pydantic reads them from JSON by way of a float, which loses digits
            with suppress(ValidationError):
                return adapter.validate_python(exact_data, strict=False, by_alias=True, by_name=True)
        return value

    def _reject_boolean_numbers(self, candidate: str) -> None:
        """Reject a boolean in a numeric field, which pydantic's lax mode coerces to a number."""
        try:
            self.contract.adapter.validate_json(candidate, strict=True, by_alias=True, by_name=True)
        except ValidationError as error:
            for details in error.errors():
                if isinstance(details["input"], bool) and details["type"] in ("int_type", "float_type"):
                    raise UnusableError(format_validation_errors([details])) from None


def get_answer_shape[T](contract: Contract[T]) -> AnswerShape[T]:
    """Return the shape of `contract`. It is cached on the contract, so that both are freed together."""
    if "_shape" not in vars(contract):
        vars(contract)["_shape"] = AnswerShape(contract)
    shape: AnswerShape[T] = vars(contract)["_shape"]
    return shape


def _reject_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for key, value in pairs if len(fields) < len(pairs) else ():
        if fields[key] != value:
            raise UnusableError(f'"{key[:100]}" is given twice, with different values')
    return fields


def format_errors(error: ValidationError) -> str:
    errors = error.errors(include_url=False, include_input=False, include_context=False)[:_MAX_ERRORS]
    return format_validation_errors(errors)


def _find_bracketed_spans(text: str) -> list[str]:
    """Return the outermost bracketed spans after all reasoning. An unclosed span ends the search."""
    spans: list[tuple[int, int]] = []
    position = 0
    for _ in range(_MAX_SPANS):
        if not (match := _SPAN_START.search(text, position)):
            break
        position = match.end()
        if match[0].startswith("</"):
            spans.clear()
        elif match[0].startswith("<") or (end := _find_span_end(text, position)) is None:
            if not (reasoning_end := _REASONING_END.search(text, position)):
                if match[0] != "[":
                    spans.clear()  # the reply was truncated before its final answer
                break
            position = reasoning_end.start()
        else:
            spans.append((match.start(), end))
            position = end
    else:
        return []
    return [text[start:end] for start, end in spans]


def _find_span_end(text: str, position: int) -> int | None:
    depth = 1
    for token in _SPAN_TOKEN.finditer(text, position):
        if token[0] == '"' or token[0][0] == "<":
            break
        depth += (token[0] in "[{") - (token[0] in "]}")
        if not depth:
            return token.end()
    return None
