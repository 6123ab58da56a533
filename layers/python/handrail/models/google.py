"""Google's Gemini API."""

from dataclasses import replace
from typing import TYPE_CHECKING

from handrail.models.base import Request
from handrail.models.provider import ProviderModel

if TYPE_CHECKING:
    from handrail.models.adapter.client import ModelClient

_MEDIA_TYPES = ("application/pdf", "image/jpeg", "image/png", "image/webp")


class GoogleModel(ProviderModel):
    """A model behind Google's Gemini API.

    Args:
        model: The model's name, such as "gemini-3.8-flash".
        base_url: The server; by default GOOGLE_GEMINI_BASE_URL, or Google's.
        api_key: By default GOOGLE_API_KEY, or the secret that HANDRAIL_GOOGLE_KEY_SECRET names.
    """

    def __init__(self, model: str, *, base_url: str | None = None, api_key: str | None = None) -> None:
        super().__init__("google", model)
        self._endpoint = self._provider.resolve_endpoint(base_url, api_key)

    def count_input_tokens(self, request: Request) -> int | None:
        # The endpoint counts only the messages, so the system prompt and the tools keep their bound.
        message_tokens = super().count_input_tokens(request)
        return message_tokens and message_tokens + self.estimate_max_input_tokens(
            replace(request, messages=())
        )

    def accepts_media_type(self, media_type: str) -> bool:
        return media_type in _MEDIA_TYPES or media_type.startswith(("text/", "audio/", "video/"))

    def _create_client(self) -> ModelClient:
        from handrail.models.adapter.google import GoogleClient

        return GoogleClient(self.name, self.model_id, self._endpoint)
