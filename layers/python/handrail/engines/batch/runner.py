"""Runs a workflow on each of many rows, idempotently.

A row's run id comes from the batch's name, the row's validated value, and how many equal rows came before it.
So it survives rows being added, reordered or saved in another spelling, and equal rows still get a run each.
"""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from handrail.definition.workflow import Workflow
from handrail.engines.base import Engine
from handrail.engines.batch.format_1 import match_format_1_batch
from handrail.engines.batch.history import BatchHistory
from handrail.engines.batch.identity import RowKeys
from handrail.engines.batch.rows import RowTable
from handrail.engines.views import Run
from handrail.errors import ConflictError, ContractError, InvalidInputError, RefusedError
from handrail.formats.rows import Row
from handrail.journal.records import ENDED, ROOT, Actor
from handrail.runtime.lane import Lane

_ROWS_AHEAD = 16  # for each thread: how far the others may advance past a slow row


class RowResult(NamedTuple):
    line: int
    run: Run | None = None
    refusal: RefusedError | None = None  # why the row has no run
    skipped: bool = False  # its run had ended before


@dataclass(frozen=True)
class Batch:
    engine: Engine
    workflow: Workflow
    name: str
    concurrency: int
    retry_failed: bool = False
    actor: Actor | None = None
    force_continue: bool = False  # continue earlier batches even if rows that they started are gone
    is_named: bool = False  # `name` was chosen by the user, and is not the file's path
    inode: int | None = None  # of the file, which a rename keeps

    def run(self, rows: Iterable[Row]) -> Generator[RowResult]:
        """Read all `rows`, then run them. Closing the generator lets running rows finish and starts no more.

        Returns:
            The results, in the order of `rows`.

        Raises:
            ConflictError: Before any row runs, if rows repeat those of a batch that `rows` do not continue.
        """
        with closing(RowTable(RowKeys(self.engine.store, self.workflow, self.name))) as table:
            table.add_rows(rows)
            self._match_history(table)
            pending: deque[Future[RowResult]] = deque()
            pool = ThreadPoolExecutor(self.concurrency)
            try:
                for row, run_id in table.read_rows():
                    pending.append(pool.submit(self._run_row, row, run_id))
                    while pending and (pending[0].done() or len(pending) > self.concurrency * _ROWS_AHEAD):
                        yield pending.popleft().result()
                yield from (future.result() for future in pending)
            finally:
                pool.shutdown(cancel_futures=True)

    def _match_history(self, table: RowTable) -> None:
        history = BatchHistory(self.engine.store, table, self.inode)
        history.match_manifests()
        is_uncertain = False
        if table.keys.has_format_1_batches and history.repeated_count < table.row_count:
            is_uncertain = match_format_1_batch(history, is_named=self.is_named)
        cause = None
        if not (self.is_named or history.repeated_count) and history.match_other_names():
            cause = "which was run under another file name or --id"
        elif history.missing_count:
            cause = (
                f"but {history.missing_count:,} row(s) that it started are changed or no longer in the file"
            )
        elif is_uncertain:
            cause = "which may have been read from another file"
        if cause and not self.force_continue:
            raise ConflictError(
                f"{history.repeated_count:,} row(s) repeat rows of an earlier batch, {cause}. "
                "Nothing was run. If this file continues or corrects that batch, add --continue to skip the "
                "repeated rows. If it is new work, add --id NAME with a new name to run every row.",
                repeated_rows=history.repeated_count,
                missing_rows=history.missing_count,
            )
        history.save_manifest()

    def _run_row(self, row: Row, run_id: str) -> RowResult:
        if row.error:
            return RowResult(row.line, refusal=InvalidInputError(row.error))
        engine = self.engine
        try:
            head = engine.store.get_head(run_id, ROOT)
            state = head.cursor.state if head else None
            if state == "failed" and self.retry_failed:
                return RowResult(row.line, engine.resume(run_id, actor=self.actor))
            if state in ENDED:
                return RowResult(row.line, engine.get(run_id), skipped=True)
            data = row.data
            if (
                head
            ):  # the row may now be formatted differently, which the engine would reject as another input
                recorded = Lane(engine.store, run_id, ROOT, head).get_payload(0)
                data = self.workflow.plan.input.deserialize(recorded, "recorded input")
            return RowResult(row.line, engine.run(self.workflow, data, run_id=run_id, actor=self.actor))
        except ContractError as error:
            return RowResult(row.line, refusal=ConflictError(f'run "{run_id}": {error}'))
        except RefusedError as refusal:
            return RowResult(row.line, refusal=refusal)
