"""Anthropic's Messages API."""

from typing import TYPE_CHECKING

from handrail.models.base import IMAGE_MEDIA_TYPES
from handrail.models.provider import ProviderModel

if TYPE_CHECKING:
    from handrail.models.adapter.client import ModelClient


class AnthropicModel(ProviderModel):
    """A model behind Anthropic's Messages API.

    Args:
        model: The model's name, such as "claude-sonnet-5".
        base_url: The server; by default ANTHROPIC_BASE_URL, or Anthropic's.
        api_key: By default ANTHROPIC_API_KEY, or the secret that HANDRAIL_ANTHROPIC_KEY_SECRET names.
    """

    def __init__(self, model: str, *, base_url: str | None = None, api_key: str | None = None) -> None:
        super().__init__("anthropic", model)
        self._endpoint = self._provider.resolve_endpoint(base_url, api_key)

    def accepts_media_type(self, media_type: str) -> bool:
        return media_type in (*IMAGE_MEDIA_TYPES, "application/pdf") or media_type.startswith("text/")

    def _create_client(self) -> ModelClient:
        from handrail.models.adapter.anthropic import AnthropicClient

        return AnthropicClient(self.name, self.model_id, self._endpoint)
