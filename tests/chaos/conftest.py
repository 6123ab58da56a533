from collections import Counter

import pytest

from handrail import clock
from tests.chaos import execution_log
from tests.chaos.sampling import IS_FULL_RUN, SEED


@pytest.fixture(autouse=True)
def _reset_state():
    yield
    execution_log.executions.clear()
    clock.reset()


def pytest_terminal_summary(terminalreporter):
    totals = Counter()
    for report in terminalreporter.getreports("passed") if IS_FULL_RUN else ():
        totals.update(dict(report.user_properties))
    for name, count in sorted(totals.items()):
        terminalreporter.write_line(f"seed {SEED}: {count:>6,} {name}")
