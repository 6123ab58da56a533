"""A model server on loopback that implements OpenAI's and Bedrock's protocols, and records requests."""

import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import pytest

from tests.support.json_handler import JsonHandler


class Server(ThreadingHTTPServer):
    """`respond(body)` returns a JSON body, or (status, body, headers). By default, the next of `replies`."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies, self.bodies, self.paths, self.headers = [], [], [], []

    def respond(self, body):
        return self.replies.pop(0)

    def dispatch(self, path, headers, body):
        return self.respond(body)


class Handler(JsonHandler):
    def do_POST(self):
        try:
            body = self.read_json()
        except ValueError:  # the client was killed while it wrote
            return
        self.server.bodies.append(body)
        self.server.paths.append(self.path)
        self.server.headers.append(self.headers)
        reply = self.server.dispatch(self.path, self.headers, body)
        status, content, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        self.send_json(status, content, headers)


@contextmanager
def start_model_server(server_type=Server):
    with server_type() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def build_openai_reply(text=None, calls=(), finish="stop", tokens=(20, 5), **message):
    if calls:
        message["tool_calls"] = [
            {"id": f"id{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(calls)
        ]
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish}
    return {"choices": [choice], "usage": {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}}


def build_bedrock_reply(*content, stop="end_turn"):
    usage = {"inputTokens": 20, "outputTokens": 5, "totalTokens": 25}
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": stop,
        "usage": usage,
    }


def list_usages(engine, run):
    return [record.info["usage"] for record in engine.journal(run.id) if "usage" in record.info]


def count_used_tokens(engine, run):
    return sum(usage["input_tokens"] + usage["output_tokens"] for usage in list_usages(engine, run))


@pytest.fixture
def server(monkeypatch):
    """A model server behind every `openai:` and `bedrock:` name."""
    with start_model_server() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "sk-a-test-key")
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", server.url)
        yield server
