"""The page's key, settings, and Text and Models views, and how it meets a server's faults."""

import json
import re
import shutil

from playwright.sync_api import expect

from tests.endpoints.adapters import ANSWER, PIRATE, QUESTION, shelve
from tests.endpoints.metrics import scrape
from tests.endpoints.support import ADMIN_KEY, API_KEY, TINY_CHAT, http_client
from tests.endpoints.web.browser import (
    MARKUP,
    MODEL,
    PHONE,
    amend_chats,
    button,
    chat_file,
    enter_key,
    field,
    import_chats,
    last_reply,
    problem,
    reload,
    say,
    view,
    words,
)
from tests.hub import files_of
from tests.server import wait_until


def test_it_asks_for_a_key_and_keeps_it_only_as_long_as_told(visit):
    page = visit(key=None)
    expect(page.get_by_role("dialog")).to_contain_text("api_tokens.yml")
    enter_key(page, "clé 世界")
    expect(problem(page)).to_have_text("The server does not know that key.")
    enter_key(page, f" api_key: {API_KEY} ")
    expect(page.locator("#serving")).to_have_text(MODEL)
    assert API_KEY not in page.evaluate("JSON.stringify(localStorage)")

    reload(page)
    view(page, "Models")
    expect(page.locator("#loaded h3")).to_have_text(MODEL)
    expect(button(page, "Unload")).to_be_hidden()
    button(page, "Enter the admin key").click()
    field(page, "Remember it on this device").check()
    enter_key(page, ADMIN_KEY)
    expect(button(page, "Unload")).to_be_visible()
    assert ADMIN_KEY in page.evaluate("JSON.stringify(localStorage)")

    button(page, "Key").click()
    button(page, "Forget it").click()
    expect(page.locator("#serving")).to_have_text("No key")
    assert "marker" not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_a_file_that_the_browser_has_is_not_sent_again(server):
    with http_client(server, API_KEY) as http:
        held = {"If-None-Match": f"W/{http.get('/web/main.js').headers['etag']}"}  # as via a proxy
        same, other = (http.get(f"/web/{name}.js", headers=held) for name in ("main", "api"))
    assert (same.status_code, same.content, other.status_code) == (304, b"", 200)


def test_a_chat_by_keyboard_under_a_prefix(visit):
    page = visit(prefix="/a/prefix")
    field(page, "Message").focus()
    page.keyboard.type("My name is Ada.\n")
    assert words(page) == "Nice to meet you, Ada."
    page.keyboard.type("What is my name?\n")
    assert words(page) == "Your name is Ada."
    figures = r"6 tokens at [\d,]+ a second · waited [\d.]+\ss"
    expect(last_reply(page)).to_contain_text(re.compile(figures))
    expect(page.locator("#context")).to_have_text(re.compile(r"Context: \d\d of 1,024 tokens"))
    expect(page.locator("#context progress")).to_be_visible()

    button(page, "New chat").press("Enter")
    expect(field(page, "Message")).to_be_focused()
    page.keyboard.type("What is 3 + 4?\n")
    assert words(page) == "The answer is 7."
    expect(page.get_by_text("3 plus 4 is 7.")).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(page.get_by_text("3 plus 4 is 7.")).to_be_visible()
    field(page, "Message").fill("Half a thought")
    reload(page)
    assert words(page) == "The answer is 7."
    page.get_by_role("link", name="Text").press("Enter")
    page.get_by_role("link", name="Chat").press("Enter")
    expect(field(page, "Message")).to_be_focused()
    expect(field(page, "Message")).to_have_value("Half a thought")


def test_regenerating_takes_the_adapter_the_system_prompt_and_the_samplers(visit, server):
    page = visit()
    say(page, QUESTION)
    assert words(page) == ANSWER
    page.locator("#speaker").select_option("pirate")
    button(page, "Regenerate").last.click()
    assert words(page) == PIRATE
    expect(field(page, "Reply")).to_have_count(1)
    reload(page)
    expect(page.locator("#speaker")).to_have_value("pirate")

    page.get_by_label("System prompt").fill("Be brief.")
    field(page, "Temperature slider").press("Home")
    expect(field(page, "Temperature")).to_have_value("0")
    page.get_by_text("More samplers").click()
    field(page, "Longest chat reply").fill("2")
    with page.expect_request("**/chat/completions") as sent:
        button(page, "Regenerate").last.click()
    assert sent.value.post_data_json["temperature"] == 0
    expect(last_reply(page)).to_contain_text("pirate · cut at the length limit · 2 tokens")
    assert "system\nBe brief." in server.log()

    overrides = {"temperature": {"override": 0.3, "force": True}, "min_p": {"override": 0.2}}
    with http_client(server, ADMIN_KEY) as http:
        http.post("/v1/sampling/override/switch", json={"overrides": overrides})
        expect(field(page, "Min P")).to_have_value("0.2")
        expect(field(page, "Temperature (forced)")).to_be_disabled()
        expect(field(page, "Temperature (forced)")).to_have_value("0.3")
        http.post("/v1/sampling/override/unload")
    expect(field(page, "Temperature")).to_have_value("0")

    shutil.rmtree(server.folder / "loras" / "pirate")
    reload(page)
    expect(page.locator("#speaker-hint")).to_have_text(
        f"pirate is not available, so {MODEL} answers."
    )
    button(page, "Regenerate").last.click()
    expect(last_reply(page)).to_contain_text(f"{MODEL} · cut")
    shelve(server.folder, "pirate")


def test_a_refusal_is_a_sentence_and_loses_nothing(visit):
    page = visit()
    field(page, "Top P").fill("7")
    say(page, "Hello")
    expect(problem(page)).to_contain_text("top_p: ")
    expect(field(page, "Message")).to_have_value("Hello")
    button(page, "Reset").click()

    page.route("**/v1/**", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"))
    button(page, "Send").click()
    expect(problem(page)).to_have_text("The server, or a proxy, answered with error 502.")
    expect(page.locator("#serving")).to_have_text("Offline")
    page.unroute("**/v1/**")
    expect(page.locator("#serving")).to_have_text(MODEL)
    expect(problem(page)).to_have_count(0)
    amend_chats(page, stream=False)  # as with developer.disable_request_streaming
    button(page, "Send").click()
    assert words(page) == "Hello! How can I help you today?"


def test_stop_cancels_the_work_and_keeps_the_words(visit, server):
    page = visit()
    amend_chats(page, ban_eos_token=True, max_tokens=10**6)
    say(page, "Count to 99.")
    expect(field(page, "Reply")).to_contain_text("1, 2, 3")
    expect(page.locator("#queue")).to_have_text("1 running, 0 waiting")
    expect(page.locator("#speed-now")).not_to_have_text("0")
    button(page, "Stop").click()
    expect(last_reply(page)).to_contain_text("stopped")
    assert words(page).startswith("1, 2, 3")
    wait_until(server.is_idle)
    assert "then cancelled" in server.log()


def test_a_full_chat_goes_on_and_the_reader_keeps_control(visit, server):
    page = visit()
    turn = [{"role": "user", "content": "Count to 9."}, {"role": "assistant", "content": "1, 2"}]
    stored = [turn[0], turn[1] | {"reasoning": "", "note": "old"}] * 80  # as the release kept it
    page.evaluate("chat => sessionStorage.setItem('tortie / chat', chat)", json.dumps(stored))
    reload(page)
    page.get_by_text("More samplers").click()
    field(page, "Longest chat reply").fill("4")
    say(page, "مرحبا بالعالم!")
    expect(last_reply(page)).to_contain_text("old turns left out")
    expect(field(page, "You").last.locator(".words")).to_have_css("direction", "rtl")
    expect(field(page, "You").first.locator(".words")).to_have_css("direction", "ltr")
    button(page, "Regenerate").last.click()
    expect(last_reply(page)).to_contain_text("tokens cached")

    amend_chats(page, regex_pattern=r"(\d\n){9999}", reasoning_budget=0, max_tokens=10**6)
    say(page, "Count to 99.")
    scroller = page.locator("#chat-scroll")

    def grow():
        height = scroller.evaluate("it => it.scrollHeight")
        wait_until(lambda: scroller.evaluate("it => it.scrollHeight") > height + 100)

    grow()
    assert scroller.evaluate("it => it.scrollHeight - it.scrollTop - it.clientHeight") < 2
    place = scroller.evaluate("it => (it.scrollTop -= 10, it.scrollTop)")
    grow()
    page.get_by_role("link", name="Chat").press("Escape")
    expect(last_reply(page)).to_contain_text("stopped")
    assert scroller.evaluate("it => it.scrollTop") == place
    wait_until(server.is_idle)


def test_old_turns_make_room_for_a_reply_that_outgrows_the_context(visit):
    page = visit()
    amend_chats(page, regex_pattern="(1\n){100}", reasoning_budget=0, generate_window=1)
    import_chats(page, chat_file(["Count to 9.", "1, 2"] * 44))
    page.locator("#chats .title").click()
    expect(field(page, "Reply")).to_have_count(44)
    say(page, "Count to 99.")
    expect(field(page, "Reply")).to_have_count(45)
    assert words(page).count("1") == 100
    expect(last_reply(page)).to_contain_text(re.compile("old turns left out to fit the context$"))


def test_tokens_show_their_probabilities_and_branch(visit):
    page = visit()
    prompt = "<|im_start|>user\nPick a colour.<|im_end|>\n<|im_start|>assistant\n"
    field(page, "Temperature").fill("0")
    view(page, "Text")
    field(page, "Text to continue").fill(prompt)
    button(page, "Continue").click()
    chosen = page.get_by_role("listbox").get_by_role("option", selected=True)
    expect(chosen).to_have_text("red")
    expect(chosen).to_have_attribute("data-surprise", "0")
    rows = page.locator(".alternatives button")
    for place, row in enumerate((r"red5\d\.\d%", r"green2\d\.\d%", r"blue(19|20)\.\d%")):
        expect(rows.nth(place)).to_have_text(re.compile(row))

    rows.nth(1).click()
    expect(chosen).to_have_text("green")
    expect(chosen).to_have_attribute("data-surprise", "1")
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    expect(chosen).to_have_text("user")

    box = field(page, "Text to continue")
    expect(box).to_have_value(re.compile(r"assistant\ngreen\.?$"))
    shown = box.input_value()
    with page.expect_request(lambda it: "echo" in (it.post_data or "")) as sent:
        button(page, "Continue").click()
    assert sent.value.post_data_json["prompt"] == shown
    expect(box).to_be_editable()
    box.fill("Something else")
    button(page, "Retry").click()
    expect(box).to_have_value(re.compile("assistant\ngreen"))

    trunk, red, green, typed = (page.locator("#tree button").nth(place) for place in range(4))
    expect(typed).to_have_text("Something else")
    expect(trunk).to_contain_text("Pick a colour.")
    expect(green).to_have_attribute("aria-current", "true")
    red.press("Enter")
    expect(box).to_have_value(re.compile("assistant\nred"))
    expect(chosen).to_have_text("red")
    expect(red).to_be_focused()
    expect(green).not_to_have_attribute("aria-current", "true")
    reload(page)
    expect(red).to_have_attribute("aria-current", "true")
    green.click()
    expect(page.get_by_role("listbox")).to_contain_text(re.compile("assistant\ngreen"))
    expect(box).to_have_value(shown)

    repeat = prompt.replace("Pick a colour.", "Repeat: 世界 🙂")
    box.fill(repeat)
    button(page, "Continue").click()
    expect(box).to_have_value(f"{repeat}世界 🙂")
    page.locator(".tokens span", has_text="🙂").last.click()
    expect(page.locator(".alternatives")).to_have_attribute("aria-busy", "false")
    first, *others = rows.locator("code").all_text_contents()
    assert first.endswith("🙂") and not re.search(r"\\x|\ufffd", "".join(others))
    other = next(text for text in others if not text.replace("·", " ").isascii())
    rows.nth(1 + others.index(other)).click()
    expect(box).to_have_value(re.compile(f"assistant\n世界 ?{other.lstrip('·')}"))
    expect(problem(page)).to_have_count(0)

    text = f"🙂 世界 {MARKUP}"  # characters of several tokens each
    field(page, "Text to continue").fill(text)
    field(page, "New tokens").fill("0")
    button(page, "Continue").click()
    expect(page.get_by_role("listbox")).to_have_text(text)
    assert page.locator(".tokens span").all_text_contents()[:4] == ["🙂", " ", "世", "界"]


def test_the_start_of_a_character_stands_for_all_its_endings(visit):
    def escaped(data):
        return data.decode(errors="backslashreplace")

    edges = "\x80\u07ff\u0800\ud7ff\ue000\uffff\U00010000\U0010ffff世🙂"
    starts = {
        (".(" + character).encode()[:-cut]: character
        for character in edges
        for cut in range(1, len(character.encode()))
    }
    impossible = b"\x80", b"\xc0", b"\xe0\x80", b"\xed\xa0", b"\xf4\x90", b"\xf5"
    top = {escaped(data): -1 for data in (*starts, *impossible)}
    found = visit().evaluate(
        "async token => (await import('./web/tokens/characters.js')).alternativesTo([token])",
        {"text": "a", "bytes": [97], "logprob": -1, "top": top},
    )
    for (start, character), alternative in zip(starts.items(), found, strict=True):
        first, last = re.fullmatch(r"\\\.\\\(\[(.)-(.)]", alternative["pattern"]).groups()
        assert first <= character <= last
        assert all(end.encode().startswith(start[2:]) for end in (first, last))


def test_every_view_fits_a_phone_and_both_themes_apply(visit, server):
    page = visit(color_scheme="dark", **PHONE)
    say(page, "a" * 200)
    card = {"number": 1, "name": "NVIDIA T4", "used_bytes": 3 * 2**29, "total_bytes": 15 * 2**30}
    status = server.request("/v1/status") | {"gpus": [card]}
    page.route("**/v1/status", lambda route: route.fulfill(json=status))
    expect(page.locator("#memory")).to_contain_text("GPU 1: T41.5 of 15.0 GiB")
    for name in ("Text", "Models", "History", "Chat", "Settings"):
        view(page, name)
        expect(page.locator("body")).to_have_attribute("data-view", name.lower())
        edges = "all => all.map(it => it.getBoundingClientRect().right)"
        assert max(page.locator("body *").evaluate_all(edges)) <= PHONE["viewport"]["width"]
        expect(page.get_by_role("main")).to_have_count(1)
    expect(page.locator("body")).to_have_css("background-color", "rgb(25, 22, 20)")
    field(page, "Theme").select_option("light")
    reload(page)
    expect(page.locator("body")).to_have_css("background-color", "rgb(250, 247, 242)")


def test_a_dead_worker_shows_and_is_counted(visit, server):
    page = visit()
    [worker] = server.workers()
    worker.suspend()
    say(page, "Count to 77.")
    wait_until(lambda: "Count to 77." in server.log())
    hung = scrape(server)
    assert (hung["model_ready"], "replies_running" in hung) == (1, False)
    worker.kill()
    expect(problem(page)).to_contain_text("process")
    expect(field(page, "Message")).to_have_value("Count to 77.")
    assert scrape(server)["requests_total", "failed"] == 1
    wait_until(lambda: scrape(server)["worker_restarts_total"] == 1)
    expect(page.locator("#serving")).to_have_text(MODEL)


def test_unloading_downloading_and_loading(visit, server_and_hub):
    server, hub = server_and_hub
    hub.repositories["owner/kitten"] = {"4.5bpw": files_of(TINY_CHAT)}
    page = visit(ADMIN_KEY)
    folder, context = page.get_by_label("Model folder"), field(page, "Context length")
    amend_chats(page, ban_eos_token=True, max_tokens=10**6)
    say(page, "Count to 99.")
    expect(field(page, "Reply")).to_contain_text("1, 2, 3")
    view(page, "Models")
    expect(context).to_have_value("1024")
    context.fill("768")
    button(page, "Load").click()
    wait_until(lambda: "The load waits" in server.log())
    with page.expect_response("**/unload?*"):
        button(page, "Unload").click()
    expect(page.locator("#notice")).to_contain_text("No model is loaded.")
    assert scrape(server)["model_ready"] == 0
    page.unroute("**/chat/completions")

    field(page, "Repository").fill("owner/kitten")
    field(page, "Branch").fill("9bpw")
    button(page, "Download").click()
    expect(problem(page)).to_contain_text("it has no branch, tag or commit '9bpw'.")
    button(page, "What fits?").click()
    expect(page.get_by_role("row").last).to_have_text(re.compile(r"4.5bpw best.*MiB(1,024){4}"))
    expect(problem(page)).to_have_count(0)
    button(page, "4.5bpw").click()
    hub.pause_at = 500_000
    for _ in range(2):  # the second starts while the first is stalled
        hub.fetches.clear()
        button(page, "Download").click()
        wait_until(lambda: any(path.endswith(".safetensors") for path, _ in hub.fetches))
        expect(page.locator("#download-form")).to_contain_text(re.compile(r"MiB of [\d.]+ MiB"))
        assert field(page, "Downloading").evaluate("bar => bar.position") < 1
        button(page, "Stop").click()
    hub.resume.set()
    button(page, "Download").click()
    expect(page.locator("#download-form")).to_contain_text("Saved in")

    folder.select_option("kitten")
    context.fill("512")
    button(page, "Load").click()
    expect(field(page, "Loading")).to_be_visible()
    assert scrape(server)["model_ready"] == 0
    expect(page.locator("#serving")).to_have_text("kitten")
    expect(page.locator("#loaded")).to_contain_text("512 tokens")
    expect(problem(page)).to_have_count(0)

    reload(page)
    expect(context).to_have_value("512")
    expect(folder).to_have_value("kitten")
    context.fill("")
    page.locator("[name=cache_mode]").select_option("")
    button(page, "Load").click()
    view(page, "Chat")
    button(page, "New chat").click()
    say(page, "Hello")  # it waits for the load
    expect(last_reply(page)).to_contain_text("kitten · ")
    expect(page.locator("#loaded")).to_contain_text("1,024 tokens")


def test_every_loaded_model_is_shown_and_the_footer_names_the_one_that_answered(visit, server):
    page = visit(key=None)
    expect(page.get_by_role("dialog")).to_be_visible()
    status = server.request("/v1/status") | {"permission": "admin"}
    [first] = status["models"]
    status["models"].append(first | {"state": "idle", "model": first["model"] | {"id": "a&b"}})
    page.route("**/v1/status", lambda route: route.fulfill(json=status))
    enter_key(page, ADMIN_KEY)
    page.locator("#speaker").select_option("a&b")
    expect(page.locator("#serving")).to_have_text("a&b (idle)")
    with page.expect_request("**/chat/completions") as sent:
        say(page, "Hello")
    assert sent.value.post_data_json["model"] == "a&b"
    expect(last_reply(page)).to_contain_text(f"{first['model']['id']} · ")

    view(page, "Models")
    expect(page.locator("#loaded .hint")).to_have_text(["default", "asleep until its next request"])
    button(field(page, "a&b"), "Unload").click()
    expect(problem(page)).to_contain_text("'a&b' is not a loaded model.")
