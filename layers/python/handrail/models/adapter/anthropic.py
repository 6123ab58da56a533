"""The client of Anthropic's Messages API."""

from typing import Any

from anthropic import AsyncAnthropic
from pydantic_ai.models.anthropic import AnthropicModel, AnthropicModelSettings
from pydantic_ai.providers.anthropic import AnthropicProvider

from handrail.models.adapter.client import ModelClient
from handrail.models.adapter.http_client import KEY_PLACEHOLDER, HttpClient
from handrail.models.adapter.metadata import keep_keys, repair_usage
from handrail.models.adapter.streams import Event, EventRepair
from handrail.models.base import Request
from handrail.models.catalog import Endpoint

# Anthropic documents its count as an estimate that may differ by a small amount.
_COUNT_MARGIN_RATIO, _COUNT_MARGIN_TOKENS = 1.02, 32


class AnthropicClient(ModelClient):
    settings_type = AnthropicModelSettings

    def __init__(self, name: str, model_id: str, endpoint: Endpoint) -> None:
        def repair_body(body: dict[str, Any]) -> None:
            if "input_tokens" not in body:  # which the counting endpoint returns
                keep_keys(body, "content", "stop_reason", "usage")
                usage = repair_usage(body.get("usage"), "input_tokens", "output_tokens")
                body.update(id="", type="message", role="assistant", model=model_id, usage=usage)
                body["content"] = list(body["content"])

        http_client = HttpClient(endpoint, repair_body, lambda: _EventRepair(model_id))
        client = AsyncAnthropic(
            api_key=KEY_PLACEHOLDER, base_url=endpoint.base_url, http_client=http_client, max_retries=0
        )
        model = AnthropicModel(model_id, provider=AnthropicProvider(anthropic_client=client))
        super().__init__(name, model, http_client)

    def count_input_tokens(self, request: Request) -> int | None:
        token_count = super().count_input_tokens(request)
        return token_count and int(token_count * _COUNT_MARGIN_RATIO) + _COUNT_MARGIN_TOKENS


class _EventRepair(EventRepair):
    def __init__(self, model_id: str) -> None:
        self._model_id = model_id

    def repair_event(self, event: Event) -> list[Event]:
        if event["type"] == "message_start":
            usage = {"output_tokens": 0} | repair_usage(event["message"].get("usage"), "input_tokens")
            event["message"] = {"id": "", "type": "message", "role": "assistant", "content": []}
            event["message"].update(model=self._model_id, usage=usage)
        elif event["type"] == "message_delta":
            keep_keys(event, "type", "delta", "usage")
            keep_keys(event["delta"], "stop_reason")
            event["usage"] = repair_usage(event.get("usage"), "output_tokens")
            self.is_complete |= bool(event["delta"].get("stop_reason"))
            self.has_usage = event["usage"]["output_tokens"] > 0
        elif event["type"] == "message_stop":
            self.is_complete = True
        return [event]
