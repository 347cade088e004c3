"""The quantised cache and each kind of speculation, from the settings to `usage`."""

import json

import pytest

from tests.endpoints.admin.test_loading import AS_USER, copy_model, events_of, ids, load
from tests.endpoints.support import (
    ADMIN_KEY,
    TINY_CHAT,
    both_ways,
    complete,
    http_client,
    write_keys,
)
from tests.server import running_server

# With one token allowed, every guess from a draft is right, and so is every one from the context.
ONE_TOKEN = {"allowed_tokens": [300], "max_tokens": 40}
STORY = {"prompt": "Once upon a time, once upon a time", "max_tokens": 60, "ignore_eos": True}


@pytest.fixture(scope="module")
def drafting_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafting")
    write_keys(folder)
    for name in ("kitten", "spare"):
        config = copy_model(TINY_CHAT, folder / "drafts" / name) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 1}))
    (folder / "drafts" / "empty").mkdir()
    settings = {"draft_model_dir": "drafts", "draft_model_name": "kitten", "cache_mode": "FP8"}
    with running_server(folder, TINY_CHAT, key=ADMIN_KEY, **settings) as server:
        yield server
    assert "Traceback" not in server.log()


def guesses(answer):
    details = answer.usage.completion_tokens_details
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens


@both_ways
def test_a_request_may_ask_for_ngram_guesses(server, client, stream):
    plain = complete(client, [300] * 4, stream, **ONE_TOKEN)
    guessed = complete(client, [300] * 4, stream, speculative_ngram=True, **ONE_TOKEN)
    assert guessed.choices == plain.choices
    assert guesses(plain) == (0, 0)
    accepted, rejected = guesses(guessed)
    assert (accepted > 20, rejected) == (True, 0)
    *_, plain_line, line = (line for line in server.log().splitlines() if " finished: " in line)
    assert line.endswith(f", {accepted} of {accepted} guesses accepted")
    assert "guesses" not in plain_line

    twice = complete(client, [300] * 4, stream, speculative_ngram=True, n=2, **ONE_TOKEN)
    assert guesses(twice)[0] > ONE_TOKEN["max_tokens"]  # more than either choice can have


def test_a_draft_from_the_config_then_from_a_load_then_none(drafting_server, connect):
    client = connect(drafting_server)
    assert drafting_server.log().count("FP8 is taken as Q8") == 1
    with http_client(drafting_server, ADMIN_KEY) as http:
        parameters = http.get("/v1/model").json()["parameters"]
        draft = parameters["draft"]
        assert (draft["id"], draft["object"]) == ("kitten", "model")
        assert (parameters["cache_mode"], draft["parameters"]["cache_mode"]) == ("Q8", "FP16")
        assert ids(http.get("/v1/model/draft/list")) == ["kitten", "spare"]
        assert ids(http.get("/v1/model/draft/list", headers=AS_USER)) == ["kitten"]
        assert guesses(complete(client, "Hello", **ONE_TOKEN))[0] > 20
        drafted = complete(client, **STORY)
        assert guesses(drafted)[1] > 0

        for name, complaint in {"lost": "no folder 'lost'", "empty": "no config.json"}.items():
            body = {"model_name": TINY_CHAT.name, "draft_model": {"draft_model_name": name}}
            response = http.post("/v1/model/load", json=body)
            assert (response.status_code, complaint in response.text) == (400, True)

        # As SillyTavern's loader sends it.
        draft = {"draft_model_name": "spare", "draft_rope_scale": 0, "draft_rope_alpha": "2"}
        body = {"name": TINY_CHAT.name, "draft": draft | {"draft_cache_mode": "Q4"}}
        assert steps(events_of(http.post("/v1/model/load", json=body).text.splitlines())) == [
            *(("draft", module, 2, "processing") for module in (1, 2)),
            ("draft", 2, 2, "finished"),
            *(("model", module, 5, "processing") for module in range(1, 6)),
            ("model", 5, 5, "finished"),
        ]
        draft = http.get("/v1/model").json()["parameters"]["draft"]["parameters"]
        assert [draft[key] for key in ("cache_mode", "rope_scale", "rope_alpha")] == ["Q4", 1, 2]
        again = events_of(http.post("/v1/model/load", json=body).text.splitlines())
        assert steps(again) == [("draft", 1, 1, "finished"), ("model", 1, 1, "finished")]

        draft = {"draft_model_name": "spare", "draft_mode": "ngram"}
        events = load(http, TINY_CHAT.name, cache_mode="Q8", draft_model=draft)
        ends = [event for event in events if event["status"] == "finished"]
        assert [(end["model_type"], "skipped" in end) for end in ends] == [
            ("draft", True),
            ("model", False),
        ]
        assert http.get("/v1/model").json()["parameters"]["draft"] is None
        assert ids(http.get("/v1/model/draft/list", headers=AS_USER)) == []
        assert guesses(complete(client, [300] * 4, **ONE_TOKEN))[0] > 20
        assert complete(client, **STORY).choices == drafted.choices


def test_a_model_s_own_head_guesses_by_default(drafting_server, connect):
    with http_client(drafting_server, ADMIN_KEY) as http:
        load(http, "trained-mtp")
        parameters = http.get("/v1/model").json()["parameters"]
    assert (parameters["draft_head"], parameters["draft"]) == ("mtp", None)
    answer = complete(connect(drafting_server), "abcdefg", max_tokens=40, temperature=0)
    assert guesses(answer)[0] > 25


def steps(events):
    keys = ("model_type", "module", "modules", "status")
    return [tuple(event[key] for key in keys) for event in events]
