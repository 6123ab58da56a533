"""`handrail serve`, including its background work."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from handrail import Workflow
from handrail.api import pages
from handrail.api.local import ServingEngine
from handrail.api.server import Server
from handrail.api.stack import StackEngine
from handrail.testing import skip_time
from tests.api import shop
from tests.api.clients import START, create_client, start_serve_command
from tests.support.intents import build_desk_workflow
from tests.support.polling import wait_until

PROJECT = """
import pathlib, time
from handrail import Chain, Router, Workflow

def first(order: dict) -> dict:
    with open("calls", "a") as calls:
        calls.write("x")
    return order

def slow(order: dict) -> str:
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    return "done"

def small(order: dict) -> str: return "small"
def large(order: dict) -> str: return "large"

patient = Workflow("patient", Chain(first, slow))
sizes = Workflow("sizes", Router("routes.csv", routes={"small": small, "large": large}))
"""


@contextmanager
def start_server(engine):
    with Server(engine) as server:
        yield create_client(server.url, server.token)


def test_serve_recovers_interrupted_runs_and_reloads_rules(tmp_path):
    (tmp_path / "statemachines").mkdir()
    (tmp_path / "statemachines/flows.py").write_text(PROJECT)
    table = tmp_path / "statemachines/routes.csv"
    table.write_text((shop.HERE / "routes.csv").read_text())
    with start_serve_command(tmp_path, "--as", "manager-1", "--role", "manager") as (_, output):
        api = create_client(output["url"], output["token"])
        assert api.get("/me").json["roles"] == ["manager"]
        assert api.post("/workflows/patient/runs", {}, id="r", wait=0.05).json["status"] == "running"
        wait_until(lambda: api.get("/runs/r").json["step"] == "slow")
        assert api.post("/runs/r/resume").status == 409

    (tmp_path / "go").touch()
    with start_serve_command(tmp_path, HANDRAIL_TOKEN="chosen") as (process, output):
        assert "chosen" not in str(output)
        api = create_client(output["url"], "chosen")
        assert api.get("/runs/r", wait=20).json["output"] == "done"
        assert (tmp_path / "calls").read_text() == "x"

        def request_size():
            return api.post("/workflows/sizes/runs", {"value": 70}, wait=20).json["output"]

        assert request_size() == "small"
        table.write_text(table.read_text().replace("100", "50"))
        wait_until(lambda: request_size() == "large")
        process.terminate()
        assert process.wait(20) == 0


def test_serve_fires_timers_without_a_request(local_api):
    local_api.post("/workflows/parcels/runs", {}, id="p", wait=20)
    local_api.post("/runs/p/events", {"event": "ship"}, wait=20)
    skip_time(3601)
    wait_until(lambda: local_api.get("/runs/p").json["status"] == "completed")


def test_serve_queues_runs_but_not_requests(tmp_path):
    go, seen = threading.Event(), []

    def wait_for_release(number: int) -> int:
        seen.append(number)
        go.wait(20)
        return number

    with (
        ServingEngine(tmp_path / "db", [Workflow("w", wait_for_release)], workers=2) as engine,
        start_server(engine) as api,
    ):
        with ThreadPoolExecutor(12) as pool:
            started = list(pool.map(lambda n: api.post("/workflows/w/runs", n, id=n).json, [*range(12)] * 3))
        assert [(run["id"], run["status"]) for run in started] == [(str(n), "running") for n in range(12)] * 3
        assert not any(run["interrupted"] for run in api.get("/runs").json["items"])
        go.set()
        assert (
            [api.get(f"/runs/{n}", wait=20).json["output"] for n in range(12)] == sorted(seen) == [*range(12)]
        )


def test_serve_checks_token_host_and_origin(tmp_path):
    with ServingEngine(tmp_path / "db", shop.WORKFLOWS) as engine, start_server(engine) as api:
        assert api.get("/runs").status == 200
        assert api.as_anonymous().get("/runs").headers["www-authenticate"] == "Bearer"
        assert api.get("/runs", headers={"authorization": "Bearer é"}).status == 401
        for headers in ({"host": "other.example"}, {"origin": "https://other.example"}, {"origin": "null"}):
            assert api.post(START, {"value": 1}, headers=headers).status == 403
        assert api.get("/runs").json["items"] == []


@pytest.mark.parametrize(
    ("body", "status", "says"),
    [
        (b"", 422, "valid dictionary"),
        (b'{"value": 1,}', 400, "body.json:1"),
        (b'{"value": 1, "value": 2}', 400, "appears twice"),
        (b'{"value": 1, "card": "\xff"}', 400, "UTF-8"),
        (b'{"value": 1, "card": "\\ud800"}', None, ""),
        (b'{"\\ud800": 1, "\\ud800": 1}', 400, ""),
        (b"[" * 5000 + b"]" * 5000, 413, "100 levels"),
        (b"[" * 10**6, 413, "100 levels"),
        (b" " * (4 * 2**20 + 1), 413, "4 MB"),
    ],
    ids=range(9),
)
def test_serve_rejects_an_invalid_body(local_api, body, status, says):
    reply = local_api.post(START, body)
    assert reply.status in ([status] if status else [400, 422])
    assert says in reply.json["detail"]
    assert local_api.get("/runs").json["items"] == []


def test_serve_never_imports_a_name_from_a_path(local_api):
    assert local_api.get("/workflows/setup.py:x/rules").status == 404
    assert local_api.get("/workflows/triage/rules").status == 404  # the project has it, and it is not served


def test_serve_returns_the_console_assets(api, tmp_path, monkeypatch):
    (tmp_path / "console").mkdir()
    (tmp_path / "console/index.html").write_text("<p>page")
    (tmp_path / "private.txt").write_text("private")
    monkeypatch.setattr(pages, "CONSOLE", tmp_path / "console")
    browser = api.as_anonymous()
    page = browser.get("/", code="1", state="2")
    assert (page.content, page.headers["content-type"]) == (b"<p>page", "text/html")
    assert page.headers["content-security-policy"].endswith("connect-src 'self' https://id.example.com")
    assert browser.get("/", headers={"if-none-match": page.headers["etag"]}).status == 304
    link = browser.get("/callbacks/any", headers={"accept": "text/html"})
    assert (link.content, link.headers["referrer-policy"]) == (page.content, "no-referrer")
    assert browser.get("/console/../private.txt").status == 404


def test_serve_labels_queued_texts(tmp_path):
    texts, router = "/workflows/desk/intents/texts", "desk.topic"
    with (
        ServingEngine(tmp_path / "db", [build_desk_workflow(), shop.orders]) as engine,
        start_server(engine) as api,
    ):
        for text in ("vanilla", "zebra"):
            api.post("/workflows/desk/runs", text, wait=20)
        assert api.get("/workflows/desk/intents").json["items"][0]["router"] == router
        zebra, vanilla = api.get(texts, router=router).json["items"]
        assert api.get("/workflows/orders/intents/texts", router=router).status == 404
        assert api.post(f"{texts}/{vanilla['id']}", {"label": "biling"}, router=router).status == 422
        assert api.post(f"{texts}/{vanilla['id']}", {"label": "billing"}, router=router).status == 200
        assert api.request("DELETE", f"{texts}/{zebra['id']}", router=router).status == 200
        assert api.get(texts, router=router).json["items"] == []
        assert b'"vanilla","billing"' in api.get("/workflows/desk/intents/examples", router=router).content


def test_serve_serving_a_stack_shows_each_run_as_its_release_has_it(aws_engine):
    def return_number(number: int) -> int:
        return number

    def return_text(text: str) -> str:
        return text

    aws_engine.deploy(Workflow("w", return_number))
    with start_server(StackEngine(aws_engine.settings)) as api:
        assert api.post("/workflows/w/runs", 1, id="old", wait=20).json["output"] == 1
        aws_engine.deploy(Workflow("w", return_text))
        assert [each["name"] for each in api.get("/workflows").json["items"]] == ["w"]
        assert api.get("/workflows/w").json["input_schema"] == {"type": "string"}
        assert api.get("/runs/old/definition").json["input_schema"] == {"type": "integer"}
