"""The Lambda entry point behind API Gateway, which has authenticated the caller by then."""

import json
import logging
import re
import time
from base64 import urlsafe_b64decode
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from handrail.api import problems, resolver
from handrail.api.access import (
    ACCESS_VARIABLE,
    Authenticator,
    Caller,
    Event,
    Grant,
    GrantHolder,
    NotSignedInError,
    SignIn,
)
from handrail.api.calls import Call
from handrail.api.routing import MAX_WAIT_SECONDS
from handrail.api.stack import StackEngine
from handrail.engines.aws import telemetry
from handrail.engines.aws.principals import parse_principal, resolve_actor
from handrail.journal.records import Actor
from handrail.schedulers.aws.settings import PROCESS, Settings

_COMPRESSION_THRESHOLD_BYTES = 20_000
_MAX_RESULT_BYTES = 6_000_000  # Lambda's limit
_BEARER = re.compile(r"(?:bearer +)?[\w-]+\.(?P<claims>[\w-]+)\.[\w-]+", re.IGNORECASE)

logger = logging.getLogger("handrail")


class GatewayAuthenticator(Authenticator):
    def __init__(
        self,
        sign_in: SignIn,
        holders: Sequence[GrantHolder],
        roles_claim: str = "roles",
        user_claim: str = "sub",
    ) -> None:
        self.sign_in, self._holders = sign_in, holders
        self._roles_claim, self._user_claim = roles_claim, user_claim

    def authenticate(self, event: Event) -> Caller:
        verified = (event["requestContext"].get("authorizer") or {}).get(self.sign_in.auth)
        if not verified:
            raise NotSignedInError("API Gateway did not authenticate this request")
        if self.sign_in.auth == "iam":
            holders = [
                holder
                for holder in self._holders
                if parse_principal(holder.who) == parse_principal(verified["userArn"])
            ]
            actor = resolve_actor(verified["userArn"], ((holder.who, holder.roles) for holder in holders))
        else:
            user, roles = self._read_user_and_roles(
                event["headers"].get("authorization", ""), verified["claims"]
            )
            holders = [holder for holder in self._holders if holder.who in roles]
            actor = Actor(user, tuple(dict.fromkeys(roles)))
        return Caller(actor, [Grant(holder.permissions, holder.workflows) for holder in holders])

    def _read_user_and_roles(self, authorization: str, verified: Mapping[str, Any]) -> tuple[str, list[str]]:
        """Return the user and roles from the verified token itself.

        API Gateway's copy of the claims joins lists with spaces, so the group "former manager" would match
        the role "manager".
        """
        match = _BEARER.fullmatch(authorization.strip())
        claims = json.loads(urlsafe_b64decode(match["claims"] + "==")) if match else {}
        user = claims.get(self._user_claim)
        if not user or not isinstance(user, str) or claims.get("sub") != verified.get("sub"):
            raise NotSignedInError(f'send one token, which has the claim "{self._user_claim}"')
        if self._user_claim == "email" and claims.get("email_verified") in (False, "false"):
            raise NotSignedInError("the token's email address is not verified")
        roles: Any = claims
        for key in [self._roles_claim] if self._roles_claim in claims else self._roles_claim.split("."):
            roles = roles.get(key) if isinstance(roles, dict) else None
        return user, [
            role for role in (roles if isinstance(roles, list) else [roles]) if isinstance(role, str)
        ]


def handle(event: Event, context: Any) -> dict[str, Any]:
    """Handle one API Gateway request."""
    telemetry.begin_invocation(context)
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    environment = PROCESS.get().environment
    engine = StackEngine(Settings.read(environment))
    engine.store.observer = telemetry.observe_record
    call = Call(engine, _build_authenticator(environment[ACCESS_VARIABLE]), event)
    result = resolver.respond(
        call,
        lambda stream: stream.collect_response(deadline),
        compression_threshold=_COMPRESSION_THRESHOLD_BYTES,
    )
    if len(result["body"]) > _MAX_RESULT_BYTES // 8 and len(json.dumps(result)) > _MAX_RESULT_BYTES:
        suggestion = "accept gzip, request less data, or use the command line with --stack"
        result = problems.build_problem_result(
            413, f"the response exceeds Lambda's limit of 6 MB; {suggestion}"
        )
    # Log the route, because the path may contain a callback token.
    log_fields = {"route": call.route, "status": result["statusCode"]}
    logger.info("Request", extra=log_fields | {"api_request_id": event["requestContext"].get("requestId")})
    return result


@lru_cache(maxsize=8)
def _build_authenticator(configuration: str) -> GatewayAuthenticator:
    sign_in, holders, *claims = json.loads(configuration)
    return GatewayAuthenticator(SignIn(*sign_in), [GrantHolder(*holder) for holder in holders], *claims)
