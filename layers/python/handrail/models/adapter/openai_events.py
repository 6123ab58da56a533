"""Repairs the streams of Chat Completions and the Responses API, as `openai` repairs whole responses."""

from typing import Any

from handrail.models.adapter.metadata import (
    keep_keys,
    repair_chat_usage,
    repair_incomplete_details,
    repair_usage,
)
from handrail.models.adapter.streams import Event, EventRepair
from handrail.models.prompts import as_text
from handrail.models.reasoning import has_prefilled_start_tag, restore_start_tag


class ChatEventRepair(EventRepair):
    def __init__(self, model_id: str) -> None:
        self._model_id = model_id
        self._usage: Any = None  # some servers repeat running totals, which must not be summed
        self._current_calls: dict[int | None, tuple[int, str]] = {}  # (index, id) by the server's index
        self._call_count = 0
        self._has_usage_chunk = False  # whether the last event has token counts and no choice
        # Content that may be reasoning whose start tag is in the prompt. None once that is decided.
        self._undecided: str | None = "" if has_prefilled_start_tag(model_id) else None

    def handle_done_marker(self) -> None:
        # Some servers send no finish reason. Then only the usage chunk, which an interrupted stream lacks,
        # shows that the reply is whole.
        self.is_complete |= self._has_usage_chunk
        self.is_end_ambiguous = not self.is_complete

    def repair_event(self, event: Event) -> list[Event]:
        self._usage = event.get("usage") or self._usage
        self._has_usage_chunk = bool(event.get("usage")) and not event.get("choices")
        if not event.get("choices"):
            return []
        choice = event["choices"][0]
        delta, finish_reason = choice.get("delta") or {}, choice.get("finish_reason")
        keep_keys(delta, "content", "refusal", "tool_calls", "reasoning", "reasoning_content")
        if any(delta.values()):
            self._usage, self.has_hidden_output = event.get("usage"), True  # an earlier count is not final
        for call in delta.get("tool_calls") or ():
            self._repair_call(call)
        self._hold_prefilled_reasoning(delta, is_last=bool(finish_reason))
        self.is_complete |= bool(finish_reason)
        return [self._build_chunk(delta, str(finish_reason) if finish_reason else None)]

    def flush_events(self) -> list[Event]:
        usage = repair_chat_usage(self._usage)
        self.has_usage = usage["prompt_tokens"] > 0
        return [self._build_chunk({"content": self._undecided}, None) | {"usage": usage}]

    def _build_chunk(self, delta: Event, finish_reason: str | None) -> Event:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        return {"id": "", "object": "chat.completion.chunk", "created": 0, "choices": choices}

    def _repair_call(self, call: Event) -> None:
        """Number the calls. Some servers omit the index, or give every call the index 0."""
        server_index, call_id = call.get("index"), str(call.pop("id", None) or "")
        function = call.setdefault("function", {})
        index, current_id = self._current_calls.get(server_index, (None, ""))
        is_another_call = call_id != current_id if call_id else server_index is None
        if index is None or (function.get("name") and is_another_call):
            index, self._call_count = self._call_count, self._call_count + 1
            self._current_calls[server_index], call["id"] = (index, call_id), call_id
        elif call_id:
            function.pop("name", None)  # a repetition, which would be appended
        call.update(index=index, type="function")
        if (arguments := function.get("arguments")) is not None:
            function["arguments"] = as_text(arguments)

    def _hold_prefilled_reasoning(self, delta: Event, *, is_last: bool) -> None:
        if self._undecided is None or not isinstance(content := delta.get("content") or "", str):
            return
        text = self._undecided + content
        if delta.get("reasoning") or delta.get("reasoning_content"):
            delta["content"], self._undecided = text, None
        elif is_last or "think>" in text[-len(content) - len("think>") :]:
            delta["content"], self._undecided = restore_start_tag(text, self._model_id), None
        else:
            delta["content"], self._undecided = None, text


class ResponsesEventRepair(EventRepair):
    def __init__(self, model_id: str) -> None:
        self._model_id = model_id

    def repair_event(self, event: Event) -> list[Event]:
        self.has_hidden_output |= event.get("type") == "response.output_item.added"
        if response := event.get("response"):
            repair_incomplete_details(response)
            keep_keys(response, "output", "status", "incomplete_details", "error", "usage")
            usage = None
            if event["type"] in ("response.completed", "response.incomplete"):
                usage = repair_usage(response.get("usage"), "input_tokens", "output_tokens")
                self.is_complete, self.has_usage = True, usage["input_tokens"] > 0
            response.update(id="", object="response", created_at=0, model=self._model_id, usage=usage)
        return [event]
