"""The task form keeps unsent input, and reports the outcome of each answer."""

import re

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel

from handrail import Actor, Approval, File, FixRequest, Loop, Notice, Sensitive, Violation, Workflow
from handrail.api.local import ServingEngine
from tests.console.locators import click_button, get_region
from tests.support.actors import CLERK
from tests.support.payments import PAYMENT, Payment

OTHER_MANAGER = Actor("manager-2", ("manager",))
links = {}


class Expense(BaseModel):
    receipt: File
    passport: Sensitive[File]


def check_cover(payment: Payment) -> list[Violation]:
    violation = Violation(error_code="above_cover", field_path="$.amount", expected=500, fixable=False)
    return [violation] if payment.amount > 500 else []


def keep_draft(request: FixRequest[Payment]) -> Payment:
    return request.current


def save_link(notice: Notice[Expense]) -> None:
    links.update(notice.links)


single = Workflow("single", Approval("pay", roles=["manager"], validate=check_cover), input=Payment)
double = Workflow("double", Approval("pay", roles=["manager"], approvers=2), input=Payment)
checked = Workflow("checked", Loop(check_cover, keep_draft, on_exhausted="human"), input=Payment)
by_link = Approval("claim", roles=["manager"], recipients={"manager": ["manager-3"]}, notify=save_link)
linked = Workflow("linked", by_link, input=Expense)


@pytest.fixture
def backend(tmp_path):
    with ServingEngine(tmp_path / "runs.db", [single, double, checked, linked]) as engine:
        yield engine


def create_task(backend, workflow, run_id, value=PAYMENT):
    backend.start(workflow, value, run_id=run_id, actor=CLERK).wait(20)
    return backend.tasks(run_id=run_id)[0].id


def start_edit(visit, page, task_id, amount):
    visit(f"inbox/{task_id}")
    click_button(page, "Edit")
    page.get_by_label("Amount").fill(amount)


def test_edit_survives_reveal_keys_and_navigation(visit, page, backend):
    task_id = create_task(backend, single, "first")
    start_edit(visit, page, task_id, "120")

    page.keyboard.press("Enter")
    page.get_by_label("Show private fields").check()
    expect(page.get_by_label("Iban")).to_have_value(PAYMENT["iban"])
    page.keyboard.press("2")
    expect(page.get_by_label("Amount")).to_have_value("120")
    page.get_by_role("link", name="Runs").click()
    visit(f"inbox/{task_id}")
    expect(page.get_by_label("Amount")).to_have_value("120")
    expect(page.get_by_label("Iban")).to_have_value("********")
    assert backend.get("first").status == "waiting"

    click_button(page, "Approve with these edits")
    expect(page.get_by_text("Pay of first: Approved")).to_be_visible()
    assert backend.wait("first", 20).output == Payment(**PAYMENT | {"amount": 120})


def test_slow_answer_leaves_the_next_task_open_and_names_its_own(visit, page, backend):
    first_id, second_id = (create_task(backend, single, run_id) for run_id in ("first", "second"))
    held_routes = []
    page.route("**/approve", lambda route: held_routes.append(route))
    visit(f"inbox/{first_id}")
    click_button(page, "Approve")
    with page.expect_request("**/approve"):
        click_button(page, "Confirm approval")
    start_edit(visit, page, second_id, "130")

    held_routes[0].continue_()

    expect(page.get_by_text("Pay of first: Approved")).to_be_visible()
    expect(page.get_by_label("Amount")).to_have_value("130")
    click_button(page, "Back")


def test_validator_refusal_is_a_sentence_at_its_field(visit, page, backend):
    start_edit(visit, page, create_task(backend, single, "first"), "900")

    click_button(page, "Approve with these edits")

    expect(page.get_by_label("Amount")).to_have_accessible_description("Above cover (expected 500)")
    expect(page.get_by_role("alert")).to_have_count(1)
    click_button(page, "Back")


def test_supplied_value_that_fails_again_reopens_the_task(visit, page, backend):
    task_id = create_task(backend, checked, "first", PAYMENT | {"amount": 900})
    visit(f"inbox/{task_id}")
    click_button(page, "Supply the result")
    page.get_by_label("Amount").fill("800")

    click_button(page, "Continue with this result")

    expect(page.get_by_text(re.compile("The run stopped again.*above_cover"))).to_be_visible()
    expect(page.get_by_text("Result supplied")).to_have_count(0)
    expect(page).to_have_url(re.compile(backend.tasks(run_id="first")[0].id))


def test_open_task_shows_that_someone_else_answered(visit, page, backend):
    task_id = create_task(backend, single, "first")
    visit(f"inbox/{task_id}")
    expect(page.get_by_role("button", name="Approve")).to_be_visible()

    backend.approve(task_id, actor=OTHER_MANAGER)

    expect(page.get_by_role("alert")).to_contain_text("manager-2")
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)


def test_two_approvers_see_the_edit_and_the_remaining_approval(visit, page, backend):
    backend.approve(create_task(backend, double, "first"), edits={"amount": 90}, actor=OTHER_MANAGER)
    backend.wait("first", 20)
    start_edit(visit, page, backend.tasks(run_id="first")[0].id, "80")
    expect(get_region(page, "Earlier edit")).to_contain_text("manager-2.Amount100 → 90")

    click_button(page, "Approve with these edits")

    expect(page.get_by_text("It still needs 1 more approval.")).to_be_visible()


def test_callback_page_names_its_user_and_serves_only_its_attachments(page, server, backend, tmp_path):
    receipt, passport, other = (
        backend.upload(linked, name.encode(), name) for name in ("r.txt", "p.txt", "o.txt")
    )
    create_task(backend, linked, "first", Expense(receipt=receipt, passport=passport))
    url = f"{server.url}/callbacks/{links['manager-3'].rpartition('/')[2]}"
    page.goto(url)
    expect(page.get_by_text("You are answering as manager-3, in the role manager.")).to_be_visible()

    with page.expect_download() as download:
        click_button(page, "Download")

    assert download.value.path().read_text() == "r.txt"
    assert [page.request.get(f"{url}/files/{file.id}").status for file in (passport, other)] == [404, 404]
    [reveal] = (record for record in backend.journal("first") if record.kind == "revealed")
    assert reveal.fields.actor.id == "manager-3"
