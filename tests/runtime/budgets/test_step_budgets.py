import pytest

from handrail import Budget, Context, LocalEngine, Workflow, step, tool
from handrail.testing import ScriptedModel, tool_call
from tests.support.tenants import ACME, Job, build_agent, build_budget, list_statuses

pytestmark = pytest.mark.usefixtures("within_one_hour")


def test_step_reserves_its_own_calls(engine):
    @step(budget=build_budget(tokens=1000, wait=True))
    def summarize_job(job: Job, ctx: Context) -> float:
        with ctx.reserve_usage("openai:gpt-4o", 500, 100) as call:
            call.report_usage(250, 50)
        return ctx.budget_left.tokens

    runs = [engine.run(Workflow("w", summarize_job), ACME) for _ in range(3)]
    assert [run.output for run in runs[:2]] == [700, 400]
    assert runs[2].status == "waiting"


def test_once_step_fails_instead_of_repeating_after_a_wait(local_engine):
    @step(once=True, budget=build_budget(tokens=1000, wait=True))
    def summarize_job(job: Job, ctx: Context) -> None:
        with ctx.reserve_usage("openai:gpt-4o", 500, 100):
            pass

    assert list_statuses(local_engine, Workflow("w", summarize_job), ACME, ACME) == ["completed", "failed"]


@pytest.mark.parametrize(("wait", "expected"), [(False, ["failed"] * 2), (True, ["completed", "waiting"])])
def test_step_does_not_start_once_its_reported_usage_is_over(local_engine, wait, expected):
    @step(budget=build_budget(tokens=1000, wait=wait))
    def summarize_job(job: Job, ctx: Context) -> None:
        started.append(ctx.run_id)
        ctx.report_usage("openai:gpt-4o", 500, 100)

    started = []
    assert list_statuses(local_engine, Workflow("w", summarize_job), ACME, ACME, ACME) == [
        "completed",
        *expected,
    ]
    assert len(started) == 2


@pytest.mark.parametrize("is_flow", [False, True])
def test_tool_budget_spans_runs(local_engine, is_flow):
    def search(input: str, ctx: Context) -> str:
        with ctx.reserve_usage("openai:gpt-4o", 5, 5):
            return input

    target = build_agent(ScriptedModel("found"), "search", input=str) if is_flow else search
    argument = {"value" if is_flow else "input": "bridges"}
    caller = ScriptedModel(
        lambda request: "done" if request.messages[1:] else tool_call("search", **argument)
    )
    agent = build_agent(caller, tools=[tool(target, budget=build_budget(calls=1))])
    assert list_statuses(local_engine, Workflow("w", agent, input=Job), ACME, ACME) == ["completed", "failed"]


@pytest.mark.parametrize("window", [None, "day"])
def test_resume_does_not_run_a_step_whose_reported_usage_is_over(tmp_path, window):
    def summarize(text: str, ctx: Context) -> str:
        calls.append(text)
        ctx.report_usage("openai:gpt-4o", 500, 100)
        return text

    def build_engine(tokens):
        summary = Workflow("summary", summarize, budget=Budget(tokens=tokens, window=window))
        return LocalEngine(tmp_path / "runs.db", [summary]), summary

    calls, (engine, summary) = [], build_engine(500)
    run = engine.resume(engine.run(summary, "report").id)
    assert (run.error.type, run.error.details["spent"]["tokens"], len(calls)) == (
        "BudgetExceededError",
        600,
        1,
    )

    assert (build_engine(1200)[0].resume(run.id).output, len(calls)) == ("report", 2)
