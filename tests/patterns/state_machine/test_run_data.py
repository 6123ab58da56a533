import json

import pytest
from pydantic import BaseModel

from handrail import Actor, Approval, Chain, LocalEngine, Sensitive, StateMachine, Workflow

LIFECYCLE = """
states:
  - {name: open, initial: true}
  - {name: checked, flow: review}
  - {name: closed}
transitions:
  - {source: open, target: checked, event: check, action: count_event}
  - {source: checked, target: closed, event: close, action: count_event}
"""


class Ticket(BaseModel):
    email: Sensitive[str]
    event_count: int = 0


def count_event(ticket: Ticket) -> Ticket:
    return ticket.model_copy(update={"event_count": ticket.event_count + 1})


def get_event_count(ticket: Ticket) -> int:
    return ticket.event_count


def make_ticket(event_count: int) -> Ticket:
    return Ticket(email="b@example.com", event_count=event_count)


@pytest.fixture
def tickets(tmp_path):
    (tmp_path / "ticket.yaml").write_text(LIFECYCLE)
    review = Chain(get_event_count, Approval("review", roles=["lead"]), make_ticket)
    machine = StateMachine.load(
        tmp_path / "ticket.yaml", data=Ticket, actions=[count_event], flows={"review": review}
    )
    return Workflow("tickets", Chain(machine, get_event_count))


def test_run_data_follows_the_machine(engine, tickets):
    opened = engine.run(tickets, {"email": "a@example.com"}, run_id="t")
    in_flow = engine.send("t", "check")
    checked = engine.approve(engine.tasks()[0].id, actor=Actor("lead-1", roles=("lead",)))
    closed = engine.send("t", "close")

    assert opened.data == Ticket(email="a@example.com")
    assert in_flow.data == Ticket(email="a@example.com", event_count=1)
    assert checked.data == make_ticket(1)
    assert (closed.data, closed.output) == (make_ticket(2), 2)
    assert "example.com" not in json.dumps([run.as_json() for run in (opened, in_flow, checked, closed)])
    assert closed.as_json()["data"]["event_count"] == 2
    assert closed.as_json(reveal=True)["data"]["email"] == "b@example.com"
    erased = engine.erase("t")
    assert (erased.data, erased.as_json()["data"]) == (None, None)


def test_run_data_is_plain_without_the_code(local_engine, tickets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    local_engine.run(tickets, {"email": "a@example.com"}, run_id="t")

    with LocalEngine(local_engine.store.address) as other:
        assert other.get("t").data == {"email": "a@example.com", "event_count": 0}


def test_run_data_is_none_without_a_machine(local_engine):
    assert local_engine.run(Workflow("w", make_ticket), 1).data is None
