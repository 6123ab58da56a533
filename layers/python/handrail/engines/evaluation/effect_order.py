"""Detects effects and waits whose order in a rerun is the reverse of their recorded order."""

from collections.abc import Sequence
from itertools import accumulate

from handrail.engines.evaluation.interrupts import Diverged
from handrail.engines.evaluation.recording import Visit
from handrail.engines.evaluation.values import Difference
from handrail.runtime.frame import Frame
from handrail.runtime.lane import Lane
from handrail.runtime.transitions import UNDO


class EffectOrder:
    """Compares only the pairs that are sequential in both runs, since concurrent branches have no order.

    Args:
        visits: The recorded visits to compare. Any other is ignored.
    """

    def __init__(self, visits: Sequence[Visit]) -> None:
        self._indexes = {visit: index for index, visit in enumerate(visits) if _has_order(visit)}
        self._fork_times = {visit.lane: visit.forked_at for visit in visits if visit.forked_at}
        # By lane of the rerun: of the visits that its next node follows, the one that was recorded last.
        self._predecessors: dict[str, Visit | None] = {}

    def add_visit(self, frame: Frame, visit: Visit) -> None:
        """Raise Diverged if the node at `frame` now follows one that it preceded in the recording."""
        if visit not in self._indexes:
            return
        predecessor = self._predecessors.get(frame.lane.name)
        # The order of one agent's own calls is compared later, turn by turn.
        is_same_agent = predecessor and visit.tool_uses and visit.path == predecessor.path
        if predecessor and not is_same_agent and self._is_recorded_before(visit, predecessor):
            raise Diverged(Difference("route", predecessor.path, f'now runs before "{frame.node.path}"'))
        self._predecessors[frame.lane.name] = max(visit, predecessor or visit, key=self._get_sort_key)

    def start_branch(self, parent: Lane, branch: Lane) -> None:
        """Make the nodes of `branch` follow what the next node of `parent` follows."""
        self._predecessors.setdefault(branch.name, self._predecessors.get(parent.name))

    def join_branches(self, parent: Lane, branches: Sequence[Lane]) -> None:
        """Make the next nodes of `parent` follow `branches`, and no longer the branches of an earlier update.

        In a durable function those may belong to another task, which the next call does not wait for.
        """
        if branches:
            visits = filter(None, (self._predecessors.get(branch.name) for branch in branches))
            self._predecessors[parent.name] = max(visits, key=self._get_sort_key, default=None)

    def _get_sort_key(self, visit: Visit) -> tuple[float, int]:
        return visit.ended_at, self._indexes[visit]

    def _is_recorded_before(self, first: Visit, second: Visit) -> bool:
        """Return whether `first` had ended before `second`, or the branch that has it, could start."""
        if first.lane == second.lane:
            return self._indexes[first] < self._indexes[second]
        first_time, second_time = self._find_fork_time(first, second), self._find_fork_time(second, first)
        if second_time is None:
            # The end of a branch that a backfill continued may precede its fork.
            return max(first.ended_at, first_time or 0) < second.ended_at
        return first.ended_at <= second_time < second.ended_at and (first_time or 0) < second_time

    def _find_fork_time(self, visit: Visit, other: Visit) -> float | None:
        """Return when the outermost branch that has `visit` and lacks `other` was forked, if there is one."""
        lanes = accumulate(visit.lane.split("/"), "{}/{}".format)
        own_lanes = (lane for lane in lanes if not f"{other.lane}/".startswith(f"{lane}/"))
        return next(filter(None, map(self._fork_times.get, own_lanes)), None)


def _has_order(visit: Visit) -> bool:
    # Compensations follow the times at which their steps ended, which differ in a rerun of branches.
    return visit.kind is not None and not visit.path.startswith(UNDO)
