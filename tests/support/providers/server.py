"""Routes each request to its simulated provider."""

import json
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import pytest

from handrail.models.base import ToolCall
from handrail.models.catalog import PROVIDERS
from tests.support.model_server import Server, start_model_server
from tests.support.providers.claude import respond_to_converse, respond_to_messages
from tests.support.providers.gemini import respond_to_gemini
from tests.support.providers.openai import respond_to_chat, respond_to_responses
from tests.support.providers.simulation import REASONING_TOKENS, PromptCache, RuleError, Turn, count_tokens
from tests.support.providers.streams import encode_stream, split_response

API_KEY = "sk-a-simulated-key"
BEDROCK = "bedrock:us.anthropic.claude-sonnet-5-5"
# One model for each wire format. All of them reason by default.
REASONING_MODELS = [
    BEDROCK,
    "anthropic:claude-sonnet-5-5",
    "google:gemini-3.8-flash",
    "openai-responses:gpt-6-luna",
    "azure-responses:gpt-6-luna",
    "openai:deepseek-reasoner",
]
MODELS = [*REASONING_MODELS, "azure:gpt-4.1"]


def _get_operation(path):
    return path.rpartition("/")[2].rpartition(":")[2]


class ProviderServer(Server):
    """Plays `script`, whose entries are as for a `ScriptedModel`, or (status, body, headers) for an error.

    A function in the last position gets the names of the callable tools, and answers all remaining requests.
    """

    def __init__(self):
        super().__init__()
        self.script, self.violations, self.usages = [], [], []
        self.cache, self.reasoning_count = PromptCache(), 0  # the valid reasoning blocks of the last request
        self.edit_response = lambda response: response
        self.edit_events = lambda events: events  # of a streamed response
        self._lock = threading.Lock()

    def dispatch(self, path, headers, body):
        with self._lock:
            self.reasoning_count, path = 0, unquote(urlsplit(path).path)
            if not path.startswith("/model/") and not any(API_KEY in value for value in headers.values()):
                return 401, {"error": {"message": "invalid API key"}}, {}
            if self.script and isinstance(self.script[0], tuple):
                return self.script.pop(0)
            try:
                response = self.edit_response(self._route(path, body))
                return (
                    self._encode_stream(path, response)
                    if body.get("stream") or "stream" in _get_operation(path)
                    else response
                )
            except RuleError as error:
                self.violations.append(str(error))
                return 400, {"message": str(error), "error": {"message": str(error)}}, {}

    def generate(self, tool_names, max_tokens, *, is_reasoning):
        entry = self.script[0](tool_names) if callable(self.script[0]) else self.script.pop(0)
        calls = [entry] if isinstance(entry, ToolCall) else entry if isinstance(entry, list) else []
        turn = Turn("" if calls else entry if isinstance(entry, str) else json.dumps(entry))
        turn.calls = [(f"call_{len(self.bodies)}_{i}", c.name, c.as_object()) for i, c in enumerate(calls)]
        turn.output_tokens = REASONING_TOKENS * is_reasoning + count_tokens([turn.text, turn.calls])
        if turn.output_tokens <= max_tokens:
            return turn
        if not (self.script and callable(self.script[0])):
            self.script.insert(0, entry)
        return Turn(output_tokens=max_tokens, is_truncated=True)

    def _encode_stream(self, path, response):
        operation = _get_operation(path)
        return encode_stream(operation, self.edit_events(split_response(operation, response)))

    def _route(self, path, body):
        match _get_operation(path):
            case "converse" | "converse-stream":
                return respond_to_converse(self, path.split("/")[2], body)
            case "messages":
                return respond_to_messages(self, body)
            case "generateContent" | "streamGenerateContent":
                return respond_to_gemini(self, body)
            case "completions":
                return respond_to_chat(self, body)
            case "responses":
                return respond_to_responses(self, body)
        token_count = count_tokens(body)  # for one of the counting endpoints
        key = (
            "inputTokens" if path.startswith("/model/") else "totalTokens" if ":" in path else "input_tokens"
        )
        return {key: token_count}


@contextmanager
def start_provider_server():
    """Yield a running server, and the environment that puts it behind every model name."""
    with start_model_server(ProviderServer) as server:
        environment = {"AWS_ENDPOINT_URL_BEDROCK_RUNTIME": server.url}
        for provider in PROVIDERS.values():
            if provider.key_variable:
                environment |= {provider.key_variable: API_KEY, provider.base_url_variable: server.url}
        yield server, environment


@pytest.fixture
def providers(monkeypatch):
    """The server of every model name. The test fails if a request broke a provider's rule."""
    with start_provider_server() as (server, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield server
        assert server.violations == []
