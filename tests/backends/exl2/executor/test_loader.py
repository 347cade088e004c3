import gc
import json
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from backends.exl2.executor import loader
from backends.exl2.executor.loader import load
from backends.exl2.formats import mapped_file
from backends.exl2.kernels.cuda.launcher import CannotPin
from backends.exl2.kernels.torch_ops import TorchOps
from backends.exl2.memory.plan import GIB
from common.errors import LoadError
from common.protocol.generation import GenerationRequest
from common.protocol.loading import LoadOptions
from common.protocol.sampling import SamplerSettings
from tests.backends.engine.harness import Bench, tiny_tokenizer
from tests.backends.exl2.cards import card, install
from tests.backends.exl2.config.test_families import save_random
from tests.backends.exl2.factories import FIXTURES, chunk_of, error, read_architecture, step_of

TINY = FIXTURES / "tiny-chat-4.5bpw"
CPU = torch.device("cpu")
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("folder", [TINY, FIXTURES / "tiny-chat-exl3-4bpw-mcg"])
def test_a_model_split_over_two_devices_computes_the_same(device, folder):
    counting = tiny_tokenizer().encode("".join(f"{number}, " for number in range(1, 51))[:-1])
    requests = [
        GenerationRequest(counting[:length], SamplerSettings(temperature=0), 20, logprobs=1)
        for length in (10, len(counting))
    ]
    whole, info, _ = load(LoadOptions(folder), devices=[torch.device(device)])
    half = info.weight_bytes / GIB / 2
    split = load(LoadOptions(folder, gpu_split=(half, 1)), devices=[torch.device(device)] * 2)
    assert split.info.device == f"{info.device} + {info.device}"

    expected, found = Bench(whole, info).run(*requests), Bench(*split).run(*requests)
    assert found[1].text.startswith(" 51, 52, 53,")
    assert [result.tokens for result in found] == [result.tokens for result in expected]


def test_a_second_device_is_left_alone_if_the_first_is_enough(monkeypatch):
    gpus = install(monkeypatch, card())
    monkeypatch.delattr(torch.cuda, "mem_get_info")
    _, info, _ = load(LoadOptions(TINY), devices=[CPU, *gpus])
    assert info.device == "CPU"


def test_a_model_that_cannot_fit_is_refused_before_any_weight_moves():
    progress = []
    with pytest.raises(LoadError, match=r"lower model\.cache_size to \d+ or less"):
        load(LoadOptions(TINY, cache_size=2**30), lambda *counts: progress.append(counts), [CPU])
    assert progress == []


@pytest.mark.parametrize(
    ("settings", "alpha", "rope"),
    [
        ({"rope_scale": 4}, 1, {"rope_type": "linear", "factor": 4.0}),
        ({"rope_alpha": 2.5}, 2.5, {}),
        ({"max_seq_len": 2048}, -0.13436 + 0.80541 * 2 + 0.28833 * 4, {}),
        ({"max_seq_len": 2048, "rope_alpha": 1}, 1, {}),
    ],
)
def test_rope_settings_give_what_transformers_gives_for_their_formula(settings, alpha, rope):
    from transformers import AutoModelForCausalLM

    folder, ids = FIXTURES / "tiny-chat-fp16", list(range(100, 164))
    runner, info, _ = load(LoadOptions(folder, **settings), devices=[CPU])
    found = runner.logits(runner.execute(step_of(chunk_of(ids, 0, 64, range(4))), None))
    parameters = {"rope_type": "default", "rope_theta": 50000 * alpha ** (64 / 62)} | rope
    reference = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, rope_parameters=parameters
    )
    assert error(found, reference(torch.tensor([ids])).logits[0]) < 1e-4
    assert info.rope_alpha == pytest.approx(alpha)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "is MambaForCausalLM. Tortie runs Llama"),
        ({"architectures": None}, "is unnamed"),
        ({"hidden_size": "large"}, "has a bad hidden_size"),
        ({"rope_scaling": {"type": "fractal", "factor": 4}}, "fractal RoPE scaling"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"num_key_value_heads": 4}, r"k_proj .* \(256, 128\), where config.json implies"),
        ({"num_hidden_layers": 5}, "no weights for model.layers.4"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_by_name(folder, changes, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(LoadError, match=message):
        load(LoadOptions(folder), devices=[CPU])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:-9], r"config\.json, line \d+: broken JSON"),
        ("output.safetensors", None, "on a branch of its own"),
        ("output.safetensors", lambda data: data[:-9], "incomplete or damaged"),
        ("output.safetensors", lambda data: b"version https://git-lfs", "incomplete or damaged"),
    ],
)
def test_a_damaged_folder_is_refused_with_a_cure(folder, name, damage, message):
    if damage:
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
    else:
        (folder / name).unlink()
    with pytest.raises(LoadError, match=message):
        load(LoadOptions(folder), devices=[CPU])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("q_invperm", lambda tensor: tensor + 1, "not a permutation"),
        ("q_groups", lambda tensor: torch.full_like(tensor, 7), "bit widths"),
        ("q_weight", lambda tensor: tensor[:-1], "do not cover"),
        ("q_scale_max", lambda tensor: tensor[:, None][:, :0], "wrong shapes"),
        ("q_scale_max", lambda tensor: tensor[None], "scales do not match"),
        ("q_weight", lambda tensor: tensor.float(), "wrong types"),
        ("q_scale", lambda tensor: tensor[:-1], "scales do not match"),
    ],
)
def test_tensors_that_would_lead_a_kernel_astray_are_refused(folder, name, damage, message):
    tensors, key = load_file(TINY / "output.safetensors"), f"{Q_PROJ}.{name}"
    save_file(tensors | {key: damage(tensors[key])}, folder / "output.safetensors")
    with pytest.raises(LoadError, match=f"{Q_PROJ} .*{message}"):
        load(LoadOptions(folder), devices=[CPU])


@pytest.mark.parametrize("kernel", ["cuda", "exllamav2"])
def test_a_forced_kernel_that_cannot_run_says_why(kernel):
    with pytest.raises(LoadError, match=f"model.kernel is {kernel}, .*needs an? .*GPU"):
        load(LoadOptions(TINY, kernel=kernel), devices=[CPU])


def test_old_and_new_spellings_of_rope_are_the_same(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    (folder / "config.json").write_text(json.dumps(config))
    assert read_architecture(folder) == read_architecture(TINY)


def test_a_model_stretched_by_its_makers_gets_no_alpha_on_top(folder):
    config = json.loads((folder / "config.json").read_text())
    config |= {"max_sequence_length": 4096, "rope_scaling": {"type": "linear", "factor": 4.0}}
    (folder / "config.json").write_text(json.dumps(config))
    info = load(LoadOptions(folder), devices=[CPU]).info
    assert (info.max_seq_len, info.rope_alpha) == (4096, 1)


@pytest.mark.parametrize(("name", "kind"), [("q4.gguf", "GGUF"), ("pytorch_model.bin", "pickled")])
def test_weights_in_another_container_are_named(folder, name, kind):
    (folder / "output.safetensors").rename(folder / name)
    with pytest.raises(LoadError, match=f"holds {kind}.*download the model as"):
        load(LoadOptions(folder), devices=[CPU])


def test_weights_that_change_during_the_load_fail_it(folder):
    def write(*counts):
        with (folder / "output.safetensors").open("ab") as file:
            file.write(b"more")

    with pytest.raises(LoadError, match=r"output\.safetensors changed during the load"):
        load(LoadOptions(folder), write, [CPU])


def test_a_load_that_cannot_pin_is_planned_again(monkeypatch, log):
    def pin(ops, table):
        if tried[-1]:
            raise CannotPin("out of memory")
        return table

    def plan_load(options, devices, original=loader.plan_load):
        tried.append(options.pin_embedding)
        return original(options, devices)

    tried = []
    monkeypatch.setattr(loader, "plan_load", plan_load)
    monkeypatch.setattr(TorchOps, "embedding_table", pin)
    load(LoadOptions(TINY), devices=[CPU])
    assert tried == [True, False]
    assert any("cannot be pinned (out of memory)" in line for line in log)


@pytest.mark.gpu
def test_without_pinned_memory_the_gpu_holds_the_embedding(monkeypatch):
    from cuda.bindings import driver

    def reply(loaded):
        request = GenerationRequest([0, 5], SamplerSettings(temperature=0), 20)
        return Bench(*loaded).run(request)[0].ids

    gpu, refusal = [torch.device("cuda:0")], (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)
    gc.collect()  # or earlier tests' models would be freed while the weights are measured
    pinned = load(LoadOptions(TINY), devices=gpu)
    monkeypatch.setattr(driver, "cuMemHostAlloc", lambda size, flags: refusal)
    unpinned = load(LoadOptions(TINY), devices=gpu)
    assert unpinned.info.weight_bytes > pinned.info.weight_bytes
    assert reply(unpinned) == reply(pinned)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "model", ["tiny-chat-4.5bpw", "tiny-chat-exl3-4bpw-mcg", "random-mixtral", "GPT2LMHeadModel"]
)
def test_a_loaded_model_keeps_no_view_of_its_files(model, device, tmp_path, monkeypatch):
    def watched(path, original=mapped_file._map):
        mappings.append(weakref.ref(mapping := original(path)))
        return mapping

    if not (folder := FIXTURES / model).exists():  # in float32, which a CPU need not convert
        save_random(folder := tmp_path, model, torch.float32)
    mappings = []
    monkeypatch.setattr(mapped_file, "_map", watched)
    loaded = load(LoadOptions(folder), devices=[torch.device(device)])
    gc.collect()
    assert loaded.runner and [mapping() for mapping in mappings] == [None]
