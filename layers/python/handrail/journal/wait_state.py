"""The state of a suspended lane, and the parameters of each kind of wait."""

from collections.abc import Sequence
from typing import Any, TypedDict

from handrail.journal.kinds import WaitKind
from handrail.journal.stored_object import StoredObject, stored_as


class ApprovalParameters(TypedDict, total=False):
    """Who may decide a `WaitKind.APPROVAL`, and how far it has got."""

    name: str
    roles: Sequence[str]
    assignees: Sequence[str]
    requesters: Sequence[str]
    approved_by: Sequence[str]
    needed: int
    task: int  # the seq in the task id, if the id was issued before the wait opened
    asked: float
    expires: float | None  # the final deadline; the wait's own deadline is the next escalation
    links: dict[str, Sequence[Any]]  # callback token hash: (user, role, expiry time)


class EventParameters(TypedDict, total=False):
    """The name of the event that ends a `WaitKind.EVENT`."""

    event: str


class JoinParameters(TypedDict, total=False):
    """The child lanes of a `WaitKind.JOIN`."""

    group: str  # the prefix of their names
    branches: int
    after: Sequence[tuple[int, Sequence[int]]]  # (branch index, indexes of its dependencies)
    open: Sequence[str]  # of a fork that is polled: the keys of its unsettled branches
    absent: int  # how many can never start
    continues: Sequence[Sequence[str]]  # the (run id, group) of each earlier fan-out, newest first


class DeferralParameters(TypedDict, total=False):
    """What a `WaitKind.DEFERRAL` waits for."""

    reason: str
    is_short: bool  # if so, the lane's status stays `running`


class WaitParameters(ApprovalParameters, EventParameters, JoinParameters, DeferralParameters, total=False):
    """The parameters of a wait of any kind. A `WaitKind.EXTERNAL_TASK` has only `expires`."""


class WaitState(StoredObject):
    """The wait at which a lane is suspended."""

    opened_seq: int = stored_as("opened")  # the record that opened it
    opened_at: float = stored_as("since")
    kind: WaitKind = stored_as("kind", decode=WaitKind)
    deadline: float | None = stored_as("deadline", default=None)
    is_task: bool = stored_as("task", default=False)  # whether inboxes list it
    parameters: WaitParameters = stored_as("terms", default={})
    payload_seq: int = stored_as("payload", default=0)  # 0 if the wait has no payload

    def postpone(self, seconds: float) -> WaitState:
        """Return a copy whose start and deadline are `seconds` later."""
        postponed = self.replace(opened_at=self.opened_at + seconds)
        return postponed if self.deadline is None else postponed.replace(deadline=self.deadline + seconds)
