"""The `cpu` norm and attention against their twins."""

from dataclasses import replace

import pytest
import torch

from backends.exl2.kernels.cpu.compiler import host_compiler, host_targets
from backends.exl2.kernels.cpu.ops import CpuOps
from backends.exl2.spec.parameters import Update
from tests.backends.exl2.factories import error
from tests.backends.exl2.kernels.test_cuda_ops import CPU, TWIN, attend, norm_of, rotation_of

pytestmark = pytest.mark.skipif(not host_targets(), reason="needs a CPU with AVX2 or NEON")

HEADS = 6, 2, 32
MIXED = [(0, 1), (16, 17), (200, 201), (30, 33), (0, 16), (135, 150)]
CHANGES = {
    "plain": lambda: {},
    "normed": lambda: {"norm": norm_of(8, 32), "sinks": 3 * torch.randn(6)},
    "interleaved": lambda: {"rotation": rotation_of(24, CPU, interleaved=True, gain=1.2)},
    "partial": lambda: {"rotation": rotation_of(8, CPU)},
    "left to torch": lambda: {"cap": 2.0, "limit": 1.5},
}


@pytest.mark.parametrize("kind", ["first", "plain", "with a post-norm"])
def test_add_norm_matches(kind):
    torch.manual_seed(0)
    residual, norm = torch.randn(3, 80), norm_of(80)
    update = Update(torch.randn(3, 80), norm_of(80) if kind == "with a post-norm" else None, 7)

    def run(ops):
        own = residual.clone()
        return torch.cat([ops.add_norm(own, None if kind == "first" else update, norm, None), own])

    assert error(run(CpuOps(host_compiler())), run(TWIN)) < 1e-6


@pytest.mark.parametrize("window", [None, 45])
@pytest.mark.parametrize("kind", CHANGES)
def test_attention_matches_for_a_mixed_step(kind, window):
    case = HEADS, MIXED, window, False, lambda attention: replace(attention, **CHANGES[kind]())
    found, cache = attend(CpuOps(host_compiler()), *case)
    expected, expected_cache = attend(TWIN, *case)
    assert error(cache, expected_cache) < 1e-6
    assert max(error(*rows) for rows in zip(found, expected, strict=True)) < 1e-5


def test_heads_give_the_same_bits_alone_as_in_their_groups(monkeypatch):
    ops = CpuOps(host_compiler())
    together, _ = attend(ops, HEADS, [(40, 41)], None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert torch.equal(attend(ops, HEADS, [(40, 41)], None)[0], together)
