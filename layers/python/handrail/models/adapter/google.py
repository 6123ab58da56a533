"""The client of Google's Gemini API."""

from typing import Any

from google.genai.types import HttpRetryOptions
from pydantic_ai.models.google import GoogleModel, GoogleModelSettings
from pydantic_ai.providers.google import GoogleProvider

from handrail.models.adapter.client import ModelClient
from handrail.models.adapter.http_client import KEY_PLACEHOLDER, HttpClient
from handrail.models.adapter.metadata import keep_keys, repair_usage
from handrail.models.adapter.streams import Event, EventRepair
from handrail.models.base import ModelError, Request
from handrail.models.catalog import Endpoint


class GoogleClient(ModelClient):
    settings_type = GoogleModelSettings

    def __init__(self, name: str, model_id: str, endpoint: Endpoint) -> None:
        http_client = HttpClient(endpoint, _repair_body, _EventRepair)
        provider = GoogleProvider(
            api_key=KEY_PLACEHOLDER,
            base_url=endpoint.base_url,
            http_client=http_client,
            retry_options=HttpRetryOptions(attempts=1),
        )
        super().__init__(name, GoogleModel(model_id, provider=provider), http_client)

    def enforces_schema(self, request: Request) -> bool:
        # Not every model accepts a schema together with tools.
        return not request.tools and self.model.profile.get("supports_json_schema_output", False)


def _repair_body(body: dict[str, Any]) -> None:
    if "totalTokens" in body:  # from the counting endpoint
        return
    if not body.get("candidates"):
        reason = body["promptFeedback"]["blockReason"]
        raise ModelError("filtered", f"a content filter blocked the prompt: {reason}", billed=True)
    keep_keys(body, "candidates", "usageMetadata")
    for candidate in body["candidates"]:
        keep_keys(candidate, "content", "finishReason")
    body["usageMetadata"] = repair_usage(body.get("usageMetadata"), "promptTokenCount")


class _EventRepair(EventRepair):
    def repair_event(self, event: Event) -> list[Event]:
        if not event.get("candidates") and "blockReason" not in event.get("promptFeedback", ()):
            event["candidates"] = [{}]  # it has only the usage
        _repair_body(event)
        self.is_complete |= any(candidate.get("finishReason") for candidate in event["candidates"])
        if event["usageMetadata"]["promptTokenCount"]:
            self.has_usage = self.is_complete  # an earlier count is a running total
        else:
            del event["usageMetadata"]
        return [event]
