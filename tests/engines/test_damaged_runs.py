"""One damaged run fails no list, review or comparison of many runs."""

import sqlite3
from contextlib import closing

import pytest

from handrail import Actor, DecisionTable
from handrail.engines.examples import LiveExamples
from handrail.engines.stats import stats
from handrail.engines.tables import LiveTables
from handrail.patterns.intent_queue import LabellingQueue
from statemachines.orders import orders
from tests.support.intents import build_desk_workflow

CLERK = Actor("clerk")
TABLE = DecisionTable.loads("value,action\n>= 5,large\n-,standard\n", "t.csv")


@pytest.mark.parametrize("position", ["min(seq)", "min(seq) + 1", "max(seq) - 1", "max(seq)"])
@pytest.mark.parametrize(
    ("column", "content"), [("header", b"{"), ("header", b'{"v":2}'), ("payload", b'"x"')]
)
def test_reports_cover_the_intact_runs(local_engine, position, column, content):
    engine, store, desk = local_engine, local_engine.store, build_desk_workflow()
    tables, queue = LiveTables(store, orders), LabellingQueue(store)
    tables.publish(TABLE, CLERK, percent=50)
    for name in ("damaged", "intact"):
        engine.run(orders, {"sku": name, "value": 20_000}, run_id=f"{name}-order")
        engine.run(desk, f"{name} question", run_id=f"{name}-message")
    for queued in queue.texts("desk.topic"):
        queue.label("desk.topic", queued.id, "billing", CLERK)
    with closing(sqlite3.connect(store.path)) as database, database:
        database.executemany(
            f"UPDATE journal SET {column} = ?1 WHERE run_id = ?2"
            f" AND seq = (SELECT {position} FROM journal WHERE run_id = ?2)",
            [(content, "damaged-order"), (content, "damaged-message")],
        )

    assert [each["runs"] for each in stats(store)["workflows"]] == [2, 2]
    assert [run.id for run in engine.runs(search="intact", details=True)] == [
        "intact-message",
        "intact-order",
    ]
    assert "intact-order" in [task.run_id for task in engine.tasks()]
    assert tables.review(TABLE)["replay"].decisions >= 1
    assert sum(arm.runs for arm in tables.compare().values()) >= 1
    texts = {change["text"] for change in LiveExamples(store, desk).review()["changes"]}
    assert texts - {"damaged question"} == {"intact question"}
