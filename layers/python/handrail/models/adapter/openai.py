"""The client of Chat Completions and the Responses API, at OpenAI, at Azure or on a compatible server."""

import os
from typing import Any, Literal, cast
from urllib.parse import urlsplit

from openai import AsyncOpenAI
from pydantic_ai.models import Model
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel, OpenAIResponsesModelSettings
from pydantic_ai.profiles import merge_profile
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers import Provider
from pydantic_ai.providers.azure import AzureProvider
from pydantic_ai.providers.deepseek import DeepSeekProvider
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

from handrail.models.adapter.client import ModelClient
from handrail.models.adapter.http_client import KEY_PLACEHOLDER, HttpClient
from handrail.models.adapter.metadata import (
    keep_keys,
    repair_chat_usage,
    repair_incomplete_details,
    repair_usage,
)
from handrail.models.adapter.openai_events import ChatEventRepair, ResponsesEventRepair
from handrail.models.base import ModelError, Reply, Request
from handrail.models.catalog import Endpoint
from handrail.models.prompts import as_text
from handrail.models.reasoning import restore_start_tag

type Vendor = Literal["openai", "azure", "compatible"]

# Tags that no reply has. Think blocks stay in the text for models/reasoning.py, which keeps a quoted tag.
_UNUSED_THINKING_TAGS = ("<\0>", "</\0>")


class OpenAIClient(ModelClient):
    settings_type = OpenAIResponsesModelSettings

    def __init__(
        self, name: str, model_id: str, endpoint: Endpoint, vendor: Vendor, *, responses: bool
    ) -> None:
        def repair_body(body: dict[str, Any]) -> None:
            if responses:
                _repair_response(body)
            else:
                _repair_completion(body, model_id)
            body["model"] = model_id

        event_repair_class = ResponsesEventRepair if responses else ChatEventRepair
        http_client = HttpClient(endpoint, repair_body, lambda: event_repair_class(model_id))
        self._provider = _create_provider(endpoint, vendor, http_client, responses=responses)
        self._profile = OpenAIModelProfile(thinking_tags=_UNUSED_THINKING_TAGS)
        if responses:
            # The journal holds the conversation, so the provider need not keep it.
            self.default_settings = {"openai_store": False}
            model: Model = OpenAIResponsesModel(model_id, provider=self._provider, profile=self._profile)
        else:
            if vendor == "compatible":
                self._profile |= _build_compatible_profile(model_id, endpoint.base_url or "")
            model = OpenAIChatModel(model_id, provider=self._provider, profile=self._profile)
        super().__init__(name, model, http_client)

    def complete(self, request: Request) -> Reply:
        uses_max_tokens = self._profile.get("openai_chat_supports_max_completion_tokens") is False
        try:
            return super().complete(request)
        except ModelError as error:
            if not (uses_max_tokens and error.fault == "rejected" and "max_completion_tokens" in str(error)):
                raise
        self._profile["openai_chat_supports_max_completion_tokens"] = True
        self.model = OpenAIChatModel(self.model.model_name, provider=self._provider, profile=self._profile)
        raise ModelError("unavailable", "the server requires max_completion_tokens instead of max_tokens")

    def enforces_schema(self, request: Request) -> bool:
        return self.model.profile.get("supports_json_schema_output", False)


def _create_provider(
    endpoint: Endpoint, vendor: Vendor, http_client: HttpClient, *, responses: bool
) -> Provider[AsyncOpenAI]:
    base_url = endpoint.base_url
    if vendor == "azure":
        assert base_url
        if not os.environ.get("OPENAI_API_VERSION") and not urlsplit(base_url).path.strip("/"):
            base_url = f"{base_url.rstrip('/')}/openai/v1/"  # the API that needs no version
        provider = AzureProvider(azure_endpoint=base_url, api_key=KEY_PLACEHOLDER, http_client=http_client)
        provider.client.max_retries = 0
        return provider
    client = AsyncOpenAI(api_key=KEY_PLACEHOLDER, base_url=base_url, http_client=http_client, max_retries=0)
    if vendor == "openai" or responses:
        return OpenAIProvider(openai_client=client)
    return OpenAICompatibleProvider("openai-compatible", openai_client=client)


def _build_compatible_profile(model_id: str, base_url: str) -> OpenAIModelProfile:
    profile = OpenAIModelProfile(
        supports_json_schema_output=True,  # a server that rejects it is retried without
        openai_supports_strict_tool_definition=False,
        # Some servers silently ignore max_completion_tokens, whereas those that need it say so.
        openai_chat_supports_max_completion_tokens=(urlsplit(base_url).hostname or "").endswith(".azure.com"),
    )
    if model_id.startswith("deepseek-"):  # which needs `reasoning_content` even where its state was dropped
        return cast(OpenAIModelProfile, merge_profile(DeepSeekProvider.model_profile(model_id), profile))
    return profile


def _repair_completion(body: dict[str, Any], model_id: str) -> None:
    choice = body["choices"][0]
    message = choice["message"]
    keep_keys(message, "content", "refusal", "tool_calls", "reasoning", "reasoning_content")
    has_separate_reasoning = message.get("reasoning") or message.get("reasoning_content")
    if isinstance(message.get("content"), str) and not has_separate_reasoning:
        message["content"] = restore_start_tag(message["content"], model_id)
    for call in message.get("tool_calls") or ():
        call.update(id=str(call.get("id") or ""), type="function")
        call["function"]["arguments"] = as_text(call["function"].get("arguments") or {})
    usage = repair_chat_usage(body.get("usage"))
    finish_reason = str(choice.get("finish_reason") or "") or None
    choice = {"index": 0, "message": {**message, "role": "assistant"}, "finish_reason": finish_reason}
    body.clear()
    body.update(id="", object="chat.completion", created=0, choices=[choice], usage=usage)


def _repair_response(body: dict[str, Any]) -> None:
    if "input_tokens" not in body:  # which the counting endpoint returns
        keep_keys(body, "output", "status", "incomplete_details", "error", "usage")
        repair_incomplete_details(body)
        usage = repair_usage(body.get("usage"), "input_tokens", "output_tokens")
        body.update(output=list(body["output"]), id="", object="response", created_at=0, usage=usage)
