"""Latent attention's cache, and the formats in which its families are published."""

import random
from functools import partial

import pytest
import torch

from backends.exl2.config.architecture import parse_architecture
from backends.exl2.conversion.quantise import quantise_model
from backends.exl2.executor.loader import load
from backends.exl2.kernels.choice import choose_kernels
from backends.exl2.memory.footprint import measure
from backends.exl2.spec.model import ModelSpec
from common.errors import LoadError
from common.protocol.generation import GenerationRequest
from common.protocol.loading import LoadOptions
from tests.backends.exl2.config import test_families as families
from tests.backends.exl2.config.test_families import CASES, IDS, rewrite, save_random
from tests.backends.exl2.executor.test_tiers import CPU, GREEDY, HOST, bench_of, on_each_device
from tests.backends.exl2.factories import chunk_of, error, step_of
from tests.backends.exl2.formats import packers
from tests.backends.exl2.model.test_decoder import run
from tests.backends.exl2.model.test_recurrent import difference

# Transformers saves each expert of this one apart, as DeepSeek's and GLM's are published.
CASE = "Glm4MoeLiteForCausalLM"
WHOLE_BLOCKS = {"intermediate_size": 128, "moe_intermediate_size": 128, "kv_lora_rank": 128}
UNBIASED = {"attention_bias": False}


def saved(folder, case, config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(CASES, case, config)
        return save_random(folder, case)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("latent"), CASE, CASES[CASE] | WHOLE_BLOCKS | UNBIASED)
    return folder


@pytest.mark.parametrize(("mode", "token_bytes"), [("FP16", 192 * 4), ("Q4", 192 // 2 + 12)])
def test_only_the_latent_and_the_rope_key_are_planned_and_cached(folder, mode, token_bytes):
    options = LoadOptions(folder, max_seq_len=256, cache_mode=mode)
    model = ModelSpec.read(options)
    footprint = measure(model, choose_kernels(CPU, model, options), 64, 1)
    assert footprint.caches == (token_bytes, token_bytes)
    assert load(options, devices=[CPU]).info.cache_bytes == (256 + 16) * 2 * token_bytes
    latents, queries, expansion, output = 128 + 192, 4 * 96, 4 * (32 + 96), 4 * 96
    assert footprint.layers[0] == 4 * 128 * (4 + latents + queries + expansion + output + 3 * 128)


@on_each_device
@pytest.mark.parametrize(("mode", "bound"), [("Q8", 0.015), ("Q6", 0.06), ("Q4", 0.24)])
def test_a_quantised_cache_stays_close(folder, device, mode, bound):
    def logits(mode):
        runner = load(LoadOptions(folder, 64, cache_mode=mode), devices=[torch.device(device)])[0]
        step = step_of(chunk_of(IDS.tolist(), 0, 40, range(3)))
        return runner.logits(runner.execute(step, None))

    errors = [error(*rows) for rows in zip(logits(mode), logits("FP16"), strict=True)]
    assert 0 < torch.tensor(errors).median() < bound


@on_each_device
@pytest.mark.parametrize("mode", ["FP16", "Q6"])
def test_pages_come_back_from_host_memory(folder, device, mode):
    bench = bench_of(LoadOptions(folder, 128, 128, cache_mode=mode, tiers=HOST), device)

    def ask(seed, length):
        prompt = random.Random(seed).choices(range(4, 300), k=length)
        return bench.run(GenerationRequest(prompt, GREEDY, 3, logprobs=1))[0]

    ask(0, 70)
    held = ask(0, 70)
    ask(1, 120)
    restored = ask(0, 70)
    assert restored.finish.cached_tokens == held.finish.cached_tokens == 64
    assert restored.tokens == held.tokens


@pytest.mark.parametrize("name", ["exl3", "fp8", "awq", "nvfp4"])
def test_it_loads_with_all_its_matrices_quantised(folder, name, tmp_path):
    exl3 = partial(packers.exl3, codebook="mcg"), packers.EXL3
    packer, config = exl3 if name == "exl3" else packers.FORMATS[name]
    packed = packers.write_model(folder, tmp_path / name, packer, config, r"layers\.\d.*_proj")
    assert difference(*packed) < 1e-4


def test_quantising_at_the_load_leaves_only_the_expansion(folder):
    layer = ModelSpec.read(LoadOptions(folder, quantize="int8")).weights.layers[0]
    assert len(layer.matrices) == 7
    assert all(matrix.is_quantised for matrix in layer.matrices)
    assert not layer.latent.expansion.is_quantised


def test_deterministic_is_refused_since_it_would_not_hold(folder):
    with pytest.raises(LoadError, match="cannot be kept with latent attention"):
        load(LoadOptions(folder, deterministic=True), devices=[CPU])


def in_fp8(block, decoded, tensors):
    """With a scale for each `block`, or as Mistral has it: for each matrix and each expert."""
    packed = dict(tensors)
    for key in [key for key in tensors if "language_model" in key and "_proj" in key]:
        weight = tensors[key].float()
        blocks = weight.unflatten(-1, (-1, block or weight.shape[-1]))
        blocks = blocks.unflatten(-3, (-1, block or weight.shape[-2]))
        scales = blocks.abs().amax((-1, -3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        packed[key] = (codes.float() * scales if decoded else codes).reshape(weight.shape)
        table = scales[..., 0, :, 0]
        if not decoded:
            packed[f"{key}_scale_inv"] = table if block or weight.dim() == 3 else table[0, 0]
    return packed


@pytest.mark.parametrize("block", [None, 64])
def test_mistral_small_4_loads_with_its_experts_stacked_in_fp8(block, tmp_path):
    text = families.MISTRAL_4 | WHOLE_BLOCKS | {"model_type": "mistral4"}
    for name in "fp8", "decoded":
        case, config = "Mistral3ForConditionalGeneration", families.PIXTRAL | {"text_config": text}
        expected = saved(tmp_path / name, case, config)
        found, _ = run(tmp_path / name, families.CPU, IDS[:40].tolist(), [17])
        assert error(found, expected[:40]) < 1e-4
        rewrite(tmp_path / name, dict, partial(in_fp8, block, name == "decoded"))
    settings = {"quant_method": "fp8", "weight_block_size": block and [block, block]}
    packers.edit_config(tmp_path / "fp8", quantization_config=settings)
    assert difference(tmp_path / "fp8", tmp_path / "decoded") < 1e-4


def test_qwen3_vl_loads_with_its_fp8_experts_stacked_and_transposed(tmp_path):
    case = "Qwen3VLMoeForConditionalGeneration"
    text = CASES[case]["text_config"] | {"moe_intermediate_size": 192}
    for name in "fp8", "decoded":
        saved(tmp_path / name, case, CASES[case] | {"text_config": text})
        rewrite(tmp_path / name, dict, partial(in_fp8, 64, name == "decoded"))
    rewrite(tmp_path / "fp8", dict, lambda old: old | {k: old[k].mT for k in old if "experts" in k})
    assert difference(tmp_path / "fp8", tmp_path / "decoded") < 1e-4


def test_a_conversion_from_fp8_decodes_the_expansion_too(folder, tmp_path):
    source = packers.write_model(folder, tmp_path / "fp8", *packers.FORMATS["fp8"], r"_proj")
    for each in source:
        quantise_model(each, each.with_suffix(".exl2"), bits=4)
    assert difference(*(each.with_suffix(".exl2") for each in source)) < 1e-5


@pytest.mark.parametrize(
    "config",
    [{"n_group": 7}, {"n_group": 256}, {"n_group": 64, "topk_group": 1}, {"scoring_func": "tanh"}],
)
def test_routing_that_cannot_work_is_refused_by_name(config, tmp_path):
    with pytest.raises(LoadError, match=next(iter(config))):
        parse_architecture({"architectures": ["DeepseekV3ForCausalLM"], **config}, tmp_path)
