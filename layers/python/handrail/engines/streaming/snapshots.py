"""Rebuilds the messages that a reader has received, since AG-UI can retract one only by replacing all."""

from collections.abc import Iterator, Mapping
from itertools import takewhile

from ag_ui import core as ui

from handrail.engines.streaming.cursor import UNREAD
from handrail.engines.streaming.lane_reader import LaneReader
from handrail.engines.streaming.message_log import MessageLog
from handrail.engines.streaming.source import EventSource
from handrail.journal.records import ROOT, Record


class _PastRecords(EventSource):
    """The records before `end_seqs`. A lane without an entry has been read completely."""

    def __init__(self, source: EventSource, end_seqs: Mapping[str, int]) -> None:
        super().__init__(source.store, source.run_id, source.view)
        self._end_seqs = end_seqs

    def read_records(self, lane_name: str, start: int) -> Iterator[Record]:
        records, end = self.store.read(self.run_id, lane_name, start), self._end_seqs.get(lane_name)
        return records if end is None else takewhile(lambda record: record.seq < end, records)


def build_snapshot(source: EventSource, root: LaneReader) -> ui.MessagesSnapshotEvent:
    readers, log = list(root.iter_open_readers()), MessageLog()
    past = _PastRecords(source, {reader.name: reader.seq for reader in readers})
    for event in filter(None, map(source.view.filter_event, LaneReader(past, ROOT, UNREAD).read_events())):
        log.apply_event(event)
    for reader in readers:
        if reader.text.sent and not reader.text.is_recorded:
            log.remove_message(message_id := reader.text.sent.message_id)
            if reader.text.open_text:
                log.add_message(ui.AssistantMessage(id=message_id, content=reader.recover_open_text()))
    return log.build_snapshot()
