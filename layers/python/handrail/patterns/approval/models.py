"""Public types of `Approval`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from handrail.clock import Duration
from handrail.errors import HandrailError

DEFAULT_TIMEOUT = timedelta(days=7)


class ApprovalRejectedError(HandrailError):
    """An approver rejected the request. `details` has `by` and `reason`."""


class ApprovalExpiredError(HandrailError):
    """An approval reached its deadline undecided."""


@dataclass(frozen=True)
class Escalation:
    """Adds roles to an approval that is still undecided.

    Args:
        after: The delay from the request.
        roles: The roles that may then also decide.
    """

    after: Duration
    roles: Sequence[str]


@dataclass(frozen=True)
class Notice[T]:
    """The input of a `notify` step. It is never stored, because the links are secrets.

    Attributes:
        task_id: The task to decide.
        name: The approval's name.
        value: The value to approve.
        roles: The roles to notify; after an escalation, only the added roles.
        links: The callback link of each recipient.
        deadline: When the approval expires, if ever.
        escalated: Whether an escalation caused this notice.
    """

    task_id: str
    name: str
    value: T
    roles: tuple[str, ...]
    links: Mapping[str, str]
    deadline: datetime | None
    escalated: bool


def normalize_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` without duplicates, treating a string as a single name."""
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
