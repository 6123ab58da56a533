"""A segment: the rollup of the runs that were created in one range of time."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from handrail.engines.rollups.measurements import Measurements
from handrail.journal.records import FINAL_STATUSES, ROOT, Document, LaneRow, Status

# How long after a change a listing must agree with it. It exceeds index lag, clock skew and a slow commit.
CONFIRMATION_SECONDS = 300


class CountKey(NamedTuple):
    workflow: str
    minute: int  # of creation, since the epoch
    status: str


@dataclass(slots=True)
class TrackedRun:
    """A run that a segment holds individually, since it can still change or has not been measured."""

    row: LaneRow
    measurements: Measurements | None = None
    is_volatile: bool = False  # its journal can grow while its row stays the same

    @property
    def count_key(self) -> CountKey:
        return CountKey(self.row.workflow, int(self.row.created // 60), self.row.status)


def get_revision(row: LaneRow) -> tuple[str, Status, int]:
    return row.run_id, row.status, row.seq


@dataclass
class Segment:
    """The runs created from `start` until before `end`.

    A measured run with a final status is *folded* into the totals, and only a checksum remembers its id. So
    a segment is a function of the store: writing it twice, or never, cannot count a run twice or lose it.
    """

    start: float
    end: float
    version: int = 0  # of its document
    confirm_after: float | None = 0  # None once a listing after that time has found no change
    is_closed: bool = False  # it was listed after no run could join it, and none was pruned since
    last_created: float = 0  # of the newest run that it has seen
    folded_checksum: int = 0
    counts: Counter[CountKey] = field(default_factory=Counter)  # of the folded runs
    totals: dict[str, Measurements] = field(default_factory=lambda: defaultdict(Measurements))  # by workflow
    tracked: dict[str, TrackedRun] = field(default_factory=dict)  # by run id
    is_dirty: bool = False

    def reconcile(self, rows: Sequence[LaneRow], now: float) -> None:
        """Make the segment agree with `rows`, which are all the runs in its range at the time `now`."""
        folded_ids = {
            row.run_id for row in rows if row.run_id not in self.tracked and row.created <= self.last_created
        }
        is_changed = sum(map(_hash_id, folded_ids)) != self.folded_checksum
        if is_changed:  # a run was pruned, or was indexed late
            self.counts.clear()
            self.totals.clear()
            self.folded_checksum, folded_ids = 0, set()
        previous, self.tracked = self.tracked, {}
        for row in rows:
            if row.run_id not in folded_ids:
                run = previous.pop(row.run_id, None)
                if not run or get_revision(run.row) != get_revision(row):
                    run, is_changed = TrackedRun(row), True
                self.tracked[row.run_id] = run
        self.last_created = max((row.created for row in rows), default=0)
        if not self.is_closed and now >= self.end + CONFIRMATION_SECONDS:
            self.is_closed = self.is_dirty = True
        if is_changed or previous:
            self.request_confirmation(now)
        elif self.is_closed and self.confirm_after is not None and now >= self.confirm_after:
            self.confirm_after, self.is_dirty = None, True

    def request_confirmation(self, now: float) -> None:
        self.confirm_after, self.is_dirty = now + CONFIRMATION_SECONDS, True

    def set_measurements(self, run: TrackedRun, measurements: Measurements, is_volatile: bool) -> None:
        self.is_dirty |= (measurements, is_volatile) != (run.measurements, run.is_volatile)
        run.measurements, run.is_volatile = measurements, is_volatile
        if run.row.status in FINAL_STATUSES:
            del self.tracked[run.row.run_id]
            self.folded_checksum += _hash_id(run.row.run_id)
            self.counts[run.count_key] += 1
            self.totals[run.row.workflow].merge(measurements)

    def count_runs(self) -> Counter[CountKey]:
        return self.counts + Counter(run.count_key for run in self.tracked.values())

    def iter_measurements(self) -> Iterator[tuple[str, Measurements | None]]:
        """Yield (workflow, measurements) pairs that cover every run. None stands for one unmeasured run."""
        yield from self.totals.items()
        yield from ((run.row.workflow, run.measurements) for run in self.tracked.values())

    def encode(self) -> bytes:
        stored = {
            "end": self.end,
            "confirm_after": self.confirm_after,
            "is_closed": self.is_closed,
            "last_created": self.last_created,
            "checksum": self.folded_checksum,
            "counts": list(self.counts.items()),
            "totals": {workflow: each.to_stored() for workflow, each in self.totals.items()},
            "tracked": [_encode_run(run) for run in self.tracked.values()],
        }
        return zlib.compress(to_json(stored))

    @classmethod
    def decode(cls, document: Document) -> Segment:
        stored = from_json(zlib.decompress(document.data))
        segment = cls(
            float(document.key),
            stored["end"],
            document.version,
            stored["confirm_after"],
            stored["is_closed"],
            stored["last_created"],
            stored["checksum"],
            Counter({CountKey(*key): count for key, count in stored["counts"]}),
        )
        segment.totals |= {name: Measurements.from_stored(each) for name, each in stored["totals"].items()}
        segment.tracked = {run.row.run_id: run for run in map(_decode_run, stored["tracked"])}
        return segment


def _hash_id(run_id: str) -> int:
    return int.from_bytes(sha256(run_id.encode()).digest()[:6])


def _encode_run(run: TrackedRun) -> list[Any]:
    row, measurements = run.row, None if run.measurements is None else run.measurements.to_stored()
    return [row.run_id, row.workflow, row.status, row.seq, row.created, measurements, run.is_volatile]


def _decode_run(stored: list[Any]) -> TrackedRun:
    run_id, workflow, status, seq, created, measurements, is_volatile = stored
    return TrackedRun(
        LaneRow(run_id, ROOT, workflow, status, seq, created, created),
        None if measurements is None else Measurements.from_stored(measurements),
        is_volatile,
    )
