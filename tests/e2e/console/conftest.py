import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.external_programs import require_program

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    executable_path = shutil.which("chromium-browser") or require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)


@pytest.fixture
def open_page(browser, deployment):
    """Opens a path through the sign-in form. A script error or a CSP violation fails the test."""
    browser_errors = []

    def record_csp_violation(message):
        if "Content Security Policy" in message.text:
            browser_errors.append(message.text)

    def sign_in_and_open(path, **options):
        page = browser.new_page(**options)
        page.on("pageerror", lambda error: browser_errors.append(error))
        page.on("console", record_csp_violation)
        page.goto(deployment.url + path)
        page.get_by_label("Your name").fill("on-call")
        page.get_by_label("Key").fill(deployment.env["ERRANDS_API_KEY"])
        page.keyboard.press("Enter")
        page.wait_for_url(deployment.url + path)
        return page

    yield sign_in_and_open
    for context in browser.contexts:
        context.close()
    assert not browser_errors
