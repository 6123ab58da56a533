"""Schedules the branches of one local fork on a thread pool."""

import heapq
import math
import time
from collections import defaultdict, deque
from itertools import islice
from typing import Protocol

from handrail import clock
from handrail.journal.kinds import WaitKind
from handrail.journal.records import ENDED, ROOT, SHORT_WAIT_SECONDS, LaneRow
from handrail.runtime import stored_types, waits
from handrail.runtime.attempts import DeferredLocks
from handrail.runtime.fan_out import semaphore, updates
from handrail.runtime.fan_out.joins import UNASSIGNED, Join, sync_with_parent
from handrail.runtime.lane import Lane
from handrail.runtime.plan import StepNode
from handrail.runtime.worker import advance
from handrail.schedulers.local.pool import Pool, PooledLane
from handrail.schedulers.local.suspension import Suspension

_MIN_NESTED_CONCURRENCY = 4  # so that a hung task or two cannot block the rest of a nested fan-out
POLL_SECONDS = 0.25
_PERMIT_POLL_SECONDS = 0.02
_RELOAD_SECONDS_PER_BRANCH = 0.0002  # a fan-out is not suspended for less time than it takes to load again


class LaneDriver(Protocol):
    """The part of `Scheduler` that a fork uses."""

    concurrency: int
    deferred_locks: DeferredLocks
    suspension: Suspension | None
    stopping: bool

    def may_run(self, node: StepNode) -> bool: ...

    def drive_lane(self, lane: Lane, concurrency_share: int) -> Lane: ...


class FanOutScheduler:
    """Runs one fork's branches, at most `max_active` at a time.

    A branch moves from `awaiting_permit` (if its assignee is limited) to `queued`, is `active` while the pool
    has it, and ends in `completed`, `failed` or `waiting_seqs`. A waiting branch with a wake time is also
    `suspended`.
    """

    def __init__(self, scheduler: LaneDriver, join: Join, concurrency_share: int) -> None:
        self.scheduler, self.join, self.store = scheduler, join, join.lane.store
        self.concurrency_share = concurrency_share
        # Branches that the definition names individually, such as sources, never queue behind each other.
        self.max_active = join.node.concurrency or max(concurrency_share, len(join.node.entries))
        self.pool = Pool(
            join.plan, scheduler.may_run, scheduler.deferred_locks, self._drive_branch, self._release_permits
        )
        self.lanes: list[Lane | None] = [None] * len(join.children)
        self.awaiting_permit: dict[str, deque[int]] = defaultdict(deque)
        self.queued: deque[int] = deque()
        self.active: dict[str, int] = {}  # by the lane's name
        self.waiting_seqs: dict[int, int] = {}  # the head seq of each waiting branch
        self.suspended: set[int] = set()
        self.timers: list[tuple[float, int]] = []  # a heap of the wake times of suspended branches
        self.rechecked: set[int] = set()  # active only to poll their nested branches
        self.completed: set[int] = set()
        self.failed: set[int] = set()
        self.unreported: list[int] = []  # ended, and not yet passed to the fork's `update`

    def run(self) -> bool:
        """Return whether the join closed. If not, the run was stopped or every unfinished branch waits."""
        try:
            self._classify_branches()
            is_ready = self._run_until_ready()
        finally:
            self._record_results(self.pool.close())
        if is_ready:
            lanes = [self._load_latest_lane(index) for index in range(self.join.size)]
            self.join.close(lanes, advance=advance)
            self._release_permits(list(filter(None, map(self.join.find_lane, self.suspended))))
        self.lanes.clear()  # the pool and this object form a cycle, which would leave them to the collector
        return is_ready

    def _drive_branch(self, lane: Lane) -> Lane:
        minimum = min(_MIN_NESTED_CONCURRENCY, self.scheduler.concurrency)
        return self.scheduler.drive_lane(
            lane, max(self.concurrency_share // max(len(self.active), 1), minimum)
        )

    def _classify_branches(self) -> None:
        join = self.join
        just_forked = join.lane.last_written >= join.wait.opened_seq
        rows = (
            {}
            if just_forked and not any(child.max_permits for child in join.children)
            else self._load_index_rows()
        )
        for index, child in enumerate(join.children):
            row = rows.get(join.get_lane_name(index))
            if join.log and index in join.log.settled:
                if row and row.status not in ENDED:  # a worker died between an update and its cancels
                    join.cancel(index)
                continue
            if child.entry == UNASSIGNED:
                continue
            if row and _is_idle(row):
                self._record_state(index, row.status, row.seq)
                continue
            lane = self.lanes[index] = row and join.find_lane(index)
            if lane and not _has_work(lane):
                self._record_state(index, lane.cursor.state, lane.seq)
                continue
            if lane:
                stored_types.check_can_continue(join.plan, lane)
            if not join.can_start(index, self.completed):
                continue
            if child.assignee and child.max_permits:
                self.awaiting_permit[child.assignee].append(index)
            else:
                self.queued.append(index)
        if self.scheduler.suspension:  # branches that were suspended keep their share of `max_active`
            self.queued = deque(sorted(self.queued, key=lambda index: not self.lanes[index]))
        self._reclaim_permits()
        for assignee, indexes in self.awaiting_permit.items():
            holders = semaphore.get_holders(self.store, assignee)
            self.awaiting_permit[assignee] = deque(
                sorted(indexes, key=lambda index: self._format_holder(index) not in holders)
            )

    def _load_index_rows(self) -> dict[str, LaneRow]:
        """Load the branches' rows. They are committed with the journal, so idle lanes need no read."""
        return {
            row.lane: row for row in self.store.list_lanes_by_prefix(self.join.lane.run_id, self.join.group)
        }

    def _reclaim_permits(self) -> None:
        for assignee, indexes in self.awaiting_permit.items():
            if indexes:
                semaphore.reclaim_permits(
                    self.store, assignee, lambda run_id: self.store.is_leased(run_id, ROOT)
                )

    def _run_until_ready(self) -> bool:
        next_poll = time.monotonic() + POLL_SECONDS
        while not self.join.is_ready(self.completed, self.failed):
            if self.unreported or self.join.is_update_due():
                if self._check_stopped() or not self._report_ended_branches():
                    self._check_stopped()
                    return False
                continue
            self._wake_branches()
            self._acquire_permits()
            self._submit_queued()
            if not self.active and not self._must_block():
                return False
            timeout_seconds = _PERMIT_POLL_SECONDS if any(self.awaiting_permit.values()) else POLL_SECONDS
            if self.timers:
                timeout_seconds = max(0, min(timeout_seconds, self.timers[0][0] - clock.now()))
            if self.join.deadline is not None:
                timeout_seconds = max(0, min(timeout_seconds, self.join.deadline - clock.now()))
            self._record_results(self.pool.collect(timeout_seconds))
            if time.monotonic() > next_poll:
                if self._check_stopped():
                    return False
                self._poll_waiting_branches()
                next_poll = time.monotonic() + POLL_SECONDS
        return not self._check_stopped()

    def _report_ended_branches(self) -> bool:
        """Update the fork, and queue the branches that it adds. Returns whether it is still joining."""
        lanes = {index: self._load_latest_lane(index) for index in self.unreported}
        self.unreported.clear()
        update = updates.apply_update(self.join, {index: lane for index, lane in lanes.items() if lane})
        if not update:
            return False
        self.lanes += [None] * len(update.added)
        self.queued += update.added
        if cancelled := {lane.origin.index for lane in update.cancelled}:
            self.queued = deque(index for index in self.queued if index not in cancelled)
            self.suspended -= cancelled
            for index in cancelled:
                self.waiting_seqs.pop(index, None)
                # A step in progress cannot be interrupted, and nothing waits for it.
                if self.active.pop(self.join.get_lane_name(index), None) is not None:
                    self.scheduler.deferred_locks.acquire_all()
            self.rechecked -= cancelled
        return True

    def _must_block(self) -> bool:
        """Return whether to block while no branch is active, rather than suspend the fork."""
        suspension, permit_expected = self.scheduler.suspension, self._is_permit_expected()
        if not suspension or not (self.suspended or permit_expected):
            return permit_expected
        earliest_time = clock.now() + self.join.size * _RELOAD_SECONDS_PER_BRANCH
        wake_time = min(self.timers[0][0] if self.timers else math.inf, self.join.deadline or math.inf)
        if wake_time < earliest_time:
            return True
        if permit_expected:
            wake_time = min(wake_time, max(suspension.permit_polls.reserve_poll_time(), earliest_time))
        suspension.wake_times[self.join.lane.name] = wake_time
        return False

    def _wake_branches(self) -> None:
        while self.timers and self.timers[0][0] <= clock.now():
            _, index = heapq.heappop(self.timers)
            if index in self.suspended:
                self.suspended.remove(index)
                del self.waiting_seqs[index]
                self.queued.appendleft(index)

    def _count_free_slots(self) -> int:
        """A suspended branch holds no thread, but counts towards a `concurrency` that the definition sets."""
        return self.max_active - len(self.active) - (len(self.suspended) if self.join.node.concurrency else 0)

    def _check_stopped(self) -> bool:
        """Return whether the fork was stopped. After a pause, first wait for the steps in progress."""
        parent = self.join.load_parent_cursor()
        if parent.state == "joining" and not parent.paused and not self.scheduler.stopping:
            return False
        while self.active and self.join.load_parent_cursor().has_open_fork:
            self._record_results(self.pool.collect(POLL_SECONDS))
        return True

    def _submit_queued(self) -> None:
        join, lanes = self.join, []
        while self.queued and self._count_free_slots() > 0:
            index = self.queued.popleft()
            if loaded := self.lanes[index]:
                lane = PooledLane.load(self.store, loaded.run_id, loaded.name)
                lane.parent = join.lane
            else:
                lane = join.prepare(index, join.children[index], PooledLane)
                advance(join.plan, lane)  # so that its opening bookkeeping needs no commit of its own
            self.active[lane.name] = index
            lanes.append(lane)
        if lanes:
            Lane.commit_together(lanes)
            parent = join.load_parent_cursor()  # after the commit: see Join.start
            self.pool.submit([sync_with_parent(lane, parent) for lane in lanes])

    def _acquire_permits(self) -> None:
        join = self.join
        for assignee, indexes in self.awaiting_permit.items():
            while indexes and join.is_expired(join.children[indexes[0]]) and not self.lanes[indexes[0]]:
                self.queued.append(indexes.popleft())  # only to be recorded as dropped
            if indexes and (free_count := self._count_free_slots() - len(self.queued)) > 0:
                limit = join.children[indexes[0]].max_permits or 0
                candidates = {
                    self._format_holder(index): index for index in islice(indexes, min(limit, free_count))
                }
                for holder in semaphore.acquire_permits(self.store, assignee, limit, candidates):
                    indexes.remove(candidates[holder])
                    self.queued.append(candidates[holder])

    def _is_permit_expected(self) -> bool:
        """Return whether a permit that another fork holds is worth waiting for."""
        assignees = [assignee for assignee, indexes in self.awaiting_permit.items() if indexes]
        if not assignees:
            return False
        deadline = self.join.deadline
        are_all_waiting = len(self.waiting_seqs) == len(self.suspended)
        if are_all_waiting and deadline is not None and deadline - clock.now() <= SHORT_WAIT_SECONDS:
            return True
        for assignee in assignees:
            holders = semaphore.get_holders(self.store, assignee)
            if len(holders) < (self.join.children[self.awaiting_permit[assignee][0]].max_permits or 0):
                return True
            for run_id, name in map(semaphore.parse_holder, holders):
                lane = Lane.find(self.store, run_id, name)
                is_active = not lane or lane.cursor.status not in ("waiting", "needs_human", "paused")
                is_own = run_id == self.join.lane.run_id and name.startswith(self.join.group)
                if is_active and not is_own and self.store.is_leased(run_id, ROOT):
                    return True
        return False

    def _format_holder(self, index: int) -> str:
        return semaphore.format_holder(self.join.lane.run_id, self.join.get_lane_name(index))

    def _release_permits(self, lanes: list[Lane]) -> None:
        holders_by_assignee = defaultdict(list)
        for lane in lanes if self.awaiting_permit else ():
            if lane.cursor.state in ENDED and (assignee := lane.origin.assignee):
                holders_by_assignee[assignee].append(semaphore.format_holder(lane.run_id, lane.name))
        for assignee, holders in holders_by_assignee.items():
            semaphore.release_permits(self.store, assignee, *holders)

    def _load_latest_lane(self, index: int) -> Lane | None:
        lane = self.lanes[index]
        # An external worker can replace its result for as long as the join is open.
        is_final = lane and lane.cursor.state in ENDED and not self.join.children[index].assignee
        return lane if is_final else self.join.find_lane(index)

    def _record_results(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            if (index := self.active.pop(lane.name, None)) is None:  # cancelled by an update
                continue
            self.rechecked.discard(index)
            self.lanes[index] = lane
            self._record_state(index, lane.cursor.state, lane.seq)
            suspension = self.scheduler.suspension
            if suspension and (wake_time := suspension.wake_times.pop(lane.name, None)):
                self.suspended.add(index)
                heapq.heappush(self.timers, (wake_time, index))
            self.queued.extend(self.join.find_unblocked(index, self.completed))

    def _record_state(self, index: int, state: str, seq: int) -> None:
        if self.join.log and state in ENDED:
            self.unreported.append(index)
        elif state == "completed":
            self.completed.add(index)
        elif state in ENDED:
            self.failed.add(index)
        else:
            self.waiting_seqs[index] = seq

    def _poll_waiting_branches(self) -> None:
        """Requeue the waiting branches that were signalled, or that reached their deadline."""
        self._reclaim_permits()
        if self.queued or (self.active and len(self.active) == len(self.rechecked)):
            return
        rows, now = self._load_index_rows() if self.waiting_seqs else {}, clock.now()
        for index, seq in list(self.waiting_seqs.items()):
            row, lane = rows[self.join.get_lane_name(index)], self.lanes[index]
            has_changed = row.seq > seq or (row.status == "waiting" and (row.deadline or math.inf) <= now)
            if has_changed or (lane and lane.cursor.state == "joining" and self.active):
                self.lanes[index] = lane or self.join.find_lane(index)
                del self.waiting_seqs[index]
                self.suspended.discard(index)
                self.queued.append(index)
                if not has_changed:
                    self.rechecked.add(index)


def get_short_sleep_seconds(lane: Lane) -> float | None:
    wait = lane.cursor.wait
    if wait and wait.kind in (WaitKind.SLEEP, WaitKind.DEFERRAL) and wait.deadline is not None:
        seconds = max(wait.deadline - clock.now(), 0)
        return seconds if seconds <= SHORT_WAIT_SECONDS else None
    return None


def _is_idle(row: LaneRow) -> bool:
    if row.status in ("waiting", "needs_human"):
        return (row.deadline or math.inf) - clock.now() > SHORT_WAIT_SECONDS
    return row.status in ENDED


def _has_work(lane: Lane) -> bool:
    return (
        lane.cursor.status == "running" or waits.is_overdue(lane) or get_short_sleep_seconds(lane) is not None
    )
