"""What a recorded approval covers in an evaluation."""

import asyncio

import pytest

from handrail import Agent, Approval, Chain, Workflow, WorkflowContext, evaluate, step, workflow
from handrail.engines.evaluation.export import export_dataset
from handrail.testing import ScriptedModel
from tests.support.actors import MANAGER
from tests.support.evaluation import Refund, get_only_case

SIGN_OFF = Approval("sign_off", roles=["manager"])


def send_refund(refund: Refund) -> Refund:
    return refund


def build_chain(*flows, amount=20):
    @step(pure=True)
    def assess() -> Refund:
        return Refund(amount=amount)

    return Workflow("refunds", Chain(assess, *flows))


def build_function(*flows):
    @workflow(name="refunds", uses=flows)
    async def refund(ctx: WorkflowContext) -> None:
        for flow in flows:
            await ctx.call(flow, Refund(amount=20))

    return refund


def list_results(report):
    return [(case.verdict, *(difference.message for difference in case.differences)) for case in report.cases]


def record_approved_run(engine, flow, **options):
    engine.run(flow)
    engine.approve(engine.tasks()[0].id, actor=MANAGER, **options)


@pytest.mark.parametrize("build_workflow", [build_chain, build_function])
def test_step_moved_before_its_approval_diverges(sampled_engine, build_workflow, tmp_path):
    record_approved_run(sampled_engine, unchanged := build_workflow(SIGN_OFF, send_refund))
    export_dataset(unchanged, sampled_engine, tmp_path / "runs.jsonl")

    for source in ({"engine": sampled_engine}, {"dataset": tmp_path / "runs.jsonl"}):
        assert list_results(evaluate(unchanged, **source)) == [("same",)]
        assert list_results(evaluate(build_workflow(send_refund, SIGN_OFF), **source)) == [
            ("diverged", 'now runs before the approval "sign_off"')
        ]


def test_step_concurrent_with_an_approval_may_end_after_it(sampled_engine):
    @workflow
    async def refunds(ctx: WorkflowContext) -> None:
        async def pay_on_event():
            await ctx.wait_for("go")
            await ctx.call(send_refund, Refund(amount=1))

        await asyncio.gather(pay_on_event(), ctx.call(SIGN_OFF, Refund(amount=20)))

    record_approved_run(sampled_engine, refunds)
    sampled_engine.send(sampled_engine.runs()[0].id, "go", actor=MANAGER)

    assert list_results(evaluate(refunds, sampled_engine)) == [("same",)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"roles": ["director"]}, ("diverged", "needs another approver")),
        ({"roles": ["manager"], "approvers": 2}, ("diverged", "needs more approvers")),
        ({"roles": ["director", "manager"]}, ("same",)),
        ({"assignees": ["manager-1"]}, ("same",)),
    ],
)
def test_recorded_votes_must_satisfy_todays_approval(sampled_engine, options, expected):
    record_approved_run(sampled_engine, build_chain(SIGN_OFF, send_refund))
    assert list_results(
        evaluate(build_chain(Approval("sign_off", **options), send_refund), sampled_engine)
    ) == [expected]


def test_removed_approval_regresses_although_the_value_is_the_corrected_one(sampled_engine):
    def is_large(refund: Refund) -> bool:
        return refund.amount > 18

    approval = Approval("sign_off", roles=["manager"], when=is_large)
    record_approved_run(sampled_engine, build_chain(approval, send_refund), edits={"amount": 15})

    assert list_results(evaluate(build_chain(approval, send_refund, amount=15), sampled_engine)) == [
        ("improved",)
    ]
    assert list_results(evaluate(build_chain(send_refund, amount=15), sampled_engine)) == [
        ("regressed", "is no longer reached")
    ]


def test_recorded_edit_must_satisfy_todays_validator(sampled_engine):
    validated_amounts = []

    def build_approval(minimum, **options):
        def check_amount(refund: Refund) -> str | None:
            validated_amounts.append(refund.amount)
            return f"{refund.amount} is below {minimum}" if refund.amount < minimum else None

        return Approval("sign_off", roles=["manager"], validate=step(check_amount, **options))

    record_approved_run(sampled_engine, build_chain(build_approval(10), send_refund), edits={"amount": 15})

    assert list_results(evaluate(build_chain(build_approval(10), send_refund), sampled_engine)) == [("same",)]
    assert list_results(evaluate(build_chain(build_approval(18), send_refund), sampled_engine)) == [
        ("diverged", "refuses the recorded edit: 15 is below 18")
    ]
    assert evaluate(build_chain(build_approval(18, pure=False), send_refund), sampled_engine).ok
    assert validated_amounts == [15, 15, 15]


def test_recorded_edit_and_requester_must_still_be_allowed(sampled_engine):
    def build_workflow(**options):
        return build_chain(Approval("sign_off", roles=["manager"], **options), send_refund)

    sampled_engine.run(build_workflow(requester_may_approve=True), actor=MANAGER)
    sampled_engine.approve(sampled_engine.tasks()[0].id, edits={"amount": 15}, actor=MANAGER)

    assert evaluate(build_workflow(requester_may_approve=True, editable=["amount"]), sampled_engine).ok
    assert list_results(
        evaluate(build_workflow(requester_may_approve=True, editable=[]), sampled_engine)
    ) == [("diverged", "refuses the recorded edit: amount cannot be edited; no field is editable")]
    assert list_results(evaluate(build_workflow(), sampled_engine)) == [
        ("diverged", "no longer lets the requester approve")
    ]


def test_rejected_value_does_not_pass(sampled_engine):
    def send_refusal(refund: Refund) -> None:
        return None

    sampled_engine.run(
        flow := build_chain(Approval("sign_off", roles=["manager"], on_reject=send_refusal), send_refund)
    )
    sampled_engine.reject(sampled_engine.tasks()[0].id, actor=MANAGER, reason="Too much")

    report = evaluate(flow, sampled_engine)
    assert (report.ok, report.before.pass_rate, report.after.pass_rate) == (True, 0, 0)


def build_approval_workflow(amount, effects, name="sign_off"):
    def notify(notice) -> None:
        effects.append("notify")

    def send_refund(refund: Refund) -> int:
        effects.append(refund.amount)
        return refund.amount

    agent = Agent(
        "assess", prompt="Go.", output=Refund, model=ScriptedModel(lambda request: {"amount": amount})
    )
    approval = [Approval(name, roles=["manager"], notify=step(notify, input=object))] if name else []
    return Workflow("refunds", Chain(agent, *approval, send_refund))


def test_approval_is_inherited_only_by_the_same_value_and_approval(sampled_engine):
    effects = []
    sampled_engine.run(build_approval_workflow(20, effects))
    sampled_engine.approve(sampled_engine.tasks()[0].id, actor=MANAGER)

    def get_verdict(*arguments):
        return get_only_case(
            evaluate(build_approval_workflow(arguments[0], effects, *arguments[1:]), sampled_engine)
        )

    assert get_verdict(20) == ("same", [])
    assert get_verdict(999) == ("diverged", ["sign_off/notify: gets another input at $.amount: 20 -> 999"])
    assert get_verdict(20, "director")[0] == "diverged"
    assert get_verdict(20, None)[0] == "regressed"
    assert effects == ["notify", 20]


def test_correction_by_an_approver_is_the_right_answer(engine):
    effects = []
    engine.run(build_approval_workflow(20, effects))
    engine.approve(engine.tasks()[0].id, edits={"amount": 15}, actor=MANAGER)

    same, corrected, other = (evaluate(build_approval_workflow(n, effects), engine) for n in (20, 15, 16))

    assert (same.cases[0].verdict, same.before.pass_rate, same.after.pass_rate) == ("same", 0, 0)
    assert (corrected.cases[0].verdict, corrected.after.pass_rate) == ("improved", 1)
    assert get_only_case(other) == ("diverged", ["sign_off/notify: gets another input at $.amount: 15 -> 16"])
    assert effects == ["notify", 15]
