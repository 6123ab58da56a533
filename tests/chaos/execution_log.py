"""Records each execution of user code, for comparison with the journal."""

from collections import Counter, defaultdict
from typing import NamedTuple

from handrail import clock
from handrail.runtime.current_lane import CURRENT_LANE


class Execution(NamedTuple):
    run_id: str
    lane: str
    node: str
    action: str  # with the iterations, this identifies a unit of work
    seq: int
    timestamp: float


executions = []


def describe_execution(action):
    lane = CURRENT_LANE.get()
    action = f"{action} {sorted(lane.cursor.loops.items())} try {lane.cursor.attempts}"
    return Execution(lane.run_id, lane.name, lane.cursor.node, action, lane.seq, clock.now())


def record_execution(action):
    executions.append(describe_execution(action))


def count_repeats(executions):
    return sum(count - 1 for count in Counter(each[:4] for each in executions).values())


def check_finished_steps_not_repeated(journal, executions):
    times = defaultdict(list)
    for each in executions:
        times[each[:4]].append(each)
    for (_, lane, node, action), runs in times.items():
        first = min(each.seq for each in runs)
        records = (r for r in journal if (r.kind, r.lane, r.node) == ("step", lane, node) and r.seq > first)
        if record := next(records, None):
            assert max(each.timestamp for each in runs) <= record.at + 1e-4, (
                f"{node} ran {action} after its record"
            )
