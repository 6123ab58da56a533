"""Finds the model behind a name such as `bedrock:MODEL_ID` or `openai:NAME`."""

import os
from functools import lru_cache

from handrail.models.anthropic import AnthropicModel
from handrail.models.base import Model, ModelNotConfiguredError
from handrail.models.bedrock import BedrockModel
from handrail.models.catalog import PROVIDERS
from handrail.models.google import GoogleModel
from handrail.models.openai import AzureModel, OpenAIModel

ANY_NAME = "*"
HOW_TO_NAME = (
    "Use bedrock:MODEL_ID for Amazon Bedrock, or openai:NAME for any OpenAI-compatible server "
    "(with OPENAI_API_KEY, and OPENAI_BASE_URL if it is not OpenAI's). The other prefixes are "
    "anthropic:, google:, azure:, azure-responses: and openai-responses:."
)
_VARIABLE_PREFIXES = ("ANTHROPIC_", "AWS_", "AZURE_", "GOOGLE_", "OPENAI_")

# Filled by handrail.testing. Global rather than per context, since steps and handlers run on other threads.
substitutes: dict[str, Model] = {}


def resolve_model_name(model: str | Model) -> str:
    """Return the name of `model`, by default HANDRAIL_MODEL, or "" if neither is set."""
    return model.name if isinstance(model, Model) else model or os.environ.get("HANDRAIL_MODEL", "").strip()


def is_valid_model_name(name: str) -> bool:
    provider, _, model_id = name.partition(":")
    return provider in PROVIDERS and bool(model_id)


def find_model(model: str | Model) -> Model:
    if isinstance(model, Model):
        return model
    name = resolve_model_name(model)
    if substitute := substitutes.get(name) or substitutes.get(ANY_NAME):
        return substitute
    if not name:
        raise ModelNotConfiguredError(f"no model is set. Set HANDRAIL_MODEL, or pass model=. {HOW_TO_NAME}")
    if not is_valid_model_name(name):
        raise ModelNotConfiguredError(f'"{name}" does not name a model. {HOW_TO_NAME}')
    settings = (value for key, value in os.environ.items() if key.startswith(_VARIABLE_PREFIXES))
    return _create_model(name, *settings)


@lru_cache(maxsize=64)
def _create_model(name: str, *_settings: str) -> Model:
    prefix, _, model_id = name.partition(":")
    match prefix:
        case "anthropic":
            return AnthropicModel(model_id)
        case "azure" | "azure-responses":
            return AzureModel(model_id, responses=prefix == "azure-responses")
        case "bedrock":
            return BedrockModel(model_id)
        case "google":
            return GoogleModel(model_id)
    return OpenAIModel(model_id, responses=prefix == "openai-responses" or None)
