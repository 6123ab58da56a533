"""The work of one invocation for a wait or a join: store a task token, open the wait, or fire its timer."""

from contextlib import suppress

from handrail import clock
from handrail.runtime import waits
from handrail.runtime.fan_out.joins import Join
from handrail.runtime.lane import Lane, SupersededError
from handrail.runtime.worker import advance
from handrail.schedulers.aws.compiler.machine import STOPPED, Machine
from handrail.schedulers.aws.executions import (
    Execution,
    ExecutionCursor,
    SuspendedExecution,
    build_execution_cursor,
    needs_execution,
)
from handrail.schedulers.aws.fan_out import branches
from handrail.schedulers.aws.services import Services
from handrail.schedulers.aws.timers import compute_wait_seconds, start_timer

_TIMER_SLACK_SECONDS = 5


def suspend_execution(
    services: Services, machine: Machine, suspended: SuspendedExecution, cursor: ExecutionCursor
) -> None:
    """Store a Standard execution's task token, so that the lane's next writer wakes it.

    A writer that changed the lane earlier found no token and started another execution, so this one then
    ends.
    """
    executions = services.executions
    lane = Lane.load(services.store, cursor["run"], cursor["lane"])
    if not _is_at_state(services, machine, lane, suspended.state):
        executions.send(suspended.token, build_execution_cursor(lane, STOPPED))
        return
    executions.suspend(lane, suspended)
    if lane.refresh().seq != lane.seq:
        if executions.pop_token(lane, suspended.token):
            executions.send(suspended.token, build_execution_cursor(lane, STOPPED))
    elif _advance_wait(machine, lane):
        services.schedule_lane(lane)
    elif cursor["wait"] > compute_wait_seconds(lane) + _TIMER_SLACK_SECONDS:
        executions.wake(machine, lane)  # re-enter the state with the correct timeout
    elif lane.cursor.state == "joining":
        branches.reconcile_join(services, Join(machine.plan, lane), is_recheck="timed_out" in cursor)


def enter_wait(
    services: Services, machine: Machine, execution: Execution, cursor: ExecutionCursor
) -> ExecutionCursor:
    """Open the wait at which an Express execution has arrived, or request the branches of its join."""
    lane = Lane.load(services.store, cursor["run"], cursor["lane"])
    if _is_at_state(services, machine, lane, execution.state.name):
        if _advance_wait(machine, lane):
            services.flush_outbox(lane)
            return services.executions.get_next_cursor(machine, lane, execution)
        if lane.cursor.state == "joining":
            check_join(services, Join(machine.plan, lane), is_recheck=False)
    return build_execution_cursor(lane, STOPPED)


def fire_timer(services: Services, lane: Lane, seq: int) -> None:
    """Check the wait of `lane`, for a timer that was started when its last record was `seq`."""
    if lane.cursor.paused or not lane.cursor.wait:
        return
    if waits.is_overdue(lane):
        waits.expire_deadlines(services.get_pinned_plan(lane), lane)
        if lane.last_written >= 0:
            services.schedule_lane(lane)
    elif lane.seq == seq and lane.cursor.state == "joining":
        check_join(services, Join(services.get_pinned_plan(lane), lane), is_recheck=True)
    elif lane.seq == seq:  # the timer was early
        start_timer(services.settings, lane)


def check_join(services: Services, join: Join, *, is_recheck: bool) -> None:
    """Reconcile a join that has no execution, and start the timer of its next check."""
    is_before_deadline = join.deadline is not None and clock.now() < join.deadline
    branches.reconcile_join(services, join, is_recheck=is_recheck)
    if is_before_deadline and join.lane.cursor.wait == join.wait:
        start_timer(services.settings, join.lane)


def _is_at_state(services: Services, machine: Machine, lane: Lane, state_name: str) -> bool:
    return (
        lane.version.release == services.settings.release
        and needs_execution(machine, lane)
        and machine.state_of[lane.cursor.node or ""].name == state_name
    )


def _advance_wait(machine: Machine, lane: Lane) -> bool:
    """Open the lane's wait and fire its passed deadlines. Returns whether that wrote a record."""
    with suppress(SupersededError):
        advance(machine.plan, lane)
        lane.commit()
    waits.expire_deadlines(machine.plan, lane)
    return lane.last_written >= 0
