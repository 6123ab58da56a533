"""The stored state of an approval."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Self, TypedDict

from handrail.serialization.contracts import Payload


class Vote(TypedDict):
    by: str
    role: str | None
    at: datetime
    comment: str | None


@dataclass(kw_only=True)
class ApprovalState:
    """The payload in an approval's slot. The field names are the stored keys."""

    status: Literal["open", "edited", "approved", "rejected", "expired", "skipped"]
    asked: float = 0  # the time of the request
    stage: int = 0  # the number of escalations that have fired
    approvals: list[Vote] = field(default_factory=list)
    requesters: list[str] = field(default_factory=list)  # users who may not approve
    links: dict[str, Any] = field(default_factory=dict)  # [user, role, expiry time] by token hash
    escalated: bool = False  # an escalation has fired, and its notice is not yet sent
    edit: list[Any] | None = None  # the edited value and its type name
    edited_by: str | None = None
    by: str | None = None  # the user who made the final decision
    comment: str | None = None

    @classmethod
    def from_payload(cls, payload: Payload) -> Self:
        return cls(**payload.decode())

    def to_payload(self) -> Payload:
        """Serialize the fields that apply in the current status."""
        if self.status == "skipped":
            return Payload.from_value({"status": self.status})
        is_stored = {
            "links": self.status == "open",
            "escalated": self.escalated,
            "edit": self.edit is not None,
            "edited_by": self.edited_by is not None,
            "by": self.by is not None,
            "comment": self.by is not None,
        }
        return Payload.from_value(
            {key: value for key, value in vars(self).items() if is_stored.get(key, True)}
        )
