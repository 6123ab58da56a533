"""Repairs a response's metadata, so that a paid reply is not discarded over a nonessential field."""

from typing import Any

_FILTERED = {"reason": "content_filter"}


def keep_keys(body: dict[str, Any], *keys: str) -> None:
    """Delete all but `keys` from `body`."""
    for key in body.keys() - keys:
        del body[key]


def repair_usage(usage: Any, *required_keys: str) -> dict[str, Any]:
    """Return the valid token counts of `usage`.

    If one of `required_keys` is invalid they are all 0, for which the full reservation is charged.
    """
    counts = _filter_counts(usage)
    is_complete = all(isinstance(counts.get(key), int) for key in required_keys)
    return counts if is_complete else dict.fromkeys(required_keys, 0)


def repair_chat_usage(usage: Any) -> dict[str, Any]:
    """Like `repair_usage`, for Chat Completions, where some servers count reasoning in the total alone."""
    counts = repair_usage(usage, "prompt_tokens", "completion_tokens")
    total = counts["total_tokens"] = max(
        counts.get("total_tokens", 0), counts["prompt_tokens"] + counts["completion_tokens"]
    )
    counts["completion_tokens"] = total - counts["prompt_tokens"]
    return counts


def repair_incomplete_details(response: dict[str, Any]) -> None:
    """Give an incomplete response of the Responses API a reason, without which it passes as complete."""
    if response.get("status") == "incomplete" and response.get("incomplete_details") != _FILTERED:
        response["incomplete_details"] = {"reason": "max_output_tokens"}


def _filter_counts(usage: Any) -> dict[str, Any]:
    counts: dict[str, Any] = {}
    for key, value in usage.items() if isinstance(usage, dict) else ():
        if isinstance(value, dict):
            if nested := _filter_counts(value):
                counts[key] = nested
        elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            counts[key] = value  # a breakdown, such as Bedrock's cache writes by retention
        elif type(value) in (int, float) and value >= 0:
            counts[key] = int(value)
    return counts
