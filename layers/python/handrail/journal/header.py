"""A record's header: the hashed part, which holds no business data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, TypedDict

from handrail.journal.kinds import RecordKind
from handrail.journal.stored_object import StoredObject, stored_as

FORMAT_VERSION = 2


class VersionPin(StoredObject):
    """The definition that drives a lane: the hash of its plan and, on AWS, its release."""

    plan_hash: str = stored_as("plan", default="")
    release: str = stored_as("release", default="")
    release_format: str = stored_as("format", default="1")  # the newest format that `release` reads

    @property
    def is_deployed(self) -> bool:
        """Whether the lane runs on a release, whose code cannot change."""
        return "release" in self.stored

    def select_format(self) -> int:
        """Return the format in which to write the lane's records.

        On AWS, a newer API function appends records (pause, cancel) that the run's own release must read.
        """
        return int(self.release_format) if self.is_deployed else FORMAT_VERSION


class RecordedActor(StoredObject):
    """Who caused a record."""

    id: str = stored_as("id")
    role: str | None = stored_as("role", default=None)
    ip: str | None = stored_as("ip", default=None)


class JoinSnapshot(StoredObject):
    """The child lanes as their join read them."""

    group: str = stored_as("group")
    head_seqs: Sequence[int | None] = stored_as("heads")  # None for a branch that never started
    digest: str = stored_as("digest")  # of the hashes of those records


class RecordedUsage(StoredObject):
    """What the model call of one record consumed. It is stored in the record's `info`."""

    model: str | None = stored_as("model", default=None)
    input_tokens: int = stored_as("input_tokens")
    output_tokens: int = stored_as("output_tokens")
    cost: float | None = stored_as("cost", default=None)  # in dollars; None if the price is unknown
    cache_read_tokens: int = stored_as("cache_read_tokens", default=0)
    cache_write_tokens: int = stored_as("cache_write_tokens", default=0)
    call_count: int = stored_as("calls", default=1)

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> Self | None:
        """Return the usage in a record's `info`, or None if it has none."""
        return cls.from_stored(stored) if (stored := info.get("usage")) else None

    def to_info(self) -> dict[str, Any]:
        """Return the entry to merge into a record's `info`."""
        return {"usage": self.stored}

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


class Metric(NamedTuple):
    """One measurement. Stored by field order."""

    name: str
    value: float
    of: tuple[str, ...] = ()  # the values of its dimensions, without those that telemetry adds


def _decode_metrics(stored: Sequence[Any]) -> list[Metric]:
    return [Metric(name, value, tuple(dimension_values)) for name, value, dimension_values in stored]


class HeaderExtras(TypedDict, total=False):
    """The optional header keys that a writer supplies, as stored. `Header` documents them."""

    ms: float
    input: int
    attempt: int
    label: str
    list: str
    parts: Mapping[str, int]
    key: str
    signal: str
    start_seq: int
    about: Sequence[Any]
    join: dict[str, Any]
    copied: str
    copying: bool
    metrics: Sequence[Metric]


class Header(StoredObject):
    """The parsed header of a record. `Record.cursor` decodes the cursor in it."""

    kind: RecordKind = stored_as("kind", decode=RecordKind)
    timestamp: float = stored_as("at")
    version: VersionPin = stored_as("version", default=VersionPin(), decode=VersionPin.from_stored)
    previous_hash: str | None = stored_as("prev", default=None)
    node: str | None = stored_as("node", default=None)
    payload_type: str | None = stored_as("type", default=None)
    payload_fingerprint: str | None = stored_as("schema", default=None)
    info: Mapping[str, Any] = stored_as("info", default={})
    actor: RecordedActor | None = stored_as("actor", default=None, decode=RecordedActor.from_stored)

    duration_ms: float | None = stored_as("ms", default=None)
    input_seq: int | None = stored_as("input", default=None)  # the record that holds the step's input
    attempt: int = stored_as("attempt", default=1)
    label: str | None = stored_as("label", default=None)
    list_name: str | None = stored_as("list", default=None)  # the list that the payload is appended to
    part_seqs: Mapping[str, int] | None = stored_as("parts", default=None)  # see `Outcome.parts`
    metrics: Sequence[Metric] = stored_as("metrics", default=(), decode=_decode_metrics)
    checkpoint_key: str | None = stored_as("key", default=None)
    signal: str | None = stored_as("signal", default=None)
    start_seq: int | None = stored_as("start_seq", default=None)  # identifies the attempt that timed out
    # The (lane name, seq) that a record of the audit or event lane refers to.
    subject: tuple[str, int] = stored_as("about", default=("", -1), decode=tuple)
    join: JoinSnapshot | None = stored_as("join", default=None, decode=JoinSnapshot.from_stored)
    copied_from_hash: str | None = stored_as("copied", default=None)
    is_copy_incomplete: bool = stored_as("copying", default=False)
    # In a run's final record: the (seq, hash) of the head of its audit lane and of its event lane.
    side_lane_heads: Mapping[str, Sequence[Any]] = stored_as("asides", default={})

    format_version: int = stored_as("v", default=FORMAT_VERSION)
    seq: int = stored_as("seq", default=-1)
    payload_digest: str = stored_as("digest", default="")

    @property
    def is_copy(self) -> bool:
        """Whether the record was copied from another run."""
        return self.copied_from_hash is not None
