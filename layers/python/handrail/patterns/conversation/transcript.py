"""A conversation's history as models see it.

Roles alternate, and each tool call is followed at once by a result, as the strictest providers require.
Messages that a model was sent do not change afterwards, so the prompt cache stays valid until a summary.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from handrail.definition.documents import File
from handrail.models.base import Block, Document, Image, Message, Reply, Text, ToolCall, ToolResult
from handrail.models.remedies import TRANSIENT_FAULTS
from handrail.patterns.agent.files import build_attachment
from handrail.patterns.agent.repeats import CallHistory, ToolCallRecord
from handrail.patterns.agent.transcript import Transcript, borrow_transcript
from handrail.patterns.conversation.history import has_entries
from handrail.patterns.conversation.state import HistoryEntry, ReplyDetails, ToolLane, unwrap_stored
from handrail.runtime import uploads
from handrail.runtime.lane import Lane, load_payload
from handrail.runtime.model_records import parse_recorded_reply
from handrail.serialization import codec

BYTES_PER_TOKEN = 4
_NO_REPLY = "(No reply was sent.)"
_NO_MESSAGE = "(The conversation has started.)"
_RETURNED = "(No person replied, so the conversation is yours again. Answer the user's last message.)"
_FILE_REMOVED = "(A file was removed here, because a turn failed.)"
_RESULT_REMOVED = "(The result of this call was removed, because the model refused it. Do not repeat it.)"
_MESSAGE_REMOVED = "(This message was removed, because the model refused it.)"
_SUMMARY = "Here is a summary of the conversation so far:\n\n"
_SUMMARY_RECEIVED = "Understood."
_LATE_RESULT = "This is how the earlier pending call ended; it is not a second call. Tell the user. Result: "


class TurnStart(NamedTuple):
    """A user message at which the history can be cut."""

    seq: int  # of its record
    position: int  # in `messages`
    token_offset: int  # the approximate size of the turns before it


class ConversationTranscript(Transcript):
    """The messages for the entries from the user message in record `start_seq`, or from the beginning."""

    def __init__(self, start_seq: int) -> None:
        super().__init__([], "", private=False)
        self.summary = ""
        self.turn_starts: list[TurnStart] = []
        self.counted_agent: str | None = None  # whose instructions and tools `counted` includes
        self.overflow_tokens: int | None = None  # the size at which a model found the history too long
        self._next_seq, self._is_before_start = start_seq, start_seq > 0
        self._open_reply: HistoryEntry | None = None  # its tools are running in child lanes
        self._accepted_count = 0  # the messages of the last request that a model answered
        self._has_failed = False  # whether a turn has failed since that request
        self._lane_successes: dict[str, ToolCallRecord] = {}  # by key, in the records before `_scanned_seq`
        self._scanned_seq = 0

    def load_once_records(self, root: Lane) -> None:
        """Add to `history` the calls in child lanes that succeeded in any turn, even a summarized one."""
        for record in filter(has_entries, root.read_from(self._scanned_seq)):
            payload = load_payload(root.store, record)
            codec.register_sensitive_values(payload.data, self.sensitive_texts)
            for use in _iter_lane_results(unwrap_stored(payload.decode())["entries"]):
                if not (use.get("error") or use.get("skipped") or use.get("once_unused")):
                    for key in filter(None, (use.get("key"), use.get("edited_key"))):
                        self._lane_successes.setdefault(key, use)
            self._scanned_seq = record.seq + 1
        self.history.once_records |= self._lane_successes
        self.share_sensitive_texts()

    def load_new_entries(self, root: Lane) -> None:
        for record in filter(has_entries, root.read_from(self._next_seq)):
            payload = load_payload(root.store, record)
            codec.register_sensitive_values(payload.data, self.sensitive_texts)
            for entry in unwrap_stored(payload.decode())["entries"]:
                self._is_before_start &= entry["kind"] != "user"
                if not self._is_before_start:
                    self._add_entry(root, record.seq, entry)
            self._next_seq = record.seq + 1

    def estimate_tokens(self, end: int | None = None) -> int:
        """Return the approximate size of the turns up to `messages[end]`, which is in the last one."""
        if not self.turn_starts:
            return 0
        last = self.turn_starts[-1]
        byte_count = sum(message.max_token_count for message in self.messages[last.position : end])
        return last.token_offset + byte_count // BYTES_PER_TOKEN

    def _add_entry(self, root: Lane, seq: int, entry: HistoryEntry) -> None:
        match entry["kind"]:
            case "user":
                files = [
                    _load_file(root, File.model_construct(**fields)) for fields in entry.get("files", ())
                ]
                self._add_user_message(*files, Text(entry["text"]))
                if not self.turn_starts or self.turn_starts[-1].seq != seq:
                    index = len(self.messages) - 1
                    self.turn_starts.append(TurnStart(seq, index, self.estimate_tokens(index)))
                self.history = CallHistory()
            case "human":
                self._add_assistant_text(entry["text"])
            case "assistant":
                self._open_reply = entry
                if not any("lane" in use for use in entry["data"]["uses"]):
                    self._close_reply(root)
            case "results":
                assert self._open_reply
                for index, use in entry["data"]:
                    self._open_reply["data"]["uses"][index] = use
                self._close_reply(root)
            case "late_result":
                self._add_late_result(root, entry["data"])
            case "handoff" if entry.get("needs_answer"):
                self._add_user_message(Text(_RETURNED))
            case "error":
                self._remove_cause(entry.get("fault"))
            case "summary":
                self._set_summary(entry["data"])

    def _add_user_message(self, *blocks: Block) -> None:
        if self.messages and self.messages[-1].role == "user":
            self._add_assistant_text(_NO_REPLY)
        self.messages.append(Message.user(*blocks))

    def _add_assistant_text(self, text: str) -> None:
        text = "\n\n".join(filter(None, (self._pop_assistant_text(), text)))
        self.messages.append(Message("assistant", (Text(text or _NO_REPLY),)))

    def _pop_assistant_text(self) -> str:
        """Make a user message the last, and return the text of the reply that this removed."""
        if not self.messages:
            self.messages.append(Message.user(_NO_MESSAGE))
        return self.messages.pop().text if self.messages[-1].role == "assistant" else ""

    def _close_reply(self, root: Lane) -> None:
        assert self._open_reply
        entry, self._open_reply = self._open_reply, None
        details: ReplyDetails = entry["data"]
        reply = parse_recorded_reply({"reply": {**details["reply"], "text": entry["text"]}})
        self.counted_agent = entry["author"]
        self.count_request(details["model"], reply, details["shortened"])
        self._accepted_count, self._has_failed = len(self.messages), False
        if reply.calls:
            self.add_tool_calls(root, reply, details["uses"])
        else:
            self._add_assistant_text(reply.text)

    def _add_late_result(self, root: Lane, call: ToolLane) -> None:
        """Repeat the call, so that its result is a tool's result and not text that a user could forge."""
        use: ToolCallRecord = {**call["use"], "result": _LATE_RESULT + call["use"]["result"]}
        reply = Reply(self._pop_assistant_text(), (ToolCall("", call["tool"], call["arguments"]),))
        if not self.messages[-1].has_tool_results:
            self.history = CallHistory()
        self.add_tool_calls(root, reply, [use])

    def _remove_cause(self, fault: str | None) -> None:
        """Remove whatever may have failed the turn, since it would fail every later one.

        The first failure removes only the likeliest cause. The next covers all that no model has accepted,
        such as a message that was interrupted or that a person answered.
        """
        if fault == "context":
            self.overflow_tokens = self.estimate_tokens()
        is_repeat, self._has_failed = self._has_failed, True
        if is_repeat:
            start = self._accepted_count
        elif not self.messages or self.messages[-1].has_tool_results or fault in TRANSIENT_FAULTS:
            return
        else:
            start = len(self.messages) - 1
        remove_content = _remove_all_content if fault in ("filtered", "refused") else _remove_files
        self.messages[start:] = [
            remove_content(message) if message.role == "user" else message
            for message in self.messages[start:]
        ]

    def _set_summary(self, summary: str) -> None:
        prefix = [Message.user(_SUMMARY + summary), Message("assistant", (Text(_SUMMARY_RECEIVED),))]
        removed_count = len(prefix) if self.summary else 0
        self.messages[:removed_count] = prefix
        shift = len(prefix) - removed_count
        self.turn_starts = [start._replace(position=start.position + shift) for start in self.turn_starts]
        self._accepted_count += shift
        self.summary, self.counted, self.overflow_tokens = summary, None, None


@contextmanager
def open_transcript(root: Lane, start_seq: int) -> Iterator[ConversationTranscript]:
    """Yield the up-to-date transcript. A process that has none cached reads only from `start_seq`."""
    key = root.store.address, root.run_id, ConversationTranscript, root.origin.created_at, start_seq
    with borrow_transcript(key, lambda: ConversationTranscript(start_seq)) as transcript:
        transcript.load_new_entries(root)
        yield transcript


def _iter_lane_results(entries: Iterable[HistoryEntry]) -> Iterator[ToolCallRecord]:
    for entry in entries:
        if entry["kind"] == "results":
            yield from (use for _, use in entry["data"])
        elif entry["kind"] == "late_result":
            yield entry["data"]["use"]


def _remove_all_content(message: Message) -> Message:
    results = [
        ToolResult(block.call_id, _RESULT_REMOVED, block.error)
        for block in message.content
        if isinstance(block, ToolResult)
    ]
    return Message.user(*results) if results else Message.user(_MESSAGE_REMOVED)


def _remove_files(message: Message) -> Message:
    blocks = [Text(_FILE_REMOVED) if isinstance(b, Image | Document) else b for b in message.content]
    return Message.user(*blocks)


def _load_file(root: Lane, file: File) -> Block:
    data = root.store.get_blob(uploads.get_blob_key(file.id))
    return Text(f"({file.id} was erased.)") if data is None else build_attachment(file, data)
