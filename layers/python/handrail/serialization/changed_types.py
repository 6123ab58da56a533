"""Detects stored data that a changed type would drop or alter when it reads it."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from handrail.errors import ContractError
from handrail.serialization import codec
from handrail.serialization.annotations import format_type_name
from handrail.serialization.declared_types import DeclaredType
from handrail.serialization.round_trips import format_path
from handrail.serialization.tags import add_tags
from handrail.serialization.traversal import find_lossy_conversions, find_unread_keys

_UNKNOWN_KEY_ERRORS = ("extra_forbidden", "unexpected_keyword_argument")


def check_fields[T](declared: DeclaredType[T], content: Any, restored: T, description: str) -> None:
    """Raise ContractError unless `restored`, which `declared` read from `content`, has all of its data."""
    dumped = codec.decode(to_json(add_tags(declared.dump(restored))[0]))
    if (path := next(find_lossy_conversions(content, dumped), None)) is not None:
        raise ContractError(
            f"the {description} would be changed{format_path(path)} by its new type in "
            f"{format_type_name(declared.annotation)}. Restore the earlier type."
        )
    candidate_keys = set(find_unread_keys(content, dumped))
    try:
        # An alias or a validator may have consumed a candidate key, which only pydantic can detect.
        if candidate_keys:
            declared.validate_stored(content, type(restored).__name__, extra="forbid")
    except ValidationError as error:
        for entry in error.errors():
            if entry["type"] in _UNKNOWN_KEY_ERRORS and entry["loc"][-1] in candidate_keys:
                name = codec.redact_text(".".join(map(str, entry["loc"])))
                raise ContractError(
                    f'the {description} has the field "{name}", which '
                    f"{format_type_name(declared.annotation)} no longer "
                    "has. Restore the field, or give its successor a validation_alias of that name.",
                    field=name,
                ) from None
