from datetime import timedelta

import pytest

from handrail import Approval, Chain, Workflow, clock, step
from handrail.errors import InvalidInputError, NeedsHumanError, StepInterruptedError
from handrail.testing import skip_time
from tests.support.cli import invoke


class SupplierDownError(NeedsHumanError):
    pass


def build_workflow(name, errors):
    """The step raises `errors[input]` for as long as that entry exists."""

    @step
    def fetch(item: str) -> str:
        if item in errors:
            raise errors[item]
        return item

    return Workflow(name, fetch)


def start_runs(engine, workflow, *items):
    for item in items:
        assert engine.run(workflow, item, run_id=item).status == "needs_human"


def list_run_ids(task_ids):
    return sorted(task_id.partition("~")[0] for task_id in task_ids)


def test_bulk_answers_apply_to_matching_tasks_only(engine):
    errors = {"a": SupplierDownError("down"), "b": SupplierDownError("down"), "c": NeedsHumanError("unclear")}
    start_runs(engine, build_workflow("fetching", errors), *errors)
    del errors["a"]  # "b" escalates again
    result = engine.retry_tasks(error="SupplierDownError")
    assert (list_run_ids(result.answered), result.skipped, result.more) == (["a", "b"], {}, False)
    assert [engine.get(run_id).status for run_id in "abc"] == ["completed", "needs_human", "needs_human"]
    assert list_run_ids(engine.fail_tasks("gave up", workflow="fetching").answered) == ["b", "c"]
    assert [engine.get(run_id).error.type for run_id in "bc"] == ["SupplierDownError", "NeedsHumanError"]


def test_bulk_filters_combine_and_dry_run_changes_nothing(local_engine):
    errors = dict.fromkeys("abc", SupplierDownError("down"))
    start_runs(local_engine, build_workflow("first", errors), "a", "b")
    skip_time(3600)
    cutoff = clock.to_datetime(clock.now()) - timedelta(minutes=30)
    start_runs(local_engine, build_workflow("second", errors), "c")

    def select(**filters):
        return "".join(list_run_ids(local_engine.fail_tasks(dry_run=True, **filters).answered))

    assert (select(), select(workflow="first"), select(run_id="b")) == ("abc", "ab", "b")
    assert (select(since=cutoff), select(before=cutoff), select(workflow="first", since=cutoff)) == (
        "c",
        "ab",
        "",
    )
    assert (select(step="fetch"), select(step="etch"), select(run_id="")) == ("abc", "", "")
    assert (select(error="NeedsHumanError"), select(error="ValueError")) == ("abc", "")
    assert [local_engine.fail_tasks(limit=limit, dry_run=True).more for limit in (2, 3)] == [True, False]
    with pytest.raises(InvalidInputError, match="limit must be at least 1, got 0"):
        select(limit=0)


def test_bulk_retry_omits_approvals_and_skips_interrupted_steps(local_engine):
    errors = {"paid": StepInterruptedError("its worker died")}
    start_runs(local_engine, build_workflow("paying", errors), "paid")
    gated = Workflow("gated", Chain(build_workflow("inner", {}), Approval("go", roles=["manager"])))
    local_engine.run(gated, "x", run_id="gated")
    errors.clear()
    result = local_engine.retry_tasks()
    assert (result.answered, list_run_ids(result.skipped)) == ([], ["paid"])
    assert list_run_ids(local_engine.retry_tasks(error="StepInterruptedError").answered) == ["paid"]
    assert local_engine.fail_tasks().answered == []
    assert [local_engine.get(run_id).status for run_id in ("paid", "gated")] == ["completed", "waiting"]


def test_answer_command_answers_in_bulk(tmp_path):
    source = tmp_path / "bulk_flow.py"
    source.write_text(
        "from handrail import Workflow\nfrom handrail.errors import NeedsHumanError\n"
        "def fetch(item: int) -> int:\n    raise NeedsHumanError('down')\n"
        "flow = Workflow('flow', fetch)\n"
    )

    def run_command(*arguments):
        return invoke(*arguments, "--store", tmp_path / "runs.db")

    for item in (1, 2):
        (tmp_path / "input.json").write_text(str(item))
        assert run_command("run", f"{source}:flow", tmp_path / "input.json").code == 3
    assert run_command("answer", "fail").code == run_command("answer", "fail", "a~1", "--all").code == 2
    assert run_command("answer", "fail", "--all", "--dry-run").out.endswith("Would fail 2 tasks.\n")
    assert run_command("answer", "retry", "--step", "fetch").out.endswith("Retried 2 tasks.\n")
    assert len(run_command("answer", "fail", "--workflow", "flow", "--json").json["answered"]) == 2
    assert run_command("tasks", "--json").json == []
