"""An answer that quotes a sensitive value is masked, also if another worker read that value."""

import pytest
from pydantic import BaseModel

from handrail import Agent, Approval, Sensitive, Workflow, tool
from handrail.engines.timeline import build_timeline
from handrail.patterns.agent import transcript
from handrail.testing import tool_call
from tests.support.actors import MANAGER

PASSWORD = 'correct"horse'


class Login(BaseModel):
    password: Sensitive[str]


def get_login() -> Login:
    return Login(password=PASSWORD)


def set_password(password: Sensitive[str]) -> str:
    return "set"


def pay(amount: int) -> str:
    return "paid"


TOOLS = [
    get_login,
    set_password,
    tool(get_login, name="get_login_in_lane", approval=Approval("login", roles=["manager"])),
    tool(pay, approval=Approval("payment", roles=["manager"])),
]
FIRST_CALLS = {
    "input": tool_call("pay", amount=2),
    "inline result": tool_call("get_login"),
    "lane result": tool_call("get_login_in_lane"),
    "argument": tool_call("set_password", password=PASSWORD),
}


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("source", FIRST_CALLS)
def test_answer_after_an_approval_is_masked(local_engine, model, source, is_cached):
    model.add(FIRST_CALLS[source], tool_call("pay", amount=1), f"It is {PASSWORD}.")
    value = get_login() if source == "input" else "Hi"
    run = local_engine.run(Workflow("clerk", Agent("clerk", input=type(value), tools=TOOLS)), value)

    while tasks := local_engine.tasks():
        if not is_cached:
            transcript._cache.clear()
        run = local_engine.approve(tasks[0].id, actor=MANAGER)

    assert run.as_json()["output"] == "It is ********."


def test_approval_comment_that_quotes_an_inline_result_is_masked(engine, model):
    model.add(tool_call("get_login"), tool_call("pay", amount=1), f"It is {PASSWORD}.")
    engine.run(Workflow("clerk", Agent("clerk", tools=[get_login, TOOLS[-1]])), "Hi", run_id="r-1")

    engine.approve(engine.tasks()[0].id, actor=MANAGER, comment=f"Checked {PASSWORD}.")

    events = str(build_timeline(engine, "r-1", data=True))
    assert "Checked ********." in events
    assert "horse" not in events
