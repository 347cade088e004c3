"""Logits against those of Transformers, on every device and kernel."""

import json
import shutil
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file

from backends.engine.scheduling.pages import pages_for
from backends.exl2.conversion.quantise import quantise_model
from backends.exl2.executor.loader import load
from backends.exl2.formats import read_matrix
from backends.exl2.formats.checkpoint import Checkpoint
from common.protocol.generation import GenerationRequest
from common.protocol.loading import LoadOptions
from common.protocol.sampling import SamplerSettings
from tests.backends.engine.harness import Bench
from tests.backends.exl2.factories import FIXTURES, chunk_of, error, step_of

REFERENCES = sorted(
    path.stem for path in (FIXTURES / "reference").iterdir() if "+" not in path.stem
)
# The bounds are those that the fixtures state for float32 and for FP16.
SETUPS = [
    pytest.param(("cpu", "torch", 1e-3), id="cpu"),
    *(
        pytest.param(("cuda:0", kernel, 5e-3), id=f"gpu-{kernel}", marks=pytest.mark.gpu)
        for kernel in ("cuda", "exllamav2", "torch")
    ),
]
PACKED = pytest.param(("cpu", "cpu", 2e-3), id="cpu-packed")  # it rounds scales and inputs


def run(folder, setup, ids, cuts):
    """Logits for every token, fed in the chunks between `cuts`, on pages in falling order."""
    device, kernel, _ = setup
    options = LoadOptions(folder, max_seq_len=512, kernel=kernel)
    runner, info, _ = load(options, devices=[torch.device(device)])
    pages = range(pages_for(len(ids)))[::-1]
    logits = [
        runner.logits(runner.execute(step_of(chunk_of(ids, start, end, pages, turn=turn)), None))
        for turn, (start, end) in enumerate(pairwise([0, *cuts, len(ids)]))
    ]
    return torch.cat(logits)[:, : info.vocab_size], info


@pytest.mark.parametrize("setup", [*SETUPS, PACKED])
@pytest.mark.parametrize("name", REFERENCES)
def test_logits_match_the_reference(name, setup):
    reference = load_file(FIXTURES / "reference" / f"{name}.safetensors")
    ids = reference["input_ids"].tolist()
    found, info = run(FIXTURES / name, setup, ids, cuts=[40, 41, 42, 49])
    assert info.kernel == ("torch" if "exl3" in name and setup[1] == "exllamav2" else setup[1])
    assert error(found, reference["logits"]) < setup[2]
    if setup[0] == "cpu":
        assert (
            found.log_softmax(1) - reference["logits"].float().log_softmax(1)
        ).abs().max() < 0.05


@pytest.mark.parametrize("setup", [*SETUPS[1:], PACKED])
def test_a_long_prompt_gives_the_logits_that_the_cpu_gives(setup):
    ids = torch.randint(1000, (500,), generator=torch.Generator().manual_seed(0)).tolist()
    expected, _ = run(FIXTURES / "random-qwen2", ("cpu", "torch", 0), ids, [])
    found, _ = run(FIXTURES / "random-qwen2", setup, ids, [200, 499])
    assert error(found, expected) < setup[2]


@pytest.mark.parametrize("name", [name for name in REFERENCES if name.startswith("tiny-chat")])
def test_matrices_decode_as_their_own_library_decodes_them(name):
    reference = load_file(FIXTURES / "reference" / f"{name}.safetensors")
    keys = reference.keys() - {"input_ids", "logits"}
    assert len(keys) == (2 if "exl3" in name else 3)
    for key in keys:
        found = read_matrix(Checkpoint(FIXTURES / name, {}), key).dequantise()
        assert error(found, reference[key]) < 1e-3


def test_a_folder_from_the_first_converters_loads(tmp_path):
    source = FIXTURES / "tiny-chat-4.5bpw"
    folder = shutil.copytree(source, tmp_path / "old")
    config = json.loads((source / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    tensors = load_file(source / "output.safetensors")
    narrow = {key: tensor.short() for key, tensor in tensors.items() if "q_invperm" in key}
    save_file(tensors | narrow, folder / "output.safetensors")
    (folder / "._output.safetensors").write_bytes(b"left by macOS")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone"}}')
    setup, ids = ("cpu", "auto", 0), list(range(20))
    assert torch.equal(run(folder, setup, ids, [])[0], run(source, setup, ids, [])[0])


@pytest.mark.parametrize("setup", SETUPS[1:])
def test_what_our_quantiser_writes_runs_on_every_kernel(setup, tmp_path):
    quantise_model(FIXTURES / "tiny-chat-fp16", tmp_path / "quick", bits=4.5, head_bits=6)
    ids = load_file(FIXTURES / "reference" / "tiny-chat-4.5bpw.safetensors")["input_ids"].tolist()
    expected, _ = run(tmp_path / "quick", ("cpu", "torch", 0), ids, [])
    assert error(run(tmp_path / "quick", setup, ids, [60, 61])[0], expected) < setup[2]


def test_a_seeded_request_repeats_bit_for_bit_after_a_cache_hit():
    bench = Bench(*load(LoadOptions(FIXTURES / "tiny-chat-4.5bpw"), devices=[torch.device("cpu")]))
    sampler = SamplerSettings(temperature=1.5, seed=1, ban_eos_token=True)
    request = GenerationRequest(list(range(100, 170)), sampler, 30, logprobs=2)
    (cold,), (cached,) = bench.run(request), bench.run(request)
    assert (cold.finish.cached_tokens, cached.finish.cached_tokens) == (0, 64)
    assert cached.tokens == cold.tokens
