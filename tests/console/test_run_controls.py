"""Upgrades, forks and events on the run page, and what each user's grants show of them."""

import pytest
from playwright.sync_api import expect

from handrail import Approval, Chain, Workflow
from handrail.api.local import ServingEngine
from handrail.api.server import Server
from tests.console.conftest import MANAGER
from tests.console.locators import click_button, get_region, get_row
from tests.console.provider import VerifyingGate, start_provider
from tests.console.seed import CLERK, squares
from tests.support.payments import PAYMENT, Payment, pass_payment


def add_fee(payment: Payment) -> Payment:
    return payment.model_copy(update={"amount": payment.amount + 1})


def wait_for_fork(page, engine, original_id):
    expect(page.get_by_role("link", name=f"fork of {original_id}")).to_be_visible()
    return engine.wait(page.url.rpartition("/")[2], 20)


def open_run(page, server, run_id):
    page.goto(f"{server.url}/#token={server.token}")
    expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
    page.goto(f"{server.url}/#/runs/{run_id}")


def test_waiting_run_of_an_earlier_version_resumes_with_upgrade(page, local_engine):
    approval = Approval("pay", roles=["manager"])
    local_engine.run(Workflow("pay", Chain(pass_payment, approval)), PAYMENT, run_id="old", actor=CLERK)
    current = Workflow("pay", Chain(pass_payment, approval, add_fee))
    with ServingEngine(local_engine.store.path, [current]) as engine, Server(engine, actor=MANAGER) as server:
        open_run(page, server, "old")

        click_button(page, "Resume with upgrade")
        click_button(page, "Upgrade and resume")

        expect(page.get_by_role("button", name="Resume with upgrade")).to_have_count(0)
        engine.approve(engine.tasks()[0].id, actor=MANAGER)
        expect(page.locator(".badge.completed")).to_be_visible()
        assert engine.get("old").output.amount == 101
        page.goto("about:blank")


def test_fork_keeps_masked_fields_and_reruns_a_fan_out(page, tmp_path):
    fee = Workflow("fee", Chain(pass_payment, add_fee))
    with (
        ServingEngine(tmp_path / "runs.db", [fee, squares]) as engine,
        Server(engine, actor=MANAGER) as server,
    ):
        engine.start(fee, PAYMENT, run_id="paid").wait(20)
        engine.start(squares, 3, run_id="squared").wait(20)
        open_run(page, server, "paid")
        get_row(page, "add fee").or_(get_row(page, "add_fee")).click()
        click_button(page, "Fork from here")
        editor = page.get_by_role("dialog").get_by_label("Value")
        editor.fill(editor.input_value().replace("100", "200"))
        click_button(page, "Start the fork")
        assert wait_for_fork(page, engine, "paid").output == Payment(**PAYMENT | {"amount": 201})

        page.goto(f"{server.url}/#/runs/squared")
        get_row(page, "gather").first.click()
        click_button(page, "Fork from here")
        click_button(page, "Start the fork")
        fork = wait_for_fork(page, engine, "squared")
        assert (fork.output, len(engine.store.list_lanes(fork.id))) == (5, 4)
        page.goto("about:blank")


def test_refused_event_shows_its_guard_and_a_failed_run_refreshes(visit, page, backend):
    visit("runs/rx-1")
    page.get_by_label("Acting as").select_option("manager")
    expect(get_region(page, "Events")).to_contain_text("Approve is refused for the role manager. It requires")
    expect(get_region(page, "Events")).to_contain_text("pharmacist")

    visit("runs/claim-declined")
    expect(page.locator(".subtitle .badge.failed")).to_be_visible()
    backend.erase("claim-declined")
    expect(page.get_by_text("Data erased")).to_be_visible()


@pytest.mark.parametrize(
    ("user", "run_id", "visible", "hidden"),
    [
        ("Continue", "order-large", ["Open the task"], ["Cancel run", "Show private fields"]),
        ("Continue", "claim-fixed", ['There is no run "claim-fixed"'], ["Open the task"]),
        ("Operator", "claim-fixed", ["Cancel run"], ["Show private fields"]),
        ("Auditor", "claim-fixed", ["Show private fields"], ["Cancel run"]),
        ("Visitor", "order-large", ['There is no run "order-large"'], ["Timeline"]),
    ],
)
def test_jwt_user_sees_only_what_the_grants_allow(page, backend, user, run_id, visible, hidden):
    with start_provider() as idp, Server(backend, authenticator=VerifyingGate(idp.issuer)) as server:
        page.goto(f"{server.url}/#/runs/{run_id}")
        click_button(page, "Sign in")
        click_button(page, user)

        for text in visible:
            expect(page.get_by_text(text)).to_be_visible()
        for text in hidden:
            expect(page.get_by_text(text)).to_have_count(0)
        page.goto("about:blank")
