"""Read-only listings of runs, records and states."""

from collections.abc import Iterator
from datetime import datetime

from handrail import clock
from handrail.engines.core import EngineCore
from handrail.engines.run_details import RunDetails, load_details
from handrail.engines.search import Search, SearchResults
from handrail.engines.views import RunSummary, StateCount, StateOccupancy
from handrail.journal.records import LaneRow, Record
from handrail.stores.base import RunFilter


class RunQueries(EngineCore):
    def runs(
        self,
        *,
        workflow: str | None = None,
        status: str | None = None,
        since: datetime | None = None,
        before: tuple[float, str] | None = None,
        limit: int = 50,
        search: str | None = None,
        details: bool = False,
    ) -> SearchResults[RunSummary]:
        """List runs, newest first.

        Args:
            workflow: Only runs of the workflow with this name.
            status: Only runs with this status.
            since: Only runs created at or after this time.
            before: The `page_key` of the last run of the previous page.
            limit: The maximum number of runs.
            search: Only the run with this id, and runs with this text, in any case, at the start of a word in
                one of their `search_fields`. Runs without any match anywhere in their input, if they are
                among the newest 1,000.
            details: Add each run's search fields or input summary, duration, cost and error.

        Returns:
            A list of one summary per run. After a search, its `scan` says how many inputs were read.

        Raises:
            InvalidInputError: `search` is blank.
            LimitExceededError: `search` is too long, or matches more than 100,000 indexed values.
        """
        where = RunFilter(workflow, status, since.timestamp() if since else None, before)
        if search is None:
            rows = SearchResults(self.store.list_runs(where, limit))
        else:
            rows = Search(self.store, search).find_runs(where, limit)
        if not details:
            return SearchResults(map(self._build_summary, rows), rows.scan)
        row_details = load_details(self.store, [row.run_id for row in rows])
        return SearchResults(map(self._build_summary, rows, row_details, strict=True), rows.scan)

    def journal(self, run_id: str) -> Iterator[Record]:
        """Iterate over every record of a run, lane by lane.

        Args:
            run_id: The id of the run.

        Raises:
            NotFoundError: The run does not exist.
        """
        names = self.list_lane_names(run_id)
        return (record for name in names for record in self.store.read(run_id, name))

    def states(self, workflow: str | None = None) -> list[StateCount]:
        """Count the runs in each state of a state machine.

        Args:
            workflow: Only states of the workflow with this name.

        Returns:
            For each occupied state, its run count and the run that entered it earliest.
        """
        return [
            StateCount(name, state, count, next(iter(self.in_state(name, state, limit=1)), None))
            for (name, state), count in sorted(self.store.count_states().items())
            if workflow in (None, name)
        ]

    def in_state(
        self, workflow: str, state: str, *, limit: int = 50, after: tuple[float, str] | None = None
    ) -> list[StateOccupancy]:
        """List the runs in one state of a state machine, earliest entry first.

        Args:
            workflow: The name of the workflow.
            state: The name of the state.
            limit: The maximum number of runs.
            after: The `page_key` of the last run of the previous page.

        Returns:
            Each run's id, status and time in the state.
        """
        rows = self.store.list_in_state(workflow, state, limit, after or (0, ""))
        return [StateOccupancy.from_row(row) for row in rows]

    def _build_summary(self, row: LaneRow, details: RunDetails | None = None) -> RunSummary:
        interrupted = row.status == "running" and self._is_interrupted(row.run_id)
        created = clock.to_datetime(row.created)
        return RunSummary(
            row.run_id, row.workflow, row.status, created, interrupted, (row.created, row.run_id), details
        )
