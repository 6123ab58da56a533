"""`Sensitive[T]`: a field that is unmasked for steps and masked for readers."""

from typing import Annotated, Any, TypeVar

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from handrail.serialization.schemas import PrivateMarker, mark_private

T = TypeVar("T")


class _Marker(PrivateMarker):
    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        inner = handler(source)
        marking = core_schema.wrap_serializer_function_ser_schema(mark_private, schema=inner, info_arg=True)
        # A copy without `ref`, so that other uses of the same class stay unmarked.
        copy = {key: part for key, part in inner.items() if key != "ref"}
        metadata = {
            key: part.copy() if isinstance(part, list) else part
            for key, part in copy.get("metadata", {}).items()
        }
        return {**copy, "serialization": marking, "metadata": metadata}

    def __repr__(self) -> str:
        return "Sensitive"


# Not a `type` statement, which pydantic would turn into a named definition in every schema.
Sensitive = Annotated[T, _Marker()]
