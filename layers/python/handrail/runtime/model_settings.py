"""The model options that patterns accept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from handrail import clock
from handrail.clock import Duration
from handrail.models.base import Model
from handrail.models.remedies import Diagnosis
from handrail.runtime.limits.specs import LimitSpec
from handrail.runtime.model_profile import ModelProfile
from handrail.runtime.plan import Policy
from handrail.runtime.throttling import DEFAULT_THROTTLE_TIMEOUT

MAX_STEP_SECONDS = 840.0  # leaves a Lambda invocation time to record the outcome


class ModelOptions(TypedDict, total=False):
    """The fields of `ModelSettings`, as the keyword arguments of a pattern."""

    model: str | Model | None
    fallbacks: Sequence[str | Model]
    max_tokens: int
    temperature: float | None
    attempts: int
    timeout: Duration
    backoff: Duration
    throttle_timeout: Duration
    remedies: Sequence[Diagnosis]
    context_window: int | None
    limits: Sequence[LimitSpec]
    model_settings: Mapping[str, Any]


@dataclass(frozen=True)
class ModelSettings:
    """The model options that patterns accept as keyword arguments.

    Args:
        model: A model or its name; by default HANDRAIL_MODEL.
        fallbacks: The models to try next, in order.
        max_tokens: The initial output cap of the answer, to which reasoning tokens are added. It is
            lowered to the remaining budget.
        temperature: The sampling temperature; by default the provider's.
        attempts: The maximum number of calls to each model, not counting throttled ones.
        timeout: The timeout of each call.
        backoff: The delay before the first retry of a transient error. It doubles each time, with jitter.
        remedies: Functions that map an `Attempt` to a `Remedy`, tried in order before the built-in policy.
        context_window: The token bound of a request whose files the provider does not count.
        throttle_timeout: How long a call may be throttled before it escalates to a human.
        limits: The `RateLimit`s and `ConcurrencyLimit`s that each request waits for.
        model_settings: Pydantic AI's settings for the provider, such as `thinking` or `cache`.
    """

    model: str | Model = ""
    fallbacks: Sequence[str | Model] = ()
    max_tokens: int = 4096
    temperature: float | None = None
    attempts: int = 3
    timeout: Duration = 120
    backoff: Duration = 0.5
    remedies: Sequence[Diagnosis] = ()
    context_window: int | None = None
    throttle_timeout: Duration = DEFAULT_THROTTLE_TIMEOUT
    limits: Sequence[LimitSpec] = ()
    model_settings: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def models(self) -> tuple[str | Model, ...]:
        return (self.model, *self.fallbacks)

    @property
    def profile(self) -> ModelProfile:
        guardrail = self.model_settings.get("bedrock_guardrail_config", {}).get("guardrailIdentifier")
        return ModelProfile(
            "agents",
            models=tuple(m if isinstance(m, str) else m.name for m in self.models),
            model_objects=tuple(m for m in self.models if not isinstance(m, str)),
            guardrails=(guardrail,) if guardrail else (),
        )

    @property
    def policy(self) -> Policy:
        call_count, call_timeout = self.attempts * len(self.models), clock.to_seconds(self.timeout) + 10
        return Policy(
            timeout=min(call_count * call_timeout, MAX_STEP_SECONDS), pure=True, call_timeout=call_timeout
        )
