"""The work of one invocation for a segment: run its steps under a lease."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from handrail import clock
from handrail.definition.run_starter import RUN_STARTER
from handrail.definition.workflow import Workflow
from handrail.journal.records import ROOT, Actor
from handrail.runtime import attempts, lifecycle
from handrail.runtime.deferral import HANDOVER_DEADLINE
from handrail.runtime.lane import Lane, SupersededError
from handrail.runtime.plan import StepNode
from handrail.runtime.worker import Worker, advance
from handrail.schedulers.aws.compiler.machine import Machine, get_machine
from handrail.schedulers.aws.executions import RECORDING_SECONDS, Execution
from handrail.schedulers.aws.services import Services


class LaneBusy(Exception):
    """Another invocation holds the lane's lease, so this one backs off."""


@dataclass
class Invocation:
    deadline: float
    tainted: list[str] = field(default_factory=list)  # lanes whose timed-out step may still be running here


def run_segment(
    services: Services,
    invocation: Invocation,
    machine: Machine,
    execution: Execution,
    lane: Lane,
    started: bool = False,
) -> Lane:
    """Run the remaining nodes of the execution's state that it has time for, and return the updated lane."""
    store, plan = services.store, machine.plan
    is_fresh = store.holds_lease(lane.run_id, lane.name)  # then `lane` was loaded under that lease
    if not store.acquire_lease(lane.run_id, lane.name, invocation.deadline):
        raise LaneBusy(f'run "{lane.run_id}" has another worker')
    try:
        lane = lane if is_fresh else lane.refresh()
        if lane.version.release != services.settings.release:  # upgraded under this execution
            return lane
        with suppress(SupersededError):
            if (lane.run_id, lane.name) in store.taken_over and lane.cursor.runnable:
                lifecycle.recover(plan, lane, None)
        initial_seq = lane.seq
        is_duplicate = (
            lane.last_written < 0
            and not lane.cursor.runnable
            and store.is_acknowledged(lane.run_id, lane.name, lane.seq)
        )

        def may_run(node: StepNode) -> bool:
            has_time = clock.now() + node.policy.timeout + RECORDING_SECONDS < invocation.deadline
            is_served = node.is_deterministic or node in execution.state.nodes
            return (
                is_served
                and not worker.left_a_thread
                and (has_time or lane.seq == initial_seq)
                and execution.has_time_for(machine, node)
            )

        worker = Worker(plan, lane, may_run)
        with (
            RUN_STARTER.set(partial(_start_run, services, lane)),
            HANDOVER_DEADLINE.set(execution.deadline - RECORDING_SECONDS),
        ):
            worker.drive()
        if worker.left_a_thread or attempts.has_running_attempt(lane):
            invocation.tainted.append(lane.name)
        services.flush_outbox(lane, started=started, is_published=is_duplicate)
        return lane
    finally:
        store.release_lease(lane.run_id, lane.name)


def _start_run(
    services: Services,
    starter: Lane,
    workflow: Workflow,
    value: Any,
    run_id: str,
    actor: Actor | None,
    requesters: Sequence[str],
) -> None:
    """Start a run on the release of the lane `starter`, since that is the code which this process has."""
    plan, lane = workflow.plan, Lane(services.store, run_id, ROOT)
    services.executions.releases.get(starter.version.release, plan.name)  # raises if the stack lacks it
    lane.version = starter.version.replace(plan_hash=plan.hash)
    if lifecycle.open_run(lane, plan, value, actor, requesters=requesters):  # the sweeper now recovers it
        with suppress(SupersededError):
            advance(plan, lane)
            lane.commit()
        services.flush_outbox(lane, started=True)
        services.executions.get_next_cursor(get_machine(plan), lane)
