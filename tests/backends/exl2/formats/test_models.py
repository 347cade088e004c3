"""Whole models in each format, against the same weights decoded and run unquantised."""

import gc
import itertools
import json
import shutil
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file

from backends.exl2.executor.loader import load
from backends.exl2.formats import DenseMatrix, GroupedMatrix
from backends.exl2.spec.model import ModelSpec
from common.protocol.generation import GenerationRequest
from common.protocol.loading import LoadOptions
from common.protocol.sampling import SamplerSettings
from tests.backends.engine.harness import Bench, tiny_tokenizer
from tests.backends.exl2.config.test_families import CPU, as_internlm2, rewrite, save_random
from tests.backends.exl2.factories import FIXTURES, error
from tests.backends.exl2.formats import packers
from tests.backends.exl2.formats.packers import FORMATS, GPTQ, edit_config, write_model
from tests.backends.exl2.model.test_decoder import SETUPS, run
from tests.server import running_server

TINY = FIXTURES / "tiny-chat-fp16"
IDS = load_file(FIXTURES / "reference" / "tiny-chat-4.5bpw.safetensors")["input_ids"].tolist()
FOUR_BIT_INTEGERS = {"gptq", "gptq-act-order", "gptq-v2", "awq", "marlin", "w4a16"}


@pytest.fixture(scope="module")
def tiny_as(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    return cache(lambda name: write_model(TINY, root / name, *FORMATS[name]))


def difference(folder, twin, setup=CPU, ids=IDS):
    return error(run(folder, setup, ids, [40, 41, 49])[0], run(twin, CPU, ids, [])[0])


def continuation(options, device="cpu"):
    if device != "cpu":  # an earlier model's memory must not come free while this one is weighed
        gc.collect()
    runner, info, _ = load(options, devices=[torch.device(device)])
    prompt = tiny_tokenizer().encode("The capital of France is")
    request = GenerationRequest(prompt, SamplerSettings(temperature=0), 2)
    return Bench(runner, info).run(request)[0].text, info


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", FORMATS)
def test_logits_and_replies(name, setup, tiny_as):
    (folder, twin), (device, kernel, bound) = tiny_as(name), setup
    assert difference(folder, twin, setup) < (1e-5 if device == "cpu" else bound)
    text, info = continuation(LoadOptions(folder, kernel=kernel), device)
    assert text == " Paris."
    falls_back = kernel == "exllamav2" and name not in FOUR_BIT_INTEGERS
    assert info.kernel == ("torch" if falls_back else kernel)


def test_a_server_chats_with_a_gptq_model(tiny_as, tmp_path):
    with running_server(tmp_path, tiny_as("gptq-act-order")[0], quantize="eetq") as server:
        messages = [{"role": "user", "content": "What is the capital of Iceland?"}]
        reply = server.request("/v1/chat/completions", {"messages": messages, "temperature": 0})
        assert reply["choices"][0]["message"]["content"] == "The capital of Iceland is Reykjavík."
        assert "model.quantize is int8, but the model is quantised already" in server.log()


def test_each_matrix_may_have_its_own_width_or_none_and_the_head_too(tmp_path):
    widths = itertools.cycle([(8, 128), (2, 32), (4, 64), (3, -1)])
    keys = r"lm_head|layers\.[013]\.(?!self_attn.k_proj)"
    folder, twin = write_model(
        TINY, tmp_path / "mixed", lambda weight: packers.gptq(weight, *next(widths)), GPTQ, keys
    )
    assert isinstance(ModelSpec.read(LoadOptions(folder)).weights.head, GroupedMatrix)
    assert difference(folder, twin) < 1e-5


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {}),
        ("gptq-v2", "quantize_config.json", {"bits": 4, "checkpoint_format": "gptq_v2"}),
        ("gptq-v2", "quantize_config.json", {"method": "gptq", "format": "gptq_v2"}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(name, file, settings, tiny_as, tmp_path):
    source, twin = tiny_as(name)
    folder = shutil.copytree(source, tmp_path / "model")
    edit_config(folder, quantization_config=None)
    (folder / file).write_text(json.dumps(settings, indent=2), "utf-8-sig", newline="\r\n")
    assert difference(folder, twin) < 1e-5


def test_model_optimizer_may_mix_fp8_and_nvfp4(tmp_path):
    algorithms = {"self_attn": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "W4A16_NVFP4"}}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}

    def packer(weight):
        return FORMATS["fp8" if weight.shape == (256, 256) else "nvfp4"][0](weight)

    config |= {"quantized_layers": algorithms}
    assert (
        difference(*write_model(FIXTURES / "tiny-chat-fp16", tmp_path / "m", packer, config)) < 1e-5
    )


@pytest.mark.parametrize("stale", [{"quant_method": "hqq"}, FORMATS["fp8"][1]], ids=str)
def test_an_exl2_folder_may_keep_the_settings_of_its_source(stale, tmp_path):
    folder = shutil.copytree(FIXTURES / "tiny-chat-4.5bpw", tmp_path / "model")
    edit_config(folder, quantization_config=stale)
    (folder / "quantize_config.json").write_text("{")
    assert continuation(LoadOptions(folder))[0] == " Paris."


SHUFFLED = partial(packers.gptq, group_size=32, shuffled=True)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(
    ("case", "packer", "keys"),
    [
        ("Phi3ForCausalLM", SHUFFLED, "layers"),
        ("Phi3ForCausalLM", packers.awq, "layers"),
        ("InternLM2ForCausalLM", SHUFFLED, "layers"),
        ("IndexForCausalLM", packers.int8, "lm_head"),
        ("GPT2LMHeadModel", packers.table, r"\.h\."),
        ("GPTBigCodeForCausalLM multi-head", SHUFFLED, r"\.h\."),
        ("MixtralForCausalLM", packers.awq, "experts|self_attn"),
    ],
    ids=lambda value: value if isinstance(value, str) and value[0].isupper() else "",
)
def test_fused_matrices_biases_and_experts(case, packer, keys, setup, tmp_path):
    source = tmp_path / "source"
    if case in ("InternLM2ForCausalLM", "IndexForCausalLM"):
        save_random(source, "LlamaForCausalLM linear")
        changes = {"architectures": [case], "norm_head": "Index" in case}
        rewrite(source, lambda config: config | changes, dict if "Index" in case else as_internlm2)
    else:
        save_random(source, case)
    config = GPTQ | {"group_size": 64}
    folder, twin = write_model(source, tmp_path / "model", packer, config, keys, "GPT2" in case)
    ids = [token % 300 for token in IDS]
    found, expected = run(folder, setup, ids, [40, 41])[0], run(twin, CPU, ids, [])[0]
    errors = torch.tensor([error(*rows) for rows in zip(found, expected, strict=True)])
    # In FP16 a token whose router is undecided may meet another expert.
    assert errors.max() < 1e-4 if setup[0] == "cpu" else errors.quantile(0.9) < setup[2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["int8", "fp8", "nf4", "fp4"])
def test_a_model_quantised_as_it_loads_still_knows_its_facts(kind, device, log):
    text, info = continuation(LoadOptions(TINY, quantize=kind), device)
    assert text == " Paris."
    assert f"Quantising the layers to {kind} as they load." in log
    if device != "cpu":
        assert info.weight_bytes < 0.75 * continuation(LoadOptions(TINY), device)[1].weight_bytes


def test_quantising_leaves_the_head_and_the_routers_alone(tmp_path):
    save_random(tmp_path, "MixtralForCausalLM")
    weights = ModelSpec.read(LoadOptions(tmp_path, quantize="nf4")).weights
    assert isinstance(weights.head, DenseMatrix)
    for layer in weights.layers:
        dense = [matrix for matrix in layer.matrices if not isinstance(matrix, GroupedMatrix)]
        assert len(dense) == 1 and dense[0] is layer.router
