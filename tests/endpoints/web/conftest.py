"""A real browser, and for each file a server that its tests may change."""

import os
import shutil

import pytest
from playwright.sync_api import expect

from tests.endpoints.adapters import adapter_server
from tests.endpoints.support import API_KEY, TINY_CHAT
from tests.endpoints.web.browser import CHROMIUM, MODEL, enter_key, running_browser


@pytest.fixture(scope="module")
def server_and_hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    shutil.copytree(TINY_CHAT, folder / "models" / MODEL, copy_function=shutil.copyfile)
    settings = {"model_dir": "models", "model_name": MODEL, "log_prompt": True, "reasoning": True}
    with adapter_server(folder, **settings) as both:
        yield both


@pytest.fixture
def server(server_and_hub):
    return server_and_hub[0]


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=25_000)
    with running_browser() as browser:
        yield browser


@pytest.fixture
def visit(browser, server):
    """Opens the page afresh. No script may fail, break the policy, or call another host."""
    faults, contexts = [], []

    def note(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    def visit(key=API_KEY, prefix="", beside=None, **options):
        """`beside` is a page, in whose browser this one is another tab."""
        contexts.append(beside.context if beside else browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(25_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", note)
        home = f"{server.url}{prefix}/"
        page.on("request", lambda it: it.url.startswith((home, "blob:")) or faults.append(it.url))
        if prefix:  # as a proxy strips it
            page.route("**", lambda it: it.continue_(url=it.request.url.replace(prefix, "")))
        page.goto(home)
        if key:
            enter_key(page, key)
            expect(page.locator("#speaker option").first).to_have_text(MODEL)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []
