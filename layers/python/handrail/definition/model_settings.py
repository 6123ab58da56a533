"""Parses the model options of a pattern, and checks them against its budgets."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from handrail import clock
from handrail.definition.limits import find_limit_problems
from handrail.definition.scope import Scope
from handrail.errors import DefinitionError, Problem
from handrail.models.registry import HOW_TO_NAME, is_valid_model_name, resolve_model_name
from handrail.runtime.budgets.pricing import describe_unknown_price, find_declared_pricing
from handrail.runtime.model_settings import ModelOptions, ModelSettings

# Pydantic AI's settings that would bypass a reservation or a retry policy, and the option to use instead.
_RESERVED_SETTINGS = {
    "max_tokens": "max_tokens",
    "max_retries": "attempts",
    "timeout": "timeout",
    "request_timeout": "timeout",
    "tool_choice": "tools",
}


def parse_model_settings(
    options: ModelOptions, description: str, source: str, constructor: Callable[..., Any]
) -> ModelSettings:
    """Build settings from the extra keyword arguments of a pattern's `constructor`."""
    known = [*ModelOptions.__annotations__, *inspect.getfullargspec(constructor).kwonlyargs]
    for option in options.keys() - known:
        message = f'{description} has no option "{option}". It has: {", ".join(sorted(known))}.'
        raise DefinitionError([Problem(source, message)])
    values: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    model_settings = values.get("model_settings", {})
    if not isinstance(model_settings, Mapping):
        message = f"{description} needs model_settings= to be a dict, not {model_settings!r:.40}."
        raise DefinitionError([Problem(source, message)])
    for key in model_settings.keys() & _RESERVED_SETTINGS.keys():
        message = f'{description} cannot have "{key}" in model_settings. Use {_RESERVED_SETTINGS[key]}=.'
        raise DefinitionError([Problem(source, message)])
    return ModelSettings(**values)


def check_models(scope: Scope, settings: ModelSettings, description: str, source: str) -> None:
    """Report invalid `settings`. Every pattern that calls a model calls this in `lower`."""
    for name, value, is_valid in (
        ("max_tokens", settings.max_tokens, settings.max_tokens >= 1),
        ("attempts", settings.attempts, settings.attempts >= 1),
        ("timeout", settings.timeout, clock.to_seconds(settings.timeout) > 0),
    ):
        if not is_valid:
            scope.report_problem(source, f"{description}: {name} must be greater than 0, got {value}.")
    if not clock.to_seconds(settings.throttle_timeout) >= 0:
        scope.report_problem(
            source, f"{description}: throttle_timeout must be 0 or more, got {settings.throttle_timeout}."
        )
    for problem in find_limit_problems(settings.limits, allows_tokens=True):
        scope.report_problem(source, f"{description} {problem}")
    window = settings.context_window
    if window is not None and not (isinstance(window, int) and window > 0):
        scope.report_problem(
            source, f"{description} needs context_window to be an int above zero, not {window!r}."
        )
    if isinstance(settings.fallbacks, str):
        scope.report_problem(source, f'{description} needs a list of fallbacks: ["{settings.fallbacks}"].')
        return
    for model in settings.models:
        if model and isinstance(model, str) and not is_valid_model_name(model):
            scope.report_problem(source, f'{description} names the model "{model}". {HOW_TO_NAME}')
        elif name := resolve_model_name(model):
            check_price(scope, name, description, source)


def check_price(scope: Scope, model: str, description: str, source: str) -> None:
    """Report a `model` without a known price inside a budget that limits dollars."""
    budgets = [limits for _, limits in scope.budgets]
    if any(limits.dollars is not None for limits in budgets) and not find_declared_pricing(budgets, model):
        scope.report_problem(source, f"{description}: {describe_unknown_price(model)}")
