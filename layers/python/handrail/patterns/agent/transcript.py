"""An agent's conversation. Each turn adds its results to a list in the journal, and points to its reply."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NotRequired, TypedDict, cast

from handrail.journal.records import Record
from handrail.models.base import Message, Reply, ToolCall, ToolResult
from handrail.models.reasoning import strip_reasoning
from handrail.models.remedies import truncate_tool_results
from handrail.patterns.agent.files import attach_result_files
from handrail.patterns.agent.repeats import CallHistory, ToolCallRecord
from handrail.runtime.frame import Frame
from handrail.runtime.lane import Lane, load_payload
from handrail.runtime.model_records import has_sensitive_values, parse_recorded_reply
from handrail.runtime.model_requests import TokenCount
from handrail.runtime.run_cache import RunCache, RunKey
from handrail.serialization import codec
from handrail.serialization.contracts import Payload
from handrail.serialization.markers import RedactedValue
from handrail.serialization.masking import StringMatcher
from handrail.serialization.quotes import list_quoted_values

_MAX_CACHED_TRANSCRIPTS, _MAX_CACHED_BYTES = 128, 32 * 2**20


class Turn(TypedDict):
    reply: int  # the sequence number of the reply's checkpoint
    uses: list[ToolCallRecord]
    shortened: NotRequired[int]  # how often tool results were truncated to fit this turn's context


def serialize_turn(turn: Turn, calls: Sequence[ToolCall], *, is_private: bool) -> Payload:
    """Return the payload of `turn`. If it is private, it lists the values that it and `calls` quote."""
    if not is_private:
        return Payload.from_value(turn)
    values = list_quoted_values([turn, *(call.arguments for call in calls)])
    return Payload.from_value(RedactedValue({**turn, "sensitive": values}))


class Transcript:
    def __init__(self, messages: list[Message], system: str, private: bool) -> None:
        self.messages, self.system = messages, system
        self.private = private  # stays True after a sensitive value, which later messages may quote
        self.counted: TokenCount | None = None
        self.history = CallHistory()
        self.sensitive_texts = StringMatcher()  # that the messages contain
        self._attached_ids: set[str] = set()
        self._call_ids: set[str] = set()
        self._next_seq = 0
        self._byte_count = self._measured_count = 0  # of the messages that `estimate_bytes` has seen

    def estimate_bytes(self) -> int:
        """Return about the size of the messages. Each is measured once, even if it is shortened later."""
        for message in self.messages[self._measured_count :]:
            self._byte_count += message.max_token_count  # for text, that is its size in bytes
            self._byte_count += sum(len(block.data) for block in message.binary_blocks)
        self._measured_count = len(self.messages)
        return self._byte_count

    def share_sensitive_texts(self) -> StringMatcher:
        """Have the current lane mask quotes of this transcript's sensitive values, and return its matcher."""
        matcher = codec.SENSITIVE_STRINGS.get()
        assert matcher
        matcher.add(self.sensitive_texts.known)
        return matcher

    def load_new_turns(self, lane: Lane, slot: str, first: int) -> None:
        records_by_seq: dict[int, Record] = {}
        for record in lane.read_from(self._next_seq or first):
            records_by_seq[record.seq], self._next_seq = record, record.seq + 1
            if record.fields.list_name == slot:
                payload = load_payload(lane.store, record)
                codec.register_sensitive_values(payload.data, self.sensitive_texts)
                turn: Turn = payload.decode()
                reply_payload = load_payload(
                    lane.store, records_by_seq.get(turn["reply"]) or lane.get_record(turn["reply"])
                )
                self.private |= has_sensitive_values(payload) or has_sensitive_values(reply_payload)
                recorded = reply_payload.decode()
                reply = parse_recorded_reply(recorded)
                self.count_request(recorded["model"], reply, turn.get("shortened", 0))
                self.add_tool_calls(lane, reply, turn["uses"])
                records_by_seq.clear()

    def count_request(self, model: str, reply: Reply, truncation_count: int) -> None:
        """Make the messages those of the request that `reply` answers, and keep its token count."""
        for _ in range(truncation_count):
            self.messages = truncate_tool_results(self.messages) or self.messages
        tokens = None if truncation_count else reply.input_tokens
        self.counted = TokenCount(model, len(self.messages), tokens) if tokens else None

    def add_tool_calls(self, lane: Lane, reply: Reply, uses: Sequence[ToolCallRecord]) -> None:
        """Append `reply`, and the results of its calls."""
        calls = tuple(map(self._ensure_unique_id, reply.calls))
        results = tuple(
            ToolResult(call.id, call_record["result"], call_record.get("error", False))
            for call, call_record in zip(calls, uses, strict=True)
        )
        files = [
            block
            for result in results
            for block in attach_result_files(lane, result.text, self._attached_ids)
        ]
        reply = Reply(strip_reasoning(reply.text), calls, reasoning=reply.reasoning)
        self.messages += reply.message, Message.user(*results, *files)
        self.history.add_turn(uses)

    def _ensure_unique_id(self, call: ToolCall) -> ToolCall:
        """Replace a missing or repeated call id, which some servers generate and others reject."""
        if not call.id or call.id in self._call_ids:
            call = replace(call, id=f"c{len(self._call_ids):08}")
        self._call_ids.add(call.id)
        return call


# Cached between turns, and on Lambda between invocations, so that a turn reads only the turn before it.
_cache = RunCache[Transcript](_MAX_CACHED_TRANSCRIPTS, _MAX_CACHED_BYTES)


@contextmanager
def open_transcript(frame: Frame, slot: str, start: Callable[[], Transcript]) -> Iterator[Transcript]:
    """Yield the up-to-date transcript. Clear its messages when it ends, so that it is not cached."""
    lane, first = frame.lane, frame.lane.cursor.slots.get(slot)
    # A replay has the identity of the run that it copies, but another store and conversation.
    key = (lane.store.address, lane.run_id, lane.name, lane.origin.created_at, slot, first)
    if first is None:
        yield start()
        return
    with borrow_transcript(key, start) as transcript:
        transcript.load_new_turns(lane, slot, first)
        yield transcript


@contextmanager
def borrow_transcript[T: Transcript](key: RunKey, start: Callable[[], T]) -> Iterator[T]:
    """Yield the transcript that is cached under `key`, or else `start()`, for the caller's exclusive use."""
    transcript = cast("T | None", _cache.pop(key)) or start()
    yield transcript
    if transcript.messages:
        _cache.put(key, transcript, transcript.estimate_bytes())
