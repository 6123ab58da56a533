"""The text of a model request while it arrives. It is never a journal record: the recorded reply is."""

import contextvars
import math
import os
import threading
from contextlib import suppress

from handrail.errors import StoreError
from handrail.journal.info import ModelCallInfo
from handrail.models.base import ModelError, Reply
from handrail.models.reasoning import strip_reasoning
from handrail.runtime.frame import Frame
from handrail.runtime.lane import format_lane_tag
from handrail.runtime.streams.text_pages import (
    PAGE_CHARACTERS,
    PageWriter,
    PartialReply,
    format_request_key,
    has_reader,
)
from handrail.runtime.streams.visible_text import VisibleText, mask_reply_text
from handrail.runtime.streams.watchers import notify_watchers
from handrail.serialization.codec import SENSITIVE_STRINGS
from handrail.stores.base import Store

LOCAL_BATCH_SECONDS, REMOTE_BATCH_SECONDS = 0.1, 0.5
VISIBLE_TEXT_KEY = "visible"  # in a streamed request's payload, unless readers may see the reply's text

_requests: dict[tuple[str, str, str], LiveText] = {}  # by store address, run id and request key
os.register_at_fork(after_in_child=_requests.clear)


def format_call_id(lane_name: str, reply_seq: int, index: int) -> str:
    """Return the id of a tool call in a stream. A provider's own ids may be missing or repeated."""
    return f"call{format_lane_tag(lane_name)}-{reply_seq}-{index}"


def find_partial_reply(store: Store, run_id: str, request_key: str) -> PartialReply | None:
    """Return the text of a request that this process is receiving for a local store."""
    live_text = _requests.get((store.address, run_id, request_key))
    return live_text.read_reply() if live_text else None


class LiveText:
    """Publishes the fragments of one request. Close it after the response is recorded.

    Appending costs the same with or without readers: masking and writing happen on other threads.
    """

    _lock: threading.Lock
    _read_count: int  # of the fragments that are in `_raw_text`

    def __init__(self, frame: Frame) -> None:
        lane = frame.lane
        self._message_id = frame.idempotency_key
        self._frame, self._store, self._run_id = frame, lane.store, lane.run_id
        self._lane_name, self._seq = lane.name, lane.seq
        self._context = contextvars.copy_context()  # fragments arrive on the thread of a model's client
        self._fragments: list[str] = []
        self._is_closed = self._has_reader = False
        self.is_aborted = False  # see `Frame.is_interrupted`

    def close(self) -> None:
        self._is_closed = True
        if self._fragments:
            _requests.pop((self._store.address, self._run_id, self._request_key), None)
            self._stopping.set()
            if self._writer_thread.is_alive():
                self._writer_thread.join()  # Lambda would freeze it before it has deleted its pages

    def append_fragment(self, fragment: str) -> None:
        if self.is_aborted:
            raise ModelError("rejected", "the user interrupted the reply", billed=True)
        if self._is_closed or self._frame.closed:
            return
        if is_first := not self._fragments:
            self._start_publishing()
        self._fragments.append(fragment)
        notify_watchers(self._store, self._run_id)
        if is_first:  # last, because it waits for the thread
            self._writer_thread.start()

    def read_reply(self) -> PartialReply:
        """Return the visible text so far."""
        with self._lock:
            end = len(self._fragments)
            self._raw_text += "".join(self._fragments[self._read_count : end])
            self._read_count, self._has_reader = end, True
            text = self._visible_text.compute_prefix(self._raw_text)
        return PartialReply(self._message_id, self._frame.is_user_facing, text)

    def build_checkpoint_info(self) -> ModelCallInfo:
        info = ModelCallInfo(message_id=self._message_id)
        if self._has_reader:
            page_count = math.ceil(sum(map(len, self._fragments)) / PAGE_CHARACTERS)
            info = info.replace(streamed_counts=[len(self._fragments), page_count])
        return info.replace(is_user_facing=True) if self._frame.is_user_facing else info

    def build_checkpoint_fields(self, reply: Reply, *, is_private: bool) -> dict[str, str]:
        """Store the masked text where it is needed, since only this worker knows every value to mask."""
        if is_private and reply.calls and not self._frame.is_user_facing:  # which no output will repeat
            return {VISIBLE_TEXT_KEY: ""}
        text = mask_reply_text(reply.text, self._context.get(SENSITIVE_STRINGS))
        return {} if text == strip_reasoning(reply.text) else {VISIBLE_TEXT_KEY: text}

    def _start_publishing(self) -> None:
        """Do the setup that the requests of a model which does not stream can skip."""
        self._request_key = format_request_key(self._lane_name, self._seq)
        self._visible_text = VisibleText(self._context.get(SENSITIVE_STRINGS))
        self._raw_text, self._read_count = "", 0
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._writer_thread = threading.Thread(
            target=self._write_pages, name="handrail-stream", daemon=True, context=self._context
        )
        if self._store.has_process_locks:  # on AWS, a reader never shares a process with a worker
            _requests[self._store.address, self._run_id, self._request_key] = self

    def _write_pages(self) -> None:
        store, written_count = self._store, 0
        writer = PageWriter(store, self._run_id, self._request_key)
        batch_seconds = LOCAL_BATCH_SECONDS if store.has_process_locks else REMOTE_BATCH_SECONDS
        # Readers get the text from the recorded reply if this fails, so it must not fail the run.
        with suppress(StoreError):
            try:
                while not self._stopping.wait(batch_seconds) and not self._frame.closed:
                    if self._frame.is_interrupted and self._frame.is_interrupted():
                        self.is_aborted = True
                    if (count := len(self._fragments)) > written_count and has_reader(store, self._run_id):
                        writer.write_text(self.read_reply())
                        written_count = count
                        if store.is_erased(self._run_id):  # checked last, so that no write outlives it
                            break
            finally:
                writer.delete_pages()
