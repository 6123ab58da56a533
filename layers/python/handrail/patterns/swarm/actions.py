"""Run-time actions of a `Swarm`: assign tasks, join their results and schedule backfills."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, cast

from pydantic_core import from_json, to_json

from handrail import clock
from handrail.errors import ConflictError
from handrail.journal.info import ExternalResultInfo
from handrail.journal.kinds import RecordKind, WaitKind
from handrail.journal.records import VALUE
from handrail.patterns.metrics import measure_fan_out
from handrail.patterns.record_info import BackfillInfo, PartitionDurationsInfo, SwarmInfo
from handrail.patterns.swarm import backfills, registry
from handrail.patterns.swarm.join_reports import compute_timing, explain_missing
from handrail.patterns.swarm.models import TooFewResultsError
from handrail.patterns.swarm.registry import SwarmAgent
from handrail.patterns.swarm.tasks import Roster, Task, is_format_1_key, parse_tasks
from handrail.runtime import search_index, stored_types
from handrail.runtime.fan_out import continuation, external_tasks
from handrail.runtime.fan_out.joins import UNASSIGNED, AssignedBranch, JoinedBranch
from handrail.runtime.frame import Frame
from handrail.runtime.lane import Lane, SupersededError
from handrail.runtime.plan import BranchResult, Outcome, Signal, Wait, WaitRequest
from handrail.runtime.worker import advance
from handrail.serialization import codec
from handrail.serialization.contracts import Contract, Payload

_MAX_RECORDED_DURATIONS = 50
_MAX_CAUSES_IN_MESSAGE = 3
WORK_ENTRY, EXTERNAL_ENTRY = "work", "outside"


@dataclass(frozen=True, kw_only=True, eq=False)
class SwarmActions:
    """The actions of the Swarm at `path`. The other fields are its options, with durations in seconds."""

    path: str
    source: str
    quorum: int | float | None
    minimum: int | float | None
    timeout: float | None
    ttl: float | None
    partition: str | None
    capability: str | None
    agents: tuple[SwarmAgent, ...]
    conflicts: Literal["latest", "earliest"] | Callable[[Any], Any]
    backfill_after: float | None
    max_backfills: int

    def is_quorum_met(self, task_count: int, completed: int, failed: int) -> bool:
        return completed >= max(
            _resolve_count(self.quorum or 0, task_count), _resolve_count(self.minimum or 0, task_count)
        )

    def list_branches(self, frame: Frame) -> list[AssignedBranch]:
        if frame.has(slot := backfills.get_previous_results_slot(self.path)):
            stored_types.check_join(frame.plan, frame.node, frame.get_payload(slot))
        tasks, pending, _ = self._load_tasks(frame, has_format_1_keys=self._continues_format_1_lanes(frame))
        if not self.agents and not self.capability:
            return [
                AssignedBranch(tasks[index].key, WORK_ENTRY, tasks[index].input, ttl=self.ttl)
                for index in pending
            ]
        lane, branches = frame.lane, []
        roster = Roster(self._list_capable_agents(lane), self.partition)
        resumed = lane.head and lane.head.kind in (RecordKind.RESUMED, RecordKind.RECOVERED)
        has_external = any(agent.external for agent in roster.agents)
        groups = backfills.list_continued_groups(self.path, frame) if has_external else []
        for index, previous_agent in pending.items():
            task = tasks[index]
            existing_lane = Lane.find(lane.store, lane.run_id, frame.group + task.key) if resumed else None
            source = continuation.find_predecessor(lane.store, continuation.append_to_names(groups, task.key))
            agent = roster.assign(
                task,
                keep=existing_lane.origin.assignee if existing_lane else None,
                avoid=[previous_agent],
                # An external agent does all of `work`, so it would repeat the steps that have finished.
                allow_external=not (source and _has_progress(source)),
            )
            if agent:
                entry = EXTERNAL_ENTRY if agent.external else WORK_ENTRY
                branches.append(
                    AssignedBranch(task.key, entry, task.input, agent.name, agent.max_concurrent, self.ttl)
                )
            else:
                branches.append(AssignedBranch(task.key, UNASSIGNED, task.input))
        return branches

    def join_results(self, frame: Frame, members: Sequence[BranchResult]) -> Outcome:
        branches, wait, now = (
            cast(Sequence[JoinedBranch], members),
            frame.lane.cursor.require_wait(),
            clock.now(),
        )
        tasks, pending, previous_join = self._load_tasks(frame)
        completed = (index for index in range(len(tasks)) if index not in pending)
        results = (
            dict(zip(completed, map(to_json, previous_join["results"]), strict=True)) if previous_join else {}
        )
        missing, is_past_deadline = [], now >= (wait.deadline or math.inf)
        for index, branch in zip(pending, branches, strict=True):
            if branch.output:
                results[index] = branch.output.data
                continue
            reason, detail = explain_missing(branch, is_past_deadline)
            identity = {"partition": tasks[index].partition, "index": index, "agent": branch.child.assignee}
            missing.append({**identity, "reason": reason, "detail": detail})
        if len(results) < (minimum := self._count_required_results(len(tasks))):
            causes = "".join(
                f'; "{entry["partition"]}": {entry["detail"]}' for entry in missing[:_MAX_CAUSES_IN_MESSAGE]
            )
            message = f"{len(results)} of {len(tasks)} tasks gave a result, and {minimum} must{causes}"
            raise TooFewResultsError(message, missing=missing)
        order, status = sorted(results), "partial" if missing else "complete"
        # `encode` tags any sensitive value that an error message quotes.
        envelope = codec.encode(
            {"status": status, "partitions": [tasks[i].partition for i in order], "missing": missing}
        )
        data = b'%b,"results":[%b]}' % (envelope[:-1], b",".join(results[index] for index in order))
        counts = SwarmInfo(
            path=self.path, status=status, result_count=len(results), missing_count=len(missing)
        )
        timing = compute_timing(branches, wait.opened_at)
        durations = self._compute_durations(
            [tasks[index] for index in pending], branches, wait.opened_at, now, is_past_deadline
        )
        info = counts.stored | timing.stored | durations.stored
        metrics = measure_fan_out(timing, len(missing) / len(tasks) if tasks else None)
        return Outcome(Payload(codec.check_size_limit(data)), info=info, metrics=metrics)

    def build_external_wait(self, result_contract: Contract[Any]) -> Wait:
        def open(frame: Frame) -> WaitRequest:
            assert frame.lane.parent
            join_wait = frame.lane.parent.cursor.wait
            forked_at = join_wait.opened_at if join_wait else clock.now()
            lifetime_seconds = min(self.ttl or math.inf, self.timeout or math.inf)
            return WaitRequest(
                WaitKind.EXTERNAL_TASK,
                None,
                parameters={"expires": forked_at + lifetime_seconds} if lifetime_seconds < math.inf else {},
            )

        def answer(frame: Frame, signal: Signal) -> Outcome:
            if "error" in signal.data:
                raise external_tasks.AgentError(str(signal.data["error"]))
            new, head = result_contract.serialize(signal.data["output"], "agent's result"), frame.lane.head
            if head and head.cursor.state == "completed":
                current = frame.get_payload()
                if self._compute_rank(result_contract, new, signal.data["sent"]) <= self._compute_rank(
                    result_contract, current, ExternalResultInfo.read(head).sent_at
                ):
                    raise ConflictError(
                        "another result stands", **{} if new.data == current.data else {"result": new}
                    )
            return Outcome(new)

        return Wait(name=external_tasks.NODE_NAME, source=self.source, open=open, answer=answer)

    def build_backfill_delay(self) -> Wait:
        def open(frame: Frame) -> WaitRequest | Outcome:
            if frame.has(backfills.get_previous_results_slot(self.path)):
                return WaitRequest(WaitKind.SLEEP, clock.now() + (self.backfill_after or 0))
            return Outcome()

        return Wait(name="backfill_delay", source=self.source, open=open, answer=lambda *_: Outcome())

    def schedule_backfill(self, delay: Wait, frame: Frame) -> Outcome:
        """Create a linked run suspended at `delay`, which the sweeper resumes."""
        lane = frame.lane
        lane.commit()  # the backfill links to the join's record, which may be pending
        joined = lane.get_record(lane.cursor.slots[VALUE])
        run_id, round_number = backfills.derive_next_round(lane, joined)
        if not SwarmInfo.read(joined).missing_count or round_number > self.max_backfills:
            return Outcome()
        backfill = backfills.prepare_backfill(lane, joined, delay.path, None)
        advance(frame.plan, backfill)
        with suppress(SupersededError):
            backfill.commit(rebase=False)
            lane.store.acknowledge_outbox(backfill.build_index_row())
        search_index.index_run(lane.store, backfill.first)
        return Outcome(info=BackfillInfo(run_id=run_id).stored)

    def _count_required_results(self, task_count: int) -> int:
        if self.minimum is not None:
            return _resolve_count(self.minimum, task_count)
        return task_count if self.quorum is None else min(_resolve_count(self.quorum, task_count), task_count)

    def _continues_format_1_lanes(self, frame: Frame) -> bool:
        """Return whether the fork at `frame` continues lanes that are named by their partitions' values."""
        if not self.partition:
            return False
        lane = frame.lane
        suffix = frame.group.removeprefix(lane.name)
        groups = continuation.append_to_names(continuation.list_predecessors(lane), suffix)
        groups = groups or backfills.list_continued_groups(self.path, frame)
        if lane.root.first.fields.format_version == 1:
            groups.append(continuation.LaneRef(lane.run_id, frame.group))
        return any(
            is_format_1_key(row.lane.removeprefix(prefix), self.partition)
            for run_id, prefix in groups
            for row in lane.store.list_lanes_by_prefix(run_id, prefix)
        )

    def _load_tasks(
        self, frame: Frame, *, has_format_1_keys: bool = False
    ) -> tuple[list[Task], dict[int, Any], Any]:
        """Return all tasks, the previous agent of each pending task by index, and any previous join."""
        tasks, slot = (
            parse_tasks(frame.get_payload(), self.partition, has_format_1_keys=has_format_1_keys),
            backfills.get_previous_results_slot(self.path),
        )
        if not frame.has(slot):
            return tasks, dict.fromkeys(range(len(tasks))), None
        previous_join = from_json(frame.get_payload(slot).data)
        missing = codec.decode(to_json(previous_join["missing"]))
        return tasks, {entry["index"]: entry["agent"] for entry in missing}, previous_join

    def _list_capable_agents(self, lane: Lane) -> list[SwarmAgent]:
        if not self.capability:
            return list(self.agents)
        # An agent in the definition overrides a registered agent of the same name.
        known = {agent.name: agent for agent in (*registry.list_agents(lane.store), *self.agents)}
        return [agent for agent in known.values() if self.capability in agent.capabilities]

    def _compute_durations(
        self,
        tasks: Sequence[Task],
        branches: Sequence[JoinedBranch],
        forked_at: float,
        now: float,
        is_past_deadline: bool,
    ) -> PartitionDurationsInfo:
        """Return the seconds from the fork to each partition's result; a lower bound if it timed out.

        They go into a header, so a partition is named by the key of its first task.
        """
        keys: dict[str, str] = {}
        durations: dict[str, float] = {}
        cut_off = set()
        for task, branch in zip(tasks, branches, strict=True):
            name = keys.setdefault(task.partition, task.key) if self.partition else "all"
            if branch.output and branch.ended:
                durations[name] = max(durations.get(name, 0), branch.ended - forked_at)
            elif is_past_deadline and explain_missing(branch, is_past_deadline)[0] == "timeout":
                durations[name] = max(durations.get(name, 0), min(now - forked_at, self.timeout or math.inf))
                cut_off.add(name)
        slowest = sorted(durations, key=durations.__getitem__, reverse=True)[:_MAX_RECORDED_DURATIONS]
        return PartitionDurationsInfo(
            seconds={name: round(durations[name], 3) for name in slowest},
            timed_out=[name for name in slowest if name in cut_off],
        )

    def _compute_rank(self, result_contract: Contract[Any], result: Payload, sent: float) -> tuple[Any, ...]:
        """Return a sort key that totally orders results, so that arrival order cannot change the winner."""
        if callable(self.conflicts):
            return self.conflicts(result_contract.deserialize(result)), sent, result.data
        return sent if self.conflicts == "latest" else -sent, result.data


def _has_progress(branch: Lane) -> bool:
    """Return whether a step of `branch` has finished, or is a `once=True` step that may have."""
    records = branch.store.read(branch.run_id, branch.name)
    return branch.cursor.intent or any(
        record.kind in (RecordKind.STEP, RecordKind.FORKED) for record in records
    )


def _resolve_count(amount: int | float, task_count: int) -> int:
    # Use the decimal value, because 0.07 * 100 exceeds 7 in binary floating point.
    return math.ceil(Fraction(str(amount)) * task_count) if isinstance(amount, float) else amount
