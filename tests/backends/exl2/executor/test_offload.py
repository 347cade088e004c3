"""Whole models with offloaded matrices: in the emulator's stand-in for graphs, and on a GPU."""

import sys
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from backends.exl2.executor.loader import load
from backends.exl2.kernels.cpu.compiler import host_targets
from backends.exl2.memory import load_plan, offload
from backends.exl2.memory.plan import GIB
from benchmarks.make_model import Shape, write_model
from common.protocol.loading import LoadOptions
from tests.backends.exl2.executor.test_cuda_graphs import recorded_graphs  # noqa: F401
from tests.backends.exl2.factories import FIXTURES, chunk_of, error, step_of
from tests.server import ROOT, running_server

pytestmark = pytest.mark.skipif(not host_targets(), reason="needs a CPU with AVX2 or NEON")


@pytest.fixture(params=["emulated", pytest.param("GPU", marks=pytest.mark.gpu)])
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


@pytest.mark.parametrize("name", ["random-mixtral", "random-qwen2"])
def test_logits_match_the_reference_streamed_and_in_graphs(name, device):
    reference = load_file(FIXTURES / "reference" / f"{name}.safetensors")
    ids = reference["input_ids"].tolist()[:42]
    runner, info, _ = load(LoadOptions(FIXTURES / name, 256, offload=True), devices=[device])
    assert info.offloaded_bytes and not info.expert_bytes
    steps = [step_of(chunk_of(ids, *own, range(3))) for own in pairwise([0, 36, 37, 38, 42])]
    assert [*map(runner.overlaps, steps)] == [False, True, True, True]
    logits = torch.cat([runner.logits(runner.execute(step, None)) for step in steps])
    assert error(logits[:, : info.vocab_size], reference["logits"][:42]) < 5e-3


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
