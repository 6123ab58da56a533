"""Fixtures that drive a real Chromium."""

import os
import shutil

import pytest

CHROMIUM_ARGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


# Not for the whole session: while Playwright runs, no other test could start an event loop.
@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=15_000)
    chromium = os.environ.get("HANDRAIL_TEST_CHROMIUM") or shutil.which("chromium")
    if not chromium:
        pytest.skip("put chromium on PATH, or set HANDRAIL_TEST_CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGS)


@pytest.fixture
def page(browser):
    """Fails its test if the page throws, violates its CSP, or sends a request to another host."""
    violations = []
    with browser.new_context(viewport={"width": 1360, "height": 860}, locale="en-US") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: violations.append(error))
        page.on(
            "console",
            lambda message: "Content Security Policy" in message.text and violations.append(message.text),
        )
        page.on("request", lambda request: "//127.0.0.1:" in request.url or violations.append(request.url))
        yield page
    assert violations == []
