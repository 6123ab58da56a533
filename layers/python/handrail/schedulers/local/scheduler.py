"""Drives the lanes of one local run on threads, until none of them is runnable."""

from contextlib import suppress

from handrail import clock
from handrail.runtime import deferral, waits
from handrail.runtime.attempts import DeferredLocks
from handrail.runtime.backoff import BACKOFF_HANDLER
from handrail.runtime.current_lane import CURRENT_LANE
from handrail.runtime.fan_out.joins import Join
from handrail.runtime.lane import Lane, SupersededError
from handrail.runtime.plan import Plan, StepNode
from handrail.runtime.worker import Worker, advance
from handrail.schedulers.local.fan_out import POLL_SECONDS, FanOutScheduler, get_short_sleep_seconds
from handrail.schedulers.local.suspension import Suspension


class Scheduler:
    """With a `suspension`, a lane that would block in a sleep or a back-off returns with a wake time."""

    def __init__(self, plan: Plan, concurrency: int, suspension: Suspension | None = None) -> None:
        self.plan, self.concurrency, self.suspension = plan, concurrency, suspension
        self.stopping = False
        self.deferred_locks = DeferredLocks()

    def drive(self, lane: Lane) -> Lane:
        try:
            # Set to None too, since a step of a suspendable run may be driving this one.
            with BACKOFF_HANDLER.set(self.suspension.defer_retry if self.suspension else None):
                return self.drive_lane(lane, self.concurrency)
        except BaseException:
            self.stopping = True  # the run's lock is about to be released, so no branch may start a step
            raise

    def may_run(self, node: StepNode) -> bool:
        if self.suspension and (lane := CURRENT_LANE.get()) and self.suspension.get_retry_time(lane):
            return False
        return not self.stopping

    def drive_lane(self, lane: Lane, concurrency_share: int) -> Lane:
        """Drive one lane. `concurrency_share` is the concurrency available to its own fan-outs."""
        if self.suspension:
            self.suspension.wake_times.pop(lane.name, None)
        while not self.stopping:
            waits.expire_deadlines(self.plan, lane)
            cursor = lane.cursor
            if cursor.runnable:
                if self.suspension and (retry_time := self.suspension.get_retry_time(lane)):
                    self.suspension.wake_times[lane.name] = retry_time
                    break
                seq = lane.seq
                if advance(self.plan, lane):
                    Worker(self.plan, lane, self.may_run, self.deferred_locks).drive()
                else:  # only bookkeeping nodes remained, which need no watchdog thread
                    with suppress(SupersededError):
                        lane.commit()
                if lane.cursor.runnable and lane.seq == seq:
                    break
            elif cursor.paused:
                break
            elif cursor.state == "joining":
                has_joined = FanOutScheduler(self, Join(self.plan, lane), concurrency_share).run()
                # An update that raised may have moved the lane to a failure branch, or to compensation.
                if not has_joined and not (lane.cursor.runnable and lane.last_written == lane.seq):
                    return lane.refresh()
            elif waits.poll_wait(self.plan, lane) or lane.cursor is not cursor:
                continue
            elif (remaining := get_short_sleep_seconds(lane)) is not None:
                if self.suspension:
                    self.suspension.wake_times[lane.name] = clock.now() + remaining
                    break
                with deferral.watch_wake_ups(lane) as woken:
                    if (latest := lane.refresh()).seq == lane.seq:
                        woken.wait(min(remaining, POLL_SECONDS))  # other processes are noticed by polling
                lane = latest
            else:
                break
        return lane
