"""The thread pool that runs the branches of a local fork.

Waking a thread costs more than a fast step. So each thread runs many branches in sequence, another is spawned
only while branches are queued, and lanes are opened and ended in batched commits.
"""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from handrail.journal.records import ENDED
from handrail.runtime import transitions
from handrail.runtime.attempts import DeferredLocks
from handrail.runtime.lane import Lane, SupersededError
from handrail.runtime.plan import Plan, StepNode
from handrail.runtime.timeouts import Watchdog, spawn
from handrail.runtime.worker import Worker


class PooledLane(Lane):
    """A lane that leaves its final record to `commit_together` while `defers_final_commit` is set."""

    defers_final_commit = False

    def commit(self, *, rebase: bool = True) -> None:
        if not (self.defers_final_commit and self.cursor.state in ENDED):
            super().commit(rebase=rebase)


class Pool:
    """Runs submitted lanes. The caller bounds the thread count by how many it submits before collecting.

    `drive` continues a lane that stops before its end. `on_committed` receives lanes after their commit.
    """

    def __init__(
        self,
        plan: Plan,
        may_run: Callable[[StepNode], bool],
        deferred_locks: DeferredLocks,
        drive: Callable[[Lane], Lane],
        on_committed: Callable[[list[Lane]], None],
    ) -> None:
        self.plan, self.may_run, self.drive, self.on_committed = plan, may_run, drive, on_committed
        self.deferred_locks = deferred_locks
        self.queued: deque[Lane] = deque()
        self.is_worker_starting = False
        self._results: SimpleQueue[Lane | BaseException] = SimpleQueue()
        self._uncollected_count = 0
        self._closed = False
        self._close_lock = threading.Lock()

    def submit(self, lanes: Sequence[Lane]) -> None:
        self._uncollected_count += len(lanes)
        self.queued.extend(lanes)
        self._spawn_worker()

    def collect(self, timeout_seconds: float) -> list[Lane]:
        """Return the lanes that ended or suspended, waiting up to `timeout_seconds` for the first."""
        results: list[Lane | BaseException] = []
        with suppress(Empty):
            while True:
                results.append(self._results.get(not results, timeout_seconds))
        lanes = self._commit_lanes([result for result in results if isinstance(result, Lane)])
        self._uncollected_count -= len(lanes)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return lanes

    def close(self) -> list[Lane]:
        """Collect for the last time. A thread that is still running commits its own lane."""
        self.queued.clear()
        with self._close_lock:
            self._closed = True
        if self._uncollected_count:
            self.deferred_locks.acquire_all()
        return self.collect(0)

    def pop_lane(self) -> Lane | None:
        try:
            lane = self.queued.popleft()
        except IndexError:
            return None
        self._spawn_worker()
        return lane

    def return_lane(self, lane: Lane) -> None:
        with self._close_lock:
            if not self._closed:
                self._results.put(lane)
                return
        self._commit_lanes([lane])

    def _commit_lanes(self, lanes: list[Lane]) -> list[Lane]:
        Lane.commit_together(lanes)
        self.on_committed(lanes)
        return lanes

    def _spawn_worker(self) -> None:
        if self.queued and not self.is_worker_starting:
            self.is_worker_starting = True
            spawn(self._run_worker)

    def _run_worker(self) -> None:
        try:
            _PoolWorker(self).run()
        except BaseException as error:
            self._results.put(error)


class _PoolWorker(Worker):
    """A worker that takes the pool's next lane whenever its current one stops, under one watchdog."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self._has_lane, self._starting = pool, False, True

    def run(self) -> None:
        while self._starting or self._has_lane:
            self.drive()

    def _work(self, watch: Watchdog) -> None:
        if self._starting:
            self._starting = self.pool.is_worker_starting = False
        while self._has_lane or self._take_next_lane():
            lane = self.lane
            assert isinstance(lane, PooledLane)
            # A step with a compensation must be committed before its worker is observed to have stopped.
            lane.defers_final_commit = transitions.UNDO not in self.plan.nodes
            with suppress(SupersededError):
                contextvars.copy_context().run(super()._work, watch)
            lane.defers_final_commit = self._has_lane = False
            self.pool.return_lane(lane if lane.cursor.state in ENDED else self.pool.drive(lane))

    def _take_next_lane(self) -> bool:
        if lane := self.pool.pop_lane():
            super().__init__(self.pool.plan, lane, self.pool.may_run, self.pool.deferred_locks)
            self._has_lane = True
        return self._has_lane
