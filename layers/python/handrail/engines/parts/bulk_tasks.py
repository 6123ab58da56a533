"""Retries or fails the escalated steps that match a filter."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from handrail.aws_clients import map_in_parallel
from handrail.engines.inbox import Inbox, iter_open_tasks
from handrail.engines.views import Task
from handrail.errors import HandrailError, InvalidInputError, StepInterruptedError
from handrail.journal.kinds import WaitKind
from handrail.journal.records import Actor
from handrail.runtime.lane import Lane, expect_id
from handrail.runtime.plan import Signal

_INTERRUPTED_REASON = (
    "the step may have taken effect. Retry it by its id, or pass the error StepInterruptedError as a filter"
)


class TaskFilter(NamedTuple):
    """Criteria for escalated steps. A field that is None matches all of them."""

    workflow: str | None = None
    run_id: str | None = None
    step: str | None = None
    error: str | None = None
    since: datetime | None = None
    before: datetime | None = None
    allowed_workflows: Collection[str] | None = None

    def matches(self, lane: Lane) -> bool:
        wait = lane.cursor.require_wait()
        return (
            wait.kind == WaitKind.NEEDS_HUMAN
            and (self.allowed_workflows is None or lane.workflow in self.allowed_workflows)
            and self.run_id in (None, lane.run_id)
            and self.workflow in (None, lane.workflow)
            and (self.step is None or f"/{lane.cursor.node}".endswith(f"/{self.step}"))
            and (self.since is None or wait.opened_at >= self.since.timestamp())
            and (self.before is None or wait.opened_at < self.before.timestamp())
            and (self.error is None or self.error in _list_error_names(lane))
        )


@dataclass(frozen=True)
class BulkResult:
    """The outcome of answering tasks in bulk.

    Attributes:
        answered: The ids of the tasks that were answered, or that a dry run would answer.
        skipped: The reason for each matching task that was not answered, by its id.
        more: Whether more tasks match than `limit` allowed.
    """

    answered: list[str]
    skipped: dict[str, str]
    more: bool


class BulkTasks(Inbox):
    def retry_tasks(
        self,
        *,
        workflow: str | None = None,
        run_id: str | None = None,
        step: str | None = None,
        error: str | None = None,
        since: datetime | None = None,
        before: datetime | None = None,
        limit: int | None = None,
        dry_run: bool = False,
        actor: Actor | None = None,
    ) -> BulkResult:
        """Run every escalated step that matches all the filters again. Approvals never match.

        An interrupted step may have taken effect, so it is skipped unless `error` is "StepInterruptedError".

        Args:
            workflow: Only tasks of the workflow with this name.
            run_id: Only tasks of this run.
            step: Only tasks at the step with this name or path.
            error: Only tasks whose error has this class name, or a base class or cause of this name.
            since: Only tasks opened at or after this time.
            before: Only tasks opened before this time.
            limit: The maximum number of tasks to answer.
            dry_run: Select the tasks, and change nothing.
            actor: Who is recorded in the journals. Defaults to `caller()`.

        Returns:
            The tasks that were answered and skipped. One task's refusal does not stop the others.

        Raises:
            InvalidInputError: `limit` is less than 1.
        """
        where = TaskFilter(workflow, run_id, step, error, since, before)
        return answer_tasks(self, Signal("retry", self._resolve_actor(actor)), where, limit, dry_run=dry_run)

    def fail_tasks(
        self,
        reason: str | None = None,
        *,
        workflow: str | None = None,
        run_id: str | None = None,
        step: str | None = None,
        error: str | None = None,
        since: datetime | None = None,
        before: datetime | None = None,
        limit: int | None = None,
        dry_run: bool = False,
        actor: Actor | None = None,
    ) -> BulkResult:
        """Fail every escalated step that matches all the filters, with its original error.

        Args:
            reason: An explanation for the journals.
            workflow: Only tasks of the workflow with this name.
            run_id: Only tasks of this run.
            step: Only tasks at the step with this name or path.
            error: Only tasks whose error has this class name, or a base class or cause of this name.
            since: Only tasks opened at or after this time.
            before: Only tasks opened before this time.
            limit: The maximum number of tasks to answer.
            dry_run: Select the tasks, and change nothing.
            actor: Who is recorded in the journals. Defaults to `caller()`.

        Returns:
            The tasks that were answered and skipped. One task's refusal does not stop the others.

        Raises:
            InvalidInputError: `limit` is less than 1.
        """
        where = TaskFilter(workflow, run_id, step, error, since, before)
        signal = Signal("fail", self._resolve_actor(actor), {"reason": reason})
        return answer_tasks(self, signal, where, limit, dry_run=dry_run)


def answer_tasks(
    engine: Inbox, signal: Signal, where: TaskFilter, limit: int | None, *, dry_run: bool
) -> BulkResult:
    """Send `signal` to the first `limit` tasks that match `where`, concurrently."""
    if limit is not None and limit < 1:
        raise InvalidInputError(f"limit must be at least 1, got {limit}")
    interrupted_name, skipped = StepInterruptedError.__name__, dict[str, str]()

    def is_selected(lane: Lane) -> bool:
        if not where.matches(lane):
            return False
        needs_check = signal.name == "retry" and where.error != interrupted_name
        if needs_check and interrupted_name in _list_error_names(lane):
            skipped[lane.task_id or ""] = _INTERRUPTED_REASON
        return lane.task_id not in skipped

    def answer_task(task_id: str) -> None:
        try:
            engine.answer(task_id, signal)
        except HandrailError as refusal:
            skipped[task_id] = str(refusal)

    # All are selected first, so that a step which escalates again is not retried again.
    run_id = None if where.run_id is None else expect_id(where.run_id)
    lanes = filter(is_selected, iter_open_tasks(engine.store, run_id, None))
    task_ids = [lane.task_id or "" for lane in islice(lanes, limit)]
    has_more = next(lanes, None) is not None
    if not dry_run:
        map_in_parallel(answer_task, task_ids)
    return BulkResult([task_id for task_id in task_ids if task_id not in skipped], skipped, has_more)


def _list_error_names(lane: Lane) -> list[str]:
    failure = Task.from_lane(lane).evidence
    return [*failure["kinds"], failure["details"].get("cause")]
