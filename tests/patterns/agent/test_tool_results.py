from base64 import b64encode, urlsafe_b64encode
from contextlib import closing

import pytest
from pydantic import BaseModel

from handrail import Agent, File, McpServer, Workflow
from handrail.models.base import Document, Image, ModelError
from handrail.testing import ScriptedModel, tool_call
from tests.support.mcp_commands import COMMAND

PNG, PDF, WAV = b"\x89PNG chart", b"%PDF-1.4 invoice", b"RIFF\0\0"


def run_agent(engine, model, *tools):
    return engine.run(Workflow("reading", Agent("reader", prompt="Read.", tools=tools, model=model)))


def list_file_data(message):
    return [block.data for block in message.content if isinstance(block, Image | Document)]


def build_blob(uri, media_type, data):
    resource = {"uri": uri, "mimeType": media_type, "blob": b64encode(data).decode()}
    return {"type": "resource", "resource": resource}


def test_mcp_result_reaches_the_model_with_every_part(engine):
    content = [
        {"type": "text", "text": "2 crates"},
        {"type": "image", "mimeType": "image/png", "data": b64encode(PNG).decode()},
        {"type": "audio", "mimeType": "audio/wav", "data": b64encode(WAV).decode()},
        {"type": "resource_link", "uri": "shelf://aisle-4", "name": "aisle", "description": "north wing"},
        {"type": "resource", "resource": {"uri": "shelf://memo", "text": "fragile"}},
        build_blob("shelf://invoice", "application/pdf", PDF),
        build_blob("shelf://weights", "application/json", b'{"kg": 731}'),
    ]
    result = {"content": content, "structuredContent": {"crates": ["K-9"]}}
    model = ScriptedModel(*(tool_call("echo", result={**result, "isError": e}) for e in (False, True)), "ok")
    with closing(McpServer(COMMAND)) as server:
        assert run_agent(engine, model, server).output == "ok"
    for request, is_error in zip(model.requests[1:], (False, True), strict=True):
        message = request.messages[-1]
        assert (message.content[0].error, list_file_data(message)) == (is_error, [PNG, WAV, PDF])
        for expected in (
            "2 crates",
            "K-9",
            "shelf://aisle-4",
            "north wing",
            "shelf://memo",
            "fragile",
            "731",
        ):
            assert expected in message.text


def test_mcp_result_survives_nonstandard_base64_and_long_resources(local_engine):
    image = PNG + b"\xfb\xff\xfe\xfb\xef"
    encodings = [
        urlsafe_b64encode(image).decode().rstrip("="),
        f"data:image/png;base64,{b64encode(image).decode()}",
        "not base64!",
    ]
    content = [
        {"type": "resource", "resource": {"uri": "shelf://log", "text": "x" * 11_000}},
        *({"type": "image", "mimeType": "image/png", "data": data} for data in encodings),
        {"type": "text", "text": "paid 7"},
    ]
    model = ScriptedModel(tool_call("echo", result={"content": content}), "ok")
    with closing(McpServer(COMMAND)) as server:
        run_agent(local_engine, model, server)

    message = model.requests[1].messages[-1]
    assert (message.content[0].error, list_file_data(message)) == (False, [image, image])
    assert message.text.index("not base64!") < message.text.index("paid 7") < message.text.index("xxx")


def test_tool_file_is_attached_once_and_removed_when_the_context_is_full(local_engine):
    def draw() -> list[File]:
        return [File.create(PNG, "chart.png")]

    model = ScriptedModel(tool_call("draw"), tool_call("draw"), ModelError("context", "too long"), "ok")
    assert run_agent(local_engine, model, draw).output == "ok"
    attached = [[data for message in r.messages for data in list_file_data(message)] for r in model.requests]
    assert attached == [[], [PNG], [PNG], []]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_text_file_reaches_the_model_as_utf8(local_engine, encoding):
    text, model = "Die Gebühr für die Rückgabe der Schlüssel ist überfällig.", ScriptedModel("ok")
    workflow = Workflow("reading", Agent("reader", prompt="Read.", input=File, model=model))
    local_engine.run(workflow, local_engine.upload(workflow, text.encode(encoding), "letter.txt"))
    assert list_file_data(model.requests[0].messages[0]) == [text.encode()]


class Page(BaseModel):
    lines: list[str]


def test_tool_result_with_a_lone_surrogate_is_kept(engine):
    def read_page() -> Page:
        return Page(lines=["total 40 \udc00"])

    model = ScriptedModel(tool_call("read_page"), "ok")
    run_agent(engine, model, read_page)
    assert model.requests[1].messages[-1].text == '{"lines":["total 40 \ufffd"]}'
