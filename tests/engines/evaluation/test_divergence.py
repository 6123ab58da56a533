"""A step that may have effects keeps its recorded result only while its input is the same."""

from typing import Literal

import pytest

from handrail import (
    Agent,
    Chain,
    Context,
    Loop,
    Router,
    Violation,
    Workflow,
    evaluate,
    step,
)
from handrail.testing import ScriptedModel, tool_call
from tests.support.evaluation import get_only_case


def reply_to_prompt(request):
    if len(request.messages) > 1:
        return "Done."
    return tool_call("refund", amount=int(request.messages[0].text.split()[1]))


@pytest.mark.parametrize("options", [{}, {"once": True}], ids=["inline", "lane"])
def test_changed_prompt_is_reported_and_makes_no_refund(engine, options):
    refunds = []

    def refund(amount: int) -> str:
        refunds.append(amount)
        return "sent"

    def build_workflow(prompt):
        tools = [step(refund, **options)]
        return Workflow(
            "refunds", Agent("clerk", prompt=prompt, tools=tools, model=ScriptedModel(reply_to_prompt))
        )

    engine.run(build_workflow("refund 20"))

    assert get_only_case(evaluate(build_workflow("refund 20"), engine)) == ("same", [])
    report = evaluate(build_workflow("refund 999"), engine)
    [difference] = report.regressions[0].differences
    assert ("20" in difference.recorded, "999" in difference.new) == (True, True)
    assert (report.ok, report.counts["diverged"], refunds) == (False, 1, [20])


def test_changed_router_and_validator_run_anew(sampled_engine):
    def build_workflow(minimum, limit):
        def check(n: int) -> list[Violation]:
            return [] if n >= minimum else [Violation(error_code="LOW", field_path="$", actual=n)]

        def select_size(n: int) -> Literal["small", "large"]:
            return "large" if n > limit else "small"

        def return_number(n: int) -> int:
            return n

        fixer = Agent("fix", prompt="Fix.", output=int, model=ScriptedModel(lambda request: "7"))
        routes = {"small": step(return_number, name="file"), "large": step(return_number, name="escalate")}
        return Workflow("sizing", Chain(Loop(check, fixer), Router(select_size, routes=routes)))

    sampled_engine.run(build_workflow(0, 10), 5)

    verdict, differences = get_only_case(evaluate(build_workflow(0, 1), sampled_engine))
    assert (verdict, differences[0]) == ("diverged", "select_size: takes another route: small -> large")
    report = evaluate(build_workflow(6, 10), sampled_engine)
    assert get_only_case(report)[1] == ["select_size/small/file: gets another input at $: 5 -> 7"]
    assert (
        report.after.mean_iterations["check_loop/judge"] > report.before.mean_iterations["check_loop/judge"]
    )


@pytest.mark.parametrize("uses_helper", [False, True])
def test_step_that_reads_a_changed_earlier_output_diverges(sampled_engine, uses_helper):
    def build_workflow(amount):
        @step(pure=True)
        def quote() -> int:
            return amount

        @step(pure=True)
        def return_confirmation(n: int) -> bool:
            return True

        def pay(is_confirmed: bool, ctx: Context) -> int:
            return ctx.output_of(quote)

        def pay_with_helper(is_confirmed: bool, ctx: Context) -> int:
            return pay(is_confirmed, ctx)

        return Workflow(
            "paying",
            Chain(quote, return_confirmation, step(pay_with_helper if uses_helper else pay, name="pay")),
        )

    sampled_engine.run(build_workflow(20))
    assert evaluate(build_workflow(20), sampled_engine).ok
    assert get_only_case(evaluate(build_workflow(999), sampled_engine)) == (
        "diverged",
        ['pay: reads the output of "quote", which has changed'],
    )


def test_removed_effect_regresses_and_a_refactoring_does_not(sampled_engine):
    def compute_double(n: int) -> int:
        return 2 * n

    def send_email(n: int) -> int:
        return n

    sampled_engine.run(Workflow("mailing", Chain(compute_double, send_email)), 2)
    refactored = Chain(step(compute_double, name="multiply", pure=True), Workflow("outbox", send_email))

    assert evaluate(Workflow("mailing", refactored), sampled_engine).ok
    assert get_only_case(evaluate(Workflow("mailing", compute_double), sampled_engine)) == (
        "regressed",
        ["send_email: is no longer reached: 4 -> nothing"],
    )
