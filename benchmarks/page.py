"""How quick the web page stays in a long chat, while a reply comes at a GPU's speed.

The server and Chromium are real. The reply is scripted, with logprobs, so that its speed is the
same on any machine. A key is pressed ten times a second meanwhile.
"""

import argparse
import itertools
import json
import re
import statistics
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.endpoints.web.browser import chat_file, field, import_chats, running_browser, view
from tests.server import FIXTURES, running_server

SENTENCE = "A **tortoiseshell** cat has two colours, since each cell silences one `X` at random. "
CODE = 'def coat(cells):\n    return ["orange" if cell > 0.5 else "black" for cell in cells]\n'
MIXED = f"""## Coats
{SENTENCE * 4}

- {SENTENCE}
- The odds are $p^2 + 2pq$.

| Gene | Colour |
| --- | --- |
| O | orange |

```python
{CODE * 2}```

"""
REPLIES = {"Mixed Markdown": ("", MIXED), "One block of code": ("```python\n", CODE)}

# From a key's arrival in the browser to the end of the frame that shows it.
WATCH_KEYS = """() => {
    window.waits = [];
    addEventListener("keydown", ({ timeStamp }) => requestAnimationFrame(
        () => setTimeout(() => waits.push(performance.now() - timeStamp))
    ));
}"""
NEXT_FRAME = "() => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))"


def chat_choice(token):
    entry = {"token": token, "logprob": -1.234567, "bytes": list(token.encode())}
    entry["top_logprobs"] = [entry | {"token": f"{token}{rank}"} for rank in range(8)]
    return {"delta": {"content": token}, "logprobs": {"content": [entry]}}


def text_choice(token):
    entry = {"tokens": token, "token_logprobs": -1.234567, "token_bytes": list(token.encode())}
    entry |= {"text_offset": 0, "top_logprobs": {f"{token}{rank}": -2.3456 for rank in range(8)}}
    return {"text": token, "logprobs": {name: [value] for name, value in entry.items()}}


def chunks(choice, start, repeated, count):
    """A reply's events, with a token of up to four characters in each."""
    tokens = itertools.chain([start], itertools.cycle(re.findall(r"(?s).{1,4}", repeated)))
    yield from ({"choices": [choice(token)]} for token in itertools.islice(tokens, count))
    usage = {"completion_tokens": count, "total_tokens": count}
    yield {"choices": [], "usage": usage | {"prompt_tokens_details": {"dropped_tokens": 0}}}


@contextmanager
def scripted_reply(page, events, speed):
    """Answers the page's requests for a reply with `events`. Gives an Event, set at their end."""
    lines = [f"data: {json.dumps(event)}\n\n".encode() for event in events]
    sent = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            start = time.perf_counter()
            for place, line in enumerate(lines):
                time.sleep(max(0, start + place / speed - time.perf_counter()))
                self.wfile.write(line)
            sent.set()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}"
        page.route("**/completions", lambda route: route.continue_(url=url))
        try:
            yield sent
        finally:
            server.shutdown()


@contextmanager
def measured(page, name):
    """Prints a row: the time taken, the CPU time of the page's thread, and the keys' waits."""
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})
    page.evaluate("waits = []")
    start = time.perf_counter()
    yield
    page.evaluate(NEXT_FRAME)
    seconds = time.perf_counter() - start
    metrics = {it["name"]: it["value"] for it in tools.send("Performance.getMetrics")["metrics"]}
    tools.detach()
    waits = page.evaluate("waits")
    keys = f"{statistics.median(waits):.0f}, {max(waits):.0f}" if waits else ""
    print(f"{name:<24}{seconds:>8.2f}{metrics['TaskDuration']:>8.2f}{keys:>28}", flush=True)


def press_keys(page, is_over):
    while not is_over():
        page.keyboard.press("a")
        page.wait_for_timeout(100)


def stream(page, name, form, events, speed):
    """Submits the form, and presses keys until the whole reply is on the page."""
    submit = page.locator(f"{form} [type=submit]").element_handle()
    with scripted_reply(page, events, speed) as sent, measured(page, name):
        submit.click()
        page.locator(f"{form} textarea").focus()
        press_keys(page, lambda: sent.is_set() and submit.text_content() != "Stop")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=4000, help="in a reply")
    parser.add_argument("--speed", type=float, default=500, help="tokens a second")
    options = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(Path(folder), FIXTURES / "tiny-chat-4.5bpw") as server,
        running_browser() as browser,
    ):
        page = browser.new_page()
        page.goto(server.url)
        page.evaluate(WATCH_KEYS)
        texts = [(SENTENCE, MIXED)[at % 2] for at in range(options.messages)]
        import_chats(page, chat_file(texts))
        title, box = page.locator("#chats .title"), field(page, "Message").element_handle()
        title.wait_for()

        print(f"{'':<24}{'seconds':>8}{'of CPU':>8}{'a key, ms: median, most':>28}")
        with measured(page, f"Open {options.messages} messages"):
            title.click()
            page.locator("article").last.wait_for()
        with measured(page, "Type"):
            press_keys(page, lambda: len(box.input_value()) >= 30)
        for name, script in REPLIES.items():
            events = chunks(chat_choice, *script, options.tokens)
            stream(page, name, "#chat-form", events, options.speed)
            assert f"{options.tokens:,} tokens" in page.locator(".note").last.text_content()
        with measured(page, "Its probabilities"):
            page.locator("[aria-label=Probabilities]").last.click()
            page.locator(".alternatives li").first.wait_for()

        view(page, "Text")
        page.locator("#prompt").fill("A")
        events = chunks(text_choice, "A", SENTENCE * 5 + "\n", options.tokens)
        stream(page, "The text view", "#text-form", events, options.speed)
        assert page.locator("#scored .tokens span").count() == options.tokens


if __name__ == "__main__":
    main()
