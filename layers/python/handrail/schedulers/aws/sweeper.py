"""Repairs whatever is overdue: a dead worker, a lost message, a deadline with no execution to fire it."""

import logging
from contextlib import suppress

from handrail import clock
from handrail.aws_clients import map_in_parallel
from handrail.journal.records import ENDED, GRACE_SECONDS, Actor, LaneRow
from handrail.runtime import lifecycle, waits
from handrail.runtime.fan_out import joins, orphans
from handrail.runtime.lane import Lane, SupersededError
from handrail.schedulers.aws.compiler.machine import get_machine
from handrail.schedulers.aws.executions import ExecutionCursor, needs_execution
from handrail.schedulers.aws.fan_out import branches
from handrail.schedulers.aws.services import Services
from handrail.schedulers.aws.timers import MAX_DELAY_SECONDS, start_timer
from handrail.schedulers.aws.waits import check_join

_MAX_SWEEP_SECONDS = 50  # the next sweep starts in a minute, and takes the oldest first
_LOOK_AHEAD_SECONDS = 70  # until the next sweep, which may be late

logger = logging.getLogger("handrail")


def sweep(services: Services) -> int:
    """Repair the overdue lanes and return their number. Start the timers that end before the next sweep."""
    now = clock.now()
    rows = services.store.list_due(now + _LOOK_AHEAD_SECONDS)
    overdue = [row for row in rows if (row.due or 0) <= now]
    expiring = [
        row
        for row in rows[len(overdue) :]
        if row.deadline and row.due == row.deadline and row.deadline - row.since > MAX_DELAY_SECONDS
    ]

    def process_row(row: LaneRow) -> None:
        try:
            if clock.now() >= now + _MAX_SWEEP_SECONDS:
                return
            if (row.due or 0) > now:
                _start_late_timer(services, row)
            else:
                visit_overdue_lane(services, row)
        except Exception:  # one run must not block the repair of the others
            logger.exception("The run is due and could not be repaired", extra={"run_id": row.run_id})

    map_in_parallel(process_row, overdue + expiring)
    return len(overdue)


def visit_overdue_lane(services: Services, row: LaneRow) -> None:
    if not (services.store.deactivate_lane(row) or services.store.is_leased(row.run_id, row.lane)):
        services.repair_lane(row.run_id, row)


def _start_late_timer(services: Services, row: LaneRow) -> None:
    lane = Lane.find(services.store, row.run_id, row.lane)
    if lane and lane.version.select_format() > 1:  # a release of format 1 has no timers
        start_timer(services.settings, lane)


def report_crash(services: Services, cursor: ExecutionCursor) -> None:
    """Record that the worker of an Express execution failed, perhaps before it could lease its lane."""
    if "parent" in cursor:
        services.fail_branch(cursor["run"], cursor)
    elif (
        "lane" in cursor
        and (lane := Lane.find(services.store, cursor["run"], cursor["lane"]))
        and lane.cursor.runnable
    ):
        services.store.acquire_lease(cursor["run"], cursor["lane"], clock.now() - 1)  # as a dead worker's


def repair_lane(services: Services, due_row: LaneRow) -> None:
    # A writer postpones the due time before its record, so the lane is read first.
    lane = Lane.find(services.store, due_row.run_id, due_row.lane)
    row = services.store.get_index_row(due_row.run_id, due_row.lane)  # the index lags
    if not row or not row.due or row.due > clock.now():
        return
    if lane:
        recover_lane(services, lane, None, row)
    else:
        services.store.delete_index_row(row)


def recover_lane(services: Services, lane: Lane, actor: Actor | None, row: LaneRow | None = None) -> None:
    """Recover a lane that has no worker. Every action is idempotent."""
    plan, seq = services.get_pinned_plan(lane), lane.seq
    services.store.load_outbox_watermark(lane.run_id, lane.name)
    is_early = lane.cursor.state not in ENDED and orphans.is_early(plan, lane)
    if lane.parent and not is_early:
        lane = joins.sync_with_parent(lane, lane.parent.cursor)
    if is_early or (lane.cursor.runnable and branches.is_waiting_for_permit(services, lane)):
        services.store.put_index_row(lane.build_index_row(), repairing=row)
        return
    machine, executions = get_machine(plan), services.executions
    checked_at = row.due - GRACE_SECONDS if row and row.due else 0
    is_retrying = lane.cursor.runnable and not actor and executions.renew_recovery(machine, lane, checked_at)
    if lane.cursor.runnable and not is_retrying:
        with suppress(SupersededError):
            lifecycle.recover(plan, lane, actor)
    waits.expire_deadlines(plan, lane)
    if not lane.cursor.has_open_fork:
        for branch in lifecycle.iter_open_lanes(services.store, lane.run_id, f"{lane.name}/"):
            if orphans.is_orphan(plan, branch):
                services.handle_stopped_lane(lifecycle.cancel_lane(branch, None))
    services.flush_outbox(lane, repairing=row)
    is_joining = lane.cursor.state == "joining" and not lane.cursor.paused
    if is_joining and machine.is_express:
        check_join(services, joins.Join(plan, lane), is_recheck=True)
        return
    is_scheduled = needs_execution(machine, lane) and (is_retrying or executions.is_suspended(lane))
    if lane.seq != seq or not is_scheduled:
        executions.wake(machine, lane)
    if is_joining:
        branches.reconcile_join(services, joins.Join(plan, lane), is_recheck=True)
