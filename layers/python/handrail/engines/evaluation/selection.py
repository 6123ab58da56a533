"""Selects the runs to evaluate or export."""

from collections.abc import Sequence
from datetime import datetime

from handrail.engines.evaluation.journals import iter_run_ids
from handrail.errors import InvalidInputError, NotFoundError
from handrail.runtime.lane import Lane
from handrail.stores.base import Store


def select_run_ids(
    store: Store, workflow: str, since: datetime | None, limit: int | None, run_ids: Sequence[str]
) -> list[str]:
    """Return `run_ids`, or else the newest `limit` runs of `workflow` from `since`. It is never empty."""
    if isinstance(run_ids, str):
        raise InvalidInputError(f'run_ids must be a list, such as ["{run_ids:.80}"]')
    if run_ids and since:
        raise InvalidInputError("since and run_ids cannot be used together")
    for run_id in run_ids:
        if (name := Lane.load(store, run_id).workflow) != workflow:
            raise InvalidInputError(f'run "{run_id}" is of workflow "{name}", not of "{workflow}"')
    if run_ids:
        return list(dict.fromkeys(run_ids))[:limit]
    if ids := list(iter_run_ids(store, workflow, since.timestamp() if since else None, limit)):
        return ids
    period = f" since {since.isoformat()}" if since else ""
    raise NotFoundError(f'there is no run of workflow "{workflow}"{period} in {store.address}')
