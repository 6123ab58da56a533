"""What the readers of a run's lanes share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from ag_ui import core as ui

from handrail.journal.records import LaneRow, Record
from handrail.runtime.streams.text_pages import PartialReply
from handrail.stores.base import Store

type Events = Iterator[ui.BaseEvent]


class View:
    """Selects what a reader may see. Text is internal unless it addresses a conversation's user."""

    def __init__(self, *, shows_internal_text: bool = True) -> None:
        self.shows_internal_text = shows_internal_text

    def filter_event(self, event: ui.BaseEvent) -> ui.BaseEvent | None:
        """Return the part of `event` that the reader may see, if any."""
        return event


class EventSource(ABC):
    """The journal of one run, and what a subclass adds to it."""

    def __init__(self, store: Store, run_id: str, view: View) -> None:
        self.store, self.run_id, self.view = store, run_id, view

    @abstractmethod
    def read_records(self, lane_name: str, start: int) -> Iterator[Record]:
        """Iterate over the lane's records from `start`."""

    def get_index_rows(self) -> Mapping[str, LaneRow] | None:
        """Return recent index rows by lane, which tell the lanes that need not be read."""
        return None

    def is_at_step(self, head: Record) -> bool:
        """Return whether the runnable lane of `head` is at a step, and not at a pattern's bookkeeping."""
        return False

    def find_partial_reply(self, head: Record) -> PartialReply | None:
        """Return the text of the model request that follows `head`, if any has arrived."""
        return None

    def iter_start_events(self) -> Events:
        """Yield the events that must precede any event of a lane."""
        return iter(())

    def iter_snapshot_events(self) -> Events:
        """Yield the events that remove a discarded message from an AG-UI client."""
        return iter(())
