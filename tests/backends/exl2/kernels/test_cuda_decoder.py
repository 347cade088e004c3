"""The whole decoder on our kernels. Unlike test_decoder.py, this also runs in the emulator."""

import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from backends.exl2.conversion.quantise import quantise_model
from backends.exl2.kernels.batch import Batch, BatchLayout, pack
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.cuda.matrices import CudaKernel
from backends.exl2.kernels.cuda.ops import CudaOps
from backends.exl2.kernels.torch_matrices import TorchKernel
from backends.exl2.model.builder import build_stage
from backends.exl2.spec.model import ModelSpec
from common.protocol.loading import LoadOptions
from tests.backends.exl2.config.test_families import CPU, CUTS, IDS, save_random
from tests.backends.exl2.conversion.test_convert import save_original
from tests.backends.exl2.factories import FIXTURES, chunk_of, error
from tests.backends.exl2.formats import packers
from tests.backends.exl2.formats.test_expert_stacks import save_mxfp4
from tests.backends.exl2.kernels.conftest import LAUNCHERS
from tests.backends.exl2.model.test_decoder import run

CONVERTED = [
    "Glm4MoeForCausalLM",
    "Mistral4ForCausalLM",
    "Gemma4ForConditionalGeneration",
    "Olmo3ForCausalLM",
    "Qwen3NextForCausalLM",
    "MuseGlimmerForConditionalGeneration",
]


def logits_of(launcher, folder, ids):
    """The last three tokens are a step of their own."""
    model, device = ModelSpec.read(LoadOptions(folder)), launcher.device
    kernels = Kernels(
        CudaOps(launcher, model.shape), CudaKernel(launcher), TorchKernel(device, torch.half)
    )
    layers = range(model.shape.layers)
    stage = build_stage(model, kernels, layers, True, 256, lambda: None, states=2)

    logits = []
    for turn, (start, end) in enumerate([(0, len(ids) - 3), (len(ids) - 3, len(ids))]):
        chunk = chunk_of(ids.tolist(), start, end, [5, 2, 3], turn=turn)
        packed, spans = pack([chunk], end - start, 0, layout := BatchLayout(recurrent=True))
        batch = Batch.unpack(torch.from_numpy(packed).to(device), end - start, spans, layout)
        logits.append(stage.head.logits(stage.forward(batch.ids, batch)))
    return torch.cat(logits)[:, : model.shape.vocab_size]


@pytest.mark.parametrize(
    "name", ["random-qwen2", "random-gemma2", "random-cohere", "random-mixtral"]
)
def test_logits_match_the_reference(launcher, name):
    reference = load_file(FIXTURES / "reference" / f"{name}.safetensors")
    found = logits_of(launcher, FIXTURES / name, reference["input_ids"][:23])
    assert error(found, reference["logits"][:23]) < 5e-3


def test_queries_grow_beyond_the_original_context(launcher, tmp_path):
    expected = save_random(tmp_path, "Ministral3ForCausalLM")
    assert error(logits_of(launcher, tmp_path, IDS[:40])[32:], expected[32:40]) < 5e-3


@pytest.mark.parametrize("launcher", LAUNCHERS[1:], indirect=True)
@pytest.mark.parametrize("case", CONVERTED)
def test_a_converted_family_gives_the_logits_that_torch_gives(launcher, case, tmp_path, warnings):
    save_original(tmp_path / "original", case)
    quantise_model(tmp_path / "original", folder := tmp_path / "exl2", bits=4.5)
    expected, _ = run(folder, CPU, IDS[:8].tolist(), [])
    assert error(logits_of(launcher, folder, IDS[:8]), expected) < 5e-3
    assert warnings == []  # of no slow path


@pytest.mark.gpu
@pytest.mark.parametrize("case", CONVERTED)
def test_a_converted_family_runs_inside_the_graphs(case, tmp_path, log):
    save_original(tmp_path / "original", case)
    quantise_model(tmp_path / "original", folder := tmp_path / "exl2", bits=4.5)
    expected, _ = run(folder, CPU, IDS.tolist(), [])
    found, _ = run(folder, ("cuda:0", "auto", 0), IDS.tolist(), CUTS)
    errors = torch.tensor([error(*rows) for rows in zip(found, expected, strict=True)])
    assert errors.quantile(0.9) < 5e-3  # a token whose router is undecided may meet another expert
    assert any("cuda for matrices, cuda for attention" in line for line in log)
    assert not any("without CUDA graphs" in line for line in log)


@pytest.mark.parametrize("launcher", LAUNCHERS[1:], indirect=True)
def test_gpt_oss_runs_from_mxfp4(launcher, tmp_path, warnings):
    expected = save_mxfp4(tmp_path)
    assert error(logits_of(launcher, tmp_path, IDS[:7]), expected[:7]) < 5e-3
    assert warnings == []  # of no slow path


def test_slow_paths_are_logged(emulated_turing, tmp_path, warnings):
    save_random(tmp_path / "dense", "MixtralForCausalLM")
    narrow = partial(packers.gptq, group_size=16)
    folder, _ = packers.write_model(
        tmp_path / "dense", tmp_path / "gptq", narrow, packers.GPTQ, "self_attn"
    )
    model, launcher = ModelSpec.read(LoadOptions(folder)), emulated_turing
    fallback = TorchKernel(launcher.device, torch.half)
    kernels = Kernels(CudaOps(launcher, model.shape), CudaKernel(launcher), fallback)
    assert not build_stage(model, kernels, range(2), True, 256, lambda: None).capturable
    assert re.match(r"8 of \d+ matrices do not suit the cuda kernel", warnings[0])
    assert "without CUDA graphs" in warnings[1]
