"""OpenAI, Azure OpenAI, and any server that implements Chat Completions or the Responses API."""

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from handrail.models.attachments import list_binary_blocks, remove_blocks
from handrail.models.base import IMAGE_MEDIA_TYPES, Message, ModelNotConfiguredError, Request, count_images
from handrail.models.provider import ProviderModel

if TYPE_CHECKING:
    from handrail.models.adapter.client import ModelClient

_MINI_TOKENS_PER_IMAGE = 48_169  # gpt-4o-mini counts 2,833 tokens, and 5,667 for each of up to eight tiles
_MINI_MAX_BILLED_TOKENS = 128_000 * 34  # it bills an image at 33.3 times its share of the context window
_AUDIO_MEDIA_TYPES = ("audio/mpeg", "audio/wav", "audio/x-wav", "audio/vnd.wave")
_CHAT_ONLY_MARKERS = ("audio", "-search")  # in the names of models that the Responses API does not serve


class OpenAIModel(ProviderModel):
    """A model behind OpenAI's API, or behind a compatible server.

    Args:
        model: The server's name for the model.
        base_url: The server; by default OPENAI_BASE_URL, or OpenAI's.
        api_key: By default OPENAI_API_KEY, or the secret that HANDRAIL_OPENAI_KEY_SECRET names.
        counts_tokens: Whether the server has `/responses/input_tokens`. By default, OpenAI's has, and so has
            one that is called through the Responses API.
        responses: Whether to call the Responses API rather than Chat Completions; by default, if no base URL
            is set.
    """

    _prefix = "openai"

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        counts_tokens: bool | None = None,
        responses: bool | None = None,
    ) -> None:
        super().__init__(f"{self._prefix}-responses" if responses else self._prefix, model)
        self._endpoint = self._provider.resolve_endpoint(base_url, api_key)
        base_url = self._endpoint.base_url
        if responses is None:
            responses = not base_url and not any(marker in model for marker in _CHAT_ONLY_MARKERS)
        self._uses_responses = responses
        self._is_openai = not base_url or (urlsplit(base_url).hostname or "").endswith(".openai.com")
        self._counts_tokens = self._is_openai or responses if counts_tokens is None else counts_tokens
        self._file_counter = (
            OpenAIModel(model, base_url=base_url, api_key=api_key, responses=True)
            if self._counts_tokens and not responses
            else None
        )
        if "gpt-4o-mini" in model:
            self.context_window = _MINI_MAX_BILLED_TOKENS
            self.max_tokens_per_page += _MINI_TOKENS_PER_IMAGE

    def estimate_max_input_tokens(self, request: Request) -> int:
        blocks = (block for message in request.messages for block in message.content)
        image_count = sum(map(count_images, blocks)) if "gpt-4o-mini" in self.model_id else 0
        return super().estimate_max_input_tokens(request) + image_count * _MINI_TOKENS_PER_IMAGE

    def count_input_tokens(self, request: Request) -> int | None:
        if not self._file_counter:
            return super().count_input_tokens(request) if self._counts_tokens else None
        # Chat Completions formats text differently from the counting endpoint, so text keeps its bound.
        files = list_binary_blocks(request.messages)
        if not (
            files and (file_tokens := self._file_counter.count_input_tokens(Request([Message.user(*files)])))
        ):
            return None
        return file_tokens + self.estimate_max_input_tokens(remove_blocks(request, files))

    def accepts_media_type(self, media_type: str) -> bool:
        if media_type in _AUDIO_MEDIA_TYPES:
            return "audio" in self.model_id
        return media_type in (*IMAGE_MEDIA_TYPES, "application/pdf") or media_type.startswith("text/")

    def _create_client(self) -> ModelClient:
        from handrail.models.adapter.openai import OpenAIClient, Vendor

        vendor: Vendor = "azure" if self._prefix == "azure" else "openai" if self._is_openai else "compatible"
        return OpenAIClient(self.name, self.model_id, self._endpoint, vendor, responses=self._uses_responses)


class AzureModel(OpenAIModel):
    """A deployment in Azure OpenAI or Microsoft Foundry.

    Args:
        model: The deployment's name. Name it after its model, whose rules and prices are found by name.
        base_url: The resource's endpoint; by default AZURE_OPENAI_ENDPOINT.
        api_key: By default AZURE_OPENAI_API_KEY, or the secret that HANDRAIL_AZURE_KEY_SECRET names.
        responses: Whether to call the Responses API rather than Chat Completions.
    """

    _prefix = "azure"

    def __init__(
        self, model: str, *, base_url: str | None = None, api_key: str | None = None, responses: bool = False
    ) -> None:
        super().__init__(model, base_url=base_url, api_key=api_key, counts_tokens=False, responses=responses)

    def accepts_media_type(self, media_type: str) -> bool:
        return (
            self._uses_responses
            if media_type == "application/pdf"
            else super().accepts_media_type(media_type)
        )

    def _create_client(self) -> ModelClient:
        if not self._endpoint.base_url:
            raise ModelNotConfiguredError(f'"{self.name}" needs an endpoint: set AZURE_OPENAI_ENDPOINT')
        return super()._create_client()
