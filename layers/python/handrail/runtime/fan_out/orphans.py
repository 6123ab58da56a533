"""Detects branches orphaned by a worker that died between advancing a parent and cancelling its children."""

from handrail.runtime.frame import Frame
from handrail.runtime.lane import Lane
from handrail.runtime.plan import Fork, Plan


def get_awaited_group(plan: Plan, lane: Lane) -> str | None:
    """Return the group that `lane` is joining or about to fork: a resume reopens branches before forking."""
    node = plan.nodes.get(lane.cursor.node or "")
    if isinstance(node, Fork) and (lane.cursor.state == "running" or lane.cursor.has_open_fork):
        return Frame(plan, lane, node).group
    return None


def is_orphan(plan: Plan, lane: Lane) -> bool:
    return lane.parent is not None and get_awaited_group(plan, lane.parent) != lane.origin.group


def is_early(plan: Plan, lane: Lane) -> bool:
    """Return whether `lane` was reopened and its parent has not yet forked again."""
    return lane.parent is not None and lane.parent.cursor.state == "running" and not is_orphan(plan, lane)
