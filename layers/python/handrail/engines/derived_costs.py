"""The AWS usage of a run's data outside its journal: search entries and pages of live text."""

from pydantic_core import to_json

from handrail.engines.prices import Usage, count_write_units
from handrail.journal.info import ModelCallInfo
from handrail.journal.records import Record
from handrail.runtime import search_index
from handrail.runtime.plan import Profile
from handrail.runtime.streams.live_text import REMOTE_BATCH_SECONDS
from handrail.stores.base import Store

_SEARCH_ITEM_BYTES = 24  # the partition key and the attribute names


def add_search_usage(usage: Usage, store: Store, first: Record) -> None:
    """Add the search entries of the run whose first record is `first`, and their check for an erasure."""
    if entries := search_index.list_entries(store, first):
        sizes = (len(entry.key.encode()) + len(to_json(entry)) + _SEARCH_ITEM_BYTES for entry in entries)
        usage.add({"write_units": sum(map(count_write_units, sizes)), "read_units": 1})
        usage.compute(Profile.memory, len(entries) + 1)


def add_stream_usage(usage: Usage, record: Record) -> None:
    """Add what the worker reads and writes while it receives the reply in `record`, if that is streamed."""
    call = ModelCallInfo.read(record)
    if call.message_id is None:
        return
    batch_count = int(call.duration_ms / 1000 / REMOTE_BATCH_SECONDS)
    if not call.streamed_counts:
        usage["read_units"] += batch_count  # each batch checks for a reader
    elif batch_count:
        fragment_count, page_count = call.streamed_counts
        batch_count = min(batch_count, fragment_count)
        # A batch writes the last page, and each page that it has filled. Finally every page is deleted.
        write_count = batch_count + max(page_count - 1, 0) + page_count
        usage.add({"write_units": write_count, "read_units": 2 * batch_count})
