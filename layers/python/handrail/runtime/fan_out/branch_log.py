"""The stored form of a fork's branches, and the log of a fork that adds branches while it is open."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json, to_json

from handrail.journal.kinds import RecordKind
from handrail.journal.records import FORK_CHECKPOINT
from handrail.runtime.lane import Lane, load_payload
from handrail.runtime.plan import BranchSpec
from handrail.serialization import codec
from handrail.serialization.contracts import Payload

_MAX_CACHED_LOGS = 32
_MAX_UNSHARED_FRAGMENTS = 32


@dataclass(slots=True)
class AssignedBranch(BranchSpec):
    """A branch with start conditions: a permit of `assignee`, a `ttl` in seconds, or dependencies.

    `after` has the indexes of earlier branches of the same fork that must complete first. `repeat` has
    stored fields for its `LaneOrigin`, if the branch repeats a call whose attempt may be alive.
    """

    assignee: str | None = None
    max_permits: int | None = None
    ttl: float | None = None
    repeat: Mapping[str, Any] | None = None
    after: Sequence[int] = ()


def serialize_branches(children: Iterable[BranchSpec]) -> Payload:
    """Return the fork's payload. Its inputs keep their fragments, unless many belong to one branch each."""
    inputs = [(child, child.input.split()) for child in children]
    uses = Counter(digest for _, payload in inputs for digest in payload.fragments)
    # Every worker loads every fragment of this payload, which on AWS takes a request for each.
    kept = {digest for digest, count in uses.items() if count > 1 or len(uses) <= _MAX_UNSHARED_FRAGMENTS}
    rows = b",".join(
        b"[%b,%b]" % (_describe_branch(child), payload.expand(kept)) for child, payload in inputs
    )
    fragments = {key: each for _, payload in inputs for key, each in payload.fragments.items() if key in kept}
    return Payload(b"[%b]" % rows, fragments=fragments).check_size_limit()


def _describe_branch(child: BranchSpec) -> bytes:
    assignment: list[Any] = []
    if isinstance(child, AssignedBranch):
        assignment = [child.assignee, child.max_permits, child.ttl]
        if child.repeat:
            assignment.append(child.repeat)
    return to_json([child.key, child.entry, child.input.type, *assignment])


def deserialize_branches(payload: Payload) -> list[AssignedBranch]:
    return [_deserialize_branch(row, payload) for row in from_json(payload.stored)]


def _deserialize_branch(row: list[Any], source: Payload) -> AssignedBranch:
    (key, entry, type_name, *assignment), value = row
    return AssignedBranch(
        key, entry, Payload.assemble(to_json(value), source.fragments, type_name), *assignment
    )


def serialize_update(
    added: Iterable[BranchSpec], reported: Sequence[int], cancelled: Sequence[int], value: Payload
) -> Payload:
    """Return the payload of a `FORK_UPDATED` record. `value` belongs to the pattern."""
    parts = serialize_branches(added).data, to_json(reported), to_json(cancelled), value.data
    return Payload(codec.check_size_limit(b'{"added":%b,"reported":%b,"cancelled":%b,"value":%b}' % parts))


def format_checkpoint_key(parent_name: str, group: str) -> str:
    """Return the checkpoint that holds the seq of the first record of an updatable fork while it is open."""
    return FORK_CHECKPOINT + group.removeprefix(parent_name)


@dataclass
class BranchLog:
    """The branches of an updatable fork, as of record `seq` of its lane."""

    seq: int
    children: list[AssignedBranch] = field(default_factory=list)
    indexes: dict[str, int] = field(default_factory=dict)  # by key
    settled: set[int] = field(default_factory=set)  # reported to `Fork.update`, or cancelled by it
    cancelled: set[int] = field(default_factory=set)

    def apply(self, seq: int, payload: Payload) -> None:
        """Add the `FORKED` or `FORK_UPDATED` record `seq`, which has `payload`."""
        stored = from_json(payload.data)
        update = stored if isinstance(stored, dict) else {"added": stored, "reported": [], "cancelled": []}
        for child in (_deserialize_branch(row, payload) for row in update["added"]):
            self.indexes[child.key] = len(self.children)
            self.children.append(child)
        self.cancelled.update(update["cancelled"])
        self.settled.update(update["reported"], update["cancelled"])
        self.seq = seq

    def list_unsettled_keys(self) -> list[str]:
        return [child.key for index, child in enumerate(self.children) if index not in self.settled]

    def copy(self) -> BranchLog:
        return BranchLog(self.seq, [*self.children], {**self.indexes}, {*self.settled}, {*self.cancelled})


_logs: dict[bytes, BranchLog] = {}  # by the hash of the fork's first record; least recently used first
_logs_lock = threading.Lock()


def load_log(lane: Lane, group: str) -> BranchLog | None:
    """Return the log of the updatable fork `group`, or None if `lane` has not opened it.

    A process reads each record once, or every branch on AWS would read those of all the others.
    """
    if (first_seq := lane.cursor.checkpoints.get(format_checkpoint_key(lane.name, group))) is None:
        return None
    key = lane.get_record(first_seq).hash
    with _logs_lock:
        cached = _logs.pop(key, None)
    log = cached if cached and cached.seq <= lane.seq else BranchLog(first_seq - 1)
    for record in lane.store.read(lane.run_id, lane.name, log.seq + 1) if log.seq < lane.seq else ():
        if record.seq <= lane.seq and record.kind in (RecordKind.FORKED, RecordKind.FORK_UPDATED):
            log.apply(record.seq, load_payload(lane.store, record))
    snapshot = log.copy()
    with _logs_lock:
        _logs[key] = log
        if len(_logs) > _MAX_CACHED_LOGS:
            del _logs[next(iter(_logs))]
    return snapshot
