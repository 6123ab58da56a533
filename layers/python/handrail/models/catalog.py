"""The providers that a model name can select, and the variables that configure each."""

import os
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ProviderSpec:
    """How a provider is installed and configured.

    Attributes:
        price_list: The provider's id in genai-prices.
        extra: The extra of the `handrail` package that installs its SDK.
        key_variable: The environment variable that holds the API key.
        secret_variable: The environment variable that names a Secrets Manager secret with the API key.
        base_url_variable: The environment variable that holds the server's URL.
    """

    price_list: str
    extra: str = ""
    key_variable: str = ""
    secret_variable: str = ""
    base_url_variable: str = ""

    def resolve_endpoint(self, base_url: str | None, api_key: str | None) -> Endpoint:
        """Return the endpoint at `base_url`, by default the one that the environment names."""
        return Endpoint(self, base_url or os.environ.get(self.base_url_variable) or None, api_key)


@dataclass(frozen=True)
class Endpoint:
    """A provider's server. `base_url` is None for the vendor's own, and `api_key` if it is read per call."""

    provider: ProviderSpec
    base_url: str | None
    api_key: str | None = field(repr=False)


_OPENAI = ProviderSpec("openai", "openai", "OPENAI_API_KEY", "HANDRAIL_OPENAI_KEY_SECRET", "OPENAI_BASE_URL")
_AZURE = ProviderSpec(
    "azure", "openai", "AZURE_OPENAI_API_KEY", "HANDRAIL_AZURE_KEY_SECRET", "AZURE_OPENAI_ENDPOINT"
)
PROVIDERS = {
    "anthropic": ProviderSpec(
        "anthropic", "anthropic", "ANTHROPIC_API_KEY", "HANDRAIL_ANTHROPIC_KEY_SECRET", "ANTHROPIC_BASE_URL"
    ),
    "azure": _AZURE,
    "azure-responses": _AZURE,
    "bedrock": ProviderSpec("aws"),
    "google": ProviderSpec(
        "google", "google", "GOOGLE_API_KEY", "HANDRAIL_GOOGLE_KEY_SECRET", "GOOGLE_GEMINI_BASE_URL"
    ),
    "openai": _OPENAI,
    "openai-responses": _OPENAI,
}
