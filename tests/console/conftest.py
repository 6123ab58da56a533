import pytest
from playwright.sync_api import expect

from handrail import Actor, LocalEngine
from handrail.api.local import ServingEngine
from handrail.api.server import Server
from tests.console.seed import WORKFLOWS, override_resources, seed

MANAGER = Actor("manager-1", ("manager", "adjuster", "doctor"))


@pytest.fixture
def seeded(tmp_path):
    """An engine on the store that the console shows."""
    with override_resources(), LocalEngine(tmp_path / "runs.db", WORKFLOWS) as engine:
        seed(engine)
        yield engine


@pytest.fixture
def backend(seeded):
    with ServingEngine(seeded.store.path, WORKFLOWS) as engine:
        yield engine


@pytest.fixture
def server(backend):
    with Server(backend, actor=MANAGER) as serving:
        yield serving


@pytest.fixture
def visit(server, page):
    """Opens the link that `handrail serve` prints, and yields a function that opens a deep link."""
    page.goto(f"{server.url}/#token={server.token}")
    expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
    yield lambda address: page.goto(f"{server.url}/#/{address}")
    page.goto("about:blank")
