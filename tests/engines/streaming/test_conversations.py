"""The stream of a conversation agrees with its history."""

from pydantic import BaseModel

from handrail import Actor, Agent, Approval, Conversation, Workflow, tool
from handrail.api.local import ServingEngine
from handrail.models.base import ModelError
from handrail.testing.models import tool_call
from tests.support.streams import (
    Gate,
    check_protocol,
    dump_events,
    list_final_texts,
    list_types,
    stream_fragments,
)

MANAGER = Actor("mia", roles=["manager"])


class Answer(BaseModel):
    text: str


def track(parcel: str) -> str:
    return "in Leeds"


def refund(amount: int) -> str:
    return "refunded"


CHAT = Workflow(
    "chat",
    Conversation(
        Agent("clerk", tools=[track, tool(refund, approval=Approval("sign", roles=["manager"]))], backoff=0)
    ),
)


def list_replies(run):
    return [message.text for message in run.messages if message.role == "assistant"]


def test_conversation_stream_has_every_message_and_tool_result(engine, model):
    model.add([tool_call("track", parcel="P1"), tool_call("refund", amount=500)])
    run = engine.run(CHAT, "Track and refund it.")
    first = check_protocol(list(engine.stream(run.id)))
    assert (first[-1].metadata, first[-1].outcome) == ({"status": "waiting"}, None)

    model.add("We open at nine.", "It is refunded.", ModelError("rejected", "no"))
    engine.send(run.id, "message", "When do you open?")
    engine.approve(engine.tasks()[0].id, actor=MANAGER)
    engine.send(run.id, "message", "Thanks.")
    run = engine.send(run.id, "reply", "A person here.")
    events = check_protocol([*first, *engine.stream(run.id, after=first[-1].cursor)])

    assert (list_final_texts(events), len(list_replies(run))) == (list_replies(run), 4)
    starts = [
        e for e in events if e.type == "TEXT_MESSAGE_START" or list_types([e]) == ["handrail.user_message"]
    ]
    assert [e.value["id"] if e.type == "CUSTOM" else e.message_id for e in starts] == [
        m.id for m in run.messages
    ]
    names = {e.tool_call_id: e.tool_call_name for e in events if e.type == "TOOL_CALL_START"}
    results = [(names[e.tool_call_id], e.content) for e in events if e.type == "TOOL_CALL_RESULT"]
    assert results == [("track", "in Leeds"), ("refund", "refunded")]


def test_conversation_stream_resumes_at_any_event(local_engine, model):
    model.add(tool_call("refund", amount=500), "We open at nine.", "It is refunded.")
    run = local_engine.run(CHAT, "Refund it.")
    local_engine.send(run.id, "message", "When do you open?")
    local_engine.approve(local_engine.tasks()[0].id, actor=MANAGER)
    events = check_protocol(list(local_engine.stream(run.id)))
    for index, event in enumerate(events, 1):
        assert dump_events(local_engine.stream(run.id, after=event.cursor)) == dump_events(events[index:])


def test_interrupted_reply_is_discarded(tmp_path, model):
    gate, events = Gate(), []
    model.add(stream_fragments("A long", gate, " answer."), "A short one.")
    with ServingEngine(tmp_path / "runs.db", [CHAT]) as engine:
        handle = engine.start(CHAT, "Explain.")
        for event in handle.stream():
            events.append(event)
            if event.type == "TEXT_MESSAGE_CONTENT" and not gate.opened.is_set():
                engine.send(handle.id, "message", {"text": "Be brief.", "interrupt": True})
                gate.open()
        assert list_final_texts(check_protocol(events)) == list_replies(handle.wait()) == ["A short one."]


def test_typed_reply_is_sent_whole(local_engine, model):
    model.add({"text": "Hello."})
    run = local_engine.run(Workflow("typed", Conversation(Agent("clerk", output=Answer))), "Hi.")
    assert list_final_texts(local_engine.stream(run.id)) == list_replies(run) == ['{"text":"Hello."}']
