import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from handrail import Budget, Chain, Gathered, Swarm, Workflow, clock
from handrail.engines.replay import replay
from handrail.errors import DefinitionError
from handrail.runtime.budgets.windows import compute_window_end
from handrail.testing import ScriptedModel
from tests.support.tenants import (
    ACME,
    GLOBEX,
    Job,
    build_agent,
    build_budget,
    build_workflow,
    list_statuses,
    skip_to_next_window,
)

pytestmark = pytest.mark.usefixtures("within_one_hour")


@pytest.fixture
def model():
    return ScriptedModel(lambda request: "fine")


def test_windowed_budget_is_shared_by_key_and_renews(engine, model):
    workflow = build_workflow(model, calls=2)
    assert list_statuses(engine, workflow, ACME, ACME, GLOBEX) == ["completed"] * 3
    run = engine.run(workflow, ACME)
    assert (run.error.type, len(model.requests)) == ("BudgetExceededError", 3)
    assert 'budget "tenant" allows 2 calls per day for this key, and 2 are spent' in run.error.message
    skip_to_next_window("day")
    assert datetime.fromisoformat(run.error.details["resets_at"]).timestamp() < clock.now()
    assert engine.resume(run.id).status == "completed"


def test_waiting_runs_continue_in_arrival_order(engine, model):
    workflow = build_workflow(model, calls=1, wait=True)
    runs = [engine.run(workflow, ACME, run_id=run_id) for run_id in "zyx"]
    assert [run.status for run in runs] == ["completed", "waiting", "waiting"]
    deadlines = [engine.store.get_head(run_id, "").cursor.wait.deadline for run_id in "yx"]
    assert compute_window_end("day", clock.now()) <= deadlines[0] < deadlines[1]
    for completed_count in (2, 3):
        skip_to_next_window("day")
        engine.sweep()
        assert [engine.get(run_id).status for run_id in "zyx"].count("completed") == completed_count
        assert len(model.requests) == completed_count


def test_call_that_fits_no_window_fails_instead_of_waiting(local_engine, model):
    run = local_engine.run(build_workflow(model, tokens=5, wait=True), ACME)
    assert run.error.message.endswith("Raise the limit and resume the run.")


def test_changed_limit_applies_within_the_window(local_engine, model):
    assert (
        list_statuses(local_engine, build_workflow(model, calls=1000), ACME, ACME, ACME) == ["completed"] * 3
    )
    assert list_statuses(local_engine, build_workflow(model, calls=4), ACME, ACME) == ["completed", "failed"]
    assert list_statuses(local_engine, build_workflow(model, tokens=20), ACME) == ["failed"]
    assert list_statuses(local_engine, build_workflow(model, calls=5), ACME, ACME) == ["completed", "failed"]


def test_named_budget_spans_workflows_and_counts_once_when_nested(local_engine, model):
    budget = build_budget(calls=2)
    inner = Workflow("inner", build_agent(model, budget=budget), input=Job, budget=budget, timeout=60)
    assert list_statuses(local_engine, Workflow("outer", inner), ACME) == ["completed"]
    assert list_statuses(local_engine, build_workflow(model, calls=2), ACME, ACME) == ["completed", "failed"]


def test_unnamed_budget_belongs_to_its_declaration(local_engine, model):
    budget = Budget(calls=1, window="month")
    workflow = Workflow(
        "w", Chain(build_agent(model, "a", budget=budget), build_agent(model, "b", budget=budget))
    )
    assert local_engine.run(workflow).status == "completed"
    assert local_engine.run(workflow).error.details["name"] == "w/a"


def test_parallel_runs_and_branches_spend_exactly_the_limit(local_engine, model):
    def split(job: Job) -> list[int]:
        return [1, 2, 3]

    def count(gathered: Gathered[str]) -> int:
        return len(gathered.results)

    swarm = Swarm(split, build_agent(model), count, minimum=1)
    workflow = Workflow("w", swarm, budget=build_budget(calls=20))
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(lambda _: local_engine.run(workflow, ACME), range(10)))
    assert len(model.requests) == 20


def test_open_reservation_of_another_run_defers_a_call(local_engine):
    is_calling, may_return = threading.Event(), threading.Event()

    def respond(request):
        is_calling.set()
        assert may_return.wait(60)
        return "fine"

    workflow = build_workflow(ScriptedModel(respond), tokens=6000)  # one reservation is over 4,096
    local_engine.store.observer = lambda lane, record: record.kind == "deferred" and may_return.set()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(local_engine.run, workflow, ACME)
        assert is_calling.wait(60)
        assert local_engine.run(workflow, ACME).status == first.result().status == "completed"


def test_replay_is_charged_to_the_windowed_budget(local_engine, model):
    workflow = build_workflow(model, calls=2, wait=True)
    run = local_engine.run(workflow, ACME)
    assert replay(local_engine, run.id, "writer").error is None
    assert replay(local_engine, run.id, "writer").error.type == "BudgetExceededError"
    assert (local_engine.run(workflow, ACME).status, len(model.requests)) == ("waiting", 2)


def test_failing_key_function_stops_the_run_before_any_call(local_engine, model):
    run = local_engine.run(build_workflow(model, calls=1, key=lambda job: job.customer), ACME)
    assert ('key= of budget "tenant"' in run.error.message, model.requests) == (True, [])


def test_documents_hide_the_key_and_expire(local_engine, model):
    def read_documents():
        return local_engine.store._database.query("SELECT * FROM documents WHERE space LIKE '%budget%'", ())

    list_statuses(local_engine, build_workflow(model, calls=1), ACME, ACME)
    local_engine.cancel(local_engine.run(build_workflow(model, calls=1, wait=True), ACME).id)
    local_engine.sweep()
    assert read_documents()
    assert "acme" not in repr(read_documents())
    skip_to_next_window("day", 7200)
    local_engine.sweep()
    assert read_documents() == []


@pytest.mark.parametrize(
    ("window", "now", "expected"),
    [
        ("hour", "2030-01-31T23:00:00", "2030-02-01"),
        ("day", "2030-01-31T23:59:59.9", "2030-02-01"),
        ("month", "2030-01-31T23:59:59.9", "2030-02-01"),
        ("month", "2032-02-01T00:00:00", "2032-03-01"),
        ("month", "2030-12-15T12:00:00", "2031-01-01"),
    ],
)
def test_window_ends_on_a_utc_boundary(window, now, expected):
    now, expected = (datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() for text in (now, expected))
    assert compute_window_end(window, now) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": "week"}, "window must be"),
        ({"key": str}, "key= applies across runs"),
        ({"wait": True}, "wait= applies across runs"),
        ({"window": "day", "key": "tenant"}, "key must be a function"),
        ({"window": "day", "name": ""}, "name must be"),
        ({"window": "day", "seconds": 5}, "cannot limit seconds"),
    ],
)
def test_budget_rejects_invalid_window_options(options, message):
    with pytest.raises(DefinitionError, match=rf"test_windowed_budgets\.py:\d+.*{message}"):
        Budget(calls=1, **options)
