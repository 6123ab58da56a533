"""Checks that a recorded approval still covers what it covered in the recording."""

from collections.abc import Iterable

from handrail.engines.evaluation.interrupts import Diverged
from handrail.engines.evaluation.recording import Visit
from handrail.engines.evaluation.values import Difference, are_equal
from handrail.errors import ContractError, InvalidInputError
from handrail.journal.info import ApprovalInfo
from handrail.patterns.approval.actions import read_edit
from handrail.patterns.approval.state import ApprovalState
from handrail.runtime.current_lane import bind_current_lane
from handrail.runtime.frame import Frame
from handrail.runtime.lane import Lane
from handrail.runtime.waits import DecisionWait


def check_approvers(frame: Frame, visit: Visit) -> None:
    """Raise Diverged unless the votes of `visit` would also satisfy the approval that is open at `frame`."""
    if not (visit.output and ApprovalInfo.read(visit).decision == "approved"):
        return
    state, terms = ApprovalState.from_payload(visit.output), frame.wait_parameters
    if len(state.approvals) < terms["needed"]:
        counts = str(len(state.approvals)), str(terms["needed"])
        raise Diverged(Difference("step", frame.node.path, "needs more approvers", *counts))
    if not state.requesters and any(vote["by"] in terms["requesters"] for vote in state.approvals):
        raise Diverged(Difference("step", frame.node.path, "no longer lets the requester approve"))
    for vote in () if state.stage else state.approvals:  # an escalation adds roles that `terms` lacks
        if vote["role"] not in terms["roles"] and vote["by"] not in terms["assignees"]:
            recorded, allowed = vote["role"] or vote["by"], ", ".join([*terms["roles"], *terms["assignees"]])
            raise Diverged(Difference("step", frame.node.path, "needs another approver", recorded, allowed))


def check_edit(frame: Frame, visit: Visit) -> None:
    """Raise Diverged if the approval at `frame` would refuse the edit that an approver made in `visit`."""
    node = frame.node
    is_edited = ApprovalInfo.read(visit).is_edited
    if not (isinstance(node, DecisionWait) and node.validate_edit and visit.output and is_edited):
        return
    edited, current = read_edit(visit.output)[1], frame.get_payload()
    if are_equal(edited, current):  # the value needs no edit now
        return
    with bind_current_lane(frame.lane):
        for payload in (current, edited):  # so that a message which quotes them is masked
            payload.register_sensitive_values()
        try:
            node.validate_edit(frame, edited)
        except (ContractError, InvalidInputError) as error:
            cause = str(error).removeprefix("the edits were refused: ")
            raise Diverged(Difference("step", node.path, f"refuses the recorded edit: {cause}")) from None


class ApprovalOrder:
    """Detects a step with effects that followed an approval in the recording, and precedes it in the rerun.

    Concurrent branches have no order, so a step counts for a parent lane only once its branch is joined.
    """

    def __init__(self) -> None:
        self._latest_steps: dict[str, Visit] = {}  # by lane of the rerun: the one that was recorded last

    def add_step(self, lane: Lane, visit: Visit) -> None:
        latest = self._latest_steps.get(lane.name)
        if not latest or visit.ended_at > latest.ended_at:
            self._latest_steps[lane.name] = visit

    def merge_branches(self, parent: Lane, branches: Iterable[Lane]) -> None:
        for branch in branches:
            if visit := self._latest_steps.get(branch.name):
                self.add_step(parent, visit)

    def check_approval(self, frame: Frame, approval: Visit) -> None:
        """Raise Diverged if a step before `frame` ended after `approval` in the recording."""
        for lane in frame.iter_ancestry() if approval.kind else ():
            if (step := self._latest_steps.get(lane.name)) and step.ended_at > approval.ended_at:
                message = f'now runs before the approval "{frame.wait_parameters["name"]}"'
                raise Diverged(Difference("route", step.path, message))
