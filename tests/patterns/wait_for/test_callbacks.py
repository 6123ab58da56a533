from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from handrail import Approval, Chain, Escalation, Notice, Workflow, step
from handrail.errors import ConflictError, NotFoundError, RefusedError
from handrail.testing import skip_time
from tests.support.actors import CLERK, MANAGER, get_only_task, run_concurrently

TEAM = {"manager": ["manager-1", "manager-2", "clerk"], "director": ["director-1"]}


def compute_double(amount: int) -> int:
    return amount * 2


def build_notifying_workflow(notify, **options):
    gate = Approval(
        "sign_off",
        roles=["manager"],
        timeout=3600,
        escalate=Escalation(600, ["director"]),
        notify=notify,
        recipients=TEAM,
        **options,
    )
    return Workflow("notifying", Chain(gate, compute_double))


def start_run(engine, **options):
    sent = []

    def send_notice(notice: Notice[int]) -> None:
        sent.append(notice)

    return engine.run(build_notifying_workflow(send_notice, **options), 21, actor=CLERK), sent


def get_token(notice, user):
    return notice.links[user].rpartition("/callbacks/")[2]


def test_callback_link_is_per_recipient_and_single_use(engine):
    run, [notice] = start_run(engine, approvers=2)
    assert (notice.task_id, notice.value) == (get_only_task(engine, run).id, 21)
    assert list(notice.links) == ["manager-1", "manager-2"]  # not the requester

    assert engine.callback_task(get_token(notice, "manager-1")).data == 21
    assert engine.callback(get_token(notice, "manager-1"), "approve", ip="192.0.2.1").status == "waiting"
    with pytest.raises(NotFoundError, match="not valid"):
        engine.callback(get_token(notice, "manager-1"), "reject")
    assert engine.callback(get_token(notice, "manager-2"), "approve").output == 42

    answers = [record for record in engine.journal(run.id) if record.kind == "answer"]
    assert answers[0].fields.actor.stored == {"id": "manager-1", "role": "manager", "ip": "192.0.2.1"}
    stored = b"".join(r.header + engine.store.get_payload(r) for r in engine.journal(run.id))
    assert get_token(notice, "manager-2").rpartition(".")[2].encode() not in stored


def test_escalation_notifies_the_further_roles_and_keeps_old_links(engine):
    _, sent = start_run(engine, approvers=2)
    skip_time(601)
    engine.sweep()

    first, second = sent
    assert (second.task_id, second.escalated, list(second.links)) == (first.task_id, True, ["director-1"])
    engine.callback(get_token(second, "director-1"), "approve")
    assert engine.callback(get_token(first, "manager-1"), "approve").output == 42


def test_callback_link_starts_with_the_public_url(local_engine, monkeypatch):
    monkeypatch.setenv("HANDRAIL_PUBLIC_URL", "https://approvals.example/")
    _, [notice] = start_run(local_engine)
    assert notice.links["manager-1"].startswith("https://approvals.example/callbacks/")


def test_callback_link_expires_before_its_task(local_engine):
    _, [notice] = start_run(local_engine, link_lifetime=60)
    skip_time(61)
    with pytest.raises(ConflictError, match="expired"):
        local_engine.callback(get_token(notice, "manager-1"), "approve")
    assert local_engine.approve(notice.task_id, actor=MANAGER).status == "completed"


def test_callback_rejects_altered_and_foreign_tokens_identically(local_engine):
    (_, [one]), (_, [other]) = start_run(local_engine), start_run(local_engine)
    crossed = (
        get_token(one, "manager-1").partition(".")[0] + "." + get_token(other, "manager-1").partition(".")[2]
    )
    for bad in ("", ".", "链接", "AAAA.BBBB", get_token(one, "manager-1")[:-1], crossed):
        with pytest.raises(NotFoundError, match="this link is not valid"):
            local_engine.callback(bad, "approve")


def test_callback_link_counts_concurrent_uses_once(local_engine):
    run, [notice] = start_run(local_engine, approvers=2)
    results = run_concurrently(
        [partial(local_engine.callback, get_token(notice, "manager-1"), "approve")] * 6
    )
    assert sum(not isinstance(result, RefusedError) for result in results) == 1
    assert get_only_task(local_engine, run).terms["approved_by"] == ["manager-1"]


def test_edit_reissues_links_and_revokes_old_ones(local_engine):
    _, sent = start_run(local_engine, approvers=2)
    local_engine.callback(get_token(sent[0], "manager-1"), "approve", edits=5)
    with pytest.raises(NotFoundError):
        local_engine.callback(get_token(sent[0], "manager-2"), "approve")
    assert (sent[1].value, list(sent[1].links)) == (5, ["manager-2"])
    assert local_engine.callback(get_token(sent[1], "manager-2"), "approve").output == 10


def test_callback_links_from_a_failed_attempt_stay_valid(local_engine):
    sent = []

    @step(retries=1, backoff=0)
    def send_notice(notice: Notice[int]) -> None:
        sent.append(notice)
        if len(sent) == 1:
            raise OSError("the second address bounced")

    local_engine.run(build_notifying_workflow(send_notice), 21, actor=CLERK)
    assert local_engine.callback(get_token(sent[0], "manager-1"), "approve").output == 42


def test_answer_during_the_notify_step_is_not_lost(local_engine):
    answers = []
    with ThreadPoolExecutor() as pool:

        def send_notice(notice: Notice[int]) -> None:
            answers.append(pool.submit(local_engine.callback, get_token(notice, "manager-1"), "approve"))
            with pytest.raises(TimeoutError):
                answers[0].result(0.1)

        local_engine.run(build_notifying_workflow(send_notice), 21, actor=CLERK)
        assert answers[0].result().output == 42
