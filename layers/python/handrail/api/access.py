"""Authentication of callers, and their permissions on workflows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from handrail.errors import NotAllowedError, RefusedError
from handrail.journal.records import Actor

Permission = Literal["start", "read", "send", "operate", "approve", "publish", "reveal", "chat"]
PERMISSIONS: tuple[Permission, ...] = get_args(Permission)
# Each of these shows a workflow's definition and which runs exist. "chat", which is for end users, does not.
STAFF_PERMISSIONS = tuple(name for name in PERMISSIONS if name != "chat")
ACCESS_VARIABLE = "HANDRAIL_ACCESS"  # passes the sign-in configuration and the grants to the API function

Event = Mapping[str, Any]  # of an API Gateway HTTP API, in payload format 2.0


class NotSignedInError(RefusedError):
    """The request has no valid credentials."""


class Grant(NamedTuple):
    permissions: Sequence[Permission] = PERMISSIONS
    workflows: Sequence[str] | None = None  # None: all

    def allows(self, permission: Permission) -> bool:
        """Return whether the grant has `permission`. "operate" includes "send"."""
        return permission in self.permissions or (permission == "send" and "operate" in self.permissions)


class GrantHolder(NamedTuple):
    """A grant and its principal: a role in the token, or the ARN of an IAM role or user."""

    who: str
    permissions: Sequence[Permission]
    workflows: Sequence[str] | None = None
    roles: Sequence[str] = ()  # the IAM principal's roles in approvals and guards


@dataclass(frozen=True)
class Caller:
    actor: Actor
    grants: Sequence[Grant]

    def get_permissions(self, workflow: str) -> list[Permission]:
        grants = [grant for grant in self.grants if grant.workflows is None or workflow in grant.workflows]
        return [name for name in PERMISSIONS if any(grant.allows(name) for grant in grants)]

    def is_staff(self, workflow: str) -> bool:
        """Return whether the caller has one of STAFF_PERMISSIONS on `workflow`."""
        return any(name in STAFF_PERMISSIONS for name in self.get_permissions(workflow))

    def find_workflows(self, *permissions: Permission) -> set[str] | None:
        """Return the workflows on which the caller has any of `permissions`, or None for all workflows."""
        grants = [grant for grant in self.grants if any(map(grant.allows, permissions))]
        if any(grant.workflows is None for grant in grants):
            return None
        return {name for grant in grants for name in grant.workflows or ()}

    def require(self, workflow: str, *permissions: Permission) -> None:
        """Raise NotAllowedError unless the caller has at least one of `permissions` on `workflow`."""
        if not set(permissions) & set(self.get_permissions(workflow)):
            required = " or ".join(f'"{name}"' for name in permissions)
            raise NotAllowedError(
                f'{self.actor.id} needs the permission {required} on workflow "{workflow:.60}"',
                cause="no_permission",
            )


class SignIn(NamedTuple):
    """The public configuration that the console needs to sign a user in."""

    auth: Literal["token", "jwt", "iam"]
    issuer: str | None = None
    client_id: str | None = None
    scope: str | None = None
    audience: str | None = None
    origins: Sequence[str] = ()  # other than the issuer's, which the browser must reach to sign in


class Authenticator(ABC):
    sign_in: SignIn

    @abstractmethod
    def authenticate(self, event: Event) -> Caller:
        """Return the caller of `event`, or raise NotSignedInError."""
