"""The kinds of journal record and of wait. The values are stored, so they never change."""

from enum import StrEnum
from typing import Self


class _OpenEnum(StrEnum):
    """Accepts the values of a newer release, and prints as the plain string that users see elsewhere."""

    __repr__ = str.__repr__

    @classmethod
    def _missing_(cls, value: object) -> Self:
        member = str.__new__(cls, value)
        member._name_ = member._value_ = str(value)
        return member


class RecordKind(_OpenEnum):
    """What a journal record reports."""

    # A lane's progress.
    STARTED = "started"
    STEP = "step"  # a step returned
    MOVED = "moved"  # a node that runs no user code finished
    INTENT = "intent"  # an at-most-once step is about to start
    CHECKPOINT = "note"
    RETRY = "retry"
    CAUGHT = "caught"
    FAILED = "failed"
    COMPENSATED = "compensated"
    FORKED = "forked"
    FORK_UPDATED = "fork_updated"  # an open fork received results, and may have added branches
    JOINED = "joined"
    FORKED_FROM = "forked_from"  # ends the records that were copied from another run
    CARRIED = "carried"  # fills a slot with a value from another run
    # Waits.
    WAITING = "waiting"
    NEEDS_HUMAN = "needs_human"
    ANSWER = "answer"
    EXPIRED = "expired"
    DEFERRED = "deferred"  # a step suspended its lane, to run again later
    WOKEN = "woken"  # a deferral's deadline was moved to the present
    CONTINUED = "continued"  # a deferral ended
    # Operations on a run.
    PAUSED = "paused"
    UNPAUSED = "unpaused"
    CANCELLED = "cancelled"
    RESUMED = "resumed"
    RECOVERED = "recovered"
    UPGRADED = "upgraded"
    PRUNED = "pruned"
    # Records in the audit and event lanes, which move no cursor.
    EVENT = "event"
    REJECTED = "refused"
    LATE = "late"
    SUPERSEDED = "outranked"
    REVEALED = "revealed"
    ERASED = "erased"


class WaitKind(_OpenEnum):
    """What a suspended lane waits for."""

    APPROVAL = "approval"
    NEEDS_HUMAN = "needs_human"  # a person must resolve a node's failure
    REPLY = "reply"  # a person must write a reply; its parameters say who, as an approval's do
    EVENT = "event"
    STATE = "state"  # any event that leaves the lane's named state
    SLEEP = "sleep"
    JOIN = "join"
    DEFERRAL = "deferral"  # the time at which the lane's step runs again
    EXTERNAL_TASK = "agent"
