"""Reads a provider's API key from the environment or from Secrets Manager."""

import os

from handrail.models.base import ModelError, ModelNotConfiguredError
from handrail.models.catalog import ProviderSpec

_SECRET_TTL_SECONDS = 300  # so that a rotated key is picked up


def check_api_key(provider: ProviderSpec) -> None:
    """Raise ModelNotConfiguredError if the environment has neither a key nor the name of a secret."""
    if not (os.environ.get(provider.key_variable) or os.environ.get(provider.secret_variable)):
        raise ModelNotConfiguredError(
            f"set {provider.key_variable} (to any text, if the server needs no key), or "
            f"{provider.secret_variable} to the name of a secret in Secrets Manager"
        )


def read_api_key(provider: ProviderSpec) -> str:
    """Return the key from its variable, or else from its secret. Raise ModelError if that is unreadable."""
    check_api_key(provider)
    if key := os.environ.get(provider.key_variable):
        return key
    from aws_lambda_powertools.utilities.parameters import GetParameterError, get_secret

    name = os.environ[provider.secret_variable]
    try:
        return str(get_secret(name, max_age=_SECRET_TTL_SECONDS)).strip()
    except GetParameterError as error:
        raise ModelError("credentials", f'the secret "{name}" cannot be read: {error}') from None
