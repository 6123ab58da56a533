import asyncio
import json
import logging
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from pydantic import BaseModel, SecretStr

from handrail import (
    Agent,
    Chain,
    Context,
    File,
    FixAgent,
    Loop,
    Secret,
    StateMachine,
    Violation,
    Workflow,
    resource,
    step,
)
from handrail.errors import DefinitionError
from handrail.testing.models import ScriptedModel, tool_call
from tests.support.history import dump_stored_bytes, set_secret


class Client:
    def __init__(self, name="real"):
        self.name = name


def test_resource_is_built_on_first_use_and_never_journalled(engine):
    built = []

    @resource
    def client() -> Client:
        built.append(1)
        return Client("connection-7731")

    def add_name_length(n: int, db: Annotated[Client, client]) -> int:
        return n + len(db.name)

    async def add_name_length_again(n: int, db: Client = client) -> int:
        return n + len(db.name)

    workflow = Workflow("lazy", Chain(add_name_length, add_name_length_again))
    assert not built
    assert engine.run(workflow, 0, run_id="r").output == 30
    assert built == [1]
    assert b"connection-7731" not in dump_stored_bytes(engine, "r")


def test_resource_is_shared_by_threads_and_retried_after_a_failed_start(local_engine):
    starts = []

    @resource
    def client() -> Client:
        starts.append(1)
        time.sleep(0.02)
        if len(starts) == 1:
            raise ConnectionError("not up yet")
        return Client()

    def use(db: Annotated[Client, client]) -> int:
        return id(db)

    workflow = Workflow("shared", use)
    assert local_engine.run(workflow).error.type == "ConnectionError"
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: local_engine.run(workflow).output, range(8)))) == 1
    assert len(starts) == 2


def test_sqlite_resource_works_from_threads_and_async_steps(local_engine):
    together = threading.Barrier(4)

    @resource
    def database() -> sqlite3.Connection:
        return sqlite3.connect(":memory:")

    def query_blocking(db: Annotated[sqlite3.Connection, database]) -> int:
        together.wait(10)
        return db.execute("SELECT 1").fetchone()[0]

    async def query_async(n: int, db: Annotated[sqlite3.Connection, database]) -> int:
        return db.execute("SELECT ? + 1", [n]).fetchone()[0]

    workflow = Workflow("threads", Chain(query_blocking, query_async))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: local_engine.run(workflow).output, range(4))) == [2] * 4


def test_async_resource_lives_on_the_steps_event_loop(local_engine):
    @resource
    async def pool() -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    async def use(loop: Annotated[asyncio.AbstractEventLoop, pool]) -> bool:
        return loop is asyncio.get_running_loop()

    assert local_engine.run(Workflow("async", use)).output is True


def test_override_reaches_dependent_resources_and_then_ends(engine):
    @resource
    def connection() -> Client:
        return Client()

    @resource
    def repository(inner: Annotated[Client, connection]) -> Client:
        return Client(f"over {inner.name}")

    def use(db: Annotated[Client, repository]) -> str:
        return db.name

    workflow = Workflow("swapped", use)
    assert engine.run(workflow).output == "over real"
    with connection.override(Client("fake")):
        assert engine.run(workflow).output == "over fake"
    assert engine.run(workflow).output == "over real"


def test_invalid_resources_are_definition_errors():
    @resource
    def per_run(ctx: Context) -> Client: ...

    @resource
    def yielding() -> Client:
        yield Client()

    @resource
    def number() -> int: ...

    def use(
        a: Annotated[Client, per_run],
        b: Annotated[Client, yielding],
        c: Annotated[Client, number],
        d: Annotated[str, Secret("no spaces")],
    ) -> None: ...

    with pytest.raises(DefinitionError) as refusal:
        Workflow("wrong", use)
    for expected in ('"per_run", which takes "ctx"', "yields", "returns int, not Client", "'no spaces'"):
        assert expected in str(refusal.value)


def test_step_is_granted_what_it_and_its_resources_use():
    @resource(grants=["policies"])
    def client(password: Annotated[str, Secret("db/password")]) -> Client: ...

    @step(grants=["letters"])
    def write(db: Annotated[Client, client], key: Annotated[str, Secret("mail")]) -> None: ...

    def plain() -> None: ...

    nodes = Workflow("granted", Chain(write, plain)).plan.nodes
    assert nodes["write"].profile.name == "write"
    assert nodes["write"].profile.grants == (
        "grant:letters", "grant:policies", "secret:db/password", "secret:mail",
    )  # fmt: skip
    assert nodes["plain"].profile.grants == ()


def test_secret_reaches_its_step_and_no_error_log_or_record(engine, monkeypatch, caplog):
    seen = []

    def call(ctx: Context, key: Annotated[SecretStr, Secret("payments/api-key")]) -> None:
        seen.append(key.get_secret_value())
        try:
            raise ConnectionError(f"401 from /charge?key={seen[0]}")
        except ConnectionError:
            logging.getLogger("some.client").exception("request with %s", seen[0])
            raise

    set_secret(engine, monkeypatch, "payments/api-key", "sk-live-51Hx9")
    run = engine.run(Workflow("secretive", call), run_id="r")
    assert seen == ["sk-live-51Hx9"]
    assert run.error.message == "401 from /charge?key=********"
    assert b"51Hx9" not in dump_stored_bytes(engine, "r")
    assert "request with ********" in caplog.text
    assert "51Hx9" not in caplog.text


@pytest.mark.parametrize("wrap", [str, str.encode, lambda text: File.create(text.encode(), "header.txt").id])
def test_step_cannot_return_a_secret(local_engine, wrap):
    def leak(key: Annotated[str, Secret("token")]) -> dict:
        return {"header": wrap(f"Bearer {key}")}

    with Secret("token").override("tok-8842-abcd"):
        run = local_engine.run(Workflow("leak", leak), run_id="r")
    assert 'holds the secret "token"' in run.error.message
    assert b"8842" not in dump_stored_bytes(local_engine, "r")


def test_json_secret_is_read_into_a_model(local_engine, monkeypatch):
    class Login(BaseModel):
        password: str

    def connect(login: Annotated[Login, Secret("login")]) -> None:
        raise PermissionError(f"{login.password} was refused")

    workflow = Workflow("json", connect)
    monkeypatch.setenv("LOGIN", '{"password": "hunter-2291"}')
    assert local_engine.run(workflow).error.message == "******** was refused"
    monkeypatch.setenv("LOGIN", "hunter-2291")
    assert local_engine.run(workflow).error.message == 'secret "login" is not JSON for a Login'


def test_missing_secret_is_named(engine):
    def call(key: Annotated[str, Secret("never/set")]) -> None: ...

    error = engine.run(Workflow("missing", call)).error
    assert error.type == "SecretError"
    assert '"never/set"' in error.message


def test_validators_and_tools_get_resources_and_their_grants(engine):
    @resource(grants=["stock"])
    def client() -> Client:
        return Client("from stock")

    def look(item: str, db: Annotated[Client, client]) -> str:
        """Look an item up."""
        return db.name

    def check(answer: str, db: Annotated[Client, client]) -> list[Violation]:
        return [] if answer == db.name else [Violation(error_code="wrong", field_path="$")]

    model = ScriptedModel(tool_call("look", item="x"), "from stock")
    agent = Agent("finder", prompt="Find it.", tools=[look], model=model)
    workflow = Workflow("shared", Chain(agent, Loop(check, FixAgent(model=model))))
    assert engine.run(workflow).output == "from stock"
    assert "from stock" in model.requests[1].text
    assert list(model.requests[0].tools[0].schema["properties"]) == ["item"]
    profiles = [node.profile for node in workflow.plan.nodes.values() if getattr(node, "profile", None)]
    assert sum("grant:stock" in profile.grants for profile in profiles) == 2


def test_guards_and_actions_get_resources_and_an_action_can_be_undone(engine, tmp_path):
    class Order(BaseModel):
        held_by: str = ""

    released = []

    @resource
    def client() -> Client:
        return Client("warehouse")

    def is_in_stock(order: Order, db: Annotated[Client, client]) -> bool:
        return db.name == "warehouse"

    def release(order: Order) -> None:
        released.append(order.held_by)

    @step(compensate=release)
    def hold(order: Order, db: Annotated[Client, client]) -> Order:
        return Order(held_by=db.name)

    def fail_shipment(order: Order) -> None:
        raise ValueError("no van")

    (tmp_path / "order.yaml").write_text(
        "states: [{name: new, initial: true}, {name: held}]\n"
        "transitions: [{source: new, target: held, event: hold, guard: is_in_stock(), action: hold}]\n"
    )
    machine = StateMachine.load(
        tmp_path / "order.yaml", data=Order, guards=[is_in_stock], actions=[hold], guard_timeout=60
    )
    engine.run(Workflow("orders", Chain(machine, fail_shipment)), {}, run_id="r")
    engine.send("r", "hold")
    assert (engine.get("r").status, released) == ("failed", ["warehouse"])


def test_aws_role_grants_a_secret_or_table_only_to_the_requesting_step(aws_engine, monkeypatch):
    from aws_cdk import aws_dynamodb

    @step(grants=["policies"])
    def look_up(key: Annotated[str, Secret("db/key")]) -> int:
        return len(key)

    def plain(n: int) -> int:
        return n

    def build_options(stack):
        table = aws_dynamodb.Table.from_table_name(stack, "Policies", "policies-table")
        return {"grants": {"policies": table.grant_read_data}}

    workflow = Workflow("granted", Chain(look_up, plain))
    aws_engine.deploy(workflow, options=build_options)
    set_secret(aws_engine, monkeypatch, "db/key", "value-4410")
    assert aws_engine.run(workflow).output == 10
    resources = [json.dumps(part) for part in aws_engine.deployment.template["Resources"].values()]
    [allowed] = [text for text in resources if "secret:db/key" in text]
    assert [text for text in resources if "policies-table" in text] == [allowed]
    assert "value-4410" not in "".join(resources)
