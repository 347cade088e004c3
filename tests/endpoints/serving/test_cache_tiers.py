"""The host and disk caches, as a client and an operator see them."""

import random

from backends.engine.scheduling.pages import PAGE_SIZE
from tests.endpoints.adapters import shelve
from tests.endpoints.metrics import scrape
from tests.endpoints.support import ADMIN_KEY, TINY_CHAT, http_client, write_keys
from tests.server import running_server, wait_until


def test_chats_come_back_from_host_memory_and_after_an_unload_from_the_disk(tmp_path):
    write_keys(tmp_path)
    shelve(tmp_path, "pirate")
    (tmp_path / "config.yml").write_text("memory:\n  host_cache_size: 0.1\n  disk_cache_dir: kv\n")
    with running_server(tmp_path, TINY_CHAT, key=ADMIN_KEY, max_seq_len=256) as server:

        def ask(seed, **fields):
            prompt = random.Random(seed).choices(range(4, 1000), k=250)
            body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 2} | fields
            reply = server.request("/v1/completions", body)
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            return cached, reply["choices"][0]["logprobs"]

        def on_disk():
            return sum(path.stat().st_size for path in tmp_path.glob("kv/*/*"))

        # A page that is reused before the disk has it is not written, so each chat is waited for.
        loaded = server.request("/v1/model")["parameters"]
        chat_bytes = 240 * loaded["cache_bytes"] // (loaded["cache_size"] + PAGE_SIZE)
        _, first = ask(0)
        wait_until(lambda: on_disk() >= chat_bytes)
        ask(1)
        wait_until(lambda: on_disk() >= 2 * chat_bytes)
        assert ask(0) == ask(0) == (240, first)
        adapted = ask(0, model="pirate")
        assert adapted[0] == 0 and adapted[1] != first
        assert scrape(server)["host_cache_bytes"] > 0

        with http_client(server, ADMIN_KEY) as http:
            http.post("/v1/model/unload").raise_for_status()
            http.post("/v1/model/load", json={"model_name": TINY_CHAT.name}, timeout=200)
        assert ask(0, model="pirate") == (240, adapted[1])
        assert ask(1, n=2)[0] == 240

        metrics, log = scrape(server), server.log()
    hits = [metrics["cache_hit_tokens_total", tier] for tier in ("device", "host", "disk")]
    assert hits == [240, 240, 480] and metrics["cached_prompt_tokens_total"] == 960
    assert metrics["disk_cache_bytes"] == on_disk()
    lines = "(240 cached)", "(240 cached, 240 from host)", "(240 cached, 240 from disk)"
    assert [log.count(line) for line in lines] == [1, 1, 2] and "WARNING" not in log
