"""Times search, the run list and statistics on a small and a large SQLite store.

python benchmarks/search.py [RUNS]    # the large store's size; 10,000 by default
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import format_duration, measure_medians, print_report
from pydantic import BaseModel

from handrail import LocalEngine, Workflow, clock
from handrail.engines.stats import stats

SMALL_RUN_COUNT = 2000
RUNS_PER_CUSTOMER = 10
PERIOD_SECONDS = 30 * 86_400


class Order(BaseModel):
    order_id: str
    customer: str
    note: str


def reserve(order: Order) -> str:
    if order.order_id.endswith("99"):
        raise ValueError("out of stock")
    return order.order_id


orders = Workflow("orders", reserve, search_fields=["customer", "order_id"])
notes = Workflow("notes", reserve)


def fill_store(path: Path, run_count: int) -> LocalEngine:
    """Spread `run_count` indexed runs over 30 days, and add 1,000 without search fields."""
    engine = LocalEngine(path)
    engine.store._database.query("PRAGMA synchronous=OFF")  # only reads are timed
    for number in range(run_count):
        order = Order(order_id=f"N{number:06}", customer=f"C{number // RUNS_PER_CUSTOMER:05}", note="fragile")
        engine.run(orders, order)
        if number % (run_count // 1000) == 0:
            engine.run(notes, order)
        clock.skip(PERIOD_SECONDS / run_count)
    return engine


def main(large_run_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        engines = {
            f"{count:,} runs": fill_store(Path(directory, f"{count}.db"), count)
            for count in (SMALL_RUN_COUNT, large_run_count)
        }
        for name, engine in engines.items():
            started = time.process_time()
            stats(engine.store)
            print(f"First statistics, {name}: {format_duration(time.process_time() - started)} of CPU")
        clock.skip(2 * 86_400)
        assert all(len(each.runs(search="c00042", workflow="orders")) == 10 for each in engines.values())
        operations = {
            "Search by a declared field, 10 matches": partial(
                LocalEngine.runs, search="c00042", workflow="orders"
            ),
            "Scan of 1,000 inputs": partial(LocalEngine.runs, search="absent", workflow="notes"),
            "50 rows with details": partial(LocalEngine.runs, details=True),
            "Statistics of all runs, from rollups": lambda engine: stats(engine.store),
        }
        for title, operation in operations.items():
            contenders = {name: partial(operation, engine) for name, engine in engines.items()}
            print_report(title, measure_medians(contenders), against=next(iter(engines)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000)
