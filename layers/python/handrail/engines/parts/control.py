"""Operations that change the lifecycle of a run."""

from typing import Any

from handrail.engines.core import EngineCore
from handrail.engines.operations import Operation, register_run_operation
from handrail.engines.views import Run
from handrail.errors import ConflictError
from handrail.journal.kinds import RecordKind
from handrail.journal.records import ENDED, ROOT, Actor
from handrail.patterns.swarm import backfills
from handrail.runtime import lifecycle
from handrail.runtime.damage import verify_header
from handrail.runtime.lane import Lane, expect_id


class RunControl(EngineCore):
    @register_run_operation(Operation.RESUME)
    def resume(self, run_id: str, *, upgrade: bool = False, actor: Actor | None = None) -> Run:
        """Resume a paused, failed or interrupted run.

        Args:
            run_id: The id of the run.
            upgrade: Move the run to the workflow's current definition first.
            actor: Who is recorded in the journal. Defaults to `caller()`.

        Returns:
            The run.

        Raises:
            NotFoundError: The run does not exist.
            ConflictError: The run is cancelled, has a live worker, or does not match the current definition.
        """
        actor, root = self._resolve_actor(actor), Lane.load(self.store, run_id)
        if root.cursor.state == "cancelled":
            raise ConflictError(f'run "{run_id}" was cancelled; fork it to start again from one of its steps')
        if root.cursor.state == "completed":
            return self._build_run_view(root)
        if upgrade:
            self._upgrade_run(root, actor)
        plan = self.get_pinned_plan(root)
        if root.cursor.state == "failed":
            self._schedule_lane(lifecycle.reopen(plan, root, actor))
        elif root.cursor.paused:
            # Unpause the root last, so that a crash leaves the run paused and `resume` can be repeated.
            children = list(lifecycle.iter_open_lanes(self.store, run_id))
            deepest_first = list(
                lifecycle.update_lanes(reversed(children), lifecycle.make_pause_decider(False, actor))
            )
            self._schedule_lanes(lifecycle.set_paused(root, False, actor), deepest_first[::-1])
        else:
            self._recover_run(root, actor)
        return self.get(run_id)

    def pause(self, run_id: str, *, actor: Actor | None = None) -> Run:
        """Pause a run at the next step boundary. A step in progress finishes and is recorded.

        Args:
            run_id: The id of the run.
            actor: Who is recorded in the journal. Defaults to `caller()`.

        Returns:
            The run.

        Raises:
            NotFoundError: The run does not exist.
            ConflictError: The run has ended.
        """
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
        """Cancel a run permanently, close its tasks and run its compensations.

        Args:
            run_id: The id of the run.
            reason: An explanation for the journal.
            actor: Who is recorded in the journal. Defaults to `caller()`.

        Returns:
            The run.

        Raises:
            NotFoundError: The run does not exist.
            ConflictError: The run has completed or failed.
        """
        actor = self._resolve_actor(actor)
        root = lifecycle.cancel_lane(Lane.load(self.store, run_id), actor, reason)
        if root.cursor.state in ("completed", "failed"):
            raise ConflictError(f'run "{run_id}" cannot be cancelled: it is {root.cursor.status}')
        for lane in lifecycle.update_open_lanes(self.store, run_id, lifecycle.make_cancel_decider(actor)):
            self._handle_stopped_lane(lane)
        if root.cursor.runnable:  # compensations must run first
            return self._compensate_run(run_id)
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
        """Start a new run from the point at which a run last reached `step`.

        Args:
            run_id: The id of the original run.
            step: The name or path of the step to start from.
            value: A replacement for the step's input. By default, the original input is used.
            new_id: The id of the new run. Repeating a request with the same id returns the existing fork.
            actor: Who is recorded in the journal. Defaults to `caller()`.

        Returns:
            The new run.

        Raises:
            NotFoundError: The run does not exist, or never reached `step`.
            InvalidInputError: `value` does not match the step's input type.
            ConflictError: `new_id` belongs to another run.
        """
        edit = [] if value is ... else [value]
        return self._fork_run(
            run_id, step, edit, lifecycle.validate_run_id(new_id), self._resolve_actor(actor)
        )

    @register_run_operation(Operation.BACKFILL)
    def backfill(self, run_id: str, *, swarm: str | None = None, actor: Actor | None = None) -> Run:
        """Rerun the branches that a partial join lacks, in a linked run that ends after the merge.

        Args:
            run_id: The id of the run.
            swarm: The name of the swarm, if the run has several.
            actor: Who is recorded in the journal. Defaults to `caller()`.

        Returns:
            The linked run.

        Raises:
            NotFoundError: The run or the swarm's join does not exist.
        """
        self.get_pinned_plan(Lane.load(self.store, run_id))
        backfill_root = backfills.open_next_backfill(self.store, run_id, swarm, self._resolve_actor(actor))
        if backfill_root.cursor.state not in ENDED:
            self._schedule_lane(backfill_root)
        return self.get(backfill_root.run_id)

    def erase(self, run_id: str, *, actor: Actor | None = None) -> Run | None:
        """Permanently delete a finished run's payloads and files. Its audit trail still verifies.

        For a pruned run, delete what pruning keeps: its texts that were published as examples.

        Args:
            run_id: The id of the run.
            actor: Who is recorded in the journal. Defaults to `caller()`.

        Returns:
            The erased run, or None if it was pruned.

        Raises:
            NotFoundError: The run does not exist.
            ConflictError: The run has not ended, or a fork or backfill still holds a copy of its data.
        """
        from handrail.engines import erasure

        head = self.store.get_head(expect_id(run_id), ROOT)
        if head and verify_header(head).kind == RecordKind.PRUNED:
            erasure.erase_pruned_run(self.store, head, self._resolve_actor(actor))
            return None
        erasure.erase_run(
            Lane.load(self.store, run_id), self.list_lane_names(run_id), self._resolve_actor(actor)
        )
        return self.get(run_id)

    @register_run_operation(Operation.FORK)
    def _fork_run(self, run_id: str, step: str, edit: list[Any], new_id: str, actor: Actor) -> Run:
        from handrail.engines import run_forks

        original = Lane.load(self.store, run_id)
        plan = self.get_plan(original)
        if fork_root := run_forks.fork_once(
            plan, original, new_id, self._get_version(plan), step, edit, actor
        ):
            self._schedule_lane(fork_root)
        return self.get(new_id)

    @register_run_operation(Operation.COMPENSATE)
    def _compensate_run(self, run_id: str) -> Run:
        self._schedule_lane(Lane.load(self.store, run_id))
        return self.get(run_id)

    def _upgrade_run(self, root: Lane, actor: Actor) -> None:
        plan = self.get_plan(root)
        lanes = [*lifecycle.iter_open_lanes(self.store, root.run_id), root]
        for lane in lanes:
            lifecycle.check_plan_compatibility(plan, lane)
        if root.cursor.state == "failed":  # else a refused resume would leave the run on the new release
            for branch in lifecycle.iter_reopened_branches(plan, root):
                lifecycle.check_plan_compatibility(plan, branch)
        for lane in lanes:
            self._handle_stopped_lane(lifecycle.upgrade(plan, lane, self._get_version(plan), actor))
