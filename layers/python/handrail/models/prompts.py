"""Prompt templates. They are filled in one pass, so text that goes into one is never itself expanded."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from hashlib import sha256
from typing import Any, get_args

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, from_json, to_json

from handrail.errors import ContractError
from handrail.models.repair import repair_strings, repair_text
from handrail.serialization.annotations import format_type_name

type PromptSource = str | Callable[[Any], str] | Callable[[], str]

INPUT_PLACEHOLDER = "input"
_PATH = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_PATH}\}})\}}|\{{({_PATH})\}}")
# The placeholder syntaxes of str.format and Jinja, which would reach the model unfilled.
_UNSUPPORTED_PLACEHOLDER = re.compile(
    rf"\{{({_PATH})(?:\[\w+\][\w.]*|![rsa]|:[<>^,.][\d,.]*[dfs%]?)\}}|\{{\{{ ({_PATH}) \}}\}}"
)


class Prompt:
    """`{name}` and `{name.inner}` stand for fields, and `{input}` for the whole value.

    `{{name}}` is a literal `{name}`. Any other brace is plain text, so JSON examples need no escaping.
    A function in place of the template gets the value, if it has a parameter, and returns the text.
    `option` names the prompt in errors.
    """

    def __init__(self, source: PromptSource, option: str = "prompt") -> None:
        self.source, self.option = source, option
        self.template = source if isinstance(source, str) else ""
        self.paths = list(dict.fromkeys(path for _, path in _PLACEHOLDER.findall(self.template) if path))
        self._argument_count = _count_arguments(source)
        code = getattr(source, "__code__", None)
        texts = [constant for constant in code.co_consts if isinstance(constant, str)] if code else []
        self.version = sha256("".join([self.template, *texts]).encode()).hexdigest()[:16]

    def find_problems(self, annotation: Any, also: Iterable[str] = ()) -> list[str]:
        """Describe each placeholder that `annotation` cannot fill. `also` names the extras of `render`."""
        if not isinstance(self.source, str) and self._argument_count is None:
            return [
                f"needs {self.option}= to be a str, or a synchronous function of the input that returns a "
                f"str, not this {type(self.source).__name__}."
            ]
        problems, extra_names = [], set(also)
        unfilled = [
            (match[0], match[1] or match[2]) for match in _UNSUPPORTED_PLACEHOLDER.finditer(self.template)
        ]
        if not self.paths:  # with nothing else to fill, {{name}} is Jinja's field and not an escape
            unfilled += [(match[0], match[1][1:-1]) for match in _PLACEHOLDER.finditer(self.template)]
        for placeholder, path in unfilled:
            if path.split(".")[0] in (INPUT_PLACEHOLDER, *(_get_field_types(annotation) or ())):
                problems.append(
                    f"has {placeholder} in its {self.option}, which would not be filled. Write {{{path}}}."
                )
        for path in self.paths:
            value_type, names = annotation, path.split(".")
            if names[0] in extra_names:
                continue
            if names[0] == INPUT_PLACEHOLDER and INPUT_PLACEHOLDER not in (
                _get_field_types(value_type) or ()
            ):
                del names[0]
            for name in names:
                if (field_types := _get_field_types(value_type)) is None:
                    break
                if name not in field_types:
                    matches = get_close_matches(name, [*field_types, *extra_names], 1)
                    suggestion = (
                        f'Did you mean "{matches[0]}"?' if matches else "Write {input} for the whole value."
                    )
                    problems.append(
                        f"has {{{path}}} in its {self.option}, "
                        f"but {format_type_name(value_type)} has no field "
                        f'"{name}". {suggestion}'
                    )
                    break
                value_type = field_types[name]
        return problems

    def render(self, value: Any, /, **also: Any) -> str:
        """Return the text for `value`, followed by the value's footer if it has one."""
        text = self.render_body(value, **also)
        # A value can require a footer, as a refinement round does for its verified facts.
        footer = getattr(value, "__prompt_footer__", str)()
        return f"{text}\n\n{footer}" if footer else text

    def render_body(self, value: Any, /, **also: Any) -> str:
        """Return the text for `value`.

        Raises:
            ContractError: `value` lacks a field that the template names, or the function returns no str.
        """
        if not isinstance(self.source, str):
            text = self.source(*[value][: self._argument_count])
            if not isinstance(text, str):
                raise ContractError(f"the {self.option}= function returned {type(text).__name__}, not str")
            return repair_text(text)

        def fill_placeholder(match: re.Match[str]) -> str:
            if match[1]:
                return match[1]
            first, *rest = match[2].split(".")
            try:
                if first in also:
                    part = also[first]
                else:
                    part = (
                        value
                        if first == INPUT_PLACEHOLDER and not _has_field(value, INPUT_PLACEHOLDER)
                        else _get_field(value, first)
                    )
                for name in rest:
                    part = None if part is None else _get_field(part, name)
            except KeyError:
                raise ContractError(f"the input has no field for {match[0]} in the {self.option}") from None
            return as_text(part)

        return _PLACEHOLDER.sub(fill_placeholder, self.template)


def as_text(value: Any) -> str:
    """Format `value` for a prompt: scalars without quotes, anything else as JSON."""
    if type(value) is str:
        return repair_text(value)
    try:
        text = _dump_json(value)
    except PydanticSerializationError, UnicodeError:
        text = _dump_json(repair_strings(value))
    return str(from_json(text)) if text.startswith('"') else text


def _dump_json(value: Any) -> str:
    return to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=str).decode()


def _count_arguments(source: object) -> int | None:
    """Return 1 if `source` can be called with the value, 0 if only without it, and otherwise None."""
    if callable(source) and not inspect.iscoroutinefunction(source):
        for count in (1, 0):
            with suppress(TypeError, ValueError):
                inspect.signature(source).bind(*[None] * count)
                return count
    return None


def _get_field_types(annotation: Any) -> dict[str, Any] | None:
    """Return the field types of `annotation` by name, or None if they are known only at run time."""
    if annotation in (str, int, float, bool):
        return {}
    if get_args(annotation) or not isinstance(annotation, type):
        return None
    if issubclass(annotation, BaseModel) and annotation.model_config.get("extra") != "allow":
        declared = {name: field.annotation for name, field in annotation.model_fields.items()}
        return dict.fromkeys(annotation.model_computed_fields, Any) | declared
    return {field.name: field.type for field in fields(annotation)} if is_dataclass(annotation) else None


def _has_field(value: Any, name: str) -> bool:
    return name in value if isinstance(value, Mapping) else name[0] != "_" and hasattr(value, name)


def _get_field(value: Any, name: str) -> Any:
    if not _has_field(value, name):
        raise KeyError(name)
    return value[name] if isinstance(value, Mapping) else getattr(value, name)
