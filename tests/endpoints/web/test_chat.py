"""The chat: its versions, its history, Markdown, files, probabilities and accessibility."""

import base64
import io
import json
import random
import re

import PIL.Image
import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.endpoints.web.browser import (
    MARKUP,
    PHONE,
    amend_chats,
    button,
    chat_file,
    field,
    import_chats,
    last_reply,
    problem,
    reload,
    say,
    view,
    words,
)
from tests.server import wait_until

CLIPBOARD = {"permissions": ["clipboard-read", "clipboard-write"]}
GREETING = "Hello! How can I help you today?"
RICH = r"""# Title
Some **bold**, ~~struck~~ and `<b>` &amp; a [link](https://example.com/a).
It costs $5, or $6 with $HOME/$USER, but $x_1 * y_1$ and \(z\).
So is $ u + v $, unlike a\[0\], 5 $ or 6 $ each, and $ 7 or $ 8. **注意。**这是

\begin{align} p &= q \end{align}

3. three
   - [x] nested
4. four

| Left | Right |
| --- | ---: |
| a<br>b | 1 |

> $$
> a
> + \frac{1}{2}
> $$

\[ \label{message} \ref{models} e^x \]

```python
def f(): return "<i>"
```
"""


def shown(page):
    return page.locator("article .words")


def titles(page):
    return page.locator("#chats .title")


def tool(page, title, name):
    """One of a chat's buttons in the list."""
    row = page.locator("#chats li", has_text=title)
    row.hover()
    return button(row, name)


def confirm(page):
    button(page.get_by_role("alertdialog"), "Delete").click()


def exported(page, control):
    with page.expect_download() as download:
        control.click()
    return json.loads(download.value.path().read_text("utf-8"))


def ask(page, question):
    count = field(page, "Reply").count()
    say(page, question)
    expect(field(page, "Reply")).to_have_count(count + 1)
    return words(page)


def test_every_change_to_a_message_is_a_version(visit):
    page = visit(**CLIPBOARD)
    field(page, "Temperature").fill("0")
    ask(page, "My name is Ada.")
    ask(page, "What is my name?")
    ada = shown(page).all_inner_texts()
    first = field(page, "You").first

    button(first, "Edit").click()
    field(page, "Edited message").fill("My name is Jun.")
    page.keyboard.press("Enter")
    expect(shown(page)).to_have_text(["My name is Jun.", "Nice to meet you, Jun."])
    last_reply(page)
    button(first, "Earlier version").click()
    expect(shown(page)).to_have_text(ada)
    expect(button(first, "Earlier version")).to_be_focused()

    button(last_reply(page), "Edit").click()
    field(page, "Edited message").fill("Your name")
    button(page, "Save").click()
    button(last_reply(page), "Continue").click()
    expect(last_reply(page).locator(".versions")).to_have_text("3/3")
    assert words(page) == "Your name is Ada."
    button(last_reply(page), "Continue").click()
    expect(page.locator("#chat-form")).to_contain_text("The model had nothing to add.")
    button(last_reply(page), "Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "Your name is Ada."

    button(field(page, "Reply").first, "Edit").click()
    field(page, "Edited message").fill("Hi.")
    button(page, "Save").click()  # what follows stays
    expect(shown(page)).to_have_text([ada[0], "Hi.", *ada[2:]])
    button(field(page, "You").last, "Delete").click()
    confirm(page)
    expect(shown(page)).to_have_text([ada[0], "Hi.", ada[3]])
    button(field(page, "Reply").first, "Delete").click()
    expect(page.get_by_role("alertdialog")).to_contain_text("and the message after it?")
    confirm(page)
    expect(shown(page)).to_have_text(ada)
    reload(page)
    expect(shown(page)).to_have_text(ada)
    expect(page.locator(".versions:visible")).to_have_text(["1/2", "3/3"])


def test_a_change_stops_the_reply_that_is_being_written(visit, server):
    def edit(text, verb):
        button(field(page, "You").first, "Edit").click()
        field(page, "Edited message").fill(text)
        button(page, verb).click()

    page = visit()
    page.route("**/chat/completions", lambda route: None, times=1)  # its first word never comes
    say(page, "My name is Ada.")
    edit("My name is Jun.", "Save and send")
    expect(shown(page)).to_have_text(["My name is Jun.", "Nice to meet you, Jun."])
    expect(field(page, "Message")).to_have_value("")
    edit("My name is Jun.", "Save")  # as it was, so there is no new version
    expect(page.locator(".versions:visible")).to_have_text("2/2")

    amend_chats(page, ban_eos_token=True, max_tokens=10**6)
    say(page, "Count to 99.")
    expect(shown(page).last).to_contain_text("1, 2, 3")
    edit("Hello", "Save")
    expect(shown(page)).to_contain_text(["Hello", "Jun.", "Count to 99.", "1, 2, 3"])
    expect(last_reply(page)).to_contain_text("stopped")
    wait_until(server.is_idle)


def test_a_reply_shows_its_probabilities_and_branches(visit):
    page = visit()
    field(page, "Temperature").fill("0")
    assert ask(page, "Pick a colour.").startswith("red")
    reload(page)
    button(page, "Probabilities").click()
    rows = page.locator("article .alternatives button")
    expect(rows.first).to_have_text(re.compile(r"red5\d\.\d%"))
    rows.nth(1).click()
    expect(shown(page).last).to_contain_text("green")
    button(last_reply(page), "Probabilities").click()
    expect(rows.and_(page.locator("[aria-current]"))).to_have_text(re.compile(r"green2\d\.\d%"))
    expect(rows.first).to_contain_text("red")

    button(page, "New chat").click()
    expect(shown(page)).to_have_count(0)
    assert ask(page, "Repeat: 世界 🙂") == "世界 🙂"
    button(page, "Probabilities").click()
    page.locator("article .tokens span", has_text="🙂").click()
    expect(page.locator("article .alternatives")).to_have_attribute("aria-busy", "false")
    others = rows.locator("code").all_text_contents()[1:]
    other = next(text for text in others if not text.replace("·", " ").isascii())
    rows.nth(1 + others.index(other)).click()
    expect(shown(page).last).to_contain_text(re.compile(f"世界 ?{other.lstrip('·')}"))
    expect(problem(page)).to_have_count(0)


def test_chats_are_kept_searched_renamed_exported_and_deleted(visit):
    page = visit()
    old = [{"role": "user", "content": "Un café?"}, {"role": "assistant", "content": "Oui."}]
    old[1] |= {"reasoning": "Hm.", "note": "cat · 2 tokens"}  # as the release kept it
    page.evaluate("chat => sessionStorage.setItem('tortie / chat', chat)", json.dumps(old))
    reload(page)
    expect(last_reply(page)).to_contain_text(re.compile(r"Hm\.Oui\..*cat · 2 tokens", re.DOTALL))
    button(page, "New chat").click()
    expect(shown(page)).to_have_count(0)
    ask(page, "Hello")
    button(page, "Regenerate").click()
    expect(last_reply(page).locator(".versions")).to_have_text("2/2")

    page = visit(beside=page)
    expect(titles(page)).to_have_text(["Hello", "Un café?"])
    field(page, "Search chats").fill("oui CAFE")
    expect(titles(page)).to_have_text(["Un café?"])
    tool(page, "café", "Rename").click()
    page.keyboard.type(f"{MARKUP}\n")
    expect(titles(page)).to_have_text([MARKUP])
    field(page, "Search chats").fill("")
    tool(page, "Hello", "Rename").click()
    page.keyboard.type("Not this")
    page.keyboard.press("Escape")
    expect(titles(page).first).to_be_focused()
    expect(titles(page)).to_have_text(["Hello", MARKUP])

    file = exported(page, button(page, "Export all"))
    assert (file["version"], sorted(len(it["messages"]) for it in file["chats"])) == (1, [2, 3])
    tool(page, "Hello", "Delete chat").click()
    page.keyboard.press("Escape")
    expect(titles(page).first).to_be_focused()
    page.keyboard.press("Tab")
    expect(button(page, "Rename").first).to_be_focused()
    tool(page, "Hello", "Delete chat").click()
    confirm(page)
    expect(titles(page)).to_have_text([MARKUP])
    import_chats(page, json.dumps(file).encode("utf-16"))
    expect(page.locator("#history-note")).to_have_text("Imported 2 of 2.")
    assert exported(page, button(page, "Export all")) == file

    def with_first_message(**fields):
        chat = file["chats"][0]
        return file | {"chats": [chat | {"messages": [chat["messages"][0] | fields]}]}

    for bad, fault in (
        ([], "not a file that this page exported"),
        (file | {"version": 2}, "needs a newer Tortie"),
        (with_first_message(content=None), 'Message 1 of chat 1 has no valid "content"'),
        (with_first_message(id="a", parent="a"), "does not follow its parent"),
        (with_first_message(files=[{"name": "a", "image": "/health"}]), 'no valid "files"'),
    ):
        import_chats(page, json.dumps(bad).encode())
        expect(problem(page)).to_contain_text(fault)
    import_chats(page, json.dumps(file, ensure_ascii=False).encode("cp1252"))
    expect(problem(page)).to_contain_text("chats.json cannot be imported. It is not text in UTF-8")


def test_two_tabs_lose_nothing_of_each_others(visit, server):
    one = visit()
    ask(one, "Hello")
    two = visit(beside=one)
    titles(two).click()
    expect(shown(two)).to_have_count(2)
    held = []
    one.route("**/chat/completions", lambda route: held.append(route))
    say(one, "My name is Ada.")
    expect(shown(two)).to_have_count(4)

    tool(two, "Hello", "Rename").click()
    two.keyboard.type("Renamed\n")
    button(field(two, "You").last, "Edit").click()
    field(two, "Edited message").fill("My name is Jun.")
    button(two, "Save and send").click()
    expect(shown(two).last).to_have_text("Nice to meet you, Jun.")
    button(one, "New chat").click()  # its reply goes on
    expect(one.locator("#chat-form")).to_contain_text("being written in another chat")
    held[0].continue_()
    expect(button(one, "Send")).to_be_visible()
    expect(one.locator("#chat-form")).not_to_contain_text("another chat")
    titles(one).click()
    for page in one, two:
        expect(titles(page)).to_have_text(["Renamed"])
        expect(field(page, "You").last.locator(".versions")).to_contain_text("/2")
    button(field(two, "You").last, "Earlier version").click()
    expect(shown(two).last).to_have_text("Nice to meet you, Ada.")

    tool(two, "Renamed", "Delete chat").click()
    confirm(two)
    expect(shown(one)).to_have_count(0)
    wait_until(server.is_idle)

    field(one, "Top P").fill("0.9")
    field(two, "Min P").fill("0.1")
    view(one, "Text")
    field(one, "Text to continue").fill("A story")
    three = visit(beside=one)
    for label, value in {"Top P": "0.9", "Min P": "0.1", "Text to continue": "A story"}.items():
        expect(field(three, label)).to_have_value(value)


def test_full_storage_is_reported_and_the_chat_is_saved_once_there_is_room(visit, server):
    page = visit(key=None)
    tools = page.context.new_cdp_session(page)
    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    page = visit(beside=page)
    assert ask(page, "Hello") == GREETING
    expect(problem(page)).to_contain_text("not saved. The browser's storage is full.")
    [chat] = exported(page, button(page, "Export it"))["chats"]
    assert [it["content"] for it in chat["messages"]] == ["Hello", GREETING]
    button(page, "New chat").click()
    button(page, "Cancel").click()

    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    ask(page, "My name is Ada.")
    expect(problem(page)).to_have_count(0)
    expect(titles(page)).to_have_text(["Hello"])
    reload(page)
    expect(shown(page)).to_have_count(4)


def test_it_chats_where_storage_is_blocked(visit):
    page = visit(key=None)
    as_in_firefox = """
        for (const name of ["BroadcastChannel", "indexedDB", "localStorage", "sessionStorage"])
            window.__defineGetter__(name, () => { throw new DOMException("", "SecurityError") })"""
    page.context.add_init_script(as_in_firefox)
    page = visit(beside=page)
    assert ask(page, "Hello") == GREETING
    expect(page.locator("#unsaved")).to_contain_text("let this site store nothing")


def test_markdown_is_rendered_and_nothing_in_it_runs_or_is_fetched(visit, server):
    page = visit(**CLIPBOARD)
    inert = [
        *(MARKUP, "<script>alert(1)</script>", "[a](javascript:alert(1))", "[a](#models)"),
        *("[a](data:text/html,x)", "![a](/health)", "<iframe src=/health>", r"$\href{/a}{b}$"),
        r"$\includegraphics{/health}$",
    ]
    text = "\n\n".join([*inert, f"![cat]({server.url}/fetched)"])
    import_chats(page, chat_file([MARKUP, RICH, "Again", text]))
    titles(page).click()
    rich, plain = page.locator(".markdown").first, page.locator(".markdown").last
    for selector, texts in {
        "h2, strong, s, p > code": ["Title", "bold", "struck", "<b>", "注意。"],
        "a[href='https://example.com/a'][rel=noreferrer]": ["link"],
        "ol[start='3'] ul li": ["☑ nested"],
        "td:has(br), td.right": ["ab", "1"],
        "math": ["x1∗y1", "z", "u+v", "p=q", "a+12", "ex"],  # noqa: RUF001
        ".hl-keyword, .hl-string": ["def", "return", '"<i>"'],
    }.items():
        expect(rich.locator(selector)).to_have_text(texts)
    expect(rich).to_contain_text("& a link.It costs $5, or $6 with $HOME/$USER, but")
    expect(rich).to_contain_text("unlike a[0], 5 $ or 6 $ each, and $ 7 or $ 8.")
    expect(rich.locator("[id], math [href]")).to_have_count(0)
    expect(rich.locator("p > code")).to_have_css("unicode-bidi", "isolate")
    button(rich, "Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == 'def f(): return "<i>"'

    expect(plain.locator("p")).to_have_text([*(it.strip("$") for it in inert), "Image: cat"])
    tags = plain.locator("p *").evaluate_all("all => all.map(it => it.localName)")
    assert tags == ["code", "code", "a"]
    expect(shown(page).first).to_have_text(MARKUP)
    assert "/fetched" not in server.log()

    # A reply that grows ends up as one that came whole, at every length.
    pieces = [*RICH.splitlines(keepends=True), "[r]\n", "[r]: https://example.com\n", "\r\n", "=\n"]
    shuffled = ["".join(random.Random(seed).sample(pieces, 14)) for seed in range(8)]
    differing = """async texts => {
        const { MarkdownView } = await import("./web/markdown/markdown.js");
        return texts.flatMap((text) => {
            const growing = new MarkdownView();
            return [...text].map((_, at) => text.slice(0, at + 1)).filter((start) => {
                const fresh = new MarkdownView();
                for (const view of [growing, fresh]) view.show(start);
                return !growing.element.isEqualNode(fresh.element);
            });
        });
    }"""
    assert page.evaluate(differing, [RICH, *shuffled]) == []


def test_files_are_attached_or_refused_by_name(visit, server):
    def attach(**contents):
        files = [
            {"name": name, "mimeType": "image/png" if name == "photo" else "", "buffer": data}
            for name, data in contents.items()
        ]
        with page.expect_file_chooser() as chooser:
            button(page, "Attach files").click()
        chooser.value.set_files(files)

    noise = PIL.Image.frombytes("L", (3000, 400), random.Random(0).randbytes(1_200_000))
    noise.save(photo := io.BytesIO(), "PNG")
    page = visit()
    attach(notes="Café \ufffd".encode("utf-16"), latin=b"Caf\xe9", photo=photo.getvalue())
    expect(problem(page)).to_have_text(
        re.compile("latin was not attached.*UTF-8.*\nphoto was not attached.* reads only text")
    )
    paste = """box => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File(["print(1)"], "a.py"));
        box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }"""
    field(page, "Message").evaluate(paste)
    expect(page.locator("#attached li")).to_have_text(["notes", "a.py"])
    amend_chats(page, max_tokens=2)
    ask(page, "Read these.")
    files = '<file name="notes">\nCafé \ufffd\n</file>\n<file name="a.py">\nprint(1)\n</file>'
    assert f"{files}\nRead these." in server.log()

    status = server.request("/v1/status")
    status["model"]["vision"] = {}
    page.route("**/v1/status", lambda route: route.fulfill(json=status))
    reload(page)
    expect(page.locator("#context")).to_be_visible()
    attach(photo=photo.getvalue())
    with page.expect_request("**/chat/completions") as sent:
        button(page, "Send").click()
    [part] = sent.value.post_data_json["messages"][-1]["content"]
    data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
    assert PIL.Image.open(io.BytesIO(data)).size == (2048, 274)
    expect(problem(page)).to_contain_text("image")  # the server's own refusal
    expect(page.locator("#attached img")).to_be_visible()


@pytest.mark.parametrize("options", [{"color_scheme": "light"}, {"color_scheme": "dark", **PHONE}])
def test_axe_finds_no_serious_fault(visit, options):
    faults = []

    def check(name):
        for fault in Axe().run(page).response["violations"]:
            if fault["impact"] in ("serious", "critical"):
                faults.append((name, fault["id"], [node["target"] for node in fault["nodes"]]))

    is_phone = "is_mobile" in options
    page = visit(**options)
    if is_phone:
        view(page, "History")
    import_chats(page, chat_file(["Show me", RICH]))
    expect(titles(page)).to_have_count(1)
    check("history")
    titles(page).click()
    expect(shown(page)).to_have_count(2)
    amend_chats(page, max_tokens=3, reasoning_budget=0)
    ask(page, "Hello")
    button(page, "Probabilities").click()
    expect(page.get_by_role("listbox")).to_be_focused()
    button(page, "Edit").first.click()
    check("chat")
    view(page, "Text")
    field(page, "New tokens").fill("2")
    for text in "One", "Two":
        field(page, "Text to continue").fill(text)
        button(page, "Continue").click()
        expect(page.get_by_role("listbox")).to_contain_text(text)
        expect(field(page, "Text to continue")).to_be_editable()
    expect(page.locator("#tree button")).to_have_count(2)
    check("text")
    for name in ("Models", "Settings")[: 1 + is_phone]:
        view(page, name)
        check(name)
    assert faults == []
