"""Offloaded matrices against their twin: on the CPU for a few tokens, and streamed for more."""

import pytest
import torch

from backends.exl2.config.architecture import Activation, Experts
from backends.exl2.formats import DenseMatrix
from backends.exl2.formats.grouped import Levels
from backends.exl2.kernels.cpu.compiler import host_compiler, host_targets
from backends.exl2.kernels.cpu.matrices import CpuKernel
from backends.exl2.kernels.cuda.launcher import CannotPin
from backends.exl2.kernels.cuda.matrices import CudaKernel
from backends.exl2.kernels.offload import round_trip
from backends.exl2.kernels.offload.matrices import OffloadKernel
from backends.exl2.kernels.piecewise_graph import MOST_HOST_ROWS
from backends.exl2.spec.weights import MlpWeights
from tests.backends.exl2.factories import RandomGrouped, error, exl2_matrix
from tests.backends.exl2.formats.exl3_models import exl3_matrix
from tests.backends.exl2.kernels.conftest import LAUNCHERS
from tests.backends.exl2.kernels.test_cpu_matrices import EVERY_WIDTH, TABLE_ROUNDING, TWIN

pytestmark = [
    pytest.mark.skipif(not host_targets(), reason="needs a CPU with AVX2 or NEON"),
    pytest.mark.parametrize("launcher", [LAUNCHERS[0], LAUNCHERS[-1]], indirect=True),
]

MATRICES = {
    "exl2": lambda: exl2_matrix(EVERY_WIDTH, 160, bias=True),
    "act-order": lambda: RandomGrouped(3, 200, 40, 64, act_order=True, bias=True),
    "table": lambda: RandomGrouped(Levels.TABLE, 128, 33, 16),
    "fp8": lambda: RandomGrouped(Levels.FP8, 96, 48, 32),
    "exl3": lambda: exl3_matrix(200, 264, 2.5, "mul1", bias=True),
    "fp16": lambda: DenseMatrix(torch.randn(37, 70).half(), torch.randn(37)),
    "bf16": lambda: DenseMatrix(torch.randn(37, 70).bfloat16()),
}


def offloading(launcher, *matrices):
    return OffloadKernel(matrices, launcher.device, CudaKernel(launcher), launcher)


def inputs(launcher, tokens, width):
    return torch.randn(tokens, width).to(launcher.device, torch.half)


@pytest.mark.parametrize("name", MATRICES)
def test_every_kind_of_matrix_gives_its_product_both_ways(launcher, name):
    matrix = MATRICES[name]()
    ours, twin = offloading(launcher, matrix).linear(matrix).apply, TWIN.linear(matrix).apply
    for tokens in 1, MOST_HOST_ROWS, MOST_HOST_ROWS + 1:
        x = inputs(launcher, tokens, matrix.rows)
        assert (y := ours(x)).dtype == torch.half and y.is_contiguous()
        assert error(y, twin(x.float().cpu())) < (TABLE_ROUNDING if name == "table" else 2e-3)


def test_a_result_outlasts_the_next_call_and_is_the_same_without_the_cuda_kernels(launcher):
    matrices = [exl2_matrix([(4, 64)], 32) for _ in range(2)]
    ours = offloading(launcher, *matrices).joined(matrices).apply
    plain = OffloadKernel(matrices, launcher.device, TWIN, None).joined(matrices).apply
    x = inputs(launcher, MOST_HOST_ROWS + 3, 64)
    assert torch.equal(torch.cat([ours(rows) for rows in x.split(5)]), plain(x))
    assert error(ours(x), plain(x)) < 2e-3


def test_experts_give_the_same_on_the_cpu_and_streamed(launcher):
    experts = Experts(4, 2, 32, renormalised=True, sigmoid=True)
    shapes = (64, 32), (64, 32), (32, 64)
    mlps = [MlpWeights(*(exl2_matrix([(4, a)], b) for a, b in shapes)) for _ in range(4)]
    kernel = offloading(launcher, *(matrix for mlp in mlps for matrix in mlp))
    ours = kernel.experts(mlps, Activation.SILU, experts)
    assert (
        kernel.experts(mlps[:2], Activation.SILU, Experts(2, 2, 32, True)).most_tokens
        == MOST_HOST_ROWS
    )
    twins = [TWIN.gated_mlp(*mlp, Activation.SILU).apply for mlp in mlps]
    on_cpu = CpuKernel(host_compiler()).experts(mlps, Activation.SILU, experts).mix
    for tokens in 1, 150:
        x, logits, bias = inputs(launcher, tokens, 64), torch.randn(tokens, 4), torch.randn(4)
        each = torch.stack([twin(x.float().cpu()) for twin in twins], dim=1)
        chosen = (logits.sigmoid() + bias).topk(2).indices
        shares = torch.zeros_like(logits).scatter(1, chosen, 1) * logits.sigmoid()
        expected = (each * (shares / shares.sum(1, keepdim=True))[..., None]).sum(1)
        assert error(on_cpu(x.float().cpu(), logits, bias), expected) < 1e-3
        assert error(ours.mix(x, logits.to(x.device), bias.to(x.device)), expected) < 2e-3
    assert error(torch.stack([it.apply(x) for it in ours.each], dim=1), each) < 2e-3


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_graphs_host_work_follows_the_inputs_of_each_replay(launcher, monkeypatch, tokens):
    shapes = (64, 32), (64, 32), (32, 64)
    mlps = [MlpWeights(*(exl2_matrix([(4, a)], b) for a, b in shapes)) for _ in range(8)]
    kernel = offloading(launcher, *(matrix for mlp in mlps for matrix in mlp))
    mix = kernel.experts(mlps, Activation.SILU, Experts(8, 3, 32, True)).mix
    steps = [(inputs(launcher, tokens, 64), inputs(launcher, tokens, 8).float()) for _ in range(4)]
    expected = [mix(*step, None) for step in steps]
    captured = []
    monkeypatch.setattr(round_trip, "run_on_host", captured.append)
    mix(*steps[0], None)
    monkeypatch.setattr(round_trip, "run_on_host", lambda work: captured[0]())
    for step, y in zip(steps, expected, strict=True):
        assert torch.equal(mix(*step, None), y)


def test_weights_that_cannot_be_pinned_are_still_streamed(launcher, monkeypatch, warnings):
    def refuse(shape, dtype):
        raise CannotPin("out of memory")

    monkeypatch.setattr(launcher, "host_tensor", refuse)
    matrix, x = exl2_matrix([(4, 64)], 32), inputs(launcher, MOST_HOST_ROWS + 1, 64)
    found = offloading(launcher, matrix).linear(matrix).apply(x)
    assert error(found, TWIN.linear(matrix).apply(x.float().cpu())) < 2e-3
    assert "cannot be pinned (out of memory)" in warnings[0]
