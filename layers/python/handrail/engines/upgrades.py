"""Lists the runs that are pinned to a release, and upgrades them in bulk."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from handrail.errors import HandrailError
from handrail.journal.header import VersionPin
from handrail.journal.records import ROOT, Actor, LaneRow
from handrail.runtime.lane import Lane
from handrail.stores.base import RunFilter, Store

if TYPE_CHECKING:
    from handrail.engines.base import Engine
    from handrail.schedulers.aws.releases import Releases

# Upgrading resumes a run, so one that was paused or has failed is included only on request.
IN_PROGRESS = ("running", "waiting", "needs_human")
UNFINISHED = (*IN_PROGRESS, "paused")
_THREAD_COUNT = 8
_NO_LIMIT = 10**9


class PinnedRun(NamedTuple):
    id: str
    status: str
    release: str  # locally, the hash of the plan


class UpgradeResult(NamedTuple):
    id: str
    status: str
    previous: str
    release: str
    refusal: str | None  # why it is still on the previous one


def list_pinned_runs(store: Store, statuses: Iterable[str], workflow: str | None = None) -> list[PinnedRun]:
    def load_pinned_run(row: LaneRow) -> PinnedRun:
        return PinnedRun(row.run_id, row.status, _load_pinned_release(store, row.run_id))

    rows = {
        row.run_id: row
        for status in statuses
        for row in store.list_runs(RunFilter(workflow, status), _NO_LIMIT)
    }
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        return [run for run in pool.map(load_pinned_run, rows.values()) if run.release]


def upgrade_all(
    engine: Engine,
    *,
    workflow: str | None = None,
    status: str | None = None,
    release: str | None = None,
    actor: Actor | None = None,
) -> Iterator[UpgradeResult]:
    """Resume each matching run on the current definition. An incompatible run does not stop the rest."""

    def upgrade(run: PinnedRun) -> UpgradeResult | None:
        refusal = None
        try:
            if run.status in IN_PROGRESS and run.release == _get_current_release(engine, run.id):
                return None
            engine.resume(run.id, upgrade=True, actor=actor)
        except HandrailError as error:
            refusal = str(error)
        new_release = _load_pinned_release(engine.store, run.id)
        # A run whose worker is busy is still upgraded, and resumes when that worker has stopped.
        return UpgradeResult(
            run.id,
            engine.get(run.id).status,
            run.release,
            new_release,
            refusal if new_release == run.release else None,
        )

    matching = list_pinned_runs(engine.store, [status] if status else IN_PROGRESS, workflow)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        yield from filter(
            None, pool.map(upgrade, (run for run in matching if release in (None, run.release)))
        )


def _get_current_release(engine: Engine, run_id: str) -> str:
    root = Lane.load(engine.store, run_id)
    releases: Releases | None = getattr(engine, "releases", None)
    return releases.get_current(root.workflow).id if releases else engine.get_plan(root).hash


def _load_pinned_release(store: Store, run_id: str) -> str:
    head = store.get_head(run_id, ROOT)
    version = head.fields.version if head else VersionPin()
    return version.release or version.plan_hash
