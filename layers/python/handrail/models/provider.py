"""The base class of the built-in providers.

Every function of a deployment imports the workflow's module, but only those that call a model bundle Pydantic
AI and an SDK. So constructing a provider imports neither, and reads no API key.
"""

import os
import threading
from abc import abstractmethod
from typing import TYPE_CHECKING

from handrail.models.base import Model, ModelNotConfiguredError, ReasoningTokens, Reply, Request
from handrail.models.catalog import PROVIDERS

if TYPE_CHECKING:
    from handrail.models.adapter.client import ModelClient


class ProviderModel(Model):
    """A model that is called through Pydantic AI's model layer."""

    reports_sending = True

    def __init__(self, provider: str, model_id: str) -> None:
        self.name, self.model_id, self._provider = f"{provider}:{model_id}", model_id, PROVIDERS[provider]
        self._clients_by_pid: dict[int, ModelClient] = {}  # a forked process must not share connections
        self._lock = threading.Lock()

    def complete(self, request: Request) -> Reply:
        return self._get_client().complete(request)

    def count_input_tokens(self, request: Request) -> int | None:
        return self._get_client().count_input_tokens(request)

    def estimate_reasoning_tokens(self, request: Request) -> ReasoningTokens:
        return self._get_client().estimate_reasoning_tokens(request)

    @abstractmethod
    def _create_client(self) -> ModelClient:
        """Import the provider's SDK and configure a client."""

    def _get_client(self) -> ModelClient:
        with self._lock:
            if (pid := os.getpid()) not in self._clients_by_pid:
                try:
                    self._clients_by_pid[pid] = self._create_client()
                except ImportError as error:
                    package = f"handrail[{self._provider.extra}]" if self._provider.extra else "handrail"
                    raise ModelNotConfiguredError(f'"{self.name}" needs "{package}": {error}') from None
            return self._clients_by_pid[pid]
