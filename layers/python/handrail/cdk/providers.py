"""Configures each function for the model providers that it calls, and rejects what cannot work on Lambda."""

import os
from collections.abc import Iterable, Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

from handrail.cdk.needs import FunctionRequirements
from handrail.models.catalog import PROVIDERS, ProviderSpec

_AZURE, _OPENAI = PROVIDERS["azure"], PROVIDERS["openai"]
_AZURE_VERSION_VARIABLE = "OPENAI_API_VERSION"
# The providers that take an API key, by the name in their `NAME_key_secret` option.
KEYED_PROVIDERS = {name: PROVIDERS[name] for name in ("anthropic", "azure", "google", "openai")}


class ProviderSettings:
    """The variables and secrets of a stack's model providers.

    Args:
        functions: What each of the stack's functions needs.
        environment: The variables that the user passed to the construct.
        key_secrets: The name or ARN of each provider's secret, keyed as `KEYED_PROVIDERS` is.
    """

    def __init__(
        self,
        functions: Iterable[FunctionRequirements],
        environment: Mapping[str, str],
        key_secrets: Mapping[str, str | None],
    ) -> None:
        self._functions, self._environment = list(functions), environment
        self._secrets = {KEYED_PROVIDERS[name]: secret for name, secret in key_secrets.items() if secret}

    def inherit_variables(self) -> dict[str, str]:
        """Return the shell's server settings, without which a private server's prompts go to the vendor."""
        providers = _find_providers(model for needs in self._functions for model in needs.models)
        names = [provider.base_url_variable for provider in {*providers, _OPENAI}]  # steps may use its SDK
        names += [_AZURE_VERSION_VARIABLE] if _AZURE in providers else []
        values = {name: os.environ.get(name, "") for name in sorted(names)}
        return {name: value for name, value in values.items() if value and not _is_loopback(value)}

    def get_secret_variables(self, needs: FunctionRequirements) -> dict[str, str]:
        """Return the variables that name the secrets which one function reads."""
        providers = _find_providers(needs.models)
        return {each.secret_variable: secret for each, secret in self._secrets.items() if each in providers}

    def find_exposed_keys(self) -> list[str]:
        """Return a problem for each API key in the environment."""
        return [
            f"{provider.key_variable} in environment= would show in the template; use {name}_key_secret="
            for name, provider in KEYED_PROVIDERS.items()
            if provider.key_variable in self._environment
        ]

    def find_unusable_models(self) -> list[str]:
        """Return a problem for each model that lacks a key or a server. A `Model` object may have its own."""
        problems, models = [], sorted({model for needs in self._functions for model in needs.named_models})
        for name, provider in KEYED_PROVIDERS.items():
            if not (model := next((model for model in models if provider in _find_providers([model])), None)):
                continue
            if provider not in self._secrets and provider.secret_variable not in self._environment:
                problems.append(
                    f'"{model}" needs an API key: pass {name}_key_secret=, the name of a secret in Secrets '
                    "Manager (with any text, if the server needs no key)"
                )
            if (variable := provider.base_url_variable) in self._environment:
                continue
            if _is_loopback(url := os.environ.get(variable, "")):
                problems.append(
                    f'{variable} in this shell names "{urlsplit(url).hostname}", where Lambda cannot reach '
                    f'"{model}": unset it, or pass the deployed server\'s URL in environment='
                )
            elif provider == _AZURE and not url:
                problems.append(f'"{model}" needs an endpoint: pass {variable} in environment=')
        return problems


def _find_providers(models: Iterable[str]) -> set[ProviderSpec]:
    prefixes = {model.partition(":")[0] for model in models}
    return {PROVIDERS[prefix] for prefix in prefixes & PROVIDERS.keys()} & {*KEYED_PROVIDERS.values()}


def _is_loopback(url: str) -> bool:
    host = (urlsplit(url).hostname or "").rstrip(".")
    try:
        address = ip_address(host)
    except ValueError:
        return host.rpartition(".")[2] == "localhost" or host == "host.docker.internal"
    return address.is_loopback or address.is_unspecified
