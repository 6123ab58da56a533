"""Detects damaged records, and keeps one damaged run from failing a report on many."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from hashlib import sha256

from handrail.errors import StoreError
from handrail.journal.records import DAMAGED, Record, is_damage_error
from handrail.stores.base import Store

logger = logging.getLogger("handrail")


def verify_header(record: Record) -> Record:
    """Return `record` if its header matches its hash: a run must not continue from corrupted bytes."""
    if sha256(record.header).digest() != record.hash:
        raise make_damage_error(record)
    return record


def make_damage_error(record: Record) -> StoreError:
    return StoreError(
        f'record {record.seq} of run "{record.run_id}" is damaged: it does not match its hash. '
        "Restore the store from a backup.",
        cause=DAMAGED,
    )


def iter_verified_records(store: Store, run_id: str, lane: str) -> Iterator[Record]:
    """Like `Store.read`, but raise StoreError at a header that does not match its hash."""
    return map(verify_header, store.read(run_id, lane))


@contextmanager
def suppress_damage_error(consequence: str) -> Iterator[None]:
    """Log a StoreError about a damaged record, after `consequence`, instead of raising it."""
    try:
        yield
    except StoreError as error:
        if not is_damage_error(error):
            raise
        logger.warning("%s: %s", consequence, error)


def map_intact[T, R](read: Callable[[T], R], items: Iterable[T], consequence: str) -> Iterator[R]:
    """Apply `read` to `items` lazily, omitting each for which it meets a damaged record."""
    for item in items:
        results = []
        with suppress_damage_error(consequence):
            results.append(read(item))
        yield from results
