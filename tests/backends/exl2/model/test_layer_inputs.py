"""Gemma 4's E models: per-layer embeddings, and layers that read an earlier layer's cache."""

from dataclasses import replace
from shutil import copytree

import pytest
import torch
from torch.autograd.graph import allow_mutation_on_saved_tensors

from backends.exl2.config.families import FAMILIES
from backends.exl2.conversion.calibration.lone_layer import RESIDUAL, batches_of, lone_head
from backends.exl2.conversion.calibration.observer import Observer
from backends.exl2.conversion.command import convert
from backends.exl2.conversion.source import read_source
from backends.exl2.executor.loader import load
from backends.exl2.formats import read_matrix
from backends.exl2.formats.checkpoint import Checkpoint, our_name
from backends.exl2.kernels.choice import choose_kernels
from backends.exl2.memory.footprint import measure
from backends.exl2.memory.plan import Device, Sizes, place
from backends.exl2.spec.model import ModelSpec
from common.protocol.loading import LoadOptions
from tests.backends.exl2.config.test_families import (
    CASES,
    CPU,
    CUTS,
    GEMMA_4,
    IDS,
    rewrite,
    save_random,
)
from tests.backends.exl2.conversion.test_convert import calibrate, our_logits, typical_error
from tests.backends.exl2.factories import error
from tests.backends.exl2.kernels.test_cuda_decoder import logits_of
from tests.backends.exl2.model import test_window_cache
from tests.backends.exl2.model.test_decoder import SETUPS, run
from tests.backends.exl2.model.test_recurrent import difference

CASE, HOST = "Gemma4ForConditionalGeneration", torch.device("cpu")
SLIDING, FULL = GEMMA_4["layer_types"]
E_MODEL = GEMMA_4 | {
    "intermediate_size": 128,
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 300,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The model's folder, and Transformers' logits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(CASES, CASE, {"text_config": E_MODEL})
        return (folder := tmp_path_factory.mktemp("e")), save_random(folder, CASE)


@pytest.mark.parametrize(
    "setup", [CPU, pytest.param(("cuda:0", "auto", 5e-3), marks=SETUPS[1].marks)], ids=str
)
def test_logits_match_transformers(saved, setup):
    folder, expected = saved
    assert error(run(folder, setup, IDS.tolist(), CUTS)[0], expected) < setup[2]


@pytest.mark.parametrize(
    "launcher", ["emulated_hopper", pytest.param("gpu_launcher", marks=pytest.mark.gpu)]
)
def test_the_cuda_kernels_match(saved, launcher, request):
    folder, expected = saved
    assert error(logits_of(request.getfixturevalue(launcher), folder, IDS[:6]), expected[:6]) < 5e-3


def test_it_converts_by_the_calibrated_method(saved, tmp_path):
    folder, expected = saved
    found = our_logits(calibrate(folder, tmp_path))
    assert typical_error(found, expected[: len(found)]) < 0.1


def test_layers_run_alone_give_the_logits_and_pass_gradients_to_a_lent_cache(saved):
    model, stream = read_source(saved[0]).spec, {}
    [batch] = batches_of([IDS[:9].tolist(), IDS.tolist()], HOST)
    for index in range(model.shape.layers):
        stream = Observer(HOST).build_layer(model, index).forward(stream, batch)
    head = lone_head(model, HOST)
    logits = head.head.logits(head.forward(stream[RESIDUAL], batch))
    assert error(logits[9:], saved[1]) < CPU[2]

    lent = stream[1].requires_grad_()
    with allow_mutation_on_saved_tensors():
        Observer(HOST).build_layer(model, 4).forward(stream, batch)[RESIDUAL].sum().backward()
    assert lent.grad.any()


def test_it_converts_by_the_quick_method(saved, tmp_path):
    folder, _ = saved
    convert(folder, tmp_path / "exl2", bits=8)
    # Its twin is the original, with only the wide matrices replaced by their rounded values.
    renames, twin = FAMILIES[CASE].renames, copytree(folder, tmp_path / "twin")
    converted = Checkpoint(tmp_path / "exl2", {}, renames)

    def rounded(name, tensor):
        key = our_name(name, renames).removesuffix(".weight")
        is_wide = key.endswith("_proj")
        return read_matrix(converted, key).dequantise().T if is_wide else tensor

    head = {"lm_head.weight": read_matrix(converted, "lm_head").dequantise().T[:300]}
    rewrite(twin, dict, lambda old: {name: rounded(name, old[name]) for name in old} | head)
    assert difference(tmp_path / "exl2", twin) < 1e-4


def test_a_shared_window_cache_gives_the_logits_of_a_whole_one(saved, monkeypatch):
    monkeypatch.setattr(test_window_cache, "IDS", IDS.tolist() * 2)
    options = LoadOptions(saved[0], max_seq_len=1024, chunk_size=256, cache_mode="Q8")
    found, info = test_window_cache.logits_of(options, "cpu")
    expected, whole = test_window_cache.logits_of(replace(options, window_cache_size=1024), "cpu")
    assert (info.window_cache_size, whole.window_cache_size) == (512, 0)
    assert error(found, expected) == 0


def test_the_plan_counts_a_shared_cache_once_and_never_splits_the_model(saved):
    options = LoadOptions(saved[0], max_seq_len=256)
    model = ModelSpec.read(options)
    needs = measure(model, choose_kernels(HOST, model, options), 64, 1)
    assert needs.caches == (1024, 2048, 1024, 0, 0)
    runner, info, _ = load(options, devices=[HOST])
    assert info.cache_bytes == (info.cache_size + 16) * sum(needs.caches)
    assert len(runner.stages[0].attention) == 3  # which the tiers copy, and a shift moves

    (whole,) = place([roomy := Device(1, 1 << 40, needs)], sizes := Sizes(256, 256))
    devices = replace(roomy, index=0, free=whole.needed - 1), roomy
    assert [(it.device.index, it.layers) for it in place(devices, sizes)] == [(1, range(5))]
