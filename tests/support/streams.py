"""A model whose fragments a test releases, and checks of AG-UI's rules for a sequence of events."""

import json
import threading
from dataclasses import dataclass, field

from handrail.engines.streaming.message_log import MessageLog
from handrail.models.base import Reply

TIMEOUT_SECONDS = 60


@dataclass
class Gate:
    """Blocks a reply until the test opens it."""

    reached: threading.Event = field(default_factory=threading.Event)
    opened: threading.Event = field(default_factory=threading.Event)

    def block(self):
        self.reached.set()
        assert self.opened.wait(TIMEOUT_SECONDS), "the gate was not opened"

    def open(self):
        self.opened.set()


def stream_fragments(*items):
    """Return a `ScriptedModel` entry. An item is a fragment, a Gate, or the final Reply or exception."""

    def respond(request):
        for item in items:
            if isinstance(item, Reply | BaseException):
                return item
            item.block() if isinstance(item, Gate) else request.on_text(item)
        return "".join(item for item in items if isinstance(item, str))

    return respond


def list_types(events):
    return [event.name if event.type == "CUSTOM" else event.type.value for event in events]


def list_deltas(events):
    return [event.delta for event in events if event.type == "TEXT_MESSAGE_CONTENT"]


def list_step_names(events):
    return [event.step_name for event in events if event.type == "STEP_FINISHED"]


def dump_events(events):
    return [event.model_dump(mode="json", exclude={"cursor"}) for event in events]


def list_final_texts(events):
    """Return the assistant's texts as a client has them after `events`. Each snapshot must agree with it."""
    log = MessageLog()

    def list_texts(snapshot):
        return [m.content for m in snapshot.messages if m.role == "assistant" and m.content]

    for event in events:
        log.apply_event(event)
        if event.type == "MESSAGES_SNAPSHOT":
            assert sorted(list_texts(event)) == sorted(list_texts(log.build_snapshot()))
    return list_texts(log.build_snapshot())


def check_protocol(events):
    """Assert that runs, steps, messages and tool calls are started once and ended, in order."""
    is_running, open_ids = False, set()
    for event in events:
        kind, _, phase = event.type.value.rpartition("_")
        assert is_running != (event.type == "RUN_STARTED"), event
        key = kind, *(getattr(event, name, None) for name in ("step_name", "tool_call_id", "message_id"))
        if kind == "RUN":
            assert not open_ids
            is_running = phase == "STARTED"
        elif phase in ("START", "STARTED"):
            assert key not in open_ids, event
            open_ids.add(key)
        elif phase in ("CONTENT", "ARGS"):
            assert key in open_ids, event
        elif phase in ("END", "FINISHED"):
            open_ids.remove(key)
    assert not is_running
    return events


def parse_sse(text):
    """Return the events of a response's body, validated by `ag-ui-protocol`, with each id as its `cursor`."""
    from ag_ui.core import Event
    from pydantic import TypeAdapter

    adapter, events = TypeAdapter(Event), []
    for block in text.split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n") if ": " in line)
        if "data" in fields:
            event = adapter.validate_python(json.loads(fields["data"]))
            assert not event.model_extra
            event.cursor = fields.get("id")
            events.append(event)
    return events
