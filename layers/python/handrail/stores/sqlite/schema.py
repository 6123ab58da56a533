"""The SQLite schema, as a list of migrations."""

DEADLINE_SORT_KEY = "coalesce(deadline, 1e18)"
_INCREMENT = """INSERT INTO state_counts SELECT new.workflow, new.state, 1 WHERE new.state NOTNULL
    ON CONFLICT DO UPDATE SET count = count + 1;"""
_DECREMENT = "UPDATE state_counts SET count = count - 1 WHERE workflow = old.workflow AND state = old.state;"

MIGRATIONS = [
    [
        """CREATE TABLE journal (
            run_id TEXT NOT NULL, lane TEXT NOT NULL, seq INTEGER NOT NULL,
            header BLOB NOT NULL, hash BLOB NOT NULL, salt BLOB, payload BLOB,
            PRIMARY KEY (run_id, lane, seq))""",
        """CREATE TABLE lanes (
            run_id TEXT NOT NULL, lane TEXT NOT NULL, workflow TEXT NOT NULL, status TEXT NOT NULL,
            seq INTEGER NOT NULL, created REAL NOT NULL, since REAL NOT NULL,
            due REAL, task TEXT, deadline REAL, state TEXT,
            PRIMARY KEY (run_id, lane)) WITHOUT ROWID""",
        # Includes the workflow, so that a filter skips other workflows' runs without a table lookup.
        "CREATE INDEX runs_by_time ON lanes (created, run_id, workflow) WHERE lane = ''",
        "CREATE INDEX runs_by_status ON lanes (status, created, run_id, workflow) WHERE lane = ''",
        "CREATE INDEX lanes_by_due ON lanes (due) WHERE due IS NOT NULL",
        f"CREATE INDEX open_tasks ON lanes ({DEADLINE_SORT_KEY}, task) WHERE task IS NOT NULL",
        "CREATE INDEX lanes_by_state ON lanes (workflow, state, since) WHERE state IS NOT NULL",
        """CREATE TABLE state_counts (
            workflow TEXT NOT NULL, state TEXT NOT NULL, count INTEGER NOT NULL,
            PRIMARY KEY (workflow, state)) WITHOUT ROWID""",
        f"CREATE TRIGGER lane_added AFTER INSERT ON lanes WHEN new.state NOTNULL BEGIN {_INCREMENT} END",
        f"CREATE TRIGGER lane_removed AFTER DELETE ON lanes WHEN old.state NOTNULL BEGIN {_DECREMENT} END",
        f"""CREATE TRIGGER lane_moved AFTER UPDATE OF state ON lanes WHEN old.state IS NOT new.state
            BEGIN {_DECREMENT} {_INCREMENT} END""",
        """CREATE TABLE keys (
            run_id TEXT NOT NULL, key TEXT NOT NULL, lane TEXT NOT NULL, seq INTEGER NOT NULL,
            PRIMARY KEY (run_id, key)) WITHOUT ROWID""",
        "CREATE TABLE blobs (key TEXT PRIMARY KEY, data BLOB NOT NULL)",
        """CREATE TABLE documents (
            space TEXT NOT NULL, key TEXT NOT NULL, version INTEGER NOT NULL, data BLOB NOT NULL,
            PRIMARY KEY (space, key))""",
    ],
    [
        """CREATE TABLE fragments (
            run_id TEXT NOT NULL, digest TEXT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (run_id, digest))""",
    ],
]
