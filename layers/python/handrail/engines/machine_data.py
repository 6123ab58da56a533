"""Reads the data of a run's state machine from its journal."""

from typing import Any, NamedTuple

from handrail.journal.info import StateChangeInfo
from handrail.journal.records import VALUE, Record
from handrail.patterns.state_machine.actions import StateWait
from handrail.runtime.lane import Lane
from handrail.runtime.plan import Plan
from handrail.serialization.contracts import Contract, Payload


class MachineData(NamedTuple):
    """A machine's data, and the latest record of a transition or of reaching a state's wait."""

    payload: Payload
    record: Record

    def find_contract(self, plan: Plan) -> Contract[Any] | None:
        machines = {path: node.machine for path, node in plan.nodes.items() if isinstance(node, StateWait)}
        if machine := machines.get(self.record.node or "") or machines.get(self.record.cursor.node or ""):
            return machine.data
        definition = StateChangeInfo.read(self.record).definition_hash  # before the first state's actions
        return next((other.data for other in machines.values() if other.lifecycle.hash == definition), None)


def find_machine_data(lane: Lane) -> MachineData | None:
    """Return the current data of the lane's machine, which needs no plan.

    The lane's own value can be anything else inside a state's flow, and after the machine has finished.
    """
    later_value_seqs: dict[int, None] = {}  # newest first
    for seq in range(lane.seq, -1, -1):
        record = lane.get_record(seq)
        cursor = record.cursor
        if not cursor.named_state:
            break
        if VALUE not in cursor.slots:
            continue
        if (cursor.node or "").rpartition("/")[2] == cursor.named_state.name:
            return MachineData(lane.get_payload(cursor.slots[VALUE]), record)
        change = StateChangeInfo.read(record)
        if change.definition_hash and change.target:  # a transition whose actions are under way
            before = lane.get_payload(cursor.slots[VALUE])
            later = (lane.get_payload(value_seq) for value_seq in later_value_seqs)
            return MachineData(next((value for value in later if value.type == before.type), before), record)
        later_value_seqs[cursor.slots[VALUE]] = None
    return None
