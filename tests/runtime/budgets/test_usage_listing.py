import pytest

from handrail import ConcurrencyLimit, RateLimit, Workflow, step
from handrail.models.base import Reply
from handrail.testing import ScriptedModel
from tests.support.cli import invoke
from tests.support.tenants import ACME, GLOBEX, build_workflow, skip_to_next_window

pytestmark = pytest.mark.usefixtures("within_one_hour")


def build_model():
    return ScriptedModel(lambda request: Reply("fine", input_tokens=20, output_tokens=5))


def test_limits_lists_use_and_queue_length_by_key(engine):
    workflow = build_workflow(build_model(), calls=1, tokens=10_000, wait=True)
    runs = [engine.run(workflow, job) for job in (GLOBEX, ACME, ACME, ACME)]
    engine.cancel(runs[-1].id)
    statuses = engine.limits(name="tenant", key=ACME["tenant"])
    expected = [("tokens", 10_000, 25, 0, 1), ("calls", 1, 1, 0, 1)]
    assert [(s.measure, s.limit, s.used, s.reserved, s.waiting) for s in statuses] == expected
    assert (len(engine.limits()), len(engine.limits(limit=3)), engine.limits(name="other")) == (4, 3, [])
    skip_to_next_window("day")
    assert engine.limits() == []


def test_limits_command_shows_budgets_and_limits(local_engine, tmp_path):
    def run_command(*arguments):
        return invoke("limits", *arguments, "--store", tmp_path / "runs.db")

    @step(limits=[RateLimit("suppliers", 5, per=3600), ConcurrencyLimit("database", 2)])
    def show_limits(text: str) -> str:
        return run_command().out

    assert run_command().out == "No budget or limit is in use.\n"
    local_engine.run(build_workflow(build_model(), dollars=0.5, prices={"scripted": (100, 100)}), ACME)
    output = " ".join(local_engine.run(Workflow("w", show_limits), "go").output.split())
    assert "database 2 permits 1 (50%) 0 suppliers 5 requests per 3600 s 1 (20%) 0" in output
    assert "0.5 dollars per day 0.0025 (0%) 0" in output
    assert "acme" not in output
    assert [row["used"] for row in run_command("--key", ACME["tenant"], "--json").json] == [0.0025]
    assert run_command("--key", "globex", "--json").json == []
