from string import Template

import pytest
from pydantic import BaseModel

from handrail import Agent, IntentRouter, Pass, Workflow
from handrail.errors import DefinitionError
from handrail.testing import ScriptedModel, tool_call


class Ticket(BaseModel):
    team: str


async def fetch_instructions(ticket):
    return ticket.team


def build_workflow(model=None, **options):
    return Workflow("desk", Agent("desk", **{"prompt": "Help.", "input": Ticket, "model": model, **options}))


@pytest.mark.parametrize(
    "source", ["Team {team}", lambda ticket: f"Team {ticket.team}", lambda: "Team {input}"]
)
def test_instructions_and_prompt_are_rendered_once_for_every_turn(engine, source):
    def ping() -> str:
        return "pong"

    model = ScriptedModel(tool_call("ping"), "done")
    engine.run(build_workflow(model, instructions=source, prompt=source, tools=[ping]), {"team": "{input}"})
    assert [request.system for request in model.requests] == ["Team {input}"] * 2
    assert model.requests[0].messages[0].text == "Team {input}"


@pytest.mark.parametrize(
    "source", ["{teem}", "{{ team }}", Template("$team"), ["Be brief."], fetch_instructions, lambda a, b: ""]
)
def test_instructions_that_cannot_be_rendered_are_a_definition_error(source):
    with pytest.raises(DefinitionError, match="instructions"):
        build_workflow(instructions=source)


def test_instructions_function_must_return_text(local_engine):
    run = local_engine.run(build_workflow(ScriptedModel(), instructions=lambda: None), {"team": "a"})
    assert "instructions= function returned NoneType" in run.error.message


@pytest.mark.parametrize("prompt", ["Classify {input}", lambda text: text])
def test_intent_router_rejects_a_prompt_that_it_would_not_render(prompt):
    with pytest.raises(DefinitionError, match="plain text"):
        Workflow("desk", IntentRouter("desk", routes={"billing": Pass()}, prompt=prompt))
