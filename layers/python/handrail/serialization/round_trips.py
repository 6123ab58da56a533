"""The general path of the codec: read a value back, compare it, and add metadata until it is exact."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic_core import to_json

from handrail.errors import ContractError
from handrail.serialization import codec
from handrail.serialization.annotations import format_type_name
from handrail.serialization.declared_types import DeclaredType
from handrail.serialization.differences import find_difference
from handrail.serialization.metadata import (
    InexactValueError,
    InstanceCodec,
    MetadataWriter,
    Path,
    describe_unreadable,
)
from handrail.serialization.tags import add_tags

_MAX_READ_BACKS = 4  # each may reveal differences that the one before concealed


class ExactForm[T](NamedTuple):
    tagged: Any
    restored: T  # the result of reading `tagged`
    has_classes: bool  # whether `tagged` has metadata other than set fields
    data: bytes | None  # `tagged` as JSON, if that was needed on the way
    is_converted: bool = False  # whether validation changed `restored`, which then differs from `tagged`


class RoundTrip[T](NamedTuple):
    """Encodes values of `declared`. `read(content, annotated)` validates decoded data as a reader would."""

    declared: DeclaredType[T]
    description: str
    read: Callable[[Any, bool], T]
    instance_codec: InstanceCodec

    def encode(self, valid: T, *, first_pass: bool = True) -> ExactForm[T]:
        """Raises ContractError, naming the field, if `valid` is invalid or would come back changed."""
        writer, dumped = MetadataWriter(self.instance_codec), self.declared.dump(valid)
        tagged, exact = add_tags(dumped)
        first_error, annotated = None, False
        try:
            for _ in range(_MAX_READ_BACKS):
                writer.needs_reread, writer.revalidated = False, []
                data = None if exact and not annotated else to_json(tagged)
                content = codec.decode(data, annotated=annotated) if data else dumped
                try:
                    # Pydantic trusts an instance, so only this catches a field assigned a wrong value.
                    restored = self.read(content, annotated)
                    difference = find_difference(valid, restored)
                except ContractError as error:
                    if annotated:
                        raise first_error or error from None
                    first_error, difference = error, describe_unreadable(valid, self.declared.annotation)
                if difference:
                    tagged, data = writer.annotate(difference, tagged), None
                if not writer.needs_reread:
                    break
                annotated = True
            else:
                raise InexactValueError((), "Reading it gives another value each time.")
        except InexactValueError as error:
            message = (
                f"the {self.description} would come back changed{format_path(error.path)}. {error.cause}"
            )
            raise first_error or ContractError(message) from None
        if first_error and (not annotated or writer.revalidated):
            raise first_error
        if writer.revalidated:
            self._check_revalidation(writer, restored, first_pass)
        return ExactForm(tagged, restored, annotated, data, bool(writer.revalidated))

    def _check_revalidation(self, writer: MetadataWriter, restored: T, first_pass: bool) -> None:
        """Validation may convert a default or an assigned field once, but must then leave it unchanged."""
        changed = [
            path
            for path, candidate in writer.revalidated
            if type(candidate.original) is type(candidate.restored)
        ]
        if changed and self.declared.ambiguous_aliases is not None:
            raise ContractError(
                f"the {self.description} would come back changed{format_path(changed[0])}, since an alias in "
                f"{format_type_name(self.declared.annotation)} is also the name of another field. "
                "Rename one of them."
            )
        if not first_pass:
            raise ContractError(
                f"the {self.description} changes each time that "
                f"{format_type_name(self.declared.annotation)} is validated, which is at "
                f"every step{format_path(writer.revalidated[0][0], ', first at ')}. Make its validators "
                "leave a valid value as it is, and convert in a step."
            )
        if self.declared.has_validators:
            self.encode(restored, first_pass=False)


def format_path(path: Path, prefix: str = " at ") -> str:
    return codec.redact_text(prefix + ".".join(map(str, path))) if path else ""
