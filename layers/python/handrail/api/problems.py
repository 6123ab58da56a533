"""Errors as `application/problem+json` (RFC 9457)."""

import logging
from http import HTTPStatus
from typing import Any

from jsonpointer import JsonPointer

from handrail import errors
from handrail.api import responses
from handrail.api.access import NotSignedInError
from handrail.api.routing import HttpResponse, build_json_response
from handrail.journal.records import DAMAGED, is_damage_error

MEDIA_TYPE = "application/problem+json"
_MAX_LISTED_ERRORS = 100
_PUBLIC_DETAILS = ("cause", "legal", "places", "state")

logger = logging.getLogger("handrail")


class UnreadableBodyError(errors.InvalidInputError):
    """The body is not JSON."""


_STATUSES: dict[type[Exception], int] = {
    UnreadableBodyError: 400,
    NotSignedInError: 401,
    errors.NotAllowedError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.LimitExceededError: 413,
    errors.RefusedError: 422,
    errors.ContractError: 422,
    errors.UnroutableContextError: 422,
}


def build_problem_response(status: int, detail: str, **extensions: Any) -> HttpResponse:
    escaped_detail = detail.encode(errors="backslashreplace").decode()  # it may contain a lone surrogate
    fields = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": escaped_detail,
    }
    return build_json_response(responses.Problem.model_validate(fields | extensions), status, MEDIA_TYPE)


def build_problem_result(status: int, detail: str) -> dict[str, Any]:
    """Build a problem as a Lambda result, for a request that is refused outside the resolver."""
    response = build_problem_response(status, detail)
    return {"statusCode": status, "headers": response.headers, "body": response.body}


def to_problem_response(error: Exception) -> HttpResponse:
    status = next(
        (status for error_class, status in _STATUSES.items() if isinstance(error, error_class)), None
    )
    if status is None or not isinstance(error, errors.HandrailError):
        logger.error("A request failed", exc_info=error)
        if isinstance(error, errors.StoreError) and is_damage_error(error):
            return build_problem_response(409, str(error), cause=DAMAGED)
        if isinstance(error, errors.StoreError):
            return build_problem_response(503, "the store cannot be reached; the server's log has the cause")
        return build_problem_response(500, "the request failed; the server's log has the cause")
    extensions = {key: error.details[key] for key in _PUBLIC_DETAILS if key in error.details}
    if validation_errors := error.details.get("errors"):
        extensions["errors"] = [
            _format_validation_error(entry, error.details) for entry in validation_errors[:_MAX_LISTED_ERRORS]
        ]
    if isinstance(error, errors.DefinitionError):
        extensions["problems"] = [entry._asdict() for entry in error.problems[:_MAX_LISTED_ERRORS]]
    response = build_problem_response(status, str(error), **extensions)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _format_validation_error(entry: dict[str, Any], details: dict[str, Any]) -> dict[str, Any]:
    path = [*details.get("under", ()), *entry["loc"]]
    pointer = JsonPointer.from_parts(path).path
    return {"in": details.get("part", "body"), "path": path, "pointer": pointer, "message": entry["msg"]}
