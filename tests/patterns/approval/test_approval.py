from decimal import Decimal
from functools import partial

import pytest
from pydantic import BaseModel, Field, SecretStr

from handrail import Actor, Approval, Chain, Context, Escalation, LocalEngine, Workflow
from handrail.errors import (
    ConflictError,
    DefinitionError,
    InvalidInputError,
    NotAllowedError,
    NotFoundError,
)
from handrail.runtime.plan import Signal
from handrail.testing import skip_time
from tests.support.actors import (
    CLERK,
    DIRECTOR,
    MANAGER,
    MANAGER_2,
    MANAGER_3,
    get_only_task,
    list_refusal_causes,
    run_concurrently,
)


class Quote(BaseModel):
    total: Decimal = Field(gt=0)
    card: SecretStr = SecretStr("4111")


def create_quote(total: int) -> Quote:
    return Quote(total=total)


def create_booking(quote: Quote, ctx: Context) -> dict:
    decision = ctx.approval("sign_off")
    return {
        "total": quote.total,
        "card": quote.card.get_secret_value(),
        "status": decision.status,
        "by": [vote.by for vote in decision.approvals],
        "comment": decision.comment,
    }


def format_decision(quote: Quote, ctx: Context) -> str:
    decision = ctx.approval("sign_off")
    return f"{decision.status}: {decision.comment}"


def build_approval_workflow(**options):
    options = {"roles": ["manager"], "timeout": 3600, **options}
    return Workflow("gated", Chain(create_quote, Approval("sign_off", **options), create_booking))


def start_approval(engine, actor=CLERK, **options):
    run = engine.run(build_approval_workflow(**options), 500, actor=actor)
    assert run.status == "waiting"
    return run, get_only_task(engine, run).id


def test_approval_exposes_approver_and_comment_to_later_steps(engine):
    run, task_id = start_approval(engine)
    task = engine.task(task_id)
    assert task.why == '"sign_off" needs approval from manager'
    assert task.data == {"total": "500", "card": "********"}
    assert (task.deadline - task.created).total_seconds() == pytest.approx(3600)
    form = engine.task_form(task_id)
    assert (form["answers"], list(form["schema"]["properties"])) == (["approve", "reject"], ["total", "card"])

    with pytest.raises(NotAllowedError, match='it is for the role "manager"'):
        engine.approve(task_id, actor=DIRECTOR)
    done = engine.approve(task_id, comment="fine", actor=MANAGER)

    assert done.output == {
        "total": 500,
        "card": "4111",
        "status": "approved",
        "by": ["manager-1"],
        "comment": "fine",
    }
    assert engine.tasks(run_id=run.id) == []
    with pytest.raises(ConflictError, match="it was approved by manager-1"):
        engine.reject(task_id, "too late", actor=MANAGER_2)
    assert list_refusal_causes(engine, run) == ["not_allowed", "closed"]


def test_rejection_fails_the_run_permanently(engine):
    run, task_id = start_approval(engine)

    failed = engine.reject(task_id, "too dear", actor=MANAGER)

    assert (failed.status, failed.error.type) == ("failed", "ApprovalRejectedError")
    assert failed.error.details == {"by": "manager-1", "reason": "too dear"}
    assert engine.resume(run.id).status == "failed"


def test_rejection_branch_skips_later_steps(engine):
    _, task_id = start_approval(engine, on_reject=format_decision, on_expire=format_decision)
    assert engine.reject(task_id, "too dear", actor=MANAGER).output == "rejected: too dear"

    run, _ = start_approval(engine, on_reject=format_decision, on_expire=format_decision)
    skip_time(3601)
    engine.sweep()
    assert engine.get(run.id).output == "expired: None"


def test_approval_rejects_a_late_answer_before_the_sweep(engine):
    run, task_id = start_approval(engine)
    skip_time(3601)

    with pytest.raises(ConflictError, match="deadline has passed"):
        engine.approve(task_id, actor=MANAGER)

    assert engine.get(run.id).error.type == "ApprovalExpiredError"
    assert list_refusal_causes(engine, run) == ["too_late"]


def test_approval_accepts_one_of_concurrent_answers(engine):
    run, task_id = start_approval(engine)
    managers = [Actor(f"m{number}", ("manager",)) for number in range(8)]

    results = run_concurrently([partial(engine.approve, task_id, actor=manager) for manager in managers])

    [winner] = [
        m.id for m, result in zip(managers, results, strict=True) if not isinstance(result, ConflictError)
    ]
    assert engine.get(run.id).output["by"] == [winner]
    assert len(list_refusal_causes(engine, run)) == 7


def test_escalation_widens_the_roles_and_keeps_the_task(engine):
    _, task_id = start_approval(engine, escalate=Escalation(600, ["director"]))
    assert engine.tasks(actor=DIRECTOR) == []
    skip_time(601)
    engine.sweep()

    assert [task.id for task in engine.tasks(actor=DIRECTOR)] == [task_id]
    assert engine.approve(task_id, actor=DIRECTOR).output["by"] == ["director-1"]


def test_escalation_applies_without_a_sweep(local_engine):
    _, task_id = start_approval(
        local_engine, escalate=[Escalation(600, ["x"]), Escalation(900, ["director"])]
    )
    skip_time(901)
    assert local_engine.approve(task_id, actor=DIRECTOR).status == "completed"


def test_edit_voids_earlier_approvals_and_their_task(engine):
    run, first = start_approval(engine, approvers=2)
    assert engine.approve(first, actor=MANAGER).status == "waiting"
    with pytest.raises(ConflictError, match="already approved"):
        engine.approve(first, actor=MANAGER)

    assert engine.approve(first, edits={"total": "450.10"}, actor=MANAGER_2).status == "waiting"

    with pytest.raises(ConflictError, match="edited by manager-2"):
        engine.approve(first, actor=MANAGER_3)
    second = get_only_task(engine, run)
    assert (second.data["total"], second.terms["approved_by"]) == ("450.10", ["manager-2"])
    output = engine.approve(second.id, actor=MANAGER).output
    assert (output["total"], output["by"]) == (Decimal("450.10"), ["manager-2", "manager-1"])


def test_approval_counts_concurrent_answers_up_to_the_quorum(local_engine):
    run, task_id = start_approval(local_engine, approvers=2)
    results = run_concurrently(
        [partial(local_engine.approve, task_id, actor=actor) for actor in (MANAGER, MANAGER_2, MANAGER_3)]
    )
    assert sum(isinstance(result, ConflictError) for result in results) == 1
    assert len(local_engine.get(run.id).output["by"]) == 2


def check_limit(quote: Quote) -> list[str]:
    return ["over the limit"] if quote.total > 1000 else []


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"total": -1}, "greater than 0"),
        ({"totl": 5}, 'no field "totl". Did you mean "total"'),
        ({"total": 2000}, "over the limit"),
        ([1], "not a valid Quote"),
    ],
)
def test_invalid_edits_leave_the_task_open(local_engine, edits, message):
    _, task_id = start_approval(local_engine, validate=check_limit)
    with pytest.raises(InvalidInputError, match=message):
        local_engine.approve(task_id, edits=edits, actor=MANAGER)

    done = local_engine.approve(task_id, edits={"total": 900, "card": "********"}, actor=MANAGER)
    assert (done.output["total"], done.output["card"]) == (900, "4111")


def test_edits_can_be_checked_by_the_validator_of_a_loop(local_engine):
    class Report(BaseModel):
        status: str
        errors: list[str] = []

    _, task_id = start_approval(
        local_engine, validate=lambda quote: Report(status="success", errors=check_limit(quote))
    )
    with pytest.raises(InvalidInputError, match="over the limit"):
        local_engine.approve(task_id, edits={"total": 2000}, actor=MANAGER)
    assert local_engine.approve(task_id, edits={"total": 900}, actor=MANAGER).status == "completed"


def test_approval_excludes_the_requester_by_default(local_engine):
    _, task_id = start_approval(local_engine, MANAGER)
    assert local_engine.tasks(actor=MANAGER) == []
    with pytest.raises(NotAllowedError, match="made this request"):
        local_engine.approve(task_id, actor=MANAGER)

    _, task_id = start_approval(local_engine, MANAGER, requester_may_approve=True)
    assert local_engine.approve(task_id, actor=MANAGER).status == "completed"


def test_approval_requires_a_role_unless_assigned(local_engine):
    _, task_id = start_approval(local_engine, assignees=["assignee-1"])
    with pytest.raises(NotAllowedError, match="does not hold"):
        local_engine.approve(task_id, actor=Actor("clerk-2", ("clerk",), "manager"))
    with pytest.raises(NotAllowedError, match="may not decide"):
        local_engine.approve(task_id, actor=Actor("clerk-2", ("clerk", "manager"), "clerk"))
    assert local_engine.approve(task_id, actor=Actor("assignee-1")).output["by"] == ["assignee-1"]


def test_approval_condition_decides_whether_to_wait(engine):
    workflow = build_approval_workflow(when=lambda quote: quote.total > 100)
    assert engine.run(workflow, 50).output["status"] == "skipped"
    assert engine.run(workflow, 500).status == "waiting"


def test_approval_is_not_skipped_when_its_condition_returns_none(local_engine):
    run = local_engine.run(build_approval_workflow(when=lambda quote: None), 500)
    assert "True or False" in run.error.message


def test_run_can_be_read_after_its_engine_is_closed(tmp_path):
    with LocalEngine(tmp_path / "runs.db") as engine:
        run = engine.reject(start_approval(engine)[1], actor=MANAGER)
    assert "no reason given" in run.error.message
    engine.store.close()


def test_approval_without_a_timeout_never_expires(local_engine):
    _, task_id = start_approval(local_engine, timeout=None)
    skip_time(3 * 365 * 86_400)
    assert local_engine.sweep() == 0
    assert local_engine.approve(task_id, actor=MANAGER).status == "completed"


def test_task_expires_only_by_the_clock(local_engine):
    _, task_id = start_approval(local_engine)
    with pytest.raises(InvalidInputError, match="approve or reject"):
        local_engine.answer(task_id, Signal("deadline"))


@pytest.mark.parametrize("suffix", ["", "~", "~0", "~999", "~2-abc", "~" + "9" * 40, "~²"])
def test_unknown_task_is_not_found(local_engine, suffix):
    run, _ = start_approval(local_engine)
    with pytest.raises(NotFoundError, match="there is no task"):
        local_engine.approve(run.id + suffix, actor=MANAGER)


def test_approval_reports_all_definition_errors():
    with pytest.raises(DefinitionError) as raised:
        build_approval_workflow(
            roles=[], approvers=0, escalate=Escalation(7200, ["director"]), recipients={"boss": ["x"]}
        )
    for part in ("needs roles=", "at least 1", "escalation", "no notify step", '"boss"'):
        assert part in str(raised.value)
