import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import pytest

from handrail import Actor, Agent, Approval, McpServer, Secret, Workflow
from handrail.runtime.plan import Signal
from handrail.testing import ScriptedModel, tool_call
from tests.support.mcp_commands import COMMAND


def build_stock_agent(model, server):
    return Workflow("keeper", Agent("keeper", prompt="Mind the shelf.", tools=[server], model=model))


def get_badge_result(engine, server):
    model = ScriptedModel(tool_call("badge"), "done")
    assert engine.run(build_stock_agent(model, server)).output == "done"
    return model.requests[1].text


def test_mcp_command_receives_a_secret(local_engine, monkeypatch):
    with closing(McpServer(COMMAND, env={"KEY": Secret("warehouse-token")})) as server:
        assert "WAREHOUSE_TOKEN" in local_engine.run(build_stock_agent(ScriptedModel(), server)).error.message
        monkeypatch.setenv("WAREHOUSE_TOKEN", "letmein-123")
        assert "321-niemtel" in get_badge_result(local_engine, server)


def test_mcp_stdio_server_keeps_its_state_and_approvals(engine):
    model = ScriptedModel(
        [tool_call("stock", item="bolt"), tool_call("stock", item="nut")],
        tool_call("shelf_take", item="bolt", count=2),
        tool_call("stock", item="bolt"),
        "done",
    )
    approvals = {"shelf.take": Approval("release", roles=["manager"])}
    with closing(
        McpServer(COMMAND, only=["stock", "shelf.take"], repeatable=["stock"], approvals=approvals)
    ) as server:
        run = engine.run(build_stock_agent(model, server))
        [task] = engine.tasks(run_id=run.id)
        assert task.data == {"item": "bolt", "count": 2}
        assert engine.answer(task.id, Signal("approve", Actor("manager-1", ("manager",)))).output == "done"
    assert [spec.name for spec in model.requests[0].tools] == ["stock", "shelf_take"]
    found, missing = model.requests[1].messages[-1].content
    assert (found.text, missing.error) == ("12", True)
    assert "we do not carry nut" in missing.text
    assert model.requests[3].messages[-1].text == "10"


def test_mcp_server_restarts_after_a_crash(local_engine):
    model = ScriptedModel(tool_call("crash"), tool_call("stock", item="bolt"), "done")
    with closing(McpServer(COMMAND)) as server:
        assert local_engine.run(build_stock_agent(model, server)).output == "done"
    assert model.requests[1].messages[-1].content[0].error
    assert model.requests[2].messages[-1].text == "12"


def test_mcp_http_server_works_and_rejects_a_misspelt_approval(local_engine, monkeypatch):
    monkeypatch.setenv("WAREHOUSE_TOKEN", "letmein-123")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, model = f"http://127.0.0.1:{port}/mcp", ScriptedModel(tool_call("stock", item="bolt"), "done")
    with subprocess.Popen([*COMMAND, str(port)]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.05)
            with closing(McpServer(url, token=Secret("warehouse-token"))) as server:
                assert local_engine.run(build_stock_agent(model, server)).output == "done"
                assert "321-niemtel reraeB" in get_badge_result(local_engine, server)
            with closing(
                McpServer(url, approvals={"take": Approval("release", roles=["manager"])})
            ) as server:
                assert "has no tool take" in local_engine.run(build_stock_agent(model, server)).error.message
        finally:
            process.kill()
    assert model.requests[1].messages[-1].text == "12"


def test_mcp_startup_failure_fails_the_run_with_the_cause(local_engine):
    run = local_engine.run(build_stock_agent(ScriptedModel(), McpServer("/no/such/program --flag")))
    assert run.error.type == "McpError"
    assert "No such file" in run.error.message


def test_mcp_command_imports_from_the_lambda_layer(local_engine, monkeypatch, tmp_path):
    (tmp_path / "layer_package.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)  # as Lambda's runtime adds /opt/python
    monkeypatch.setenv("LAMBDA_TASK_ROOT", str(tmp_path))
    program = f"import layer_package, runpy; runpy.run_path({COMMAND[1]!r}, run_name='__main__')"

    with closing(McpServer([sys.executable, "-c", program], env={"KEY": "abc"})) as server:
        assert "cba" in get_badge_result(local_engine, server)


class SessionHandler(BaseHTTPRequestHandler):
    """Streamable HTTP with sessions, as in protocol version 2025-06-18."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server, session = self.server, self.headers["Mcp-Session-Id"]
        if request["method"] == "initialize":
            server.sessions.add(session := uuid4().hex)
            info = {"name": "warehouse", "version": "1"}
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}
        elif session not in server.sessions:
            return self.send_json(server.expired_status if session else 400)
        elif "id" not in request:
            return self.send_json(202)
        elif request["method"] == "tools/list":
            result = {"tools": [{"name": "ship", "inputSchema": {"type": "object"}}]}
        else:
            server.shipped.append(order := request["params"]["arguments"]["order"])
            if order == "failing":
                return self.send_json(500)
            result = {"content": [{"type": "text", "text": "shipped"}]}
        return self.send_json(200, {"jsonrpc": "2.0", "id": request["id"], "result": result}, session)

    def send_json(self, status, body=None, session=None):
        data = json.dumps(body).encode() if body else b""
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        if session:
            self.send_header("Mcp-Session-Id", session)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.send_json(405)

    do_DELETE = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def session_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), SessionHandler) as server:
        server.sessions, server.shipped, server.expired_status = set(), [], 404
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with closing(McpServer(f"http://127.0.0.1:{server.server_port}/mcp")) as server.tools:
            yield server
        server.shutdown()


def ship_orders(engine, server, *orders):
    """Call the tool once for each order, in one turn, and return whether each call failed."""
    model = ScriptedModel([tool_call("ship", order=order) for order in orders], "done")
    assert engine.run(build_stock_agent(model, server.tools)).output == "done"
    return [result.error for result in model.requests[1].messages[-1].content]


def test_mcp_expired_session_is_reopened_for_concurrent_calls(engine, session_server):
    ship_orders(engine, session_server, "a")
    session_server.sessions.clear()

    assert ship_orders(engine, session_server, "b", "c", "d") == [False] * 3
    assert sorted(session_server.shipped) == ["a", "b", "c", "d"]
    assert len(session_server.sessions) == 1


def test_mcp_call_that_may_have_taken_effect_is_not_repeated(local_engine, session_server):
    assert ship_orders(local_engine, session_server, "failing") == [True]
    assert ship_orders(local_engine, session_server, "a") == [False]
    assert session_server.shipped == ["failing", "a"]
    assert len(session_server.sessions) == 1


def test_mcp_session_that_expires_with_status_400_is_reopened_for_the_next_call(local_engine, session_server):
    ship_orders(local_engine, session_server, "a")
    session_server.sessions.clear()
    session_server.expired_status = 400

    assert ship_orders(local_engine, session_server, "b") == [True]
    assert ship_orders(local_engine, session_server, "c") == [False]
    assert session_server.shipped == ["a", "c"]
