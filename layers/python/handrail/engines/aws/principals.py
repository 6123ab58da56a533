"""Maps AWS identities to actors, identically for the API and the CLI, so one user never counts as two."""

import re
from collections.abc import Iterable, Sequence

from handrail.journal.records import Actor

_ARN = re.compile(r"arn:(?P<partition>[\w-]+):(?:iam|sts)::(?P<account>\d+):(?P<kind>[\w-]+)/(?P<rest>.+)")


def parse_principal(arn: str) -> str:
    """Return the ARN of the IAM role or user, without its path or session name."""
    if not (match := _ARN.fullmatch(arn)):
        return arn
    kind, names = match["kind"], match["rest"].split("/")
    kind, name = ("role", names[0]) if kind == "assumed-role" else (kind, names[-1])
    return f"arn:{match['partition']}:iam::{match['account']}:{kind}/{name}"


def resolve_actor(arn: str, granted: Iterable[tuple[str, Sequence[str]]]) -> Actor:
    """Return the actor for `arn`. `granted` pairs IAM principals with their Handrail roles.

    A caller chooses its own session name, and could approve twice under two names. So the session name is
    used only for Identity Center, where AWS sets it.
    """
    caller = parse_principal(arn)
    roles = dict.fromkeys(
        role
        for principal, granted_roles in granted
        if parse_principal(principal) == caller
        for role in granted_roles
    )
    return Actor(arn.rpartition("/")[2] if ":role/AWSReservedSSO_" in caller else caller, tuple(roles))
