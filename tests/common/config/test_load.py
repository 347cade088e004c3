from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from common.config import Config
from common.config.cli import parse_arguments
from common.config.inactive import warn_of_inactive_keys
from common.config.load import find_config_file, load_config
from common.errors import ConfigError

CLEAN = "network:\n  port: 5001\n  disable_auth: true\nmodel:\n  model_name: Modèle 猫\n"
seeded = settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content="", *flags, **variables):
        path = Path("config.yml")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path, variables, parse_arguments(flags))

    return load


def test_flags_beat_variables_which_beat_the_file(load):
    config = load(
        "network: {host: file, port: 1}\nmodel: {model_name: file, chunk_size: 64}",
        *("--port", "3"),
        TABBY_NETWORK_PORT="2",
        TABBY_MODEL_MODEL_NAME="variable",
    )
    assert config == Config(
        network={"host": "file", "port": 3}, model={"model_name": "variable", "chunk_size": 64}
    )


def test_a_false_flag_overrides_a_true_file(load):
    assert not load(CLEAN, "--disable-auth", "false").network.disable_auth


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("true", "True"),
        CLEAN.replace("true", '"true"').replace("5001", "'5001'"),
        CLEAN.replace("true", "yes # for now").rstrip(),
        "---\n" + CLEAN + "  max_seq_len:\n  cache_size: null\n  model_dir: ''\nlora:\n",
        CLEAN + "  max_seq_len: -1\n",
        CLEAN.replace("  disable_auth: true\n", "") + "network:\n  disable_auth: true\n",
    ],
)
def test_files_as_people_save_them(load, content, warnings):
    assert load(content) == Config(
        network={"port": 5001, "disable_auth": True}, model={"model_name": "Modèle 猫"}
    )
    assert warnings == []


@pytest.mark.parametrize("content", ["", "# nothing\n", "---\n", "model:\n", "model: {}\n"])
def test_an_empty_file_gives_the_defaults(load, content):
    assert load(content, TABBY_NETWORK_PORT="") == Config()


@pytest.mark.parametrize("name", ["7", "1.10", "007", "1e3", "no", "2024-01-01", "0x10", "[q4]x"])
def test_a_name_is_never_read_as_a_number(load, name):
    assert load("", "--model-name", name).model.model_name == name
    if "[" not in name:
        assert load(f"model:\n  model_name: {name}").model.model_name == name


@pytest.mark.parametrize("text", [r"D:\new\models", r"'D:\new\models'", r'"D:\\new\\models"'])
def test_windows_paths(load, text):
    assert load(f"model:\n  model_dir: {text}").model.model_dir == Path("D:/new/models")


def test_a_tilde_is_the_home_folder(load):
    assert load("model:\n  model_dir: ~/llm").model.model_dir == Path.home() / "llm"


def test_lists_in_every_spelling(load):
    assert load("model:\n  gpu_split: 20").model.gpu_split == [20]
    assert load("model:\n  gpu_split:\n  - 20\n  - 24.5").model.gpu_split == [20, 24.5]
    assert load("", "--gpu-split", "20", "24").model.gpu_split == [20, 24]
    assert load(TABBY_MODEL_GPU_SPLIT="[20, 24]").model.gpu_split == [20, 24]
    assert load('network:\n  api_servers: ["OAI", Kobold]').network.api_servers == ["oai", "kobold"]


@pytest.mark.parametrize(
    ("content", "line", "cure"),
    [
        ("network:\n  port: 1\n host: x\n", 3, "equally indented"),
        ("network:\n\tport: 1\n", 2, "spaces in place of tabs"),
        ("network:\n  host: 'x\n  port: 1\n", 2, "close quotes"),
        ("model:\n  gpu_split: [1, 2\n  vision: true\n", 2, "close quotes and brackets"),
        ("network:\n  host: x\n  port:1\nmodel:\n", 3, "a space after the colon"),
        ('model:\n  model_dir: "C:\\models"\n', 2, "single quotes"),
        ('model:\n  model_dir: "C:\\Users"\n', 2, "single quotes"),
        ('model:\n  model_dir: "D:\\new"\n', 2, "single quotes"),
        ("model:\n  model_name: é\n".encode("cp1252"), 2, "UTF-8"),
        ("network:\n  port:5000\n", 2, "`key: value`"),
        ("network:\n\xa0\xa0port: 1\n", 2, "no-break space"),
        ("network:\n  port:\xa01\n  host: x\n", 2, "no-break space"),
        ("```yaml\nmodel:\n```\n", 1, "Remove the backticks"),
        ("network:\n  allowed_origins: *.example\n", 2, "in quotes"),
        ("- model\n", 1, "sections"),
        ("\nnetwork:\n  port: many\n", 3, "network.port cannot be 'many'. It must be a valid int"),
        ("network:\n  port: 70000\n", 2, "65535"),
        ("network:\n  disable_auth: maybe\n", 2, "true or false"),
        ("model:\n  kernel: fast\n", 2, "'cpu' or 'torch'"),
        ("model:\n  cache_size: 8k\n", 2, "integer, or 'auto'"),
        ("model:\n  max_seq_len: 0\n", 2, "greater than 0"),
        ("model:\n  rope_scale: nan\n", 2, "finite"),
        ("lora:\n  loras:\n  - nam: x\n", 2, "correct nam"),
    ],
)
def test_a_bad_file_is_refused_with_line_and_cure(load, content, line, cure):
    with pytest.raises(ConfigError) as refusal:
        load(content)
    assert str(refusal.value).startswith(f"config.yml, line {line}: ")
    assert cure in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "flags", "variables", "cure"),
    [
        ("model:\n  gpu_split: 20,24", [], {}, "as [a, b], and a decimal with a point."),
        ("", ["--gpu-split", "20,24"], {}, "with spaces, as --gpu-split a b, and a decimal"),
        ("", ["--gpu-split", "20,", "24"], {}, "with spaces, as --gpu-split a b."),
        ("", [], {"TABBY_NETWORK_API_SERVERS": "oai,kobold"}, "as [a, b]."),
    ],
)
def test_a_comma_list_is_refused_with_the_right_form(load, content, flags, variables, cure):
    with pytest.raises(ConfigError) as refusal:
        load(content, *flags, **variables)
    assert f"Write a list {cure}" in str(refusal.value)


def test_a_comma_list_of_free_text_is_pointed_out(load, warnings):
    config = load("network:\n  allowed_origins: a,b\nmodel:\n  use_as_default: kernel, vision")
    assert config.network.allowed_origins == ["a,b"]
    assert [line.endswith("one item. Write a list as [a, b].") for line in warnings] == [True] * 2


def test_a_lora_without_a_name_is_none(load):
    config = load("lora:\n  loras:\n  - name:\n    scaling: 1.0\n  - name: pirate")
    assert [lora.name for lora in config.lora.loras] == ["pirate"]


def test_every_bad_value_is_reported_with_its_origin(load):
    with pytest.raises(ConfigError) as refusal:
        load("model:\n  vision: 3", "--chunk-size", "big", TABBY_NETWORK_PORT="x")
    origins = {line.partition(": ")[0] for line in str(refusal.value).splitlines()}
    assert origins == {"config.yml, line 2", "--chunk-size", "TABBY_NETWORK_PORT"}


@pytest.mark.parametrize("value", ["'marker", "[marker]", "marker: x"])
def test_errors_never_quote_a_secret(load, value):
    with pytest.raises(ConfigError) as refusal:
        load(f"developer:\n  seqlog_api_key: {value}\n")
    assert "marker" not in str(refusal.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot read .*absent\.yml"):
        load_config(tmp_path / "absent.yml", {}, parse_arguments([]))


@pytest.mark.parametrize(
    ("content", "start", "hint"),
    [
        ("model:\n  max_seq_length: 9", "line 2: max_seq_length", "Did you mean max_seq_len?"),
        ("model:\n  Model-Name: x", "line 2: Model-Name", "Did you mean model_name?"),
        ("netwrok:\n  port: 9", "line 1: netwrok", "Did you mean network?"),
        ("model:\n  port: 9", "line 2: port", "under `network:`"),
        ("model:\nmodel_name: x", "line 2: model_name", "under `model:`"),
        ("model:\n  network:\n    port: 9", "line 2: network", "remove its indent"),
        ("network:\n  port: 9\n  port: 5000", "line 3: port", "overrides config.yml, line 2"),
    ],
)
def test_a_stray_key_is_named(load, warnings, content, start, hint):
    assert load(content) == Config()
    [warning] = warnings
    assert warning.startswith(f"config.yml, {start}")
    assert hint in warning


def test_a_misspelt_variable_is_named(load, warnings):
    assert load(TABBY_MODEL_NAME="x", PATH="/bin") == Config()
    assert warnings == [
        "TABBY_MODEL_NAME is no setting, and is ignored. Did you mean TABBY_MODEL_MODEL_NAME?"
    ]


def test_a_misspelt_flag_is_refused(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["--model-nam", "x"])
    assert "Did you mean --model-name?" in capsys.readouterr().err


def test_a_config_under_a_near_name_is_pointed_out(tmp_path, warnings):
    (tmp_path / "config.yml.txt").touch()
    assert find_config_file(tmp_path) is None
    assert "Rename it to config.yml" in warnings[0]


def test_only_a_changed_inactive_key_is_reported(load, warnings):
    warn_of_inactive_keys(
        load("model:\n  tensor_parallel_backend: nccl\n  cache_mode: fp16\n  vision: true")
    )
    assert warnings == [
        "model.tensor_parallel_backend has no effect: GPUs exchange data through host memory."
    ]


FEBRUARY_2024 = """
logging: {prompt: True, generation_params: True}
developer: {cuda_malloc_backend: False}
model:
  fasttensors: true
  no_flash_attention: False
  use_cfg: False
  override_base_seq_len:
  num_experts_per_token: 2
  cache_mode: FP8
  draft:
    draft_model_name: small
  lora:
    loras:
    - name: pirate
      scaling: 0.5
"""


def test_the_keys_of_february_2024(load, warnings):
    assert load(FEBRUARY_2024) == Config(
        logging={"log_prompt": True, "log_generation_params": True},
        memory={"cuda_malloc_async": False},
        model={"cache_mode": "FP8"},
        draft_model={"draft_model_name": "small"},
        lora={"loras": [{"name": "pirate", "scaling": 0.5}]},
    )
    assert [warning.partition(" has no effect: ")[0] for warning in warnings] == [
        "config.yml, line 5: fasttensors",
        "config.yml, line 9: num_experts_per_token",
    ]


def test_former_keys_as_flags_and_variables(load, warnings):
    config = load("", "--fasttensors", "false", TABBY_DEVELOPER_CUDA_MALLOC_BACKEND="false")
    assert (config, warnings) == (Config(memory={"cuda_malloc_async": False}), [])


@pytest.mark.parametrize(
    ("pair", "mode"), [("4,4", "Q4"), ("2,3", "Q4"), ("5, 4", "Q6"), ("4,8", "Q8")]
)
def test_a_cache_mode_as_a_pair_of_bits(load, pair, mode):
    assert load(f"model:\n  cache_mode: {pair}").model.cache_mode == mode


def test_none_is_unset_unless_it_is_quoted(load):
    model = load("model:\n  prompt_template: None\n  model_name: 'None'").model
    assert (model.prompt_template, model.model_name) == (None, "None")


def test_a_misspelt_default_is_named(load, warnings):
    load("model:\n  use_as_default: [max_seq_length, fasttensors, cache_size]")
    [warning] = warnings
    assert warning.endswith("names max_seq_length, which is no setting. Did you mean max_seq_len?")


@seeded
@given(st.text(min_size=1), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_text_survives_the_file(load, text, encoding):
    content = yaml.safe_dump({"model": {"reasoning_end_token": text}}).encode(encoding)
    assert load(content).model.reasoning_end_token == text


PIECES = ["model", "network", "port", "loras", "gpu_split", "model_dir", ": ", ":", "\n", "  "]
PIECES += ["- ", "[", "]", "{", "}", '"', "1", "&a ", "*a", "!x ", "? ", "~", "\\", "\0", "---"]


@settings(seeded, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_file_loads_or_is_refused_with_its_line(load, content):
    try:
        assert isinstance(load(content), Config)
    except ConfigError as error:
        assert str(error).startswith("config.yml, line ")


def test_a_list_that_holds_itself_is_refused(load):
    with pytest.raises(ConfigError, match="line 2: "):
        load("model:\n  gpu_split: &a [*a]")
