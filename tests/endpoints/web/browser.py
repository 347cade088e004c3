"""The system's own Chromium, headless, since Playwright would download another."""

import json
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.server import wait_until

# The first is the same engine without the browser's own windows, which cost as much as the page.
_PROGRAMS = "chromium-headless-shell", "chromium", "google-chrome"
CHROMIUM = next(filter(None, map(shutil.which, _PROGRAMS)), None)
_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]
PHONE = {"viewport": {"width": 360, "height": 720}, "is_mobile": True, "has_touch": True}
MARKUP = "<img src=x onerror=alert(1)>"
MODEL = "cat &lt; é"  # the tests' own. Windows allows no < in a folder's name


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


def reload(page):
    """Once the page no longer asks to stay, as it does while a chat is being saved."""
    may_leave = "dispatchEvent(new Event('beforeunload', { cancelable: true }))"
    wait_until(lambda: page.evaluate(may_leave))
    page.reload()


def say(page, words):
    field(page, "Message").fill(words)
    button(page, "Send").click()


def enter_key(page, key):
    field(page, "Key").fill(key)
    page.keyboard.press("Enter")


def last_reply(page):
    """Once it has ended."""
    reply = field(page, "Reply").last
    expect(reply.locator(".note")).not_to_be_empty()
    return reply


def words(page):
    return last_reply(page).locator(".words").inner_text()


def amend_chats(page, **fields):
    """For what the page has no control for."""
    page.route(
        "**/chat/completions", lambda it: it.continue_(post_data=it.request.post_data_json | fields)
    )


def problem(page):
    return page.get_by_role("alert")


def chat_file(texts, title="A chat"):
    """An export of one chat, whose texts are the user's and the model's by turns."""
    messages = [
        {"id": str(at), "parent": str(at - 1) if at else None, "created": at, "content": text}
        | {"role": ("user", "assistant")[at % 2]}
        for at, text in enumerate(texts)
    ]
    chat = {"id": title, "title": title, "updated": 0, "leaf": None, "messages": messages}
    return json.dumps({"format": "tortie-chats", "version": 1, "chats": [chat]}).encode()


def import_chats(page, data):
    with page.expect_file_chooser() as chooser:
        button(page, "Import").click()
    chooser.value.set_files({"name": "chats.json", "mimeType": "application/json", "buffer": data})
