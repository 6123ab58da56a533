"""A reader's whole state, and its encoding as the cursor of an event. The server keeps none of it."""

import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from enum import IntEnum
from functools import cache
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter
from pydantic_core import to_json

from handrail.errors import InvalidInputError

NOW = "now"  # in place of a cursor: skip what is recorded already
_MAX_DECODED_BYTES = 256 * 1024
_RAW_DEFLATE = -12  # a small window keeps the compressor's setup cheap

type Count = Annotated[int, Field(ge=0, le=2**40)]


class RunPhase(IntEnum):
    UNSTARTED = 0
    STARTED = 1  # RUN_STARTED was sent
    STOPPED = 2  # RUN_FINISHED or RUN_ERROR was sent


class TextPhase(IntEnum):
    OPEN = 0
    RECORDED = 1  # the message has ended, and a new attempt at its step may still replace it
    ABORTED = 2  # it has ended and must be discarded
    DISCARDED = 3  # only the snapshot without it remains to be sent


class SentText(NamedTuple):
    """What a reader has received of a lane's current message. Any source with that prefix can continue it."""

    phase: TextPhase
    message_id: str = ""
    length: Count = 0
    checksum: Count = 0

    def is_prefix_of(self, text: str) -> bool:
        return len(text) >= self.length and compute_checksum(text[: self.length]) == self.checksum


class LanePosition(NamedTuple):
    """How far one lane has been read.

    Branches at equal positions share an entry, with a hexadecimal bitmap of their indexes. So the size of a
    cursor depends on how many branches are in progress, and hardly on how many there are.
    """

    seq: Count = 0  # of the next record
    sent_count: Count = 0  # the events of that record that were sent
    is_in_step: bool = False
    text: SentText | None = None
    group_checksum: Count = 0  # identifies the fork of `branches`
    branches: tuple[tuple[LanePosition, Annotated[str, Field(pattern="^[0-9a-f]+$")]], ...] = ()

    @property
    def has_open_events(self) -> bool:
        """Whether a step or a message of this lane or of a branch has started and not ended."""
        return self.is_in_step or any(position.has_open_events for position, _ in self.branches)

    @property
    def has_partial_record(self) -> bool:
        return bool(self.sent_count) or any(position.has_partial_record for position, _ in self.branches)


UNREAD = LanePosition()
COMPLETED = LanePosition(seq=2**40)  # of a branch that can never have another record


class StreamPosition(NamedTuple):
    run_checksum: Count
    phase: RunPhase = RunPhase.UNSTARTED
    root: LanePosition = UNREAD


def compute_checksum(text: str) -> int:
    return zlib.crc32(text.encode())


def encode_cursor(position: StreamPosition) -> str:
    return urlsafe_b64encode(zlib.compress(to_json(position), 1, _RAW_DEFLATE)).decode().rstrip("=")


def decode_cursor(cursor: str, run_id: str) -> StreamPosition:
    """Invert `encode_cursor`. Raises InvalidInputError unless `cursor` is of the run `run_id`."""
    try:
        decompressor = zlib.decompressobj(_RAW_DEFLATE)
        data = decompressor.decompress(urlsafe_b64decode(cursor + "=="), _MAX_DECODED_BYTES)
        position = _get_adapter().validate_json(data)
    except TypeError, ValueError, zlib.error:
        raise make_cursor_error(run_id) from None
    if position.run_checksum != compute_checksum(run_id):
        raise make_cursor_error(run_id)
    return position


def make_cursor_error(run_id: str) -> InvalidInputError:
    return InvalidInputError(f'`after` must be "{NOW}" or the cursor of an event of run "{run_id}"')


@cache
def _get_adapter() -> TypeAdapter[StreamPosition]:
    return TypeAdapter(StreamPosition)
