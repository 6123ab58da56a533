import sqlite3
from contextlib import closing

import pytest

from functions.prescription import TABLES, stock_database


@pytest.fixture
def stock():
    with closing(sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)) as connection:
        connection.executescript(TABLES)
        with stock_database.override(connection):
            yield connection
