"""How OpenAI-compatible servers and gateways deviate from OpenAI's own behaviour."""

import socket
import threading
import time
from contextlib import suppress

import pytest

from handrail import Agent, Workflow
from handrail.models.base import Image, Message, ModelError, Request
from handrail.models.openai import OpenAIModel
from tests.support.model_server import build_openai_reply

AGENT_WORKFLOW = Workflow("asking", Agent("ask", prompt="Say it.", model="openai:odd", backoff=0))


@pytest.mark.parametrize("finish", ["max_tokens", "error", "abort"])
def test_openai_model_rejects_a_partial_reply(local_engine, server, finish):
    server.replies = [build_openai_reply("Half a sen", finish=finish), build_openai_reply("Whole.")]
    assert local_engine.run(AGENT_WORKFLOW).output == "Whole."


def test_openai_model_joins_content_parts(local_engine, server):
    server.replies = [
        build_openai_reply([{"type": "thinking", "thinking": []}, {"type": "text", "text": "Yes."}])
    ]
    assert local_engine.run(AGENT_WORKFLOW).output == "Yes."


def test_openai_model_reports_an_error_sent_with_status_200(local_engine, server):
    server.replies = [{"error": {"code": 402, "message": "Insufficient credits"}}]
    error = local_engine.run(AGENT_WORKFLOW).error
    assert (error.details["fault"], len(server.bodies)) == ("quota", 1)
    assert "Insufficient credits" in error.message


@pytest.mark.parametrize(("blanks", "fault"), [(1000, "timeout"), (1, "unavailable")])
def test_openai_model_handles_a_slow_or_interrupted_reply(blanks, fault):
    def send_slowly():
        with listener.accept()[0] as client, suppress(OSError):
            client.recv(65536)
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n")
            for _ in range(blanks):
                client.sendall(b" ")
                time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_slowly, daemon=True).start()
        model = OpenAIModel("odd", base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", api_key="none")
        with pytest.raises(ModelError) as raised:
            model.complete(Request([Message.user("Hello")], timeout=0.3 if fault == "timeout" else 30))
    assert (raised.value.fault, raised.value.billed) == (fault, True)


def test_token_bound_covers_the_most_expensive_image(server):
    request = Request([Message.user(Image(b"png", "image/png"))])
    assert OpenAIModel("gpt-4o-mini").estimate_max_input_tokens(request) > 2833 + 8 * 5667
