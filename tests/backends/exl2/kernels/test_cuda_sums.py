from dataclasses import replace

import pytest
import torch

from backends.exl2.config.architecture import Activation, Experts
from backends.exl2.formats import DenseMatrix
from backends.exl2.kernels.cuda import experts
from backends.exl2.kernels.cuda.matrices import CudaKernel
from backends.exl2.kernels.cuda.sums import Sums
from backends.exl2.kernels.torch_matrices import BlockedTorchKernel, TorchKernel
from tests.backends.exl2.factories import error, exl2_matrix
from tests.backends.exl2.formats.exl3_models import exl3_matrix
from tests.backends.exl2.kernels.test_cuda_matrices import expert_layer, mixture


@pytest.mark.parametrize(
    ("card", "deterministic", "fp16_sums", "expected"),
    [
        ("NVIDIA GeForce RTX 3090", False, None, Sums.FP16),
        ("NVIDIA GeForce RTX 4060 Laptop GPU", False, None, Sums.FP16),
        ("NVIDIA GeForce RTX 5090", False, False, Sums.FP32),
        ("NVIDIA GeForce RTX 5090", True, True, Sums.ORDERED),
        ("NVIDIA GeForce GTX 1660", False, None, Sums.FP32),
        ("NVIDIA RTX A6000", False, None, Sums.FP32),
        ("Tesla T4", False, None, Sums.FP32),
        ("NVIDIA H100 80GB HBM3", False, True, Sums.FP16),
    ],
)
def test_the_settings_choose_and_else_the_cards_model(card, deterministic, fp16_sums, expected):
    assert Sums.chosen(card, deterministic, fp16_sums) is expected


@pytest.mark.parametrize("kind", ["EXL2", "EXL3", "experts"])
def test_ordered_sums_give_a_token_the_same_bits_in_a_long_step(launcher, kind, monkeypatch):
    monkeypatch.setattr(launcher, "sums", Sums.ORDERED)
    monkeypatch.setattr(launcher, "card", replace(launcher.card, most_packed_tokens=2))
    monkeypatch.setattr(experts, "_MOST_BATCHED_WORK", 0)
    if kind == "experts":
        mlp = mixture(launcher, expert_layer(4), Experts(4, 2, 128, True))
    else:
        matrix = exl2_matrix([(4, 128)], 128) if kind == "EXL2" else exl3_matrix(128, 128, 4)
        mlp = CudaKernel(launcher).gated_mlp(matrix, matrix, matrix, Activation.SILU)
    x = torch.randn(7, 128).half().to(launcher.device)
    assert torch.equal(mlp.apply(x)[-1:], mlp.apply(x[-1:]))


@pytest.mark.parametrize("kind", ["EXL2", "EXL3"])
def test_an_mlp_gives_the_same_bits_in_the_parts_that_adapters_need(launcher, kind):
    matrix = exl2_matrix([(4, 128)], 128) if kind == "EXL2" else exl3_matrix(128, 128, 4)
    mlp = CudaKernel(launcher).gated_mlp(matrix, matrix, matrix, Activation.SILU)
    x = torch.randn(5, 128).half().to(launcher.device)
    assert torch.equal(mlp.parts.whole(x), mlp.apply(x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_unquantised_matrix_in_blocks_gives_the_same_bits_in_any_batch(device):
    dtype = torch.half if device == "cuda" else torch.float
    matrix, x = DenseMatrix(torch.randn(96, 2048), torch.randn(96)), torch.randn(150, 2048)
    project = BlockedTorchKernel(torch.device(device), dtype).head(matrix).apply
    found = project(own := x.to(device, dtype))
    assert error(found, x @ matrix.dequantise() + matrix.bias) < 2e-3
    assert torch.equal(found[-3:], project(own[-3:]))


@pytest.mark.gpu
@pytest.mark.parametrize("outlier", [1, 5000], ids=["plain", "outliers as large as Gemma's"])
def test_fp16_sums_stay_near_and_spare_a_narrowing_matrix(gpu_launcher, outlier, monkeypatch):
    def errors(rows, columns):
        matrix = exl2_matrix([(4, 128)] * (rows // 128), columns)
        x = torch.randn(1024, rows, device="cuda")
        x[:, :: rows // 4] *= outlier
        expected = TorchKernel(x.device, x.dtype).linear(matrix).apply(x.half().float())
        project = CudaKernel(gpu_launcher).linear(matrix).in_plain_order()
        for each in (Sums.FP32, Sums.FP16):
            monkeypatch.setattr(gpu_launcher, "sums", each)
            yield error(project(x.half()), expected)

    in_fp32, in_fp16 = errors(5376, 8192)
    assert in_fp32 < in_fp16 < 5e-3
    in_fp32, in_fp16 = errors(8192, 5376)
    assert in_fp32 == in_fp16
    assert not torch.backends.cuda.matmul.allow_fp16_accumulation
