"""The lane index in SQLite."""

from collections.abc import Iterator, Sequence
from typing import Any

from handrail.journal.records import LaneRow
from handrail.stores.base import IndexStore, RunFilter
from handrail.stores.sqlite.database import Database
from handrail.stores.sqlite.schema import DEADLINE_SORT_KEY

_TASK_PAGE_SIZE = 200
UPSERT_INDEX_ROWS = """
    INSERT OR FAIL INTO lanes VALUES {rows}
    ON CONFLICT DO UPDATE SET status = excluded.status, seq = excluded.seq, since = excluded.since,
        due = excluded.due, task = excluded.task, deadline = excluded.deadline, state = excluded.state
    WHERE seq <= excluded.seq"""
_UPSERT_INDEX_ROW = UPSERT_INDEX_ROWS.format(rows="(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")
# Most transitions keep the status. Omitting that column saves one index page write per commit.
UPDATE_NAMED_STATE = """
    UPDATE lanes SET seq = ?5, since = ?7, due = ?8, deadline = ?10, state = ?11
    WHERE run_id = ?1 AND lane = ?2 AND status = ?4 AND seq <= ?5 AND task IS ?9"""


class SqliteIndex(IndexStore):
    _database: Database

    def put_index_row(self, row: LaneRow, *, repairing: LaneRow | None = None) -> None:
        self._database.execute(_UPSERT_INDEX_ROW, row)

    def acknowledge_outbox(self, row: LaneRow) -> None:
        """Do nothing: `append` has already written the row."""

    def list_lanes(self, run_id: str) -> list[LaneRow]:
        return self._query_rows("run_id = ? ORDER BY lane", [run_id])

    def list_lanes_by_prefix(self, run_id: str, prefix: str) -> list[LaneRow]:
        # No text in UTF-8 has the byte FF.
        where = "run_id = ?1 AND lane >= ?2 AND lane < ?2 || CAST(x'ff' AS TEXT) ORDER BY lane"
        return self._query_rows(where, [run_id, prefix])

    def list_runs(self, where: RunFilter, limit: int, *, oldest_first: bool = False) -> list[LaneRow]:
        filters = {"workflow = ?": where.workflow, "status = ?": where.status, "created >= ?": where.since}
        clauses = ["lane = ''", *(clause for clause, value in filters.items() if value is not None)]
        parameters: list[Any] = [value for value in filters.values() if value is not None]
        if where.before:
            clauses.append("(created, run_id) < (?, ?)")
            parameters += where.before
        order = "ORDER BY created, run_id" if oldest_first else "ORDER BY created DESC, run_id DESC"
        ids = f"SELECT run_id FROM lanes WHERE {' AND '.join(clauses)} {order} LIMIT ?"
        return self._query_rows(f"lane = '' AND run_id IN ({ids}) {order}", [*parameters, limit])

    def iter_tasks(self) -> Iterator[LaneRow]:
        sql = f"""task IS NOT NULL AND {DEADLINE_SORT_KEY} >= ?1 AND ({DEADLINE_SORT_KEY} > ?1 OR task > ?2)
            ORDER BY {DEADLINE_SORT_KEY}, task LIMIT {_TASK_PAGE_SIZE}"""
        after: list[Any] = [0, ""]
        while rows := self._query_rows(sql, after):
            yield from rows
            after = [rows[-1].deadline or 1e18, rows[-1].task]

    def count_states(self) -> dict[tuple[str, str], int]:
        rows = self._database.query("SELECT workflow, state, count FROM state_counts WHERE count > 0")
        return {(workflow, state): count for workflow, state, count in rows}

    def list_in_state(
        self, workflow: str, state: str, limit: int, after: tuple[float, str] = (0, "")
    ) -> list[LaneRow]:
        where = "workflow = ? AND state = ? AND (since, run_id) > (?, ?) ORDER BY since, run_id LIMIT ?"
        return self._query_rows(where, [workflow, state, *after, limit])

    def list_due(self, now: float) -> list[LaneRow]:
        return self._query_rows("due <= ? ORDER BY due", [now])

    def _query_rows(self, where: str, parameters: Sequence[Any]) -> list[LaneRow]:
        return [
            LaneRow(*row) for row in self._database.query(f"SELECT * FROM lanes WHERE {where}", parameters)
        ]
