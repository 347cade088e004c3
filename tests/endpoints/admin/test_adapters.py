"""Adapters through the OpenAI and TabbyAPI routes, on a server that holds two at a time."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from safetensors.numpy import load_file

from tests.endpoints.adapters import ANSWER, PIRATE, POLITE, QUESTION, adapter_server, shelve
from tests.endpoints.examples import run_examples
from tests.endpoints.support import (
    ADMIN_KEY,
    API_KEY,
    MISTRAL,
    TINY_CHAT,
    chat,
    complete,
    http_client,
    user,
)
from tests.hub import files_of
from tests.server import FIXTURES, ROOT, running_server, wait_until

AS_USER = {"x-api-key": API_KEY}


@pytest.fixture(scope="module")
def server_and_hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    with adapter_server(folder, max_loaded_loras=2, cache_size=4096, kernel="torch") as both:
        yield both


@pytest.fixture
def server(server_and_hub):
    return server_and_hub[0]


@pytest.fixture
def http(server):
    with http_client(server, ADMIN_KEY) as http:
        yield http
        assert http.post("/v1/lora/unload").status_code == 200


def ask(http, model=None):
    """The name of what answered, and the answer."""
    body = {"model": model, "messages": [user(QUESTION)], "temperature": 0, "max_tokens": 30}
    reply = http.post("/v1/chat/completions", json=body).raise_for_status().json()
    return reply["model"], reply["choices"][0]["message"]["content"]


def apply(http, **scalings):
    loras = [{"name": name, "scaling": scaling} for name, scaling in scalings.items()]
    return http.post("/v1/lora/load", json={"loras": loras, "skip_queue": False})


def listed(http, path, **options):
    return {card["id"]: card.get("scaling") for card in http.get(path, **options).json()["data"]}


def at_once(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


def endless(http, model):
    body = {"model": model, "prompt": "1,", "max_tokens": 10**6, "ignore_eos": True}
    return http.stream("POST", "/v1/completions", json=body | {"stream": True})


def test_concurrent_requests_each_get_their_own_adapter(server, http, client):
    replies = {"pirate": PIRATE, "polite": POLITE, TINY_CHAT.name: ANSWER}
    loads = server.log().count("Loaded the adapter")
    # A reply that is under way makes sure that the others share its steps.
    with endless(http, "pirate"):
        assert at_once(lambda name: ask(http, name), [*replies] * 3) == [*replies.items()] * 3
    assert server.log().count("Loaded the adapter") == loads + 2
    assert chat(client, QUESTION, stream=True, model="polite", n=2).choices[1].text == POLITE


def test_concurrent_logprobs_match_the_references(server, client):
    def worst_difference(name):
        suffix = f"+lora-{name}" if name else ""
        reference = load_file(FIXTURES / "reference" / f"{TINY_CHAT.name}{suffix}.safetensors")
        ids, logits = reference["input_ids"], reference["logits"].astype(float)
        expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        reply = complete(client, ids.tolist(), model=name, echo=True, logprobs=1, max_tokens=0)
        found = [(each["logprob"], max(each["top"].values())) for each in reply.only.logprobs[1:]]
        wanted = [(row[token], row.max()) for row, token in zip(expected, ids[1:], strict=False)]
        return np.abs(np.array(found) - wanted).max()

    in_float32 = server.request("/v1/model")["parameters"]["device"] == "CPU"
    assert max(at_once(worst_difference, ["pirate", "polite", ""])) < (1e-3 if in_float32 else 0.3)


def test_the_cache_never_serves_another_adapters_pages(server, client):
    def reply(name):
        messages = [user("Hello"), {"role": "assistant", "content": "Hi!"}, user(QUESTION)]
        answer = chat(client, messages, model=name, logprobs=True, max_tokens=30)
        scores = [entry["logprob"] for entry in answer.only.logprobs]
        return answer.usage.prompt_tokens_details.cached_tokens > 0, answer.text, scores

    shelve(server.folder, "changing", "pirate")
    first, other = reply("changing"), reply("polite")
    assert reply("changing") == (True, *first[1:])
    shelve(server.folder, "changing", "polite")
    assert reply("changing") == other
    assert (first[0], other[0]) == (False, False)
    assert first[1] != other[1]


def test_a_third_adapter_waits_for_a_slot_and_the_bare_model_does_not(server, http):
    shelve(server.folder, "third", "pirate")
    with ThreadPoolExecutor() as threads, endless(http, "polite"):
        with endless(http, "pirate"):
            third = threads.submit(ask, http, "third")
            wait_until(lambda: '"third"' in server.log())
            assert ask(http) == (TINY_CHAT.name, ANSWER)
            count = http.post("/v1/token/encode", json={"model": "third", "text": "a"})
            assert (count.status_code, third.done()) == (200, False)
        assert third.result() == ("third", PIRATE)


@pytest.mark.parametrize("stream", [False, True])
def test_an_adapter_that_does_not_fit_fails_its_own_request_only(server, http, client, stream):
    with endless(http, "pirate"):
        with pytest.raises(openai.BadRequestError, match="misfit cannot be used") as raised:
            chat(client, QUESTION, stream, model="misfit")
        assert (raised.value.param, server.engine()["running"] > 0) == ("model", True)
    assert ask(http, "polite") == ("polite", POLITE)


def test_the_lists(server, http, client):
    shelve(server.folder, "pirate/checkpoint-1", "pirate")
    shelve(server.folder, ".half-copied", "pirate")
    names = list(listed(http, "/v1/loras"))
    assert {"pirate", "pirate/checkpoint-1", "polite"} <= set(names)
    assert ".half-copied" not in names
    assert [card.id for card in client.models.list()] == [TINY_CHAT.name, *names]
    assert client.models.retrieve("pirate/checkpoint-1").parent == TINY_CHAT.name
    assert ask(http, "pirate/checkpoint-1") == ("pirate/checkpoint-1", PIRATE)
    assert "pirate" not in listed(http, "/v1/model/list")
    assert listed(http, "/v1/lora/list", headers=AS_USER) == listed(http, "/v1/lora") == {}


def test_loaded_adapters_apply_to_every_request(http):
    assert apply(http, pirate=1).json() == {"success": ["pirate"], "failure": [], "errors": {}}
    assert listed(http, "/v1/lora") == listed(http, "/v1/loras", headers=AS_USER) == {"pirate": 1}
    assert [ask(http), ask(http, "pirate")] == [(TINY_CHAT.name, PIRATE), ("pirate", PIRATE)]
    with_own = ask(http, "polite")[1]
    apply(http, pirate=1, polite=1)
    assert ask(http)[1] == with_own not in (ANSWER, POLITE)
    apply(http, pirate=0, polite=1)
    assert ask(http)[1] == POLITE
    http.post("/v1/lora/unload")
    assert (ask(http)[1], listed(http, "/v1/lora")) == (ANSWER, {})


def test_a_load_names_what_failed_and_loses_nothing(http):
    reply = apply(http, absent=1, polite=1, misfit=1).json()
    assert (reply["success"], reply["failure"]) == (["polite"], ["absent", "misfit"])
    assert "no adapter 'absent'" in reply["errors"]["absent"]
    for refusal in (apply(http, misfit=1), apply(http, pirate=1e30), apply(http)):
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "loras")
    for route in ("load", "unload"):
        assert http.post(f"/v1/lora/{route}", json={}, headers=AS_USER).status_code == 401
    assert ask(http)[1] == POLITE


def test_no_name_leads_out_of_the_folder(server, http):
    for name in ("../outside", "..\\outside", "pirate/../../outside", f"{server.folder}/outside"):
        assert apply(http, **{name: 1}).status_code == 400
        assert ask(http, name) == (TINY_CHAT.name, ANSWER)
    for name in ("x" * 5000, "a\0b", "a:latest", f"owner/{TINY_CHAT.name}"):
        assert ask(http, name) == (TINY_CHAT.name, ANSWER)


def test_an_adapter_on_the_hub_is_downloaded_once(server_and_hub, http, client):
    server, hub = server_and_hub
    files = files_of(FIXTURES / "lora-polite")
    hub.repositories["owner/polite"] = {"main": files | {"optimizer.pt": b"large"}}
    hub.repositories["owner/model"] = {"main": files_of(MISTRAL)}
    assert set(at_once(lambda name: ask(http, name), ["owner/polite"] * 4)) == {
        ("owner/polite", POLITE)
    }
    assert files_of(server.folder / "loras/owner/polite") == files
    for name, cause in ("owner/absent", "no such repository"), ("owner/model", "adapter_config"):
        with pytest.raises(openai.BadRequestError, match=cause):
            chat(client, QUESTION, model=name)
    assert len(hub.fetches) == 2


def test_configured_adapters_outlast_a_sleep_but_not_their_model(tmp_path, hub):
    for name in ("pirate", "polite"):
        shelve(tmp_path, name)
    hub.repositories["owner/polite"] = {"main": files_of(FIXTURES / "lora-polite")}
    (tmp_path / "config.yml").write_text("lora:\n  loras:\n  - name: pirate\n")
    with (
        running_server(tmp_path, TINY_CHAT, idle_unload_seconds=0.5) as server,
        http_client(server) as http,
    ):
        wait_until(lambda: "Idle for" in server.log())
        assert listed(http, "/v1/lora") == {"pirate": 1}
        assert ask(http, "owner/polite") == (TINY_CHAT.name, PIRATE)  # downloads are off
        assert hub.fetches == []
        http.post("/v1/model/load", json={"model_name": "tiny-chat-2.7bpw"})
        assert listed(http, "/v1/lora") == {}
        assert ask(http) == ("tiny-chat-2.7bpw", ANSWER)


def test_a_missing_configured_adapter_stops_the_start(tmp_path):
    (tmp_path / "config.yml").write_text("lora:\n  loras:\n  - name: pirat\n")
    shelve(tmp_path, "pirate")
    flags = ["--port", "0", "--model-dir", FIXTURES, "--model-name", TINY_CHAT.name]
    command = [sys.executable, ROOT / "main.py", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "no adapter 'pirat'" in done.stderr
    assert "Adapters there: pirate." in done.stderr


def test_the_manuals_example(server):
    assert run_examples("models/adapters.md", server) == [f"pirate {PIRATE}"]
