"""A conversation's graph has its agents and their tools, and none of its internal nodes."""

from handrail import Agent, IntentRouter
from handrail.definition.graph import build_graph
from handrail.engines.timeline import build_timeline
from handrail.testing import tool_call
from tests.support.conversations import ALICE, BILLING_AGENT, SUPPORT, build_chat, track
from tests.support.intents import EXAMPLES

CLERK = Agent("clerk", tools=[track])


def list_edges(workflow):
    graph = build_graph(workflow.plan)
    names = {node["id"]: node["name"] for node in graph["nodes"]}
    return {(names[edge["from"]], names[edge["to"]], edge["label"]) for edge in graph["edges"]}


def test_graph_of_one_agent_is_a_loop_through_the_conversation():
    assert list_edges(build_chat(CLERK, name="helpdesk")) == {
        ("start", "helpdesk", None),
        ("helpdesk", "clerk", None),
        ("clerk", "helpdesk", None),
        ("helpdesk", "end", None),
    }


def test_graph_shows_handoffs_and_routes():
    router = IntentRouter(
        "triage", examples=EXAMPLES, routes={"delivery": CLERK, "billing": BILLING_AGENT}, model="none"
    )

    edges = list_edges(build_chat(router, handoffs=[SUPPORT]))

    assert {("clerk", "billing", None), ("conversation", "reply", None)} <= edges
    assert {target for _, target, label in edges if label == "billing"} == {"billing"}
    assert {source for source, *_ in edges}.isdisjoint({"dispatch", "wait", "enter", "read_text", "assign"})


def test_branches_have_the_names_of_the_agent_and_the_conversation(local_engine, model):
    model.add(tool_call("refund", amount=150), tool_call("transfer_to_support"))
    local_engine.run(build_chat(handoffs=[SUPPORT]), "Refund 150", run_id="c-1", actor=ALICE)

    local_engine.send("c-1", "message", "A person, please")

    events = build_timeline(local_engine, "c-1")
    segments = {name for event in events if event["lane"] for name in (event["step"] or "").split("/")}
    assert {"conversation", "clerk", "reply"} <= segments
    assert "pending" not in segments
    assert {event["step"] for event in events if event["kind"] == "forked"} == {"conversation/pending"}
