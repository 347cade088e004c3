"""Reranking through a real server and Cohere's clients, against sentence-transformers' scores."""

import json
import shutil
from pathlib import Path

import cohere
import numpy as np
import pytest
from huggingface_hub import snapshot_download

from backends.embeddings.folders import find_reranker
from common.errors import LoadError
from common.storage.model_folders import list_models
from tests.endpoints.support import API_KEY, write_keys
from tests.server import running_server, wait_until

NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Which animal purrs?"
DOCUMENTS = [
    "Taxes are due in April.",
    "A cat purrs when it is content.",
    "",
    "Grüße aus 世界 🙂",
    "far too long " * 200,
    *(f"Dog {number} barks " + "loudly " * (number * 7 % 23) for number in range(29)),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = ["*.json", "model.safetensors"]
    snapshot = snapshot_download(NAME, allow_patterns=files)
    return Path(shutil.copytree(snapshot, tmp_path_factory.mktemp("rerankers") / NAME))


@pytest.fixture(scope="module")
def reference(folder):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu")


@pytest.fixture(scope="module")
def server(tmp_path_factory, folder):
    home = tmp_path_factory.mktemp("rerank")
    write_keys(home)
    # The reranker lies among the models, and must not be taken for the one to chat with.
    settings = {"model_dir": folder.parents[1], "embedding_model_dir": f"[a, {folder.parents[1]}]"}
    with running_server(home, key=API_KEY, rerank_model_name=NAME, **settings) as server:
        yield server
        assert "Traceback" not in server.log()


def test_scores_are_the_librarys_own(server, reference):
    reply = server.request("/v1/rerank", {"model": "any", "query": QUERY, "documents": DOCUMENTS})
    scores = [result["relevance_score"] for result in reply["results"]]
    order = [result["index"] for result in reply["results"]]
    pairs = [(QUERY, document) for document in DOCUMENTS]
    np.testing.assert_allclose(scores, reference.predict(pairs, batch_size=2)[order], atol=1e-4)
    assert scores == sorted(scores, reverse=True)
    assert (order[0], sorted(order)) == (1, list(range(len(DOCUMENTS))))
    assert [result["document"]["text"] for result in reply["results"]] == [
        DOCUMENTS[index] for index in order
    ]
    tokens = sum(map(len, reference.tokenizer(pairs, truncation=True)["input_ids"]))
    assert (reply["model"], reply["usage"]["total_tokens"]) == (NAME, tokens)
    assert f"[api_key] {reply['id']} reranked: 34 documents, {tokens} tokens" in server.log()


def test_coheres_first_client_sends_objects(server):
    documents = [{"text": text, "title": "A note"} for text in DOCUMENTS[:3]]
    client = cohere.Client(API_KEY, base_url=server.url)
    [best] = client.rerank(
        query=QUERY, documents=documents, top_n=1, return_documents=False
    ).results
    assert (best.index, best.document) == (1, None)


def test_coheres_second_client_cuts_documents(server, reference):
    client = cohere.ClientV2(API_KEY, base_url=server.url)
    documents = ["A cat does.", "Taxes are due in April, and a cat purrs."]
    reply = client.rerank(model="any", query=QUERY, documents=documents, max_tokens_per_doc=5)
    expected = reference.predict([(QUERY, "A cat does."), (QUERY, "Taxes are due in April")])
    np.testing.assert_allclose([it.relevance_score for it in reply.results], expected, atol=1e-4)


def test_no_documents_give_no_results(server):
    assert server.request("/v1/rerank", {"query": QUERY, "documents": []})["results"] == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"query": None}, "query"),
        ({"documents": "A cat"}, "documents: .*(list|array)"),
        ({"documents": ["A cat", {"image": "cat.png"}]}, "documents.*an object with a text"),
        ({"documents": ["a"] * 10_001}, "documents: .*10000"),
        ({"query": "a" * 1000, "documents": ["a"] * 8000}, "documents: .*counting the query"),
        ({"top_n": 0}, "top_n: .*greater than 0"),
        ({"rank_fields": ["title"]}, "rank_fields.*'text'"),
    ],
)
def test_bad_requests_name_their_fault(server, fields, cause):
    client = cohere.Client(API_KEY, base_url=server.url)
    options = {"additional_body_parameters": fields}
    with pytest.raises(cohere.BadRequestError, match=cause):
        client.rerank(query=QUERY, documents=["A cat"], request_options=options)


def test_only_a_model_with_a_head_for_scores_is_a_reranker(tmp_path):
    files = {
        "bert/config.json": {"architectures": ["BertForSequenceClassification"]},
        "saved/config.json": {"architectures": ["Qwen3ForCausalLM"]},
        "saved/config_sentence_transformers.json": {"model_type": "CrossEncoder"},
        "chat/config.json": {"architectures": ["Qwen3ForCausalLM"]},
        "broken/config.json": [],
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    assert list_models(tmp_path) == ["broken", "chat"]
    assert find_reranker(tmp_path, "saved") == tmp_path / "saved"
    for name in ("chat", "broken", "absent", "long" * 100):
        with pytest.raises(LoadError, match=r"Rerankers there: bert, saved\."):
            find_reranker(tmp_path, name)


def test_a_classifier_is_refused(folder, tmp_path):
    from sentence_transformers import CrossEncoder

    from backends.embeddings.reranker import Reranker

    settings = {"ignore_mismatched_sizes": True}
    CrossEncoder(str(folder), num_labels=3, model_kwargs=settings).save(str(tmp_path))
    with pytest.raises(LoadError, match="into 3 classes"):
        Reranker(tmp_path, "cpu")


def test_health_tells_of_a_death(server):
    [process] = server.workers()
    process.kill()
    wait_until(lambda: "reranking process ended" in str(server.health()))
