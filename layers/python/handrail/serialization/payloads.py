"""A value in its stored form."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json, to_json

from handrail.serialization import codec, splitting
from handrail.serialization.fragments import (
    MIN_FRAGMENT_BYTES,
    PLACEHOLDER_BYTES,
    Fragment,
    format_placeholder,
    list_digests,
    replace_placeholders,
)
from handrail.serialization.markers import METADATA_KEY, SensitiveValue, Tagged
from handrail.serialization.tags import add_tags, is_object

if TYPE_CHECKING:
    from handrail.serialization.copies import Copy
    from handrail.serialization.large_values import RemovedField

type OpaquePath = tuple[str | None, ...]  # of object keys; None matches any key

_NO_FRAGMENTS: Mapping[str, Fragment] = MappingProxyType({})


class Payload:
    """A value in its stored form. `data` and the `decode` methods give all of it.

    Attributes:
        stored: The JSON that a record holds, with a placeholder for each of `fragments`.
        fragments: The value's large parts, by digest.
        type: The name of the value's class, which distinguishes the members of a union.
        fingerprint: That of the contract which has proved that it reads the payload exactly.
        spare: The contract that wrote the payload and the copy that it validated, for one reader to take.
        spare_remainder: Like `spare`, for a copy whose large fields were emptied, and with those fields.
        matched_copies: The parts of the written value that equal `fragments`, until they are sealed.
    """

    __slots__ = (
        "_is_split",
        "fingerprint",
        "fragments",
        "matched_copies",
        "spare",
        "spare_remainder",
        "stored",
        "type",
    )

    def __init__(
        self,
        data: bytes,
        type: str | None = None,
        fingerprint: str | None = None,
        fragments: Mapping[str, Fragment] | None = None,
    ) -> None:
        """Without `fragments`, `data` is the whole value. With them, it is the result of splitting it."""
        self.stored, self.type, self.fingerprint = data, type, fingerprint
        self.fragments, self._is_split = fragments or _NO_FRAGMENTS, fragments is not None
        self.spare: list[tuple[object, Any]] = []
        self.spare_remainder: list[tuple[object, Any, list[RemovedField]]] = []
        self.matched_copies: Sequence[Copy] = ()

    @classmethod
    def from_value(cls, value: Any, type: str | None = None) -> Payload:
        """Encode plain data without validation. It may hold parts of the result of `decode_shallow`."""
        stored, fragments = codec.call_without_gc(
            lambda: splitting.encode_and_split(add_tags(value)[0], is_field_name=codec.is_snake_case)
        )
        return cls(stored, type, None, fragments).check_size_limit()

    @classmethod
    def assemble(cls, stored: bytes, fragments: Mapping[str, Fragment], type: str | None = None) -> Payload:
        """Return the payload for `stored`, which was built from the `stored` of those with `fragments`."""
        referenced = {digest: fragments[digest] for digest in list_digests(stored)} if fragments else None
        return cls(stored, type, None, referenced or None)

    @property
    def data(self) -> bytes:
        """The whole value as JSON."""
        return self.expand(keep=()) if self.fragments else self.stored

    def expand(self, keep: Container[str]) -> bytes:
        """Return `stored` with the data of each fragment whose digest is not in `keep`."""
        if all(digest in keep for digest in self.fragments):
            return self.stored
        return replace_placeholders(
            self.stored,
            lambda digest: format_placeholder(digest) if digest in keep else self._get_data(digest),
        )

    def _get_data(self, digest: str) -> bytes:
        return self.fragments[digest].data

    def decode(self) -> Any:
        return codec.decode(self.data)

    def decode_annotated(self) -> Any:
        """Like `decode`, with the metadata that `Contract.restore` needs to rebuild the exact value."""
        return codec.decode(self.data, annotated=True)

    def decode_around_fragments(self) -> Any:
        """Like `decode_annotated`, with each `Fragment` in place of its value."""
        return codec.decode(self.stored, annotated=True, fragments=self.fragments)

    def decode_fields(self) -> Any:
        """Like `decode_around_fragments`, but decode the value itself even if it is one fragment."""
        data = self.decode_around_fragments()
        return self.decode_annotated() if isinstance(data, Fragment) else data

    def decode_shallow(
        self, private: Callable[[Any], Any] = SensitiveValue, opaque_path: OpaquePath | None = None
    ) -> Any:
        """Decode, with metadata, for `from_value`. A large list or text stays a `Fragment`.

        The caller only passes on the parts at `opaque_path`, so they need not be decoded either.
        """
        if opaque_path and not self.fragments:
            return self.decode_except(opaque_path, partial(codec.decode, private=private, annotated=True))
        kept = {digest: fragment for digest, fragment in self.fragments.items() if fragment.data[:1] != b"{"}
        if kept:
            splitting.register_sensitive_strings(kept.values())
        return codec.decode(self.expand(kept), private, annotated=True, fragments=kept)

    def decode_except(self, path: OpaquePath, decode: Callable[[bytes], Any]) -> Any:
        """Apply `decode` to all but the parts at `path`, which stay as they are stored, for `from_value`.

        The objects on the way to those parts lose their metadata. The payload must have no fragments.
        """
        self.register_sensitive_values()
        return _decode_except(from_json(self.stored, cache_strings="keys"), path, decode)

    def register_sensitive_values(self) -> None:
        """Add the payload's sensitive values to the lane's, so that quotes of them get marked."""
        codec.register_sensitive_values(self.stored)
        if self.fragments:
            splitting.register_sensitive_strings(self.fragments.values())

    def split(self) -> Payload:
        """Return the payload with its large parts as fragments."""
        if self._is_split or len(self.stored) < MIN_FRAGMENT_BYTES:
            return self
        tagged = codec.call_without_gc(from_json, self.stored)
        stored, fragments = splitting.split(tagged, self.stored)
        payload = Payload(stored, self.type, self.fingerprint, fragments)
        payload.spare = self.spare
        return payload

    def check_size_limit(self) -> Payload:
        """Return the payload, or raise LimitExceededError if the whole value is too large."""
        digests = list_digests(self.stored) if self.fragments else ()
        codec.check_size(len(self.stored) + sum(len(self._get_data(d)) - PLACEHOLDER_BYTES for d in digests))
        return self

    def seal_copies(self) -> None:
        """Spare the next reader a comparison. Call it straight after the written value was dropped."""
        if self.matched_copies:
            self.matched_copies = [copy for copy in self.matched_copies if not copy.seal()]


def _decode_except(tagged: Any, path: OpaquePath | None, decode: Callable[[bytes], Any]) -> Any:
    """`path` is None below a key that it does not match."""
    if path == ():
        return Tagged(tagged)
    if path is None or not is_object(tagged):
        return decode(to_json(tagged)) if tagged else tagged
    return {
        key: _decode_except(member, path[1:] if path[0] in (key, None) else None, decode)
        for key, member in tagged.items()
        if key != METADATA_KEY
    }


class Composite(Payload):
    """An object of which only the `own` fields are stored. Its `parts` refer to earlier records."""

    __slots__ = ("own", "parts")

    def __init__(self, own: Payload, parts: Mapping[str, Payload]) -> None:
        self.own, self.parts = own, parts
        fields = b",".join(b"%b:%b" % (to_json(name), part.stored) for name, part in parts.items())
        fragments = {
            digest: each for part in (own, *parts.values()) for digest, each in part.fragments.items()
        }
        super().__init__(b"{%b,%b" % (fields, own.stored[1:]), own.type, None, fragments or None)
