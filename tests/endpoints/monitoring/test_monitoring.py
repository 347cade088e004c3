import re
from contextlib import ExitStack
from types import SimpleNamespace

import pynvml
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import generate_latest

from common.protocol.generation import Event, Finish, Token
from endpoints.monitoring import gpus
from endpoints.monitoring.meter import RequestMeter
from endpoints.monitoring.metrics import Metrics
from tests.endpoints.metrics import samples, scrape
from tests.endpoints.support import both_ways, chat, http_client, user
from tests.endpoints.test_clients import ENDLESS, send
from tests.server import wait_until

TOKEN = Token(0, "a", b"a")
GAPS = "time_between_tokens_seconds"


def growth(server, before):
    return {name: value - before.get(name, 0) for name, value in scrape(server).items()}


@both_ways
def test_the_counters_agree_with_usage(server, client, stream):
    before = scrape(server)
    usages = [chat(client, "Count to 12. " * 4, stream, n=n, max_tokens=20).usage for n in (1, 3)]
    grown = growth(server, before)
    generated = sum(usage.completion_tokens for usage in usages)
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert grown["generated_tokens_total"] == generated
    assert grown["prompt_tokens_total"] == sum(usage.prompt_tokens for usage in usages)
    assert grown["cached_prompt_tokens_total"] == cached > 0
    assert grown["time_to_first_token_seconds_count"] == grown["requests_total", "finished"] == 2
    assert 0 < grown[f"{GAPS}_count"] <= generated - 4
    assert 0 < grown["time_to_first_token_seconds_sum"] < grown["request_duration_seconds_sum"]


@both_ways
def test_a_client_that_leaves_gets_one_line_with_its_tokens(server, stream):
    before, logged = scrape(server), len(server.log())
    with ExitStack() as connection:
        connection.enter_context(send(server, ENDLESS | {"stream": stream}))
        wait_until(lambda: growth(server, before)["generated_tokens_total"] > 5)
        busy = scrape(server)
    assert (busy["replies_running"], busy["replies_waiting"]) == (1, 0)
    assert 0 < busy["cache_used_pages"] < busy["cache_pages"] == 512
    wait_until(lambda: growth(server, before)["requests_total", "cancelled"] == 1)
    line = r"\[api_key\] \w+-\w+ ended early: \d+ prompt tokens, (\d+) new at [\d.]+ a second, then"
    [tokens] = re.findall(line, server.log()[logged:])
    assert int(tokens) == growth(server, before)["generated_tokens_total"]


def test_refusals_are_counted_and_logged_without_the_clients_words(cramped_server):
    before, logged = scrape(cramped_server), len(cramped_server.log())
    with http_client(cramped_server) as http:
        http.post("/v1/chat/completions", json={"messages": [user("a")], "top_p": "marker"})
        for name in ("marker-1", "marker-2"):
            http.post(f"/{name}")
            http.get(f"/v1/models/{name}")
        text = http.get("/metrics").text
    grown = growth(cramped_server, before)
    assert grown["http_responses_total", "/v1/chat/completions", "400"] == 1
    assert grown["http_responses_total", "other", "404"] == 2
    assert grown["http_responses_total", "/v1/models/{name:path}", "404"] == 2
    log = cramped_server.log()[logged:]
    assert log.count("POST /v1/chat/completions: 400 Bad Request\n") == 1
    assert log.count("marker") == log.count("POST /marker-") == 2  # only a path that has no route
    assert "marker" not in text


def test_a_path_cannot_forge_a_line_of_the_log(server):
    with http_client(server, "wrong") as http:
        assert http.get("/web/a%0AERROR%1B").status_code == 404
        assert http.get("/v1/responses/a%0AERROR%1B").status_code == 401
    assert " GET /v1/responses/a%0AERROR%1B\n" in server.log() and "\x1b" not in server.log()


def test_only_the_pages_files_need_no_key(server):
    with http_client(server, "wrong") as http:
        assert [http.get(path).status_code for path in ("/metrics", "/v1/status")] == [401, 401]
        page = http.get("/", headers={"Accept": "text/html"})
        assert "<title>Tortie</title>" in page.text
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert http.get("/web/main.js").headers["content-type"].startswith("text/javascript")
        for name in ("routes.py", "..%2Froutes.py", "..%5Croutes.py", "%00"):
            assert http.get(f"/web/{name}").status_code == 404


def test_health_answers_head(server):
    with http_client(server, "wrong") as http:
        assert http.head("/health").status_code == 200


def test_the_status_names_the_model(server):
    status = server.request("/v1/status")
    assert (status["state"], status["permission"]) == ("ready", "api")
    assert (status["model"]["id"], status["engine"]) == ("tiny-chat-4.5bpw", server.engine())


@pytest.mark.gpu
def test_the_status_gives_each_gpus_memory(server):
    import torch

    def used():
        return sum(gpu["used_bytes"] for gpu in server.request("/v1/status")["gpus"])

    card = torch.cuda.get_device_properties(0)
    [listed, *_] = (it for it in server.request("/v1/status")["gpus"] if it["name"] == card.name)
    assert listed["total_bytes"] == pytest.approx(card.total_memory, rel=0.1)
    torch.cuda.empty_cache()
    before = used()
    block = torch.ones(2**30, dtype=torch.uint8, device="cuda")
    assert used() - before >= 0.99 * block.numel()


def test_a_gpu_that_will_not_say_is_left_out(monkeypatch):
    def memory(handle):
        if handle == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(total=24, free=20)

    monkeypatch.setattr(gpus, "_count", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", "Card {}".format)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)
    assert gpus.read_gpus() == [(1, "Card 1", 4, 24)]


def measured(batches, seconds=0.02):
    """A meter that got a batch of events after each interval, and its metrics."""
    metrics, ticks = Metrics(), iter(range(len(batches) + 1))
    meter = RequestMeter(metrics, lambda: next(ticks) * seconds)
    meter.key_name = "{ada}"
    meter.begin("job", 7)
    for batch in batches:
        meter.count(batch)
    return meter, lambda: samples(generate_latest(metrics.registry).decode())


def test_tokens_that_come_together_share_the_time_before_them():
    ending = Event(0, [], Finish("eos", 7, 0, 0, 0))
    _, read = measured([[Event(0, [TOKEN] * count)] for count in (1, 1, 0, 4)] + [[ending]])
    buckets = {bound: read()[f"{GAPS}_bucket", bound] for bound in ("0.0075", "0.015", "0.025")}
    assert buckets == {"0.0075": 0, "0.015": 4, "0.025": 6}
    assert read()[f"{GAPS}_sum"] == pytest.approx(0.08)
    assert read()["time_to_first_token_seconds_sum"] == 0.02


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4)), min_size=1)))
def test_every_token_is_counted_once_however_events_are_batched(batches):
    _, read = measured([[Event(at, [TOKEN] * count) for at, count in batch] for batch in batches])
    assert read()["generated_tokens_total"] == sum(count for it in batches for _, count in it)


def test_only_the_first_ending_counts(log):
    meter, read = measured([[Event(0, [TOKEN])]] * 3)
    meter.end_with(503, "It\nbroke.")
    meter.cancel()
    meter.finish("summary", 0)
    assert log == ["[{ada}] job failed: It broke. (7 prompt tokens, 3 new at 50.0 a second)"]
    outcomes = ("failed", "cancelled", "finished")
    assert [read()["requests_total", outcome] for outcome in outcomes] == [1, 0, 0]
