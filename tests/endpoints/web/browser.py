"""The system's own Chromium, headless, since Playwright would download another."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

# The first is the same engine without the browser's own windows, which cost as much as the page.
_PROGRAMS = "chromium-headless-shell", "chromium", "google-chrome"
CHROMIUM = next(filter(None, map(shutil.which, _PROGRAMS)), None)
_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]
PHONE = {"viewport": {"width": 360, "height": 720}, "is_mobile": True, "has_touch": True}


@contextmanager
def running_browser():
    assert CHROMIUM, "There is no chromium on the PATH."
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS) as browser,
    ):
        yield browser


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, label):
    return page.get_by_label(label, exact=True)


def view(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def say(page, words):
    field(page, "Message").fill(words)
    button(page, "Send").click()
