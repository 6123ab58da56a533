"""What a stack must know about a step that calls models."""

from dataclasses import dataclass, field

from handrail.models.base import Model
from handrail.models.embedders import Embedder
from handrail.runtime.plan import Profile


@dataclass(frozen=True)
class ModelProfile(Profile):
    """The profile of a step that calls models."""

    # The objects behind some of `models`. A `Model` may have its own key and server.
    model_objects: tuple[Model, ...] = field(default=(), compare=False, repr=False)
    embedders: tuple[Embedder, ...] = field(default=(), compare=False, repr=False)
    guardrails: tuple[str, ...] = ()  # Bedrock's, by id or ARN
