"""The workflows of stores/0.1.0.json and stores/0.1.0.sqlite. Never change their shape."""

import hashlib
from pathlib import Path

from handrail import (
    Actor,
    Agent,
    Approval,
    Budget,
    Chain,
    Gathered,
    StateMachine,
    Swarm,
    WaitFor,
    Workflow,
    step,
    tool,
)
from handrail.testing import ScriptedModel, tool_call
from tests.chaos.builders import Box

STORE_DIRECTORY = Path(__file__).with_name("stores")
MANAGER = Actor("manager-1", ("manager",))


def noise(n: int) -> str:
    """Return a text that is too large for a DynamoDB item."""
    return "".join(hashlib.sha256(f"{n} {count}".encode()).hexdigest() for count in range(300))


def measure(text: str) -> int:
    return len(text)


def split(n: int) -> list[int]:
    return [n, n + 1]


def total(gathered: Gathered[int]) -> int:
    return sum(gathered.results)


def double(n: int) -> int:
    """Double a number."""
    return 2 * n


def count_push(box: Box) -> Box:
    return Box(n=box.n + 1)


def respond_with_tool_call(request):
    return tool_call("double", n=4) if len(request.messages) == 1 else request.messages[-1].text


def build_approval():
    return Approval("ok", roles=["manager"], timeout=None)


WORKFLOWS = {
    workflow.name: workflow
    for workflow in (
        Workflow("approval", Chain(noise, build_approval(), step(measure, once=True))),
        Workflow("swarm", Swarm(split, Chain(double, build_approval()), total, timeout=None)),
        Workflow("event", Chain(WaitFor("go", payload=int, timeout=None), double)),
        Workflow("door", StateMachine.load("stores/door.yaml", data=Box, actions=[count_push])),
        Workflow(
            "agent",
            Agent(
                "agent",
                prompt="Work.",
                tools=[tool(double, approval=build_approval())],
                model=ScriptedModel(respond_with_tool_call),
            ),
            budget=Budget(calls=2),
        ),
    )
}
OUTPUTS = {"approval": 19_200, "swarm": 6, "event": 10, "door": Box(n=2), "agent": "8"}


def finish(engine, run_id):
    for task in engine.tasks(run_id=run_id):
        engine.approve(task.id, actor=MANAGER)
    while events := engine.legal_events(run_id):
        engine.send(run_id, events[0], 5 if events == ["go"] else None, key=events[0], actor=MANAGER)
    return engine.get(run_id)
