"""Makes docs/start/web.png, with the starter model:

.venv/bin/python -m tests.endpoints.web.screenshot models/SmolLM2-135M-Instruct-exl2
"""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.endpoints.web.browser import button, field, last_reply, running_browser, say
from tests.server import ROOT, running_server

EARLIER = "What is a hash table?", "Suggest a name for a bakery."
QUESTION = "Describe a cat on a rainy day, in one paragraph."


def main(model):
    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(Path(folder), model) as server,
        running_browser() as browser,
    ):
        page = browser.new_page(viewport={"width": 1280, "height": 780}, device_scale_factor=1.25)
        expect.set_options(timeout=300_000)
        page.goto(server.url)
        page.get_by_text("More samplers").click()
        field(page, "Seed").fill("1")
        for question in (*EARLIER, QUESTION):
            field(page, "Longest chat reply").fill("" if question == QUESTION else "1")
            button(page, "New chat").click()
            say(page, question)
            last_reply(page)
        page.get_by_text("More samplers").click()
        button(page, "Probabilities").click()
        page.locator(".tokens [data-surprise='3']").first.click()
        page.mouse.move(0, 0)
        expect(page.locator("#queue")).to_contain_text("0 running")
        page.screenshot(path=ROOT / "docs/start/web.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
