"""Plans and runs all checks of a stack, and removes the runs that they start."""

import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from botocore.exceptions import BotoCoreError, ClientError

from handrail.aws_clients import map_in_parallel
from handrail.engines.aws.doctor import WORKFLOW_NAME
from handrail.engines.aws.doctor.findings import CheckFailedError, Finding, run_check
from handrail.engines.aws.doctor.infrastructure import Infrastructure, expect_status, send_request
from handrail.engines.aws.doctor.probes import Requirements
from handrail.engines.aws.doctor.workflow import LINKS_NAMESPACE, Route, Sample, doctor
from handrail.engines.aws.engine import AwsEngine
from handrail.engines.handles import has_result, has_stopped, iter_poll_delays
from handrail.engines.retention import prune_runs
from handrail.engines.views import Run
from handrail.errors import ConflictError, NotFoundError
from handrail.journal.records import ENDED, ROOT
from handrail.stores.base import RunFilter

_SMALL_TEXT = "one two three"
_LARGE_BYTES = 450_000  # of entropy: above the limits of a DynamoDB item and a Step Functions payload
_MAX_THREADS = 8  # below the Lambda concurrency of a new account
_CLEANUP_SECONDS = 15
_ABANDONED_SECONDS = 900  # older diagnostic runs were left by a command that was killed
_MAX_ABANDONED_RUNS = 100


class Doctor:
    """Checks the deployed stack `stack`. Each run gets `timeout` seconds."""

    def __init__(self, engine: AwsEngine, stack: str, timeout: float) -> None:
        try:
            engine.releases.get_current(WORKFLOW_NAME)
        except NotFoundError:
            raise NotFoundError(f'stack "{stack}" has no diagnostic workflow; deploy it again') from None
        self._engine, self._timeout, self._started = engine, timeout, time.time()
        self._infrastructure = Infrastructure(stack, engine.settings)
        self._requirements: dict[str, Requirements] = {}
        self._run_ids: list[str] = []

    def check_functions(self) -> list[Finding]:
        """Have each worker import the workflows and report the models and secrets that it uses."""

        def load_requirements(worker: str) -> None:
            self._requirements[worker] = Requirements(**self._infrastructure.probe_worker(worker))

        return map_in_parallel(
            lambda worker: run_check(f"function {worker}", partial(load_requirements, worker)),
            self._infrastructure.list_workers(),
        )

    def list_model_costs(self) -> list[tuple[str, float | None]]:
        """Return each model call that `check_stack` will make, with its maximum cost in dollars."""
        return [call for _, needs in sorted(self._requirements.items()) for call in needs.models.items()]

    def check_stack(self) -> Iterator[Finding]:
        """Run the remaining checks concurrently, and yield their findings in a fixed order."""
        checks: dict[str, Callable[[], str | None]] = {
            "concurrency quota": self._infrastructure.check_concurrency,
            "event sources": self._infrastructure.check_event_sources,
            "API": self._infrastructure.check_api,
            "step": partial(self._check_route, "step"),
            "large value": partial(self._check_route, "step", secrets.token_urlsafe(_LARGE_BYTES)),
            "fan-out": partial(self._check_route, "fan_out"),
            "approval": partial(self._check_route, "approval"),
            "timer": partial(self._check_route, "timer"),
        }
        for worker, needs in sorted(self._requirements.items()):
            for kind, names in (("secret", needs.secrets), ("model", needs.models)):
                checks |= {
                    f"{kind} {name} in {worker}": partial(self._probe, worker, kind, name) for name in names
                }
        try:
            with ThreadPoolExecutor(_MAX_THREADS) as pool:
                yield from pool.map(run_check, checks, checks.values())
        finally:
            cleanup = run_check("cleanup", self._remove_runs)
        yield cleanup

    def _probe(self, worker: str, kind: str, name: str) -> None:
        self._infrastructure.probe_worker(worker, **{kind: name})

    def _check_route(self, route: Route, text: str = _SMALL_TEXT) -> str | None:
        self._run_ids.append(run_id := f"{WORKFLOW_NAME}-{secrets.token_hex(6)}")
        self._engine.start(doctor, Sample(route=route, text=text), run_id=run_id)
        detail = self._approve(run_id) if route == "approval" else None
        if self._wait_until(run_id, has_result).output != text[::-1]:
            raise CheckFailedError(f'run "{run_id}" returned a wrong result', "Report this as a bug.")
        return detail

    def _approve(self, run_id: str) -> str:
        self._wait_until(run_id, has_stopped)
        if not (document := self._engine.store.get_document(LINKS_NAMESPACE, run_id)):
            raise CheckFailedError(f'run "{run_id}" stopped without a callback link')
        link = document.data.decode()
        if not self._infrastructure.api_url:
            self._engine.callback(link.rpartition("/")[2], "approve")
            return "by callback token, as the stack has no Api"
        expect_status(send_request("POST", link, json={"decision": "approve"}), 200)
        return "by callback link"

    def _wait_until(self, run_id: str, condition: Callable[[Run], bool]) -> Run:
        for delay in iter_poll_delays(self._timeout):
            run = self._engine.get(run_id)
            if run.error:
                raise CheckFailedError(f'step "{run.step}" failed: {run.error}')
            if condition(run):
                return run
            time.sleep(delay)
        run = self._engine.get(run_id)
        cause = f'the run is still {run.status} at "{run.step}" after {self._timeout:g} s'
        with suppress(BotoCoreError, ClientError):  # the caller may not be allowed to read logs
            if logged := self._infrastructure.find_logged_error(self._started):
                raise CheckFailedError(f"{cause}, and a function logged: {logged}")
        raise CheckFailedError(
            cause, "Fix any other failed check first. Otherwise, look for throttles of the stack's functions."
        )

    def _remove_runs(self) -> str:
        store, removed_count = self._engine.store, 0
        abandoned = RunFilter(WORKFLOW_NAME, before=(self._started - _ABANDONED_SECONDS, ""))
        for run_id in [
            *self._run_ids,
            *(row.run_id for row in store.list_runs(abandoned, _MAX_ABANDONED_RUNS)),
        ]:
            if link := store.get_document(LINKS_NAMESPACE, run_id):
                store.compare_and_swap(LINKS_NAMESPACE, run_id, link.version, None)
            if store.get_head(run_id, ROOT):
                self._remove_run(run_id)
                removed_count += 1
        return f"{removed_count} runs removed"

    def _remove_run(self, run_id: str) -> None:
        store = self._engine.store
        if self._engine.get(run_id).status not in ENDED:
            with suppress(ConflictError):  # it has just ended
                self._engine.cancel(run_id, reason="handrail doctor has finished")
        for delay in iter_poll_delays(_CLEANUP_SECONDS):  # the index trails the journal
            row = store.get_index_row(run_id, ROOT)
            if row and row.status in ENDED and prune_runs(store, [row], self._engine.caller()):
                return
            time.sleep(delay)
        raise CheckFailedError(
            f'run "{run_id}" could not be removed', f"Later, run `handrail prune --workflow {WORKFLOW_NAME}`."
        )
