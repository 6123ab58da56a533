"""The tokens of callback links. Only their hashes are stored."""

import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from hashlib import sha256
from typing import NamedTuple

from handrail import clock
from handrail.errors import ConflictError, NotFoundError
from handrail.journal.wait_state import ApprovalParameters


class Link(NamedTuple):
    """What is kept of a callback token, under its hash."""

    user: str
    role: str | None
    expires: float


def generate_token(task_id: str) -> str:
    return f"{urlsafe_b64encode(task_id.encode()).decode().rstrip('=')}.{secrets.token_urlsafe(32)}"


def hash_token(token: str) -> str:
    return sha256(token.encode(errors="replace")).hexdigest()


def parse_task_id(token: str) -> str:
    try:
        return urlsafe_b64decode(token.partition(".")[0] + "==").decode()
    except ValueError:
        raise make_unknown_link_error() from None


def get_valid_link(terms: ApprovalParameters, hashed: str) -> Link:
    if hashed not in terms.get("links", ()):
        raise make_unknown_link_error()
    link = Link(*terms["links"][hashed])
    if clock.now() >= link.expires:
        raise ConflictError("this link has expired", cause="link_expired")
    return link


def make_unknown_link_error() -> NotFoundError:
    """One answer for every dead link, so that a guess tells nothing about which runs exist."""
    return NotFoundError("this link is not valid: it was used, or its task is closed", cause="bad_link")
