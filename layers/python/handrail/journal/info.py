"""Typed views of a record's `info`, for the records that the core writes or reads.

A record's `info` may have the keys of several views. `View.read(record)` gives one of them, and
`View(...).stored` the keys to write. Those of patterns are in `handrail.patterns.record_info`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

from handrail.journal.header import RecordedActor
from handrail.journal.stored_object import StoredObject, stored_as


class _HasInfo(Protocol):
    @property
    def info(self) -> Mapping[str, Any]: ...


class RecordInfo(StoredObject):
    """The base of the views."""

    @classmethod
    def read(cls, source: _HasInfo) -> Self:
        """Return a view of `source.info`."""
        return cls.from_stored(source.info)


class NodeInfo(RecordInfo):
    """How a node ended."""

    is_internal: bool = stored_as("internal", default=False)  # if so, metrics and timelines omit it
    error_type: str | None = stored_as("error", default=None)  # the name of the error's class
    is_interrupted: bool = stored_as("interrupted", default=False)  # its model's reply was discarded


INTERNAL_INFO: Mapping[str, Any] = NodeInfo(is_internal=True).stored


class StateChangeInfo(RecordInfo):
    """A change of a lane's named state or status, or a rejected request for one."""

    source: str | None = stored_as("from", default=None)
    target: str | None = stored_as("to", default=None)
    event: str | None = stored_as("event", default=None)
    definition_hash: str | None = stored_as("definition", default=None)  # of the state machine
    seconds_in_state: float | None = stored_as("stayed", default=None)
    rejection_cause: str | None = stored_as("cause", default=None)
    previous_version: Mapping[str, Any] | None = stored_as("previous", default=None)  # before an upgrade
    announcement: Mapping[str, Any] = stored_as("announce", default={})  # for an engine to publish


class EventInfo(RecordInfo):
    """An external event, as buffered or as received."""

    name: str | None = stored_as("event", default=None)
    key_hash: str | None = stored_as("key", default=None)  # of the sender's idempotency key
    address: str | None = stored_as("at", default=None)
    alias_hash: str | None = stored_as("alias", default=None)
    excluded_paths: Sequence[str] = stored_as("not_for", default=())  # of waits that may not take it
    is_interrupt: bool = stored_as("interrupt", default=False)
    sender: RecordedActor | None = stored_as("by", default=None, decode=RecordedActor.from_stored)
    buffered_seq: int | None = stored_as("kept", default=None)  # its record in the event lane


class ApprovalInfo(RecordInfo):
    """A change to an approval."""

    name: str | None = stored_as("approval", default=None)
    opens_task: bool = stored_as("task", default=False)  # the record's seq is part of a task id
    decision: str | None = stored_as("decision", default=None)
    role: str | None = stored_as("role", default=None)
    channel: str | None = stored_as("via", default=None)
    is_edited: bool = stored_as("edited", default=False)
    escalated_to: Any = stored_as("escalated_to", default=None)


class ModelCallInfo(RecordInfo):
    """The checkpoint of one request to a model. `Record.usage` has its tokens and cost."""

    stop_reason: str | None = stored_as("stop", default=None)
    fault: str | None = stored_as("fault", default=None)
    is_exhausted: bool = stored_as("gave_up", default=False)  # no retry follows
    duration_ms: float = stored_as("ms", default=0)
    reservation_key: str | None = stored_as("hold", default=None)
    # Of a streamed request.
    message_id: str | None = stored_as("message", default=None)
    is_user_facing: bool = stored_as("to_user", default=False)
    streamed_counts: Sequence[int] = stored_as("followed", default=())  # (fragments, pages), if it was read

    def select_outcome(self) -> ModelCallInfo:
        """Return a copy with only the stop reason or the fault."""
        return ModelCallInfo(stop_reason=self.stop_reason, fault=self.fault).drop_empty_fields()


class ToolCallInfo(RecordInfo):
    """The checkpoint or the late result of one call of a tool."""

    tool_name: str | None = stored_as("tool", default=None)
    has_failed: bool = stored_as("failed", default=False)
    duration_ms: float | None = stored_as("ms", default=None)


class LateResultInfo(RecordInfo):
    """The result of an attempt that had timed out or was superseded."""

    start_seq: int | None = stored_as("start_seq", default=None)  # identifies a timed-out attempt in its lane
    idempotency_key: str = stored_as("key", default="")


class RepeatInfo(RecordInfo):
    """The input of a step that repeats one which timed out under another idempotency key."""

    timed_out_key: str = stored_as("repeats", default="")
    is_abandoned: bool = stored_as("abandoned", default=False)  # its process exited before it had ended


class LoopInfo(RecordInfo):
    """The end of a loop, and the prompt of a step that calls a model."""

    iteration_count: int = stored_as("iterations", default=0)
    stop_reason: str = stored_as("stopped", default="")
    prompt_version: str | None = stored_as("prompt", default=None)


class DeferralInfo(RecordInfo):
    """Why a step was deferred, and until which ISO 8601 time."""

    reason: str = stored_as("reason", default="")
    until: str = stored_as("until")


class CompensationInfo(RecordInfo):
    """The number of steps to compensate, or the (lane name, seq) of the next one."""

    step_count: int = stored_as("steps", default=0)
    compensated_step: Sequence[str | int] = stored_as("undoes", default=())


class ExternalResultInfo(RecordInfo):
    """When an external worker sent its result, in seconds since the epoch."""

    sent_at: float = stored_as("sent")


class CanaryInfo(RecordInfo):
    """The canary during which a decision was made, and the arm that made it."""

    name: str | None = stored_as("canary", default=None)
    arm: str = stored_as("arm", default="")


class SummaryInfo(RecordInfo):
    """A record that lists a lane's sensitive values."""

    # The first seq that it does not cover, and the seq of the last summary with values, or None.
    seqs: Sequence[Any] = stored_as("private_summary", default=())


class RevealInfo(RecordInfo):
    """What was shown without masking."""

    subject: str = stored_as("subject")


class RunForkInfo(RecordInfo):
    """The record at which a forked run leaves its original."""

    original_hash: str = stored_as("original")
    is_edited: bool = stored_as("edited")


class TombstoneInfo(RecordInfo):
    """What remains of a pruned run."""

    workflow: str = stored_as("workflow")
    final_hash: str = stored_as("final_hash")
    source_run_ids: Sequence[str] = stored_as("sources", default=())  # the runs whose data it copied
