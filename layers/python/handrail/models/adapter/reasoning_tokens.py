"""Derives from a model's settings how many output tokens it may spend on reasoning."""

from collections.abc import Mapping
from typing import Any

from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP

from handrail.models.base import ReasoningTokens

_TOKENS_BY_EFFORT: dict[Any, int] = {False: 0, "none": 0, **ANTHROPIC_THINKING_BUDGET_MAP}
_EFFORT_KEYS = ("openai_reasoning_effort", "anthropic_effort", "thinking")
_BUDGET_PATHS = (
    ("anthropic_thinking", "budget_tokens"),
    ("bedrock_additional_model_requests_fields", "thinking", "budget_tokens"),
    ("google_thinking_config", "thinking_budget"),
)


def estimate_reasoning_tokens(
    settings: Mapping[str, Any], profile: Mapping[str, Any], *, has_reasoned: bool
) -> ReasoningTokens:
    """Return the allowance for a model with `profile`. `has_reasoned` is for one that no profile lists."""
    is_enabled = has_reasoned or any(
        profile.get(key) for key in ("thinking_enabled_by_default", "thinking_always_enabled")
    )
    for *keys, budget_key in _BUDGET_PATHS:
        config = settings
        for key in keys:
            config = config.get(key) or {}
        if (budget := config.get(budget_key) or 0) > 0:
            return ReasoningTokens(budget, budget)
        is_enabled |= bool(config) and config.get("type") != "disabled"
    effort = next((settings[key] for key in _EFFORT_KEYS if key in settings), is_enabled)
    tokens = _TOKENS_BY_EFFORT.get(effort, _TOKENS_BY_EFFORT[True])
    if not tokens and profile.get("thinking_always_enabled"):
        tokens = _TOKENS_BY_EFFORT[True]
    # Claude without adaptive thinking turns the effort into a fixed budget, which `max_tokens` must exceed.
    is_fixed = "anthropic_max_output_tokens" in profile and not profile.get(
        "anthropic_supports_adaptive_thinking"
    )
    return ReasoningTokens(tokens if is_fixed else 0, tokens)
