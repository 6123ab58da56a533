import pytest
from pydantic import BaseModel

from handrail import Agent, Approval, File, Sensitive, Workflow, WorkflowContext, workflow
from handrail.errors import NotAllowedError, NotFoundError
from handrail.testing import tool_call
from tests.support.actors import CLERK, MANAGER, MANAGER_2, MANAGER_3
from tests.support.conversations import build_chat
from tests.support.history import dump_displayed_json
from tests.support.polling import wait_until
from tests.support.releases import deploy_workflows

IBAN = "DE89370400440532013000"


class Payee(BaseModel):
    iban: Sensitive[str]


class Letter(BaseModel):
    text: str


def send_letter(letter: Letter) -> str:
    return f"sent: {letter.text}"


letters = Workflow("letters", send_letter, search_fields=["text"])


@workflow
async def notify(payee: Payee, ctx: WorkflowContext) -> str:
    return await ctx.start(letters, Letter(text=f"paid to {payee.iban}"))


def test_start_masks_sensitive_values_in_the_new_run(engine):
    deploy_workflows(engine, letters, notify)
    started_id = engine.run(notify, Payee(iban=IBAN)).output

    assert engine.get_handle(started_id, letters).result(timeout=60) == f"sent: paid to {IBAN}"
    assert engine.get(started_id).as_json()["output"] == "sent: paid to ********"
    assert IBAN not in dump_displayed_json(engine, started_id)
    assert not list(engine.runs(workflow="letters", search=IBAN))


payouts = Workflow("payouts", Approval("sign_off", roles=["manager"]))


@workflow
async def request_payout(amount: int, ctx: WorkflowContext) -> str:
    return await ctx.start(payouts, amount)


def assert_only_others_can_approve(engine, run_id, *requesters):
    wait_until(lambda: engine.tasks(run_id=run_id))
    [task] = engine.tasks(run_id=run_id)
    for requester in requesters:
        with pytest.raises(NotAllowedError, match="made this request"):
            engine.approve(task.id, actor=requester)
    engine.approve(task.id, actor=MANAGER_3)
    assert engine.get_handle(run_id).result(timeout=60) == 500


def test_run_that_a_fork_starts_bars_the_original_requester(engine):
    deploy_workflows(engine, payouts, request_payout)
    original = engine.run(request_payout, 500, actor=MANAGER)

    fork = engine.fork(original.id, "request_payout", actor=MANAGER_2)

    assert fork.output != original.output
    assert_only_others_can_approve(engine, fork.output, MANAGER, MANAGER_2)


def test_run_that_a_tool_starts_belongs_to_the_sender_of_the_message(local_engine, model):
    model.add(tool_call("request_payout", value=500), "Requested.")
    chat = local_engine.run(build_chat(Agent("clerk", tools=[request_payout])), None, actor=CLERK)

    local_engine.send(chat.id, "message", "Pay me 500", actor=MANAGER)

    [started] = local_engine.runs(workflow="payouts")
    assert next(iter(local_engine.journal(started.id))).fields.actor.id == MANAGER.id
    assert_only_others_can_approve(local_engine, started.id, MANAGER)


def test_fork_from_any_record_of_an_approval_bars_the_user_who_forked(local_engine):
    original = local_engine.run(payouts, 500, actor=MANAGER)

    for seq in range(1, len(list(local_engine.journal(original.id)))):
        fork = local_engine.fork(original.id, str(seq), actor=MANAGER_2)
        assert_only_others_can_approve(local_engine, fork.id, MANAGER, MANAGER_2)


class Scan(BaseModel):
    pages: list[File]
    owner: Sensitive[str] = IBAN


def read_pages(scan: Scan) -> list[File]:
    assert [(page.name, page.read()) for page in scan.pages] == [("page.txt", b"text")]
    return scan.pages


archive = Workflow("archive", read_pages)


@workflow
async def intake(page: File, ctx: WorkflowContext) -> str:
    return await ctx.start(archive, Scan(pages=[page]))


@pytest.mark.parametrize("erases_starter_first", [False, True])
def test_start_copies_files_and_each_run_erases_its_own(engine, erases_starter_first):
    deploy_workflows(engine, archive, intake)
    original = engine.upload(intake, b"text", "page.txt")
    run = engine.run(intake, original)
    [copy] = engine.get_handle(run.output, archive).result(timeout=60)
    assert IBAN not in dump_displayed_json(engine, run.output)
    owners = [(run.id, original), (run.output, copy)]

    for run_id, file in owners if erases_starter_first else reversed(owners):
        assert file.read(engine.store) == b"text"
        engine.erase(run_id)
        with pytest.raises(NotFoundError):
            file.read(engine.store)
