import pytest

from handrail import Actor, Agent, Approval, Loop, Sensitive, Violation, Workflow, step, tool
from handrail.engines.replay import replay
from handrail.testing import ScriptedModel, tool_call

LOOK_UP, REFUND = tool_call("look_up"), tool_call("refund", amount=20)


def build_workflow(model, effects, wrap=lambda function: function, **options):
    def look_up() -> str:
        effects.append("look_up")
        return "paid 20"

    def refund(amount: int) -> str:
        effects.append(amount)
        return "sent"

    agent = Agent("clerk", prompt="Go.", tools=[look_up, wrap(refund)], model=model, **options)
    return Workflow("refunds", agent)


@pytest.mark.parametrize("wrap", [lambda function: function, step(once=True)], ids=["inline", "lane"])
def test_replay_compares_all_tool_calls_and_executes_none(engine, wrap):
    effects, model = [], ScriptedModel(LOOK_UP, REFUND, "done")
    run = engine.run(build_workflow(model, effects, wrap))

    model.add(LOOK_UP, tool_call("refund", amount="20"), "done")
    unchanged = replay(engine, run.id, "clerk")
    assert (unchanged.same, unchanged.times, unchanged.output) == (True, 1, "done")
    assert model.requests[-1].text == model.requests[2].text

    model.add(LOOK_UP, tool_call("refund", amount=999))
    changed = replay(engine, run.id, "clerk")
    assert (changed.same, changed.error.type) == (False, "ReplayDivergedError")
    assert changed.tool_calls[-1] == {"tool": "refund", "arguments": {"amount": 999}}
    assert changed.recorded.tool_calls[-1] == {"tool": "refund", "arguments": {"amount": 20}}

    for script in (["done"], [LOOK_UP, "done"], [REFUND, LOOK_UP, "done"]):
        model.add(*script)
        reordered = replay(engine, run.id, "clerk")
        assert (reordered.same, reordered.output) == (False, "done")
    assert effects == ["look_up", 20]


def test_replay_of_a_waiting_agent_does_not_change_the_run(local_engine):
    effects, model = [], ScriptedModel(LOOK_UP, REFUND, LOOK_UP, REFUND, "done")
    gate = tool(approval=Approval("sign_off", roles=["manager"]))
    run = local_engine.run(build_workflow(model, effects, gate))
    result = replay(local_engine, run.id, "clerk")
    assert (result.error.type, result.tool_calls) == ("ReplayDivergedError", result.recorded.tool_calls)
    [task] = local_engine.tasks(run_id=run.id)
    assert local_engine.approve(task.id, actor=Actor("manager-1", ("manager",))).output == "done"
    assert effects == ["look_up", 20]


def test_replay_reproduces_a_stopped_agent(local_engine):
    effects = []
    run = local_engine.run(build_workflow(ScriptedModel(lambda request: LOOK_UP), effects))
    result = replay(local_engine, run.id, "clerk")
    assert (result.same, result.error.type, effects) == (True, "AgentStoppedError", ["look_up"])


def test_replay_masks_private_arguments(local_engine):
    model = ScriptedModel(REFUND, "done", REFUND, "done", REFUND, "done")
    run = local_engine.run(build_workflow(model, [], input=Sensitive[str]), "card 4111")
    assert "20" not in str(replay(local_engine, run.id, "clerk").recorded.tool_calls)
    assert replay(local_engine, run.id, "clerk", reveal=True).tool_calls[0]["arguments"] == {"amount": 20}


def test_replay_counts_conversations_and_not_turns(local_engine):
    def check(number: int) -> list[Violation]:
        return [] if number == 2 else [Violation(error_code="LOW", field_path="$", actual=number)]

    def look_up() -> str:
        return "found"

    model = ScriptedModel(LOOK_UP, "1", LOOK_UP, "2", LOOK_UP, "1")
    fixer = Agent("fixer", prompt="Fix.", output=int, tools=[look_up], model=model)
    run = local_engine.run(Workflow("fixing", Loop(check, fixer)), 0)
    result = replay(local_engine, run.id, "fixer", nth=1)
    assert (result.same, result.times, len(result.recorded.tool_calls)) == (True, 2, 1)
