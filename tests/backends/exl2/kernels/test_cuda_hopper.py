"""Hopper's product gives the bits of the narrow one, however its work is cut."""

from dataclasses import replace

import pytest
import torch

from backends.exl2.config.architecture import Activation
from backends.exl2.formats.grouped import Levels
from backends.exl2.kernels.cuda import hopper_product
from backends.exl2.kernels.cuda.description import Output
from backends.exl2.kernels.cuda.hopper_product import GROUP_SIZES, JobSize, fastest_job_size
from backends.exl2.kernels.cuda.matrices import CudaKernel
from backends.exl2.kernels.cuda.product import PackedProduct
from tests.backends.exl2.factories import RandomGrouped, exl2_matrix
from tests.backends.exl2.formats.exl3_models import exl3_matrix
from tests.backends.exl2.formats.made import read_case
from tests.backends.exl2.kernels.test_cuda_matrices import ALL_WIDTHS, RAGGED


@pytest.fixture(params=["emulated_hopper", pytest.param("gpu_launcher", marks=pytest.mark.gpu)])
def hopper(request):
    launcher = request.getfixturevalue(request.param)
    if launcher.card.arch != 90:
        pytest.skip("needs Hopper")
    return launcher


@pytest.fixture
def check(hopper, monkeypatch):
    """Compares the first and last tokens, with and without splits. The emulator, which is slow to
    compile for, tries one height of groups."""

    def check(project, rows):
        x = torch.randn(150 if hopper.device.type == "cuda" else 67, rows).half().to(hopper.device)
        ends = [0, 1, 30, 31, 32, 64, -2, -1]
        expected = project(x[ends])
        with monkeypatch.context() as patch:
            patch.setattr(hopper, "card", replace(hopper.card, multiprocessors=3))  # more jobs each
            for height in GROUP_SIZES if hopper.device.type == "cuda" else [64]:
                for split in (False, True):
                    cut = lambda *shape, h=height, s=split: JobSize(h, shape[3] if s else 1)  # noqa: E731
                    patch.setattr(hopper_product, "fastest_job_size", cut)
                    assert torch.equal(project(x)[ends], expected), (height, split)

    return check


@pytest.mark.parametrize("output", [Output.HALVES, Output.FLOATS])
def test_exl2_of_every_width_in_four_runs(hopper, check, output):
    groups = sorted(2 * ALL_WIDTHS + 2 * RAGGED, reverse=True)
    first = exl2_matrix(groups, 96, bias=True)
    second = exl2_matrix([(4, 32)] * (first.rows // 32), 64, first)
    check(PackedProduct(hopper, [first, second], output), first.rows)


def test_a_gated_product_and_its_halves(hopper, check):
    gate = exl2_matrix([(5, 32), *[(4, 128)] * 8, (3, 96)], 96, bias=True)
    up = exl2_matrix([(6, 128)] * 9, 96, gate, bias=True)
    product = PackedProduct(hopper, [gate, up], Output.GATED)
    check(product, gate.rows)
    check(lambda x: torch.cat(product.ups_and_gates(x), dim=1), gate.rows)


def test_exl3_with_an_input_for_each_matrix(hopper, check):
    matrices = [exl3_matrix(384, 128, 2.5), exl3_matrix(384, 72, 2.5, bias=True)]
    check(CudaKernel(hopper).joined(matrices).apply, 384)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [*Activation][1:], ids=repr)
def test_the_other_activations(gpu_launcher, activation):
    gate = exl2_matrix([(4, 128)] * 2, 2048, bias=True)
    product = PackedProduct(gpu_launcher, [gate, gate], Output.GATED, activation=activation)
    x = 3 * torch.randn(64, 256, device="cuda").half()
    assert torch.equal(product(x), torch.cat([*map(product, x.split(8))]))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [3, 4, 8, Levels.FP8, Levels.TABLE, "nvfp4", "mxfp4"], ids=repr)
def test_the_other_formats(gpu_launcher, kind, tmp_path):
    if isinstance(kind, str):
        matrix, _ = read_case(f"nvidia-modelopt/{kind}", tmp_path)
    else:
        matrix = RandomGrouped(kind, 1312, 160, 32, bias=True)
    product = PackedProduct(gpu_launcher, [matrix], Output.HALVES)
    x = torch.randn(70, matrix.rows, device="cuda").half()
    assert torch.equal(product(x), torch.cat([*map(product, x.split(8))]))


def test_only_a_product_that_leaves_the_card_idle_is_split():
    down = {"strips": 128, "slabs": 112, "runs": 4, "multiprocessors": 132}
    assert fastest_job_size(128, **down) == JobSize(128, 4)
    assert fastest_job_size(4096, **down) == JobSize(128, 1)
