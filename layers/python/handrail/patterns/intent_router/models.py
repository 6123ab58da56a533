"""Public types of `IntentRouter`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from handrail.clock import Duration
from handrail.errors import NeedsHumanError
from handrail.models.base import Model
from handrail.patterns.intent_router.examples import Source
from handrail.rules.table import DecisionTable
from handrail.runtime.limits.specs import LimitSpec


@dataclass
class Decision:
    """The result of classifying a text.

    `label` is None if no tier met its threshold. `guess` is the best label, whatever its confidence.
    """

    label: str | None = None
    tier: str = "default"
    confidence: float | None = None
    guess: str | None = None
    guess_confidence: float = 0
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each skipped tier

    def set_result(self, tier: str, label: str, confidence: float | None) -> Decision:
        self.tier, self.label, self.confidence = tier, label, confidence
        if tier == "cache" and not self.guess:
            self.guess, self.guess_confidence = label, confidence or 0
        return self


class IntentOptions(TypedDict, total=False):
    """The keyword options of `IntentRouter` and `IntentRouter.with_canary`."""

    examples: Source | Sequence[Source]
    synonyms: Source
    keywords: Source | DecisionTable
    embedder: str  # by default HANDRAIL_EMBEDDER; "none" for no classifier
    threshold: float  # the classifier's minimum confidence
    model: str | Model  # by default HANDRAIL_MODEL; "none" for no model
    fallbacks: Sequence[str | Model]
    prompt: str  # appended to the system prompt
    model_threshold: float
    latency: Duration  # the P95 latency above which the model is skipped
    timeout: Duration  # for each model call
    refresh: Duration  # the maximum delay before a label or published examples take effect
    throttle_timeout: Duration  # how long to wait for a throttled model or embedder before skipping it
    limits: Sequence[LimitSpec]  # that each request to the model waits for


class UnknownIntentError(NeedsHumanError):
    """No tier met its threshold, and there is no default route. `details["labels"]` lists the routes."""
