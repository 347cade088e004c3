"""Embeddings through a real server, against sentence-transformers' own vectors."""

import asyncio
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib import metadata
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import ollama
import openai
import psutil
import pytest
import torch
from huggingface_hub import snapshot_download
from openai.types import CreateEmbeddingResponse
from safetensors.torch import load_file

from backends.embeddings.messages import EmbeddingBatch
from backends.manager.embedding_manager import EmbeddingManager
from common.config.schema import EmbeddingsConfig
from common.errors import LoadError, ShutdownError
from tests.endpoints.examples import run_examples
from tests.endpoints.ollama.support import ollama_client
from tests.endpoints.support import ADMIN_KEY, API_KEY, TINY_CHAT, chat, http_client, write_keys
from tests.server import MAIN, running_server, wait_until

NAME = "all-MiniLM-L6-v2"
TEXTS = [
    "Hello",
    "",
    "Grüße aus 世界 🙂",
    "https://images.example/cat.png",
    "far too long " * 200,
    *(f"Text {number}: " + "word " * (number * 7 % 23) for number in range(29)),
]


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    files = ["*.json", "model.safetensors"]
    snapshot = snapshot_download(f"sentence-transformers/{NAME}", allow_patterns=files)
    return Path(shutil.copytree(snapshot, tmp_path_factory.mktemp("embedders") / NAME))


@pytest.fixture(scope="module")
def reference(minilm):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(minilm), device="cpu")


@pytest.fixture(scope="module")
def server(tmp_path_factory, minilm):
    folder = tmp_path_factory.mktemp("embeddings")
    write_keys(folder)
    settings = {"embedding_model_dir": minilm.parent, "embedding_model_name": NAME}
    settings |= {"max_waiting_requests": 4, "api_servers": "[oai, ollama]"}
    with running_server(folder, TINY_CHAT, key=API_KEY, **settings) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def admin(server):
    with http_client(server, ADMIN_KEY) as http:
        yield http


def embed(client, inputs, **fields):
    reply = client.embeddings.create(model="any", input=inputs, **fields)
    CreateEmbeddingResponse.model_validate(reply.to_dict(), strict=True)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    assert reply.model == NAME
    return np.array([item.embedding for item in reply.data]), reply.usage


def test_ollamas_routes_give_the_same_vectors(server, reference):
    with ollama_client(server) as client:
        vectors = client.embed("any", TEXTS).embeddings
        np.testing.assert_allclose(vectors, reference.encode(TEXTS), atol=1e-5)
        [short] = client.embed("any", "Hello", truncate=False, dimensions=8).embeddings
        assert len(short) == 8 and np.linalg.norm(short) == pytest.approx(1)
        assert client.embeddings("any", "Hello").embedding == pytest.approx(vectors[0], abs=1e-5)
        assert client.embed("any", []).embeddings == client.embeddings("any", "").embedding == []
        with pytest.raises(ollama.ResponseError, match="602 tokens, and the model reads only 256"):
            client.embed("any", TEXTS, truncate=False)
        assert client.list().models[-1].model == f"{NAME}:latest"
        assert client.show(NAME).capabilities == ["embedding"]


def embedding_process(server):
    workers = server.workers()
    return max(workers, key=lambda worker: (worker.nice(), -worker.create_time()), default=None)


def variant(minilm, folder):
    """A copy that lacks the weights."""
    return Path(shutil.copytree(minilm, folder, ignore=shutil.ignore_patterns("*.safetensors")))


# The SDK asks for base64 when it is not told, and decodes it.
@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_vectors_are_the_librarys_own(client, reference, fields):
    vectors, usage = embed(client, TEXTS, **fields)
    np.testing.assert_allclose(vectors, reference.encode(TEXTS, batch_size=2), atol=1e-6)
    lengths = [min(len(reference.tokenizer.encode(text)), 256) for text in TEXTS]
    assert usage.prompt_tokens == usage.total_tokens == sum(lengths)
    assert np.array_equal(embed(client, "Hello", **fields)[0], reference.encode(["Hello"]))


def test_the_log_has_the_replys_id_and_the_keys_name(server):
    reply = server.request("/v1/embeddings", {"input": "Hello"})
    assert f"[api_key] {reply['id']} embedded: 1 inputs, 3 tokens in " in server.log()


def test_dimensions_cuts_and_normalises(client, reference):
    cut = reference.encode(["Hello"])[:, :48]
    vectors, _ = embed(client, "Hello", dimensions=48)
    np.testing.assert_allclose(vectors, cut / np.linalg.norm(cut), atol=1e-6)


def test_the_models_own_token_ids_stand_for_their_text(client, reference):
    text = "Tortoiseshell cats don't cost $3.50, do they?"
    expected, _ = embed(client, text)
    for special in (True, False):
        ids = reference.tokenizer.encode(text, add_special_tokens=special)
        assert np.array_equal(embed(client, ids)[0], expected)
        np.testing.assert_allclose(embed(client, [ids, ids])[0], [*expected] * 2, atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"input": [9906, 11, 1917, 0]}, "input", "LangChain"),  # "Hello, world!" to OpenAI
        ({"input": [[7592], [2**70]]}, "input", "own tokenizer"),
        ({"input": [-1]}, "input", "own tokenizer"),
        ({"input": []}, "input", "empty"),
        ({"input": ["a", []]}, "input", "empty"),
        ({"input": [1.5]}, "input", "a string"),
        ({"input": ["a"] * 2049}, "input", "2048"),
        ({"input": "a", "dimensions": 385}, "dimensions", "only 384"),
        ({"input": "a", "dimensions": 0}, "dimensions", "greater than 0"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
    ],
)
def test_bad_requests_name_their_fault(http, fields, param, cause):
    reply = http.post("/v1/embeddings", json=fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert cause in reply.json()["detail"]


def test_the_example_in_the_manual(server):
    assert run_examples("models/embeddings.md", server) == ["0.7", "0.0"]


def test_generation_goes_on_while_embeddings_are_stuck(server, client):
    process = embedding_process(server)
    with ThreadPoolExecutor() as pool:
        process.suspend()
        try:
            stuck = pool.submit(embed, client, "Hello")
            assert chat(client, "Hello", stream=True).text == "Hello! How can I help you today?"
            assert not stuck.done()
        finally:
            process.resume()
        assert stuck.result()[0].shape == (1, 384)


def test_one_of_several_keys_cannot_fill_the_queue(server, http):
    def status(key):
        return http.post(
            "/v1/embeddings", json={"input": "a"}, headers={"x-api-key": key}
        ).status_code

    def flood(key, requests, refusals):
        sent = [pool.submit(status, key) for _ in range(requests)]
        list(islice(as_completed(sent, 60), refusals))  # the others cannot end yet
        return sent

    keys = f"api_key: [{API_KEY}, other]\nadmin_key: {ADMIN_KEY}\n"
    (server.folder / "api_tokens.yml").write_text(keys)
    wait_until(lambda: status("other") == 200)
    process = embedding_process(server)
    with ThreadPoolExecutor(8) as pool:
        process.suspend()
        try:
            floods = flood(API_KEY, 5, refusals=2), flood("other", 2, refusals=1)
        finally:
            process.resume()
            write_keys(server.folder)
    statuses = [sorted(each.result() for each in sent) for sent in floods]
    assert statuses == [[200, 200, 200, 429, 429], [200, 429]]
    wait_until(lambda: status("other") == 401)


@pytest.mark.skipif(not psutil.LINUX, reason="reads the list of mapped files")
def test_the_server_has_not_imported_torch(minilm, tmp_path, connect):
    settings = {"embedding_model_dir": minilm.parent, "embedding_model_name": NAME}
    with running_server(tmp_path, TINY_CHAT, program=MAIN, **settings) as server:
        embed(connect(server), TEXTS)
        chat(connect(server), "Hello", stream=True)
        mapped = [region.path for region in psutil.Process(server.process.pid).memory_maps()]
    assert not any("libtorch" in path for path in mapped)
    assert "Traceback" not in server.log()


def test_a_client_that_leaves_disturbs_no_other(server, http, client, reference):
    with pytest.raises(openai.APITimeoutError):
        client.embeddings.create(model="any", input=["long " * 40] * 2048, timeout=0.3)
    assert np.array_equal(embed(client, "Hello")[0], reference.encode(["Hello"]))
    assert "embedded: 2048" not in server.log()


def test_cards_and_keys(server, http, admin, minilm):
    variant(minilm, minilm.parent / "other")
    (minilm.parent / "chat").mkdir()
    (minilm.parent / "chat" / "config.json").write_text("{}")
    card = http.get("/v1/model/embedding").json()
    assert card["id"] == NAME
    assert card["parameters"] == {"device": "cpu", "dimensions": 384, "max_seq_len": 256}
    for caller, names in ((http, [NAME]), (admin, [NAME, "other"])):
        listed = caller.get("/v1/model/embedding/list").json()["data"]
        assert [card["id"] for card in listed] == names
    for action in ("load", "unload"):
        assert http.post(f"/v1/model/embedding/{action}", json={"name": NAME}).status_code == 401
    with http_client(server, "wrong") as stranger:
        assert stranger.post("/v1/embeddings", json={"input": "a"}).status_code == 401
    for name, cause in (("chat", "modules.json"), ("absent", f"{NAME}, other"), ("../x", "inside")):
        reply = admin.post("/v1/model/embedding/load", json={"embedding_model_name": name})
        assert reply.status_code == 400
        assert cause in reply.json()["detail"]


def test_a_failed_load_leaves_the_old_model(admin, client, minilm):
    folder = variant(minilm, minilm.parent / "with-code")
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\nclass Module: ...\n")
    module = {"idx": 0, "name": "0", "path": "", "type": "custom.Module"}
    (folder / "modules.json").write_text(json.dumps([module]))
    reply = admin.post("/v1/model/embedding/load", json={"embedding_model_name": folder.name})
    assert reply.status_code == 400
    assert "code of its own" in reply.json()["detail"]
    assert not (folder / "ran").exists()
    embed(client, "Hello")


def test_weights_written_over_leave_a_loaded_model_as_it_was(minilm, tmp_path):
    from backends.embeddings.encoder import Encoder

    weights = shutil.copytree(minilm, tmp_path / "copy") / "model.safetensors"
    encoder, batch = Encoder(weights.parent, "cpu"), EmbeddingBatch(["Hello"], None)
    before = encoder.embed(batch).vectors
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert np.array_equal(encoder.embed(batch).vectors, before)


def test_pickles_are_refused_in_any_module(minilm, reference, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Dense

    from backends.embeddings.encoder import Encoder

    whole = variant(minilm, tmp_path / "whole")
    torch.save(load_file(minilm / "model.safetensors"), whole / "pytorch_model.bin")
    dense = tmp_path / "dense"
    SentenceTransformer(modules=[*reference, Dense(384, 8)], device="cpu").save(str(dense))
    assert Encoder(dense, "cpu").embed(EmbeddingBatch(["a"], None)).vectors.shape == (1, 8)
    weights = dense / "3_Dense" / "model.safetensors"
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    for folder in (whole, dense):
        with pytest.raises(LoadError, match="pickled weights"):
            Encoder(folder, "cpu")


@pytest.mark.parametrize("installed", [None, "5.1.0"])
def test_without_the_library_errors_say_how_to_install_it(monkeypatch, minilm, warnings, installed):
    def version(name):
        if installed is None:
            raise metadata.PackageNotFoundError(name)
        return installed

    monkeypatch.setattr(metadata, "version", version)
    manager = EmbeddingManager(
        EmbeddingsConfig(embedding_model_dir=minilm.parent, embedding_model_name=NAME), 0, 1
    )
    asyncio.run(manager.load_configured())
    with pytest.raises(LoadError, match='-m pip install "sentence-transformers>=6"') as refusal:
        manager.require()
    assert str(refusal.value) in warnings[0]


def test_a_death_is_reported_and_a_load_mends_it(server, http, admin, client):
    embedding_process(server).kill()
    reply = http.post("/v1/embeddings", json={"input": "a"})
    assert reply.status_code == 503
    assert "embedding process ended" in reply.json()["detail"]
    assert chat(client, "Hello", max_tokens=2).text
    for _ in range(2):
        reply = admin.post("/v1/model/embedding/load", json={"embedding_model_name": NAME})
        assert reply.json()["status"] == "finished"
    assert server.log().count("Embedding with") == 2  # at the start, and once now
    embed(client, "Hello")


def test_loading_the_loaded_model_reads_files_that_have_changed(admin, client, minilm):
    pooling, (before, _) = minilm / "1_Pooling/config.json", embed(client, "Hello")
    original = pooling.read_text()
    by_first_token = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    pooling.write_text(json.dumps(json.loads(original) | by_first_token))
    reply = admin.post("/v1/model/embedding/load", json={"embedding_model_name": NAME})
    pooling.write_text(original)
    assert reply.json()["status"] == "finished"
    assert not np.allclose(embed(client, "Hello")[0], before, atol=1e-3)


def test_a_dead_process_comes_back_by_itself(server, client):
    embedding_process(server).kill()
    wait_until(lambda: "embedding process ended" in str(server.health()))
    wait_until(lambda: server.health()[0] == 200, seconds=200)
    embed(client, "Hello")


def test_unloading_ends_the_process(server, http, admin):
    process = embedding_process(server)
    assert admin.post("/v1/model/embedding/unload").status_code == 200
    assert not process.is_running()
    reply = http.post("/v1/embeddings", json={"input": "a"})
    assert reply.status_code == 503
    assert "No embedding model is loaded" in reply.json()["detail"]


@pytest.mark.skipif(psutil.WINDOWS, reason="needs a named pipe among files")
def test_the_process_ends_with_a_killed_server_even_in_a_load(tmp_path):
    folder = tmp_path / "models" / "endless"
    folder.mkdir(parents=True)
    (folder / "modules.json").write_text("[]")
    os.mkfifo(folder / "config_sentence_transformers.json")  # reading it never ends
    with (
        running_server(tmp_path, program=MAIN, model_dir="models") as server,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(server.request, "/v1/model/embedding/load", {"name": "endless"})
        process = wait_until(lambda: embedding_process(server))
        wait_until(lambda: process.num_threads() > 1)
        server.process.kill()
        wait_until(lambda: has_ended(process))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_stop_ends_a_load_and_tells_the_running_requests_why(minilm):
    async def scenario():
        config, told = EmbeddingsConfig(embedding_model_dir=minilm.parent), asyncio.Queue()
        manager = EmbeddingManager(config, 0, 1)
        manager.model = SimpleNamespace(name="old", folder=None, device="", failure=None)
        manager.model.unload = told.put
        loading = asyncio.create_task(manager.load(NAME))
        while not manager._changing.locked():
            await asyncio.sleep(0.01)
        await manager.close()
        assert told.get_nowait() == "The server is shutting down."
        with pytest.raises(ShutdownError):
            await loading

    asyncio.run(scenario())
