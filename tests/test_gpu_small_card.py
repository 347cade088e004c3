"""`fit` and several models, through real processes, on a card with little memory free."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from backends.exl2.memory.plan import GIB
from benchmarks.make_model import Shape, write_model
from tests.server import MAIN, running_server

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Three names for a model with 1.3 GiB of weights, and 1 GiB of cache at its full context."""
    folder = tmp_path_factory.mktemp("models")
    write_model(folder / "a", Shape(layers=8))
    for name in "bc":
        (folder / name).symlink_to(folder / "a")
    return folder


def context_by_fit(model, cwd, *flags):
    report = json.loads(subprocess.check_output([*MAIN, "fit", model, "--json", *flags], cwd=cwd))
    return report["branches"][0]["context"]


def complete(server, model, prompt_tokens=4, new_tokens=4):
    body = {"model": model, "prompt": [1000] * prompt_tokens, "max_tokens": new_tokens}
    reply = server.request("/v1/completions", body | {"ignore_eos": True})
    assert (reply["model"], reply["usage"]["completion_tokens"]) == (model, new_tokens)


def states(server):
    return {each["model"]["id"]: each["state"] for each in server.request("/v1/status")["models"]}


def test_fit_gives_the_context_that_a_load_then_chooses(models, leave_free, tmp_path):
    leave_free(3.5 * GIB)
    here = context_by_fit(models / "a", tmp_path)
    imagined = context_by_fit(models / "a", tmp_path, "--vram", "3.5")
    with running_server(tmp_path, models / "a") as server:
        context = server.request("/v1/model")["parameters"]["max_seq_len"]
        complete(server, "a", context - 4)
    assert 0 < imagined <= here == context < 32768


def test_two_models_share_the_card_and_a_third_puts_one_to_sleep(models, leave_free, tmp_path):
    leave_free(8 * GIB)
    with running_server(tmp_path, models / "a", max_loaded_models=3) as server:
        complete(server, "b")
        assert states(server) == {"a": "ready", "b": "ready"}
        context = server.request("/v1/model")["parameters"]["max_seq_len"]
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(complete, server, "b", new_tokens=1000)
            complete(server, "a", context - 4)  # b has left it the memory that this works in
            reply.result()

        complete(server, "b")
        complete(server, "c")
        assert states(server) == {"a": "idle", "b": "ready", "c": "ready"}
        leave_free(0.1 * GIB)  # too little even for a new process to open the card
        complete(server, "a")
        assert states(server)["a"] == "ready" and states(server)["b"] == "idle"
        assert "one by one" not in server.log()
