"""Finds the records of one visit to a step, and groups them by turn. It reads only headers."""

from itertools import dropwhile, takewhile

from handrail.journal.kinds import RecordKind
from handrail.journal.records import Record
from handrail.patterns.conversation.state import STATE_SLOT
from handrail.patterns.record_info import AgentTurnInfo
from handrail.stores.base import Store

_CONTROL_KINDS = {
    RecordKind.PAUSED,
    RecordKind.UNPAUSED,
    RecordKind.RESUMED,
    RecordKind.RECOVERED,
    RecordKind.UPGRADED,
    RecordKind.FORKED_FROM,
    RecordKind.CANCELLED,
}
_RESULT_KINDS = {RecordKind.STEP, RecordKind.MOVED, RecordKind.JOINED, RecordKind.ANSWER, RecordKind.EXPIRED}
_NON_STEP_KINDS = {RecordKind.WAITING, RecordKind.FORK_UPDATED}  # of which one node may write thousands
_PAGE_SIZE = 25  # most steps have few records


def read_step_records(store: Store, anchor: Record) -> list[Record]:
    """Return the records of the visit that `anchor` is part of. An agent's visit has all its turns."""
    run_id, lane = anchor.run_id, anchor.lane
    scope = (anchor.node or "").rpartition("/")[0]

    def is_tools_fork(record: Record) -> bool:
        is_step = record.kind in (RecordKind.STEP, RecordKind.CHECKPOINT)  # of an agent that is named "tools"
        return record.node == f"{scope}/tools" and is_inside_agent(record) and not is_step

    def is_member(record: Record) -> bool:
        if record.kind in _NON_STEP_KINDS:
            return False
        return record.node == anchor.node or is_tools_fork(record) or record.kind in _CONTROL_KINDS

    if anchor.node is None or anchor.kind in _CONTROL_KINDS | _NON_STEP_KINDS:
        return [anchor]
    if is_tools_fork(anchor):
        earlier = store.read(run_id, lane, anchor.seq, backwards=True, page=_PAGE_SIZE)
        if turn := next((record for record in earlier if record.kind == RecordKind.STEP), None):
            return read_step_records(store, turn)
    earlier = store.read(run_id, lane, anchor.seq, backwards=True, page=_PAGE_SIZE)
    records = list(
        takewhile(lambda each: each.seq == anchor.seq or (is_member(each) and not _ends_visit(each)), earlier)
    )
    records = list(dropwhile(lambda record: record.kind in _CONTROL_KINDS, reversed(records)))
    for record in store.read(run_id, lane, anchor.seq + 1, page=_PAGE_SIZE):
        if _ends_visit(records[-1]) or not is_member(record):
            break
        records.append(record)
    return records


def split_turns(records: list[Record]) -> list[list[Record]]:
    """Group `records` by turn. A turn ends when the results of its tool calls are recorded."""
    turns: list[list[Record]] = [[]]
    for record in records:
        turns[-1].append(record)
        if completes_agent_turn(record) or _continues_conversation_turn(record):
            turns.append([])
    return [turn for turn in turns if turn]


def is_inside_agent(record: Record) -> bool:
    """Return whether `record` is of an agent that has called tools, and has not answered."""
    scope, slots = (record.node or "").rpartition("/")[0], record.cursor.slots
    return f"{scope}:turns" in slots or f"{scope}:pending" in slots


def completes_agent_turn(record: Record) -> bool:
    return (record.fields.list_name or "").endswith(":turns")


def _continues_conversation_turn(record: Record) -> bool:
    has_tool_calls = bool(AgentTurnInfo.read(record).tool_names)
    return record.kind == RecordKind.STEP and has_tool_calls and STATE_SLOT in record.cursor.slots


def _ends_visit(record: Record) -> bool:
    if record.kind in (RecordKind.CAUGHT, RecordKind.CANCELLED):
        return True
    is_retry = record.kind == RecordKind.ANSWER and record.cursor.node == record.node
    continues = is_retry or is_inside_agent(record) or _continues_conversation_turn(record)
    return record.kind in _RESULT_KINDS and not continues
