"""Brings a reader's copy of a lane's current message up to date, by appending to it or by replacing it."""

import zlib

from ag_ui import core as ui

from handrail.engines.streaming.cursor import SentText, TextPhase
from handrail.engines.streaming.record_events import MESSAGE_DISCARDED
from handrail.engines.streaming.source import Events, EventSource


class TextReader:
    """`sent` is updated before each event is yielded, so reading can resume after any of them."""

    def __init__(self, source: EventSource, sent: SentText | None) -> None:
        self._source, self.sent = source, sent

    @property
    def open_text(self) -> SentText | None:
        return self.sent if self.sent and self.sent.phase == TextPhase.OPEN else None

    @property
    def is_recorded(self) -> bool:
        return self.sent is not None and self.sent.phase == TextPhase.RECORDED

    def send_text(self, message_id: str, text: str, author: str) -> Events:
        """Yield the events after which the reader has `text`, in a message that is still open."""
        sent = self.open_text
        if not (sent and sent.message_id == message_id and sent.is_prefix_of(text)):
            yield from self.discard_text(message_id)
            if not text:
                return
            sent = self.sent = SentText(TextPhase.OPEN, message_id)
            yield ui.TextMessageStartEvent(message_id=message_id, role="assistant", name=author)
        if delta := text[sent.length :]:
            self.sent = sent._replace(length=len(text), checksum=zlib.crc32(delta.encode(), sent.checksum))
            yield ui.TextMessageContentEvent(message_id=message_id, delta=delta)

    def discard_text(self, recorded_id: str = "") -> Events:
        """Retract the message, if any. The cursor omits the id of a recorded one, which is `recorded_id`."""
        if not self.sent:
            return
        message_id, phase = self.sent.message_id or recorded_id, self.sent.phase
        if phase == TextPhase.OPEN:
            self.sent = SentText(TextPhase.ABORTED, message_id)
            yield ui.TextMessageEndEvent(message_id=message_id)
        if phase != TextPhase.DISCARDED:
            self.sent = SentText(TextPhase.DISCARDED, message_id)
            yield ui.CustomEvent(name=MESSAGE_DISCARDED, value={"messageId": message_id})
        snapshot_events = list(self._source.iter_snapshot_events())
        self.sent = None
        yield from snapshot_events
