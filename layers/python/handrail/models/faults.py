"""Classifies a provider's HTTP error as a `Fault`."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from handrail.models.base import Fault, ModelError

_MAX_MESSAGE_CHARACTERS = 1000
_MAX_QUOTA_DELAY_SECONDS = 3600
_UNBILLED_STATUSES = (503, 529)  # server errors that precede any processing
# An error inside a response with status 200 may have only a name, as its `code` or its `type`.
_STATUSES_BY_ERROR_NAME = {
    **dict.fromkeys(("invalid_request_error", "invalid_prompt", "context_length_exceeded"), 400),
    **dict.fromkeys(("billing_error", "insufficient_quota"), 402),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded", "too_many_requests"), 429),
    **dict.fromkeys(("api_error", "server_error"), 500),
    "overloaded_error": 529,
}

# Providers use one status for several causes, which only the message distinguishes.
_QUOTA = re.compile(r"insufficient_quota|per[ -]?day|daily", re.IGNORECASE)
# Gemini says this of a per-minute limit too, but then adds the delay.
_BILLING_QUOTA = re.compile(r"current quota", re.IGNORECASE)
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"(\d+(?:\.\d+)?)s"')
_CAUSES: dict[Fault, re.Pattern[str]] = {
    "context": re.compile(
        r"context[ _](length|window|size|limit)|(input|prompt) is too long|too many input tokens"
        r"|input token count.{0,40} exceeds",
        re.IGNORECASE,
    ),
    "filtered": re.compile(r"content[ _](filter|policy|management)", re.IGNORECASE),
    "schema": re.compile(r"response_format|json[ _]schema|grammar", re.IGNORECASE),
}


def classify_http_error(status: int, message: str, headers: Mapping[str, str]) -> ModelError:
    text = f"HTTP {status}: {message[:_MAX_MESSAGE_CHARACTERS]}"
    if status in (401, 403):
        return ModelError("credentials", text)
    header_delay = _parse_retry_after(headers)
    retry_after = float(match[1]) if (match := _RETRY_DELAY.search(message)) else header_delay
    # A rolling daily limit may admit the call within minutes. Gemini's delay is short even if it will not.
    is_quota = (
        _QUOTA.search(message) and (header_delay is None or header_delay > _MAX_QUOTA_DELAY_SECONDS)
    ) or (retry_after is None and _BILLING_QUOTA.search(message))
    if status == 402 or (status == 429 and is_quota):
        return ModelError("quota", text)
    if status == 429:
        return ModelError("throttled", text, retry_after=retry_after)
    if status in (408, 504):
        return ModelError("timeout", text, billed=True)
    if status >= 500 or status == 424:
        billed = status not in _UNBILLED_STATUSES
        return ModelError("unavailable", text, retry_after=retry_after, billed=billed)
    cause = next((fault for fault, pattern in _CAUSES.items() if pattern.search(text)), None)
    return ModelError(cause or ("context" if status == 413 else "rejected"), text)


def find_error_status(error: Any) -> int | None:
    """Return the HTTP status that corresponds to the JSON `error` object of a response with status 200."""
    for key in ("code", "type") if isinstance(error, dict) else ():
        value = str(error.get(key))
        if status := int(value) if re.fullmatch(r"[45]\d\d", value) else _STATUSES_BY_ERROR_NAME.get(value):
            return status
    return None


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds from a header with a duration or an HTTP date."""
    with suppress(ValueError):
        return max(0, float(headers.get("retry-after-ms", "")) / 1000)
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0, float(value))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return None
