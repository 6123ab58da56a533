import re
from decimal import Decimal

from playwright.sync_api import expect

from handrail.api.server import Server
from tests.console.locators import click_button, get_region, get_row
from tests.console.provider import VerifyingGate, start_provider
from tests.console.seed import MARKUP, links


def test_inbox_edits_approves_and_rejects_tasks(visit, page, backend):
    assert "token" not in page.url
    expect(page.locator("[data-row]").first).to_contain_text("order-large")  # the soonest deadline
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.get_by_text("The rule ten_thousand_or_more sent it to large")).to_be_visible()
    click_button(page, "Edit")
    page.get_by_label("Goods").fill("-5")
    click_button(page, "Approve with these edits")
    expect(page.get_by_label("Goods")).to_have_accessible_description(re.compile("greater than 0"))
    page.get_by_label("Goods").fill("45000.10")
    click_button(page, "Approve with these edits")
    expect(get_row(page, "order-large")).to_have_count(0)
    booking = backend.wait("order-large", 10).output
    assert (booking.total, booking.approved_by) == (Decimal("45000.10"), "manager-1")

    get_row(page, "order-markup").click()
    click_button(page, "Reject")
    page.get_by_label("Reason").fill("No such product")
    click_button(page, "Confirm rejection")
    expect(get_row(page, "order-markup")).to_have_count(0)
    assert backend.wait("order-markup", 10).output.reason == "No such product"


def test_task_shows_loop_changes_and_accepts_a_corrected_draft(visit, page, backend):
    get_row(page, "claim-fixed").click()
    expect(get_region(page, "Changed from the original")).to_contain_text("Total2400 → 2200")
    expect(get_region(page, "Data")).not_to_contain_text("GB29")
    page.get_by_label("Show private fields").check()
    expect(get_region(page, "Data")).to_contain_text("GB29")

    get_row(page, "claim-over").click()
    expect(get_region(page, "Error details")).to_contain_text("above_cover")
    click_button(page, "Supply the result")
    click_button(page, "Remove Items 1")
    page.get_by_label("Total").fill("3000")
    click_button(page, "Continue with this result")
    expect(page.get_by_text("Result supplied")).to_be_visible()
    assert backend.wait("claim-over", 10).status == "waiting"
    loss = backend.tasks(run_id="claim-over")[0].data["loss"]
    assert (loss["items"], loss["total"]) == ([{"what": "floor", "cost": "3000"}], "3000")


def test_markup_renders_as_text_under_a_strict_csp(visit, page, server):
    get_row(page, "order-markup").click()
    expect(get_region(page, "Data")).to_contain_text(MARKUP)
    visit("runs/order-markup")
    get_row(page, "price").click()
    expect(get_region(page, "Output")).to_contain_text(MARKUP)
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("window.injected") is None
    policy = page.request.get(server.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_callback_link_is_single_use_and_fits_a_phone(page, server, backend):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(f"{server.url}/callbacks/{links['C-1042'].rpartition('/')[2]}")
    expect(get_region(page, "Data")).to_contain_text("C-1042")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.get_by_role("button", name="Approve").bounding_box()["height"] >= 44
    click_button(page, "Edit")
    page.get_by_label("Amount").fill("9007199254740993")  # more digits than a JavaScript number holds
    click_button(page, "Approve with these edits")
    expect(page.get_by_text("Your answer is recorded")).to_be_visible()
    assert backend.wait("refund", 10).output.amount == 9007199254740993
    page.reload()
    expect(page.get_by_text("This link no longer works")).to_be_visible()


def test_sign_in_with_pkce_keeps_the_deep_link_and_renews_the_token(page, backend):
    with start_provider() as idp, Server(backend, authenticator=VerifyingGate(idp.issuer)) as server:
        page.goto(f"{server.url}/#/runs/order-large")
        click_button(page, "Sign in")
        click_button(page, "Deny")
        expect(page.get_by_role("alert")).to_contain_text("denied")

        page.goto(f"{server.url}/#/runs/order-large")
        click_button(page, "Sign in")
        expect(page).to_have_url(re.compile("code_challenge_method=S256"))
        click_button(page, "Continue")
        expect(page.get_by_role("link", name="Open the task")).to_be_visible()
        assert page.url == f"{server.url}/#/runs/order-large"
        assert "code_verifier" in idp.posted[0]
        expect(page.get_by_role("button", name="Pause")).to_have_count(0)  # managers may not operate

        page.clock.set_fixed_time(page.evaluate("Date.now()") / 1000 + 7200)
        page.get_by_role("link", name="Open the task").click()
        click_button(page, "Approve")
        click_button(page, "Confirm approval")
        expect(page.get_by_text("Approved", exact=True)).to_be_visible()
        assert backend.wait("order-large", 10).output.approved_by == "manager-2"
        assert [form["grant_type"] for form in idp.posted] == ["authorization_code", "refresh_token"]

        click_button(page, "Sign out")
        expect(page.get_by_role("button", name="Sign in")).to_be_visible()
        page.goto("about:blank")


def test_sign_in_with_an_invalid_token_asks_for_the_printed_link(page, server):
    page.goto(f"{server.url}/#token=stale")
    expect(page.get_by_text("Open the link that handrail serve printed")).to_be_visible()
    page.goto(f"{server.url}/#token={server.token}")
    expect(get_row(page, "order-large")).to_be_visible()
