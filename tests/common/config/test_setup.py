from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from common.config import Config
from common.config.schema import DraftSettings, ModelSettings
from common.config.setup import setup_at_start, setup_on_request
from common.errors import ConfigError, LoadError
from common.protocol.loading import DraftOptions, LoadOptions, Speculation

FOLDER = Path("models/a")
OWN_FILE = FOLDER / "tabby_config.yml"


@pytest.fixture(autouse=True)
def model_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FOLDER.mkdir(parents=True)


def test_load_options_carry_the_settings():
    same = {"max_seq_len": 512, "cache_size": "auto", "chunk_size": 64, "max_batch_size": 3}
    same |= {"kernel": "torch", "rolling_context": False, "rope_scale": 2, "rope_alpha": 2.5}
    same |= {"gpu_split": (20, 24), "gpu_split_auto": False, "autosplit_reserve": (1, 2)}
    config = Config(model=same | {"prompt_template": "x"}, developer={"unsafe_launch": True})
    assert setup_at_start(config, "a") == (LoadOptions(FOLDER, unsafe_launch=True, **same), "x")

    # A request's load takes from the config only what TabbyAPI has no key for.
    expected = LoadOptions(FOLDER, unsafe_launch=True, kernel="torch", rolling_context=False)
    assert setup_on_request(config, "a", ModelSettings()) == (expected, None)


def test_auto_and_minus_one_undo_the_folders_values():
    OWN_FILE.write_text("model: {rope_alpha: 2, max_seq_len: 512}")
    config = Config(model={"rope_alpha": "Auto", "max_seq_len": -1})
    assert setup_at_start(config, "a").options == LoadOptions(FOLDER)


def test_tensor_parallel_takes_every_gpu(warnings):
    requested = ModelSettings(tensor_parallel=True, gpu_split_auto=False)
    options = setup_on_request(Config(), "a", requested).options
    assert options.tensor_parallel and options.gpu_split_auto and warnings == []


def test_the_draft_section_becomes_speculation():
    Path("drafts/b").mkdir(parents=True)
    draft = {"draft_model_dir": "drafts", "draft_model_name": "b", "draft_cache_mode": "q6"}
    draft |= {"draft_rope_scale": 2, "draft_rope_alpha": 3, "draft_num_tokens": 4}

    def speculation(**more):
        return setup_at_start(Config(draft_model=draft | more), "a").options.speculation

    expected = Speculation(DraftOptions(Path("drafts/b"), "Q6", 2, 3), most_tokens=4)
    assert speculation() == speculation(draft_mode="mtp") == expected
    assert speculation(draft_mode="mtp", draft_model_name=None).mtp is True
    assert speculation(draft_mode="disabled") == Speculation(most_tokens=4, mtp=False)
    assert speculation(draft_mode="ngram", ngram_match_min=5) == Speculation(None, True, 5, 4)
    with pytest.raises(LoadError, match=r"no folder 'a' in .*drafts"):
        speculation(draft_model_name="a")


def test_draft_keys_come_from_the_folder_the_defaults_and_the_request(warnings):
    OWN_FILE.write_text("draft_model: {draft_model_name: a, ngram_match_min: 3}")
    config = Config(
        model={"use_as_default": ["draft_cache_mode"]},
        draft_model={"draft_cache_mode": "Q4", "ngram_match_min": 9},
    )
    setup = setup_on_request(config, "a", DraftSettings(draft_num_tokens=2))
    assert setup.options.speculation == Speculation(DraftOptions(FOLDER, "Q4"), False, 3, 2)
    assert warnings == []


def test_values_that_we_lack_are_replaced_with_a_line_each(warnings):
    draft = DraftSettings(
        draft_model_name="a", draft_cache_mode="FP8", draft_mode="mtp", draft_num_tokens=16
    )
    options = setup_on_request(Config(), "a", ModelSettings(cache_mode="FP8"), draft).options
    speculation = Speculation(DraftOptions(FOLDER, "Q8"), most_tokens=15)
    assert options == LoadOptions(FOLDER, cache_mode="Q8", speculation=speculation)
    assert [" ".join(warning.split()[:6]) for warning in warnings] == [
        "model.cache_mode: FP8 is taken as Q8.",
        "draft_model.draft_cache_mode: FP8 is taken as Q8.",
        "draft_model.draft_num_tokens: 16 is taken as 15,",
    ]


KEYS = ("max_seq_len", "cache_size", "chunk_size", "max_batch_size")
subsets = st.sets(st.sampled_from(KEYS))


@settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(subsets, subsets, subsets, subsets)
def test_the_request_beats_the_config_which_beats_the_folder(own, configured, defaults, requested):
    OWN_FILE.write_text("model:\n" + "".join(f"  {key}: 1\n" for key in own))
    config = Config(model=dict.fromkeys(configured, 2) | {"use_as_default": list(defaults)})

    def expected(*layers):
        values = {key: value for value, keys in enumerate(layers, 1) for key in keys}
        return replace(LoadOptions(FOLDER), **values)

    assert setup_at_start(config, "a").options == expected(own, configured)
    setup = setup_on_request(config, "a", ModelSettings(**dict.fromkeys(requested, 3)))
    assert setup.options == expected(own, configured & defaults, requested)


@pytest.mark.parametrize(
    "content",
    [
        "model:\r\n  max_seq_len: '512'\r\n  gpu_split: 20\r\ndraft_model:\r\n".encode("utf-8-sig"),
        "max_seq_len: 512\ngpu_split: [20]\nfasttensors: False\ndraft:\n".encode("utf-16"),
    ],
)
def test_the_folders_file_as_people_save_it(content, warnings):
    OWN_FILE.write_bytes(content)
    assert setup_at_start(Config(), "a").options == LoadOptions(FOLDER, 512, gpu_split=(20,))
    assert warnings == []


def test_the_folders_file_has_no_say_beyond_its_model(warnings):
    OWN_FILE.write_text(
        "model: {model_dir: /, output_chunking: false}\ndeveloper: {unsafe_launch: true}"
    )
    assert setup_at_start(Config(), "a").options == LoadOptions(FOLDER)
    assert warnings == [
        f"{OWN_FILE}, line 1: model_dir is ignored in a model's folder.",
        f"{OWN_FILE}, line 2: unsafe_launch is ignored in a model's folder.",
        "model.output_chunking has no effect: a reply always claims cache as it grows.",
    ]


def test_a_bad_value_in_the_folders_file_is_named():
    OWN_FILE.write_text("model:\n  max_seq_len: 8k\n")
    with pytest.raises(ConfigError, match=r"tabby_config\.yml, line 2: model\.max_seq_len"):
        setup_at_start(Config(), "a")


@pytest.mark.parametrize("word", ["false", "Off", "none", False])
def test_a_word_for_off_is_no_folder_for_users_conversations(word):
    assert Config(memory={"disk_cache_dir": word}).memory.disk_cache_dir is None
