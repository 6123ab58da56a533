import os

import pytest

from handrail.testing import tool_call
from statemachines.helpdesk import helpdesk
from tests.support.actors import MANAGER, get_only_task
from tests.support.conversations import ALICE
from tests.support.streams import check_protocol, list_deltas, list_final_texts


def test_helpdesk_refunds_over_100_only_after_approval(engine, model):
    def repeat_result(request):
        return request.messages[-1].text.rpartition("Result: ")[2]

    model.add(tool_call("transfer_to_billing"), tool_call("refund", order=1001, amount=40), repeat_result)
    model.add(tool_call("refund", order=1002, amount=250))
    model.add(tool_call("transfer_to_general"), tool_call("track_parcel", order=1001), repeat_result)

    run = engine.run(helpdesk, "Refund my kettle", run_id="c-1", actor=ALICE)
    assert engine.tasks() == []
    engine.send("c-1", "message", "And my desk", actor=ALICE)
    engine.send("c-1", "message", "Where is order 1001?", actor=ALICE)
    run = engine.approve(get_only_task(engine, run).id, edits={"amount": 200}, actor=MANAGER)

    assert [(message.author, message.text) for message in run.messages if message.role == "assistant"] == [
        ("billing", "Refunded 40 of order 1001 to alice."),
        ("general", "The parcel of order 1001 is in Leeds, and due on Friday."),
        ("billing", "Refunded 200 of order 1002 to alice."),
    ]
    assert run.conversation.agent == "general"


@pytest.mark.skipif("HANDRAIL_TEST_MODEL_URL" not in os.environ, reason="needs a real model")
def test_helpdesk_streams_from_a_real_model(local_engine, monkeypatch):
    monkeypatch.setenv("HANDRAIL_MODEL", "openai:local")
    monkeypatch.setenv("OPENAI_BASE_URL", os.environ["HANDRAIL_TEST_MODEL_URL"])
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    handle = local_engine.start(helpdesk, "Hello! How are you today?", actor=ALICE)
    events, run = check_protocol(list(handle.stream())), handle.wait()

    replies = [message for message in run.messages if message.role == "assistant"]
    assert list_final_texts(events) == [reply.text for reply in replies]
    assert (run.status, replies[-1].error) == ("waiting", None)
    assert len(list_deltas(events)) > len(replies)
    usages = [record.info["usage"] for record in local_engine.journal(run.id) if "stop" in record.info]
    assert all(0 < usage["output_tokens"] < 300 for usage in usages)  # counted, and not charged in full
