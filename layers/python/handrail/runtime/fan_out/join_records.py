"""Finds the records that hold the outcomes of a run's fan-outs."""

from collections.abc import Iterator

from handrail.errors import ConflictError, InvalidInputError
from handrail.journal.records import ROOT, Record
from handrail.runtime.lane import Lane
from handrail.stores.base import Store


def find_records_with_info_key(store: Store, run_id: str, info_key: str) -> Iterator[tuple[Lane, Record]]:
    """Yield the records whose `info` has `info_key`, reading only the root and lanes with children."""
    names = {row.lane for row in store.list_lanes(run_id)}
    parents = {name[:index] for name in names for index, character in enumerate(name) if character == "/"}
    for name in sorted(names & parents | {ROOT}):
        lane = Lane.load(store, run_id, name)
        yield from ((lane, record) for record in store.read(run_id, name) if info_key in record.info)


def select_single_record(
    candidates: list[tuple[Lane, Record]], info_key: str, selector: str | None, not_found_message: str
) -> tuple[Lane, Record]:
    """Return the one candidate that matches `selector`: a pattern's path or a record's address."""
    by_address = {
        f"{lane.name}/{record.info[info_key]}@{record.seq}": (lane, record) for lane, record in candidates
    }
    matching = {
        address: candidate
        for address, candidate in by_address.items()
        if selector in (None, address, candidate[1].info[info_key])
    }
    if not matching:
        raise ConflictError(f'{not_found_message} named "{selector}"' if by_address else not_found_message)
    if len(matching) > 1:
        raise InvalidInputError(f"name the {info_key}; there are several: {', '.join(list(matching)[:20])}")
    return next(iter(matching.values()))
