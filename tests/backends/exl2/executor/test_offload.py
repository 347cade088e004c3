"""Whole models with offloaded matrices: in the emulator's stand-in for graphs, and on a GPU."""

import sys
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from backends.exl2.conversion.quantise import quantise_model
from backends.exl2.executor.loader import load
from backends.exl2.kernels.cpu.compiler import host_targets
from backends.exl2.lora.peft import read_stack
from backends.exl2.memory import load_plan, offload
from backends.exl2.memory.plan import GIB
from benchmarks.make_model import Shape, write_model
from common.protocol.adapters import find_adapter
from common.protocol.loading import LoadOptions
from tests.backends.exl2.config.test_families import CPU
from tests.backends.exl2.conversion.test_convert import save_original
from tests.backends.exl2.executor.test_cuda_graphs import recorded_graphs  # noqa: F401
from tests.backends.exl2.factories import FIXTURES, chunk_of, error, step_of
from tests.backends.exl2.formats.test_expert_stacks import save_mxfp4
from tests.backends.exl2.model.test_decoder import run
from tests.server import ROOT, running_server

pytestmark = pytest.mark.skipif(not host_targets(), reason="needs a CPU with AVX2 or NEON")


GPU = pytest.param("GPU", marks=pytest.mark.gpu)


@pytest.fixture(params=["emulated", GPU])
def device(request, monkeypatch):
    """One on which nothing fits, so that all is offloaded that can be."""
    monkeypatch.setattr(offload, "measured_host_bandwidth", lambda: 1e9)
    monkeypatch.setattr(offload.Offloader, "_fits", lambda *_: False)
    if request.param == "GPU":
        return torch.device("cuda:0")
    request.getfixturevalue("recorded_graphs")
    launcher, choose = request.getfixturevalue("emulated_turing"), load_plan.choose_kernels
    monkeypatch.setattr(load_plan, "uses_host_memory", lambda device: False)
    monkeypatch.setattr(
        load_plan, "choose_kernels", lambda *given: replace(choose(*given), launcher=launcher)
    )
    return launcher.device


def logits_of(runner, info, ids, slot=None):
    """Of 42 tokens: in a step that is streamed, and then in three that replay graphs."""
    bounds = enumerate(pairwise([0, 36, 37, 38, 42]))
    steps = [step_of(chunk_of(ids, *own, range(3), slot, turn)) for turn, own in bounds]
    assert [*map(runner.overlaps, steps)] == [False, True, True, True]
    logits = torch.cat([runner.logits(runner.execute(step, None)) for step in steps])
    return logits[:, : info.vocab_size]


@pytest.mark.parametrize("name", ["random-mixtral", "random-qwen2"])
def test_logits_match_the_reference_streamed_and_in_graphs(name, device):
    reference = load_file(FIXTURES / "reference" / f"{name}.safetensors")
    ids = reference["input_ids"].tolist()[:42]
    runner, info, _ = load(LoadOptions(FIXTURES / name, 256, offload=True), devices=[device])
    assert info.offloaded_bytes and not info.expert_bytes
    assert error(logits_of(runner, info, ids), reference["logits"][:42]) < 5e-3


@pytest.mark.parametrize("device", [GPU], indirect=True)
@pytest.mark.parametrize(
    "case",
    ["Qwen3NextForCausalLM", "DeepseekV3ForCausalLM", "Gemma4ForCausalLM wide heads", "mxfp4"],
)
def test_other_kinds_of_layer_give_the_logits_of_the_cpu(case, tmp_path, device):
    if case == "mxfp4":
        save_mxfp4(folder := tmp_path)
    else:
        save_original(tmp_path / "original", case)
        quantise_model(tmp_path / "original", folder := tmp_path / "exl2", bits=4.5)
    ids = [*range(3, 45)]
    runner, info, _ = load(LoadOptions(folder, 256, offload=True), devices=[device])
    assert info.offloaded_bytes
    assert error(logits_of(runner, info, ids), run(folder, CPU, ids, [])[0]) < 1e-2


@pytest.mark.parametrize("device", [GPU], indirect=True)
def test_an_adapter_adds_to_offloaded_matrices(device):
    reference = load_file(FIXTURES / "reference" / "tiny-chat-4.5bpw+lora-pirate.safetensors")
    options = LoadOptions(FIXTURES / "tiny-chat-4.5bpw", 256, offload=True)
    runner, info, _ = load(options, devices=[device])
    stack = (find_adapter(FIXTURES, "lora-pirate"),)
    runner.adapters.load(0, read_stack(stack, runner.adapters.shape))
    found = logits_of(runner, info, reference["input_ids"].tolist()[:42], slot=0)
    assert error(found, reference["logits"][:42]) < 5e-3


@pytest.mark.gpu
def test_a_server_runs_a_model_larger_than_the_card(monkeypatch, tmp_path):
    write_model(model := tmp_path / "mixture", Shape(inner=4096, layers=4, experts=16))
    monkeypatch.setenv("SMALL_CARD_GIB", "3.5")
    program = sys.executable, ROOT / "benchmarks" / "small_card.py"
    with running_server(tmp_path, model, program=program, offload="auto") as server:
        loaded = server.request("/v1/model")["parameters"]
        assert loaded["offloaded_bytes"] > GIB / 2 and loaded["max_seq_len"] >= 8192
        body = {"prompt": [*range(1000, 9000)], "max_tokens": 8, "ignore_eos": True}
        assert server.request("/v1/completions", body)["usage"]["completion_tokens"] == 8
        assert "experts of" in server.log() and "expect about" in server.log()
