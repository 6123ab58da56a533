"""The lane index in DynamoDB. A lane's item also holds its lease and its outbox watermark."""

import heapq
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched, chain, islice
from operator import attrgetter

from pydantic_core import from_json, to_json

from handrail import clock
from handrail.aws_clients import map_in_parallel
from handrail.journal.records import GRACE_SECONDS, MAX_JOIN_CHECK_SECONDS, ROOT, LaneRow
from handrail.stores.base import (
    IndexStore,
    LeaseStore,
    RunFilter,
)
from handrail.stores.dynamodb.coalescing import Member
from handrail.stores.dynamodb.documents import DynamoDocuments
from handrail.stores.dynamodb.schema import (
    ACTIVE_PERIOD_SECONDS,
    DUE_SHARDS,
    SHARDS,
)
from handrail.stores.dynamodb.table import ConditionFailed, Item, Table

_INDEXED_STATUSES = ("waiting", "paused", "needs_human", "completed", "failed", "cancelled")
_STATES_NAMESPACE = "states"  # the namespace that lists every state in use, so that counting needs no scan
_known_states: set[tuple[str, str, str]] = set()
_MAX_TIMESTAMP = 10**18
PLACEHOLDER_SEQ = -1
_READS_PER_ROUND = 16
_get_list_key = attrgetter("created", "run_id")
_LEASE_AVAILABLE = "(attribute_not_exists(#claim) OR #claim = :nonce OR #until < :now)"


class DynamoIndex(DynamoDocuments, IndexStore, LeaseStore):
    """Each change of an item's `row` or `due` is billed again in the secondary indexes.

    So a lane that alternates between running and idle is made *active*: its row is in `latest`, which no
    index has, `row` is a placeholder, and `due` is the end of a period. The sweeper then indexes it as usual.
    """

    has_process_locks = False

    def __init__(self, index_table: str) -> None:
        self.table = Table(index_table)
        self.taken_over: set[tuple[str, str]] = set()  # leases that their previous holder never released
        self._leases: set[tuple[str, str]] = set()
        # By lane: the seq up to which every record was acknowledged earlier, or written by this store.
        self._outbox_watermarks: dict[tuple[str, str], int] = {}
        self._seqs_indexed_ahead: dict[tuple[str, str], int] = {}  # by lane
        self._active_lanes: set[tuple[str, str]] = set()  # those that were active when they were leased
        self._nonce = os.urandom(8)
        self.batch = Member()  # merges requests with those of the other branches of a batch

    def put_index_row(self, row: LaneRow, *, repairing: LaneRow | None = None) -> None:
        """Store `row` and, in the same write, release this store's lease on the lane."""
        if self._seqs_indexed_ahead.pop((row.run_id, row.lane), None) == row.seq:
            return
        if row.state and (state_key := (self.table.name, row.workflow, row.state)) not in _known_states:
            self.update_document(
                _STATES_NAMESPACE, f"{row.workflow}#{row.state}", lambda _: to_json(state_key[1:])
            )
            _known_states.add(state_key)
        self._outbox_watermarks.pop((row.run_id, row.lane), None)
        attributes = build_index_attributes(row)
        if (row.run_id, row.lane) in self._active_lanes & self._leases and _can_stay_active(row):
            attributes = _build_active_attributes(row)
        is_not_stale = "(attribute_not_exists(#seq) OR #seq <= :seq" + (
            " OR #due = :observed_due)" if repairing else ")"
        )
        values = {
            "nonce": self._nonce,
            "now": clock.now(),
            "observed_due": repairing.due if repairing else None,
        }
        try:
            self._set_attributes(
                row,
                attributes | {"claim": None, "until": None},
                f"{is_not_stale} AND {_LEASE_AVAILABLE}",
                values,
            )
            self._leases.discard((row.run_id, row.lane))
        except ConditionFailed as conflict:
            if conflict.item.get("claim", self._nonce) != self._nonce:
                # Another worker has leased the lane, which must stay due in case that worker dies.
                due = max(conflict.item["until"], clock.now())
                with suppress(ConditionFailed):
                    self._set_attributes(
                        row,
                        attributes | {"due": due, "due_shard": _compute_due_shard(row)},
                        is_not_stale,
                        values,
                    )

    def index_ahead(self, row: LaneRow, idle_since: float | None) -> None:
        if (lane := (row.run_id, row.lane)) in self._leases:
            return
        is_idle = (
            "#seq = :previous AND attribute_not_exists(#claim) "
            "AND (attribute_exists(#status_shard) OR attribute_exists(#latest))"
        )
        is_active = idle_since is not None and clock.now() - idle_since < ACTIVE_PERIOD_SECONDS
        attributes = _build_active_attributes(row) if is_active else build_index_attributes(row)
        with suppress(ConditionFailed):
            self._set_attributes(row, attributes, is_idle, {"previous": row.seq - 1})
            self._seqs_indexed_ahead[lane], self._outbox_watermarks[lane] = row.seq, row.seq - 1

    def get_index_row(self, run_id: str, lane: str) -> LaneRow | None:
        item = self.table.get(make_lane_key(run_id, lane))
        return _parse_row(item) if item and "row" in item else None

    def delete_index_row(self, row: LaneRow) -> None:
        """Delete the overdue row of a lane whose first record was never written."""
        with suppress(ConditionFailed):
            self.table.delete(
                make_lane_key(row.run_id, row.lane), "#due = :observed_due", observed_due=row.due
            )

    def list_lanes(self, run_id: str) -> list[LaneRow]:
        items = self.table.query("#pk = :run AND begins_with(#sk, :lanes)", run=run_id, lanes="L")
        return [_parse_row(item) for item in items if "row" in item]

    def list_runs(self, where: RunFilter, limit: int, *, oldest_first: bool = False) -> list[LaneRow]:
        since, before = where.since or 0, where.before or (_MAX_TIMESTAMP, "")
        if since > before[0]:  # DynamoDB rejects such a BETWEEN
            return []

        def list_partition(partition: str) -> list[LaneRow]:
            status, _, shard = partition.partition("#")
            if status == "running":
                # Running lanes are always due soon. Finding them there saves two index writes a run.
                rows = self._iter_due_rows(shard, clock.now() + due_within_seconds)
                return [r for r in rows if r.lane == ROOT and r.status == status and where.matches_start(r)]
            items = self.table.query(
                "#status_shard = :partition AND #created BETWEEN :since AND :before",
                index="by_status", backwards=not oldest_first,
                page=max(limit + 1, 100 if where.workflow else 0),
                partition=partition, since=since, before=before[0],
            )  # fmt: skip
            return list(islice(filter(where.matches, map(_parse_row, items)), limit))

        statuses: list[str] = [where.status] if where.status else ["running", *_INDEXED_STATUSES]
        due_within_seconds = 2 * MAX_JOIN_CHECK_SECONDS
        if where.status == "waiting":  # an active lane's placeholder is running
            statuses.append("running")
            due_within_seconds = 2 * ACTIVE_PERIOD_SECONDS
        partitions = (
            f"{status}#{shard}"
            for status in statuses
            for shard in range(DUE_SHARDS if status == "running" else SHARDS)
        )
        found = list(chain(*map_in_parallel(list_partition, partitions)))
        placeholders = [row for row in found if row.seq == PLACEHOLDER_SEQ]
        placeholders.sort(key=_get_list_key, reverse=not oldest_first)
        rows = [row for row in found if row.seq != PLACEHOLDER_SEQ and where.matches(row)]
        rows += islice(filter(where.matches, self._iter_current_rows(placeholders)), limit)
        # The indexes lag independently, so a run can appear in two.
        latest = {row.run_id: row for row in sorted(rows, key=lambda row: row.seq)}
        return (heapq.nsmallest if oldest_first else heapq.nlargest)(limit, latest.values(), _get_list_key)

    def iter_tasks(self) -> Iterator[LaneRow]:
        shards = (
            map(
                _parse_row,
                self.table.query("#task_shard = :shard", index="by_deadline", page=50, shard=str(shard)),
            )
            for shard in range(SHARDS)
        )
        return iter(heapq.merge(*shards, key=lambda row: row.deadline or _MAX_TIMESTAMP))

    def count_states(self) -> dict[tuple[str, str], int]:
        def count(partition: tuple[str | int, ...]) -> int:
            key = "#".join(map(str, partition))
            return self.table.count("#state_shard = :key", index="by_state", key=key)

        states = [tuple(from_json(document.data)) for document in self.list_documents(_STATES_NAMESPACE)]
        counts = map_in_parallel(count, ((*state, shard) for state in states for shard in range(SHARDS)))
        totals = {state: sum(counts[n * SHARDS : (n + 1) * SHARDS]) for n, state in enumerate(states)}
        return {state: total for state, total in totals.items() if total}

    def list_in_state(
        self, workflow: str, state: str, limit: int, after: tuple[float, str] = (0, "")
    ) -> list[LaneRow]:
        def list_oldest(shard: int) -> list[LaneRow]:
            key = f"{workflow}#{state}#{shard}"
            items = self.table.query(
                "#state_shard = :key AND #since >= :since",
                index="by_state",
                page=limit + 2,
                key=key,
                since=after[0],
            )
            rows: list[LaneRow] = []
            for row in map(_parse_row, items):
                if len(rows) >= limit and row.since > rows[-1].since:  # equal times come in any order
                    break
                if (row.since, row.run_id) > after:
                    rows.append(row)
            return rows

        return heapq.nsmallest(
            limit, chain(*map_in_parallel(list_oldest, range(SHARDS))), lambda row: (row.since, row.run_id)
        )

    def list_due(self, now: float) -> list[LaneRow]:
        shards = map_in_parallel(lambda shard: list(self._iter_due_rows(str(shard), now)), range(DUE_SHARDS))
        return sorted(chain(*shards), key=lambda row: row.due or 0)

    def acquire_lease(
        self,
        run_id: str,
        lane: str,
        until: float,
        initial_row: LaneRow | None = None,
        *,
        must_exist: bool = False,
    ) -> bool:
        """Try to lease the lane. `initial_row` is the index row of a lane that is about to be created.

        With `must_exist`, a lane that has no index row, as after pruning, is not leased.
        """
        if (run_id, lane) in self._leases:
            return True
        change = (
            "SET #claim = :nonce, #until = :until, "
            "#due = if_not_exists(#due, :until), #due_shard = if_not_exists(#due_shard, :shard)"
        )
        try:
            before = self.table.update(
                make_lane_key(run_id, lane),
                change + (", #row = if_not_exists(#row, :row)" if initial_row else ""),
                _LEASE_AVAILABLE + (" AND attribute_exists(#row)" if must_exist else ""),
                nonce=self._nonce, until=until, now=clock.now(),
                shard=_compute_shard(run_id, lane, DUE_SHARDS), row=to_json(initial_row),
            )  # fmt: skip
        except ConditionFailed:
            return False
        if before.get("claim", self._nonce) != self._nonce:
            self.taken_over.add((run_id, lane))
        # An execution starts only after the events of the lane's first record are published.
        self._outbox_watermarks.setdefault(
            (run_id, lane), max(_get_acknowledged_seq(before), -1 if initial_row else 0)
        )
        self._leases.add((run_id, lane))
        if "latest" in before:
            self._active_lanes.add((run_id, lane))
            if before["due"] > until:  # a dead worker must be noticed when its lease expires
                self.limit_due_time(run_id, lane, until)
        return True

    def limit_due_time(self, run_id: str, lane: str, due: float) -> None:
        """Make an active lane due no later than `due`, unless another store has leased it."""
        condition = (
            "attribute_exists(#latest) AND #due > :due AND (attribute_not_exists(#claim) OR #claim = :nonce)"
        )
        with suppress(ConditionFailed):
            self.table.update(
                make_lane_key(run_id, lane), "SET #due = :due", condition, due=due, nonce=self._nonce
            )

    def release_lease(self, run_id: str, lane: str) -> None:
        if (run_id, lane) in self._leases:
            self._leases.discard((run_id, lane))
            with suppress(ConditionFailed):
                self.table.update(
                    make_lane_key(run_id, lane),
                    "SET #due = :due, #due_shard = :shard REMOVE #claim, #until",
                    "#claim = :nonce",
                    nonce=self._nonce, due=clock.now() + GRACE_SECONDS,
                    shard=_compute_shard(run_id, lane, DUE_SHARDS),
                )  # fmt: skip

    def holds_lease(self, run_id: str, lane: str) -> bool:
        return (run_id, lane) in self._leases

    def is_leased(self, run_id: str, lane: str) -> bool:
        return (self.get_lease_expiry(run_id, lane) or 0) >= clock.now()

    def get_lease_expiry(self, run_id: str, lane: str) -> float | None:
        """Return when the lane's lease expires, or None if it was released. A past time means a crash."""
        return (self.table.get(make_lane_key(run_id, lane)) or {}).get("until")

    def is_acknowledged(self, run_id: str, lane: str, seq: int) -> bool:
        """Return whether the events of record `seq` were published, for a lane that was just leased."""
        return self._outbox_watermarks.get((run_id, lane), -1) >= seq

    def load_outbox_watermark(self, run_id: str, lane: str) -> None:
        """Load the lane's last acknowledged `seq`. `acquire_lease` and `append` obtain it at no cost."""
        self._outbox_watermarks.setdefault(
            (run_id, lane), _get_acknowledged_seq(self.table.get(make_lane_key(run_id, lane)) or {})
        )

    def _mark_due(self, row: LaneRow, seq: int) -> None:
        """Make the lane due. Raising `seq` stops an earlier writer's late acknowledgement from undoing it."""
        change = "SET #seq = :seq, #due = :due, #due_shard = :shard, #row = if_not_exists(#row, :row)"
        try:
            before = self.table.update(
                make_lane_key(row.run_id, row.lane), change, "attribute_not_exists(#seq) OR #seq < :seq",
                seq=seq, due=clock.now() + GRACE_SECONDS, shard=_compute_due_shard(row), row=to_json(row),
            )  # fmt: skip
        except ConditionFailed as conflict:
            before = conflict.item
        self._outbox_watermarks.setdefault((row.run_id, row.lane), _get_acknowledged_seq(before))

    def _set_attributes(self, row: LaneRow, attributes: Item, condition: str, values: Item) -> None:
        assignments = ", ".join(
            f"#{name} = :{name}" for name, value in attributes.items() if value is not None
        )
        removals = ", ".join(f"#{name}" for name, value in attributes.items() if value is None)
        change = f"SET {assignments} REMOVE {removals}" if removals else f"SET {assignments}"
        self.table.update(make_lane_key(row.run_id, row.lane), change, condition, **attributes, **values)

    def _iter_current_rows(self, rows: list[LaneRow]) -> Iterator[LaneRow]:
        for batch in batched(rows, _READS_PER_ROUND, strict=False):
            yield from filter(None, map_in_parallel(lambda r: self.get_index_row(r.run_id, r.lane), batch))

    def _iter_due_rows(self, shard: str, until: float) -> Iterator[LaneRow]:
        items = self.table.query(
            "#due_shard = :shard AND #due <= :until", index="by_due", shard=shard, until=until
        )
        return (_parse_row(item) for item in items if "row" in item)


def make_lane_key(run_id: str, lane: str) -> Item:
    return {"pk": run_id, "sk": f"L{lane}"}


def _compute_shard(run_id: str, lane: str, shards: int) -> str:
    return str(zlib.crc32(f"{run_id}|{lane}".encode()) % shards)


def _compute_due_shard(row: LaneRow) -> str:
    return _compute_shard(row.run_id, row.lane, DUE_SHARDS)


def build_index_attributes(row: LaneRow) -> Item:
    shard, listed = _compute_shard(row.run_id, row.lane, SHARDS), row.lane == ROOT and row.status != "running"
    return {
        "row": to_json(row),
        "latest": None,
        "seq": row.seq,
        "due": row.due,
        "due_shard": None if row.due is None else _compute_due_shard(row),
        "status_shard": f"{row.status}#{shard}" if listed else None,
        "created": row.created,
        "task_shard": shard if row.task else None,
        "deadline": row.deadline or _MAX_TIMESTAMP if row.task else None,
        "state_shard": f"{row.workflow}#{row.state}#{shard}" if row.state else None,
        "since": row.since if row.state else None,
    }


def compute_period_end(created: float, now: float) -> float:
    """Return the due time of an active lane. Periods start at its creation, which spreads the sweeps."""
    period_count = (now + GRACE_SECONDS - created) // ACTIVE_PERIOD_SECONDS + 1
    return created + period_count * ACTIVE_PERIOD_SECONDS


def _can_stay_active(row: LaneRow) -> bool:
    """Return whether the lane is idle, and no task list, state count or deadline needs its row earlier."""
    is_idle = row.status == "waiting" and not row.task and not row.state
    return is_idle and (row.due is None or row.due > compute_period_end(row.created, clock.now()))


def _build_active_attributes(row: LaneRow) -> Item:
    placeholder = LaneRow(
        row.run_id, row.lane, row.workflow, "running", PLACEHOLDER_SEQ, row.created, row.created
    )
    return build_index_attributes(placeholder) | {
        "latest": to_json(row),
        "seq": row.seq,
        "due": compute_period_end(row.created, clock.now()),
        "due_shard": _compute_due_shard(row),
    }


def _parse_row(item: Item) -> LaneRow:
    row = LaneRow(*from_json(item.get("latest") or item["row"]))
    return row._replace(due=item["due"]) if "due" in item else row


def _get_acknowledged_seq(item: Item) -> int:
    """Return -1 for a row that precedes its records: only `put_index_row` writes `created`."""
    return _parse_row(item).seq if "created" in item else -1
