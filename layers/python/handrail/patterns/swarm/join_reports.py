"""Describes the branches at a join: why a result is missing, and how long the branches took."""

from collections.abc import Sequence
from statistics import median_low

from handrail.journal.kinds import WaitKind
from handrail.patterns.record_info import JoinTimingInfo
from handrail.patterns.swarm.models import Reason
from handrail.runtime.fan_out.joins import UNASSIGNED, JoinedBranch, TaskExpiredError

_MAX_DETAIL_LENGTH = 500


def explain_missing(branch: JoinedBranch, is_past_deadline: bool) -> tuple[Reason, str]:
    """Return the reason and a message for a branch that has no result."""
    if branch.child.entry == UNASSIGNED:
        return "no_agent", "no registered agent can take it"
    if (failure := branch.failure) and branch.status == "failed":
        if failure.type == TaskExpiredError.__name__:
            return "expired", failure.message
        return "failed", f"{failure.type}: {failure.message}"[:_MAX_DETAIL_LENGTH]
    if not is_past_deadline:
        return "not_needed", "the quorum was reached without it"
    if branch.wait_kind not in (None, WaitKind.JOIN):
        return "timeout", f"still waiting ({branch.wait_kind}) at the deadline"
    return "timeout", f"{'not started' if branch.started is None else 'still running'} at the deadline"


def compute_timing(branches: Sequence[JoinedBranch], forked_at: float) -> JoinTimingInfo:
    """Return the slowest branch's dispatch latency, and the skew between the results; None without any."""
    starts = [
        branch.started for branch in branches if branch.started is not None and branch.started >= forked_at
    ]
    ends = [
        branch.ended
        for branch in branches
        if branch.output and branch.ended is not None and branch.ended >= forked_at - 0.001
    ]
    durations = [end - forked_at for end in ends]
    return JoinTimingInfo(
        skew=round(max(durations) / max(median_low(durations), 0.001), 2) if durations else None,
        dispatch_ms=round((max(starts) - forked_at) * 1000, 2) if starts else None,
        skew_ms=round((max(ends) - min(ends)) * 1000, 2) if ends else None,
    )
