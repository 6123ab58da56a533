"""Reads results, approvers' edits and side effects from the child lanes of tool calls."""

from collections.abc import Iterator

from handrail.errors import BranchFailedError, BudgetExceededError
from handrail.journal.info import ApprovalInfo
from handrail.journal.kinds import RecordKind
from handrail.journal.records import Record
from handrail.models.prompts import as_text
from handrail.patterns.agent.repeats import ToolCallRecord, compute_call_key, normalize_arguments
from handrail.patterns.agent.tool_calls import ToolOutput
from handrail.runtime.frame import Frame
from handrail.runtime.lane import load_payload
from handrail.runtime.model_records import has_sensitive_values
from handrail.runtime.plan import BranchResult
from handrail.serialization.contracts import Payload

_EDITED = "An approver edited this call. These approved values replaced yours: {arguments}\nResult: {result}"


def read_lane_result(
    frame: Frame, branch: BranchResult, call_record: ToolCallRecord, *, once: bool, private: bool
) -> ToolOutput:
    """Return the output of the tool call that ran in `branch`, and add its effects to `call_record`.

    Args:
        frame: The frame of the join.
        branch: The call's child lane.
        call_record: The call's entry in the pending turn.
        once: Whether the tool contains a once=True step.
        private: Whether the text of a failure may quote a private value.

    Raises:
        BranchFailedError: The lane exceeded a budget, which stops the agent too.
    """
    failure = branch.failure
    if failure and BudgetExceededError.__name__ in failure.kinds:
        raise BranchFailedError(failure)
    cause = f"{failure.type}: {failure.message}" if failure else f"the call was {branch.status}"
    result = (
        ToolOutput.from_payload(branch.output)
        if branch.output
        else ToolOutput.from_error(cause)._replace(private=private)
    )
    lane = frame.lane
    records = list(lane.store.read(lane.run_id, frame.group + branch.key))
    # A once=True step records its intent before it runs. After a fork, that may be in a deeper lane.
    if once and not any(record.kind in (RecordKind.INTENT, RecordKind.FORKED) for record in records):
        call_record["once_unused"] = True
    if edits := list(_read_edits(frame, records)):
        approved = edits[-1].decode()
        call_record["edited_key"] = compute_call_key(call_record["lane"][0], normalize_arguments(approved))
        text = _EDITED.format(arguments=as_text(approved), result=result.text)
        return ToolOutput(text, result.error, result.private or has_sensitive_values(edits[-1]))
    return result


def _read_edits(frame: Frame, records: list[Record]) -> Iterator[Payload]:
    for record in records:
        if ApprovalInfo.read(record).name and (record.node or "").endswith("/apply_edits"):
            yield load_payload(frame.lane.store, record)
