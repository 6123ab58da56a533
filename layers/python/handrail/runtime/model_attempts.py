"""The progress of one model call on one of its models: the attempts so far, and the next request."""

from dataclasses import dataclass, field, replace
from typing import Any

from handrail.models.base import Request
from handrail.models.remedies import Attempt, Remedy, append_feedback


@dataclass
class AttemptSeries:
    """The attempts on the model at `index` of a call's models. Throttled requests are not among them."""

    index: int
    request: Request
    min_output_tokens: int
    attempt_count: int = 0
    truncation_count: int = 0
    remedy: Remedy = field(default_factory=Remedy)  # of the last attempt
    backoff_seconds: float = 0  # what remains of the remedy's wait
    is_exhausted: bool = False

    def apply_remedy(
        self, attempt: Attempt, remedy: Remedy, recorded: dict[str, Any], answer_schema: Any
    ) -> None:
        """Derive the next request from the failed `attempt`, whose checkpoint is `recorded`."""
        self.attempt_count, self.remedy, self.backoff_seconds = attempt.number, remedy, remedy.wait
        request = remedy.request or self.request
        self.truncation_count += attempt.problem == "context"
        if attempt.problem == "cut_off":
            self.min_output_tokens = recorded["cap"] + 1
        if attempt.problem == "invalid" and request.tools and request.may_call:
            # The model has finished with its tools, so the schema can now be enforced.
            request = replace(request, schema=answer_schema, may_call=False)
        self.request = (
            append_feedback(request, attempt.reply, remedy.feedback) if remedy.feedback else request
        )
