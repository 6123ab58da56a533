"""Assigns background runs to a bounded number of worker threads. A suspended run holds none of them."""

import heapq
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from handrail import clock
from handrail.errors import RefusedError
from handrail.journal.records import ROOT, Actor
from handrail.runtime.backoff import SLEEP_FUNCTION
from handrail.schedulers.local.suspension import PermitPollLimiter, Suspension
from handrail.stores.sqlite.store import SqliteStore

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 60.0

logger = logging.getLogger("handrail")


@dataclass
class Job:
    """A run that is queued, on a worker or suspended. It keeps the run's lock while it is suspended."""

    run_id: str
    suspension: Suspension
    needs_recovery: bool = False
    actor: Actor | None = None  # who asked for the recovery
    claimed: bool = False
    drive_requested: bool = False  # since the current drive started
    journal_changed: bool = False  # likewise
    wake_time: float | None = None  # set while suspended


def _decrement_count(counts: Counter[str], key: str) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


class Dispatcher:
    """Calls `drive` with claimed jobs: one at a time for each run, and `worker_limit` runs at a time."""

    def __init__(self, store: SqliteStore, drive: Callable[[Job], None], worker_limit: int) -> None:
        self._store, self._drive, self._worker_limit = store, drive, worker_limit
        self._mutex = threading.RLock()
        self._job_queued, self._timer_changed = (threading.Condition(self._mutex) for _ in range(2))
        self._jobs: dict[str, Job] = {}
        self._queue: deque[Job] = deque()
        self._timers: list[tuple[float, str]] = []  # a heap; an entry is stale if its job woke early
        self._reservations: Counter[str] = Counter()
        self._listeners: dict[str, set[Callable[[], object]]] = {}
        self._retry_times: dict[str, float] = {}  # of runs whose last drive raised
        self._sleep_counts: Counter[str] = Counter()  # by run id, the threads that sleep inside a step
        self._permit_polls = PermitPollLimiter()
        self._worker_count = self._active_count = 0
        self._closed = False
        self._journal_position = store.get_journal_position()
        self._timer_thread = threading.Thread(target=self._run_timers, name="handrail-timers", daemon=True)
        self._timer_thread.start()

    def close(self) -> bool:
        """Drop the queued and suspended jobs, and return whether every worker is idle."""
        with self._mutex:
            self._closed = True
            for job in [*self._queue, *(job for job in self._jobs.values() if job.wake_time is not None)]:
                self._finish_job(job)
            self._queue.clear()
            self._job_queued.notify_all()
            self._timer_changed.notify()
        self._timer_thread.join()
        return not self._active_count

    def request_drive(self, run_id: str) -> None:
        """Drive a run that was just changed, after its current drive if it has one."""
        with self._mutex:
            if job := self._jobs.get(run_id):
                job.drive_requested = True
                self.wake_run(run_id)
            else:
                self._add_job(Job(run_id, Suspension(self._permit_polls), drive_requested=True))

    def request_recovery(self, run_id: str, actor: Actor | None) -> None:
        """Recover a run, unless this or another process holds its lease."""
        with self._mutex:
            if not self.is_busy(run_id) and not self._store.is_leased(run_id, ROOT):
                self._add_job(Job(run_id, Suspension(self._permit_polls), needs_recovery=True, actor=actor))

    def wake_run(self, run_id: str) -> None:
        """Queue the run now if it is suspended."""
        with self._mutex:
            if (job := self._jobs.get(run_id)) and job.wake_time is not None:
                self._enqueue_job(job)

    def is_busy(self, run_id: str) -> bool:
        """Return whether this process drives the run, or will without a further request."""
        with self._mutex:
            return run_id in self._jobs or run_id in self._reservations

    def failed_recently(self, run_id: str) -> bool:
        """Return whether the run's last drive raised too recently for an automatic retry."""
        return self._retry_times.get(run_id, 0) > clock.now()

    def get_suspension(self, run_id: str) -> Suspension | None:
        """Return the timers of the run, if one of this dispatcher's jobs holds its lock."""
        job = self._jobs.get(run_id)
        return job.suspension if job and job.claimed else None

    @contextmanager
    def reserve_run(self, run_id: str) -> Iterator[None]:
        """Count the run as busy while it is being opened, so that it never shows as interrupted."""
        with self._mutex:
            self._reservations[run_id] += 1
        try:
            yield
        finally:
            with self._mutex:
                _decrement_count(self._reservations, run_id)
                self._notify_listeners(run_id)

    @contextmanager
    def watch_run(self, run_id: str, listener: Callable[[], object]) -> Iterator[None]:
        """Call `listener`, which must not block, when the run's job ends or its journal grows."""
        with self._mutex:
            self._listeners.setdefault(run_id, set()).add(listener)
        try:
            yield
        finally:
            with self._mutex:
                self._listeners[run_id].remove(listener)
                if not self._listeners[run_id]:
                    del self._listeners[run_id]

    def _add_job(self, job: Job) -> None:
        if not self._closed:
            self._jobs[job.run_id] = job
            self._enqueue_job(job)

    def _enqueue_job(self, job: Job) -> None:
        job.wake_time = None
        self._queue.append(job)
        self._job_queued.notify()
        self._start_worker_if_needed()

    def _get_thread_limit(self) -> int:
        return self._worker_limit + len(self._sleep_counts)

    def _sleep_in_step(self, run_id: str, seconds: float) -> None:
        """A step cannot be suspended, so the limit is one higher while the run sleeps in it."""
        with self._mutex:
            self._sleep_counts[run_id] += 1
            self._start_worker_if_needed()
        try:
            time.sleep(seconds)
        finally:
            with self._mutex:
                _decrement_count(self._sleep_counts, run_id)

    def _start_worker_if_needed(self) -> None:
        if self._worker_count < min(self._active_count + len(self._queue), self._get_thread_limit()):
            self._worker_count += 1
            # A daemon, unlike an executor's thread, does not delay an exit until its step returns.
            threading.Thread(target=self._run_worker, name="handrail-serve", daemon=True).start()

    def _finish_job(self, job: Job) -> None:
        job.wake_time = None
        del self._jobs[job.run_id]
        if job.claimed:
            self._store.release_lease(job.run_id, ROOT)
        self._notify_listeners(job.run_id)

    def _notify_listeners(self, run_id: str) -> None:
        for listener in self._listeners.get(run_id, ()):
            listener()

    def _run_worker(self) -> None:
        while True:
            with self._mutex:
                self._job_queued.wait_for(lambda: self._queue or self._closed)
                if self._closed or self._worker_count > self._get_thread_limit():
                    self._worker_count -= 1
                    self._job_queued.notify()
                    return
                job = self._queue.popleft()
                drive_requested, job.drive_requested, job.journal_changed = job.drive_requested, False, False
                self._active_count += 1
            wake_time = self._execute_job(job, drive_requested)
            with self._mutex:
                self._active_count -= 1
                self._reschedule_job(job, wake_time)

    def _execute_job(self, job: Job, drive_requested: bool) -> float | None:
        """Return the time at which the job must continue, or None if it is finished."""
        try:
            job.claimed = job.claimed or self._store.acquire_lease(job.run_id, ROOT, float("inf"))
            if not job.claimed:
                # The lock's holder may stop without noticing a change, so a drive waits for its turn.
                must_wait = drive_requested or not job.needs_recovery
                return clock.now() + _POLL_SECONDS / 5 if must_wait else None
            with SLEEP_FUNCTION.set(partial(self._sleep_in_step, job.run_id)):
                self._drive(job)
        except BaseException as error:
            self._retry_times[job.run_id] = clock.now() + _RETRY_SECONDS
            expected = isinstance(error, RefusedError)
            logger.warning('run "%s" cannot continue: %s', job.run_id, error, exc_info=not expected)
            return None
        finally:
            job.needs_recovery = False
        self._retry_times.pop(job.run_id, None)
        return job.suspension.wake_times.pop(ROOT, None)

    def _reschedule_job(self, job: Job, wake_time: float | None) -> None:
        if self._closed or (wake_time is None and not job.drive_requested):
            self._finish_job(job)
        elif wake_time is None or job.drive_requested or job.journal_changed:
            self._enqueue_job(job)
        else:
            job.wake_time = wake_time
            heapq.heappush(self._timers, (wake_time, job.run_id))
            if self._timers[0][0] == wake_time:
                self._timer_changed.notify()

    def _run_timers(self) -> None:
        poll_time = 0.0
        while not self._closed:
            if abs(clock.now() - poll_time) >= _POLL_SECONDS:  # the wall clock can also move backwards
                poll_time = clock.now()
                try:
                    self._poll_journal()
                except Exception:
                    logger.exception("The journal could not be polled for changes")
            with self._mutex:
                while self._timers and self._timers[0][0] <= clock.now():
                    wake_time, run_id = heapq.heappop(self._timers)
                    if (job := self._jobs.get(run_id)) and job.wake_time == wake_time:
                        self._enqueue_job(job)
                if not self._closed:
                    next_time = min([poll_time + _POLL_SECONDS, *(timer[0] for timer in self._timers[:1])])
                    self._timer_changed.wait(min(next_time - clock.now(), _POLL_SECONDS))

    def _poll_journal(self) -> None:
        """One query detects a pause, cancel or answer from any process, however many runs are suspended."""
        position = self._store.get_journal_position()
        run_ids = self._store.list_changed_runs(self._journal_position, position)
        self._journal_position = position
        with self._mutex:
            for run_id in run_ids:
                if job := self._jobs.get(run_id):
                    job.journal_changed = True
                    self.wake_run(run_id)
                self._notify_listeners(run_id)
