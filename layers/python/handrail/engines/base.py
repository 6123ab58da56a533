"""What can be done to runs, written once. An engine adds only how a runnable lane gets a worker."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate

from handrail import clock
from handrail.definition.workflow import Workflow
from handrail.engines import inbox
from handrail.engines.views import Run, RunSummary, StateCount, StateOccupancy, derive_join_status
from handrail.errors import ConflictError, ContractError, InvalidInputError, NotFoundError
from handrail.journal.header import VersionPin
from handrail.journal.kinds import WaitKind
from handrail.journal.records import (
    AUDIT_LANE,
    ENDED,
    ROOT,
    Actor,
    LaneRow,
    Record,
    expect_actor,
    get_process_user,
)
from handrail.patterns.swarm import backfills
from handrail.plan import Plan, Signal
from handrail.runtime import events, lifecycle, stored_types, waits
from handrail.runtime.fan_out import external_tasks
from handrail.runtime.lane import Lane, expect_id
from handrail.stores.base import RunFilter

if TYPE_CHECKING:
    from handrail.definition.documents import File


def runs_on_pinned_release[E: Engine, **P, R](
    method: Callable[Concatenate[E, P], R],
) -> Callable[Concatenate[E, P], R]:
    """Marks an operation that needs the code of the run named by its first argument, a run or task id.

    On AWS it is forwarded to the run's release, so its arguments and result must be annotated and storable.
    """

    @wraps(method)
    def on_release(engine: E, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if args:
            expect_id(args[0])
        expect_actor(kwargs.get("actor"))
        return engine._on_release(method, *args, **kwargs)

    return on_release


class Engine(inbox.Inbox):
    """Where a method takes an `actor`, the default is `caller()`."""

    @abstractmethod
    def run(
        self, workflow: Workflow, input: Any = None, *, run_id: str | None = None, actor: Actor | None = None
    ) -> Run:
        """Start a run and return it at its next stop.

        The same id with the same input returns that run, and continues it if its worker died.
        """

    @abstractmethod
    def sweep(self) -> int:
        """Fire overdue deadlines and pick up interrupted work. Returns how many lanes were due."""

    @abstractmethod
    def get_plan(self, lane: Lane) -> Plan:
        """The current plan of the lane's workflow. Raises NotFoundError if its code is not at hand."""

    @abstractmethod
    def on_workflow(
        self, name: str, service: str, operation: str, arguments: dict[str, Any], actor: Actor
    ) -> Any:
        """Perform an operation of `engines.services` where the workflow's current code is."""

    @abstractmethod
    def _get_version(self, plan: Plan) -> VersionPin:
        """What a run that starts now is pinned to."""

    @abstractmethod
    def _schedule_lane(self, lane: Lane) -> None:
        """Do what follows from a lane that was just changed from outside."""

    @abstractmethod
    def _recover_run(self, root: Lane, actor: Actor) -> None:
        """Continue a run whose worker died, or fire what is overdue. Refuse if a worker has it."""

    @abstractmethod
    def _is_interrupted(self, run_id: str) -> bool:
        """Whether a run that says `running` has lost its worker."""

    def caller(self) -> Actor:
        """Who acts when no actor is given."""
        return get_process_user()

    def get(self, run_id: str) -> Run:
        return self._build_run_view(Lane.load(self.store, run_id))

    def runs(
        self,
        *,
        workflow: str | None = None,
        status: str | None = None,
        since: datetime | None = None,
        before: tuple[float, str] | None = None,
        limit: int = 50,
    ) -> list[RunSummary]:
        """Newest first."""
        where = RunFilter(workflow, status, since.timestamp() if since else None, before)
        return [self._build_summary(row) for row in self.store.list_runs(where, limit)]

    def list_lane_names(self, run_id: str) -> list[str]:
        Lane.load(self.store, run_id)
        return [
            ROOT,
            *(row.lane for row in self.store.list_lanes(run_id) if row.lane != ROOT),
            events.EVENTS_LANE,
            AUDIT_LANE,
        ]

    def journal(self, run_id: str) -> Iterator[Record]:
        """Every record of a run, lane by lane."""
        names = self.list_lane_names(run_id)
        return (record for name in names for record in self.store.read(run_id, name))

    @runs_on_pinned_release
    def resume(self, run_id: str, *, upgrade: bool = False, actor: Actor | None = None) -> Run:
        """Carry on a paused, failed or interrupted run. `upgrade` moves it to the current definition."""
        actor, root = self._resolve_actor(actor), Lane.load(self.store, run_id)
        if root.cursor.state == "cancelled":
            raise ConflictError(f'run "{run_id}" was cancelled; fork it to start again from one of its steps')
        if root.cursor.state == "completed":
            return self._build_run_view(root)
        if upgrade:
            self._upgrade(root, actor)
        plan = self.get_pinned_plan(root)
        if root.cursor.state == "failed":
            self._schedule_lane(lifecycle.reopen(plan, root, actor))
        elif root.cursor.paused:
            # The root last: until then, a crash leaves the run paused, and another resume finishes the job.
            children = list(lifecycle.iter_open_lanes(self.store, run_id))
            deepest_first = list(
                lifecycle.update_lanes(reversed(children), lifecycle.make_pause_decider(False, actor))
            )
            self._schedule_lanes(lifecycle.set_paused(root, False, actor), deepest_first[::-1])
        else:
            self._recover_run(root, actor)
        return self.get(run_id)

    def pause(self, run_id: str, *, actor: Actor | None = None) -> Run:
        """Stop at the next step boundary. A step that is under way finishes and is recorded."""
        actor = self._resolve_actor(actor)
        root = lifecycle.set_paused(Lane.load(self.store, run_id), True, actor)
        if root.cursor.state in ENDED:
            raise ConflictError(f'run "{run_id}" cannot be paused: it is {root.cursor.status}')
        for lane in lifecycle.update_open_lanes(
            self.store, run_id, lifecycle.make_pause_decider(True, actor)
        ):
            self._handle_stopped_lane(lane)
        self._handle_stopped_lane(root)
        return self._build_run_view(root)

    def cancel(self, run_id: str, *, reason: str | None = None, actor: Actor | None = None) -> Run:
        """End the run for good, and close its tasks."""
        actor = self._resolve_actor(actor)
        root = lifecycle.cancel_lane(Lane.load(self.store, run_id), actor, reason)
        if root.cursor.state in ("completed", "failed"):
            raise ConflictError(f'run "{run_id}" cannot be cancelled: it is {root.cursor.status}')
        for lane in lifecycle.update_open_lanes(self.store, run_id, lifecycle.make_cancel_decider(actor)):
            self._handle_stopped_lane(lane)
        if root.cursor.runnable:  # it has steps to undo first
            return self._undo(run_id)
        self._handle_stopped_lane(root)
        return self._build_run_view(root)

    def fork(
        self,
        run_id: str,
        step: str,
        *,
        value: Any = ...,
        new_id: str | None = None,
        actor: Actor | None = None,
    ) -> Run:
        """Start a new run where this one last came to `step`, optionally with `value` as its input.

        The same request with the same `new_id` returns the fork that it made before.
        """
        edit = [] if value is ... else [value]
        return self._fork(run_id, step, edit, lifecycle.validate_run_id(new_id), self._resolve_actor(actor))

    @runs_on_pinned_release
    def backfill(self, run_id: str, *, swarm: str | None = None, actor: Actor | None = None) -> Run:
        """Rerun what a partial join is missing and merge again, in a linked run that ends after the merge."""
        self.get_pinned_plan(Lane.load(self.store, run_id))
        linked = backfills.open_next_backfill(self.store, run_id, swarm, self._resolve_actor(actor))
        if linked.cursor.state not in ENDED:
            self._schedule_lane(linked)
        return self.get(linked.run_id)

    @runs_on_pinned_release
    def hand_in(self, run_id: str, agent: str, result: external_tasks.Result) -> Run:
        """Take an outside agent's result. `agent` is who sent it, as authentication established."""
        lane = external_tasks.find_branch(self.store, result, agent)
        external_tasks.accept_result(self.get_pinned_plan(lane), lane, result)
        self._schedule_lane(lane)
        return self.get(run_id)

    def erase(self, run_id: str, *, actor: Actor | None = None) -> Run:
        """Remove a finished run's payloads and files for good. Its audit trail still verifies."""
        from handrail.engines import erasure

        erasure.erase_run(
            Lane.load(self.store, run_id), self.list_lane_names(run_id), self._resolve_actor(actor)
        )
        return self.get(run_id)

    def upload(self, workflow: Workflow | str, data: bytes, name: str) -> File:
        """Store a document for runs of `workflow`, and return the value that names it."""
        from handrail.definition import documents

        return documents.upload_file(
            self.store, workflow if isinstance(workflow, str) else workflow.name, data, name
        )

    def send(
        self,
        run_id: str,
        event: str,
        payload: Any = None,
        *,
        key: str | None = None,
        at: str | None = None,
        actor: Actor | None = None,
    ) -> Run:
        """Move a state machine, or deliver what a WaitFor waits for. Raises a RefusedError if not accepted.

        An event sent again with the same `key` is applied once. `at` picks a place, if several could take it.
        """
        if not isinstance(key, str | None):
            raise InvalidInputError(
                f"a key is a text, not a value of type {type(key).__name__}: use str(key)"
            )
        data = {"payload": payload, "key": key and events.hash_key(key), "at": at}
        return self._send(run_id, Signal(event, self._resolve_actor(actor), data))

    @runs_on_pinned_release
    def legal_events(self, run_id: str, *, actor: Actor | None = None, at: str | None = None) -> list[str]:
        """The events that the run waits for now. With `actor`, those that the guards would let them send."""
        from handrail.engines import sending

        return sending.list_legal_events(self, Lane.load(self.store, run_id), actor, at)

    def states(self, workflow: str | None = None) -> list[StateCount]:
        """How many entities are in each state, and which has been there longest."""
        return [
            StateCount(name, state, count, next(iter(self.in_state(name, state, limit=1)), None))
            for (name, state), count in sorted(self.store.count_states().items())
            if workflow in (None, name)
        ]

    def in_state(self, workflow: str, state: str, *, limit: int = 50) -> list[StateOccupancy]:
        """The entities in a state, longest there first."""
        return [StateOccupancy.from_row(row) for row in self.store.list_in_state(workflow, state, limit)]

    @runs_on_pinned_release
    def task_form(self, task_id: str) -> dict[str, Any]:
        """The `answers` that the task takes, and the JSON `schema` of the value to edit or supply, if any."""
        return inbox.build_task_form(self, task_id)

    @runs_on_pinned_release
    def answer(self, task_id: str, signal: Signal) -> Run:
        """Answer a task. Of simultaneous answers one wins, and the others get a ConflictError."""
        lane = inbox.answer_task(self, task_id, signal)
        self._schedule_lane(lane)
        return self.get(lane.run_id)

    def fire_overdue_deadlines(self, lane: Lane) -> Lane:
        """The lane after its overdue deadline has fired, so that no answer depends on the sweeper's pace."""
        # Read again, since firing one branch's deadline may have fired those of all the others.
        if not waits.is_overdue(lane) or not waits.is_overdue(lane := lane.refresh()):
            return lane
        waits.expire_deadlines(self.get_pinned_plan(lane), lane)
        self._schedule_lane(lane)
        return lane.refresh()

    def get_pinned_plan(self, lane: Lane) -> Plan:
        """The plan that the lane was started on or upgraded to."""
        plan = self.get_plan(lane)
        if plan.hash != lane.version.plan_hash:
            raise ConflictError(
                f'workflow "{plan.name}" has changed shape since run "{lane.run_id}" started. '
                f"To adopt the new definition: handrail resume {lane.run_id} --upgrade"
            )
        if not lane.version.is_deployed:  # a release's code cannot change
            try:
                stored_types.check_lane(plan, lane)
            except ContractError as error:
                raise ConflictError(f'run "{lane.run_id}" cannot go on: {error}', **error.details) from None
        return plan

    @runs_on_pinned_release
    def _send(self, run_id: str, signal: Signal) -> Run:
        from handrail.engines import sending

        moved: list[Lane] = []
        try:
            sending.send_event(self, Lane.load(self.store, run_id), signal, moved)
        finally:
            for lane in moved:
                self._schedule_lane(lane)
        if moved and moved[0].name == ROOT and moved[0].cursor.wait_kind == WaitKind.STATE:
            return self._build_run_view(moved[0])
        return self.get(run_id)

    @runs_on_pinned_release
    def _fork(self, run_id: str, step: str, edit: list[Any], new_id: str, actor: Actor) -> Run:
        from handrail.engines import run_forks

        original = Lane.load(self.store, run_id)
        plan = self.get_plan(original)
        if new := run_forks.fork_once(plan, original, new_id, self._get_version(plan), step, edit, actor):
            self._schedule_lane(new)
        return self.get(new_id)

    @runs_on_pinned_release
    def _undo(self, run_id: str) -> Run:
        self._schedule_lane(Lane.load(self.store, run_id))
        return self.get(run_id)

    def _resolve_actor(self, actor: Actor | None) -> Actor:
        return expect_actor(actor) or self.caller()

    def _answer_as(self, actor: Actor | None, task_id: str, name: str, **data: Any) -> Run:
        return self.answer(task_id, Signal(name, self._resolve_actor(actor), data))

    def _on_release[R](self, method: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
        return method(self, *args, **kwargs)

    def _upgrade(self, root: Lane, actor: Actor) -> None:
        plan = self.get_plan(root)
        lanes = [*lifecycle.iter_open_lanes(self.store, root.run_id), root]
        for lane in lanes:
            lifecycle.check_plan_compatibility(plan, lane)
        for lane in lanes:
            self._handle_stopped_lane(lifecycle.upgrade(plan, lane, self._get_version(plan), actor))

    def _schedule_lanes(self, root: Lane, children: list[Lane]) -> None:
        for lane in [root, *children]:
            self._schedule_lane(lane)

    def _handle_stopped_lane(self, lane: Lane) -> None:
        """Do what follows from a change that gives the lane no new work."""
        self.store.acknowledge_outbox(lane.build_index_row())

    def _index_join(self, root: Lane, *, repairing: LaneRow | None = None) -> None:
        """List a run that waits for its branches under the status that they give it."""
        row = root.build_index_row()
        if root.cursor.state == "joining" and not root.cursor.paused:
            row = row._replace(status=derive_join_status(self.store.list_lanes(root.run_id)))
        self.store.put_index_row(row, repairing=repairing)

    def _build_run_view(self, root: Lane) -> Run:
        interrupted = root.cursor.status == "running" and self._is_interrupted(root.run_id)
        return Run(root, self._find_plan, interrupted, self.caller)

    def _build_summary(self, row: LaneRow) -> RunSummary:
        interrupted = row.status == "running" and self._is_interrupted(row.run_id)
        created = clock.to_datetime(row.created)
        return RunSummary(
            row.run_id, row.workflow, row.status, created, interrupted, (row.created, row.run_id)
        )

    def _find_plan(self, lane: Lane) -> Plan | None:
        try:
            return self.get_plan(lane)
        except NotFoundError:
            return None
