"""An evaluation executes only what is pure, and leaves the store unchanged."""

from contextlib import closing
from typing import Annotated

import pytest

from handrail import (
    Agent,
    Approval,
    Budget,
    Chain,
    McpServer,
    RateLimit,
    Router,
    Workflow,
    evaluate,
    resource,
    step,
    tool,
)
from handrail.errors import DefinitionError
from handrail.testing import ScriptedModel, tool_call
from tests.support.evaluation import get_only_case
from tests.support.mcp_commands import COMMAND


def dump_store(engine):
    database = engine.store._database
    tables = database.query("SELECT name FROM sqlite_master WHERE type = 'table'")
    return {name: database.query(f"SELECT * FROM {name}") for (name,) in tables}


def test_pure_steps_and_tools_run_and_others_do_not(engine):
    calls = []

    def look_up() -> str:
        calls.append("look_up")
        return "paid"

    def measure(text: str) -> int:
        calls.append("measure")
        return len(text)

    def send(length: int) -> int:
        calls.append("send")
        return length

    model = ScriptedModel(lambda request: "ok" if len(request.messages) > 1 else tool_call("look_up"))
    agent = Agent("clerk", prompt="Go.", tools=[tool(look_up, pure=True)], model=model)
    flow = Workflow("mixed", Chain(agent, step(measure, pure=True), send))
    engine.run(flow)
    calls.clear()

    assert (evaluate(flow, engine).ok, calls) == (True, ["look_up", "measure"])


def test_evaluation_does_not_change_the_store_or_shared_limits(local_engine):
    model = ScriptedModel(lambda request: "text")
    agent = Agent("writer", prompt="Go.", model=model, limits=[RateLimit("api", 1, per=3600)])
    flow = Workflow("writing", agent, budget=Budget(calls=1, window="day"))
    local_engine.run(flow)
    before = dump_store(local_engine)

    assert evaluate(flow, local_engine, repeat=2).ok
    assert (len(model.requests), dump_store(local_engine) == before) == (3, True)


def test_router_with_a_resource_keeps_its_recorded_route(sampled_engine):
    connections = []

    def select_route(n: int, database: Annotated[int, resource(lambda: connections.append(1) or 1)]) -> bool:
        return n > database

    def return_number(n: int) -> int:
        return n

    flow = Workflow(
        "routing",
        Router(select_route, routes={True: return_number, False: step(return_number, name="other")}),
    )
    sampled_engine.run(flow, 5)

    report = evaluate(flow, sampled_engine)
    assert (report.ok, report.after.route_shares, connections) == (True, {"select_route": {"True": 1}}, [1])


def test_new_failure_runs_no_compensation(sampled_engine):
    effects = []

    def build_workflow(divisor):
        def reserve(n: int) -> int:
            return n

        def release(n: int) -> None:
            effects.append(n)

        @step(pure=True)
        def compute_quotient(n: int) -> int:
            return n // divisor

        return Workflow("dividing", Chain(step(reserve, compensate=release), compute_quotient))

    sampled_engine.run(build_workflow(1), 4)
    verdict, [difference] = get_only_case(evaluate(build_workflow(0), sampled_engine))
    assert (verdict, effects) == ("regressed", [])
    assert difference.startswith(
        "compute_quotient: the status changed: completed -> failed (ZeroDivisionError"
    )


def test_cancelled_run_reproduces_without_compensating(engine):
    effects = []

    def reserve(n: int) -> int:
        return n

    def release(n: int) -> None:
        effects.append(n)

    flow = Workflow("booking", Chain(step(reserve, compensate=release), Approval("ok", roles=["manager"])))
    engine.cancel(engine.run(flow, 4).id)
    assert (get_only_case(evaluate(flow, engine)), effects) == (("same", []), [4])


def test_mcp_server_is_not_started_unless_it_has_pure(sampled_engine, tmp_path):
    def respond_with_stock_call(request):
        assert "How many are on the shelf." in str(request.tools)
        return tool_call("stock", item="bolt") if len(request.messages) == 1 else request.messages[-1].text

    def build_workflow(server):
        return Workflow(
            "keeper",
            Agent("keeper", prompt="Count.", tools=[server], model=ScriptedModel(respond_with_stock_call)),
        )

    with closing(McpServer(COMMAND)) as server:
        assert sampled_engine.run(build_workflow(server)).output == "12"

    missing_command = [str(tmp_path / "no-such-server")]
    assert get_only_case(evaluate(build_workflow(McpServer(missing_command)), sampled_engine)) == ("same", [])
    report = evaluate(build_workflow(McpServer(missing_command, pure=["stock"])), sampled_engine)
    assert "McpError" in get_only_case(report)[1][-1]


@pytest.mark.parametrize("options", [{"pure": "yes"}, {"pure": True, "once": True}])
def test_pure_option_rejects_contradictions(options):
    with pytest.raises(DefinitionError, match="pure="):
        Workflow("checked", step(lambda n: n, input=int, output=int, name="return_number", **options))
