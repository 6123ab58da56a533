"""The list of messages that an AG-UI client builds from events."""

from ag_ui import core as ui

from handrail.engines.streaming.record_events import MESSAGE_DISCARDED

USER_MESSAGE = "handrail.user_message"


class MessageLog:
    def __init__(self) -> None:
        self._messages: dict[str, ui.Message] = {}
        self._calls: dict[str, ui.ToolCall] = {}

    def apply_event(self, event: ui.BaseEvent) -> None:
        match event:
            case ui.TextMessageStartEvent():
                self._get_assistant_message(event.message_id).name = event.name
            case ui.TextMessageContentEvent():
                message = self._get_assistant_message(event.message_id)
                message.content = (message.content or "") + event.delta
            case ui.ToolCallStartEvent():
                function = ui.FunctionCall(name=event.tool_call_name, arguments="")
                call = self._calls[event.tool_call_id] = ui.ToolCall(id=event.tool_call_id, function=function)
                message = self._get_assistant_message(event.parent_message_id or event.tool_call_id)
                message.tool_calls = [*(message.tool_calls or ()), call]
            case ui.ToolCallArgsEvent():
                self._calls[event.tool_call_id].function.arguments += event.delta
            case ui.ToolCallResultEvent():
                self.add_message(
                    ui.ToolMessage(
                        id=event.message_id, tool_call_id=event.tool_call_id, content=event.content
                    )
                )
            case ui.CustomEvent(name=name, value=value) if name == USER_MESSAGE:
                self.add_message(ui.UserMessage(id=value["id"], content=value["text"]))
            case ui.CustomEvent(name=name, value=value) if name == MESSAGE_DISCARDED:
                self.remove_message(value["messageId"])

    def add_message(self, message: ui.Message) -> None:
        self._messages[message.id] = message

    def remove_message(self, message_id: str) -> None:
        self._messages.pop(message_id, None)

    def build_snapshot(self) -> ui.MessagesSnapshotEvent:
        return ui.MessagesSnapshotEvent(messages=[m.model_copy(deep=True) for m in self._messages.values()])

    def _get_assistant_message(self, message_id: str) -> ui.AssistantMessage:
        message = self._messages.setdefault(message_id, ui.AssistantMessage(id=message_id))
        assert isinstance(message, ui.AssistantMessage)
        return message
