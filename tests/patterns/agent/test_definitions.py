from decimal import Decimal
from functools import partial

import pytest

from handrail import Agent, Budget, Workflow, step
from handrail.errors import DefinitionError
from handrail.models.base import Reply, ToolCall
from handrail.runtime.lane import load_payload
from handrail.testing import ScriptedModel, tool_call, use_model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"system": "Be brief."}, 'has no option "system".* instructions'),
        ({"budget": 1000}, "takes a Budget"),
        ({"prompt": "{{ input }}"}, "would not be filled. Write {input}"),
        ({"prompt": "{{input}}"}, "would not be filled. Write {input}"),
        ({"prompt": "{input:.2f}"}, "would not be filled"),
        ({"prompt": "{input[0]}"}, "would not be filled"),
    ],
)
def test_agent_suggests_fixes_for_other_frameworks_idioms(options, message):
    with pytest.raises(DefinitionError, match=message):
        Workflow("asking", Agent("ask", **{"prompt": "Go.", **options}))


def test_tool_receives_a_decimal_with_every_digit(local_engine, monkeypatch):
    def refund(amount: Decimal) -> str:
        return f"sent {amount}"

    monkeypatch.setenv("HANDRAIL_MODEL", "openai:own")
    budget = Budget(dollars=1, prices={"openai:own": (Decimal("0.2"), Decimal("0.8"))})
    agent = Agent("clerk", prompt="Go.", tools=refund, model=None, budget=budget)
    model = ScriptedModel(Reply(calls=(ToolCall("1", "refund", '{"amount": 19.90}'),)), "done")
    with use_model(model):
        assert local_engine.run(Workflow("refunds", agent)).output == "done"
    assert model.requests[1].messages[-1].text == "sent 19.90"


def test_model_call_records_its_request(local_engine):
    agent = Agent("count", prompt="Count {input}.", instructions="Be exact.", input=str, output=int)
    with use_model(ScriptedModel("many", "3")):
        run = local_engine.run(Workflow("counting", agent), "sheep")
    calls = (record for record in local_engine.journal(run.id) if "usage" in record.info)
    first, second = (load_payload(local_engine.store, record).decode() for record in calls)
    assert (first["prompt"], first["system"][:9]) == ("Count sheep.", "Be exact.")
    assert "cannot be used" in second["prompt"]
    assert "system" not in second


@pytest.mark.parametrize("wrap", [lambda function: function, step])
def test_partial_tool_hides_its_bound_arguments(local_engine, wrap):
    def get_balance(tenant: str, account: str) -> str:
        """What an account holds."""
        return f"{tenant}/{account}"

    model = ScriptedModel(
        tool_call("get_balance", tenant="other", account="1"), tool_call("get_balance", account="1"), "done"
    )
    agent = Agent("clerk", prompt="Go.", tools=[partial(wrap(get_balance), tenant="own")], model=model)
    local_engine.run(Workflow("balances", agent))
    [spec] = model.requests[0].tools
    assert (spec.description, list(spec.schema["properties"])) == ("What an account holds.", ["account"])
    refused, answered = (request.messages[-1].text for request in model.requests[1:])
    assert ("tenant" in refused, answered) == (True, "own/1")
