"""NVFP4 and MXFP4 on our kernels, from the matrices that their own libraries packed."""

import pytest
import torch

from backends.exl2.config.architecture import Activation
from backends.exl2.formats import derived
from backends.exl2.kernels.cuda.description import Output
from backends.exl2.kernels.cuda.matrices import CudaKernel
from backends.exl2.kernels.cuda.product import PackedProduct
from common.errors import LoadError
from tests.backends.exl2.factories import error, exl2_matrix
from tests.backends.exl2.formats.made import CASES, read_case
from tests.backends.exl2.kernels.test_cuda_matrices import LONG, as_the_only_expert, compare

NVFP4, MXFP4 = "nvidia-modelopt/nvfp4", "nvidia-modelopt/mxfp4"


@pytest.mark.parametrize("case", [case for case in CASES if case.endswith(("nvfp4", "mxfp4"))])
def test_a_product_is_that_of_the_makers_library(launcher, case, tmp_path):
    matrix, tensors = read_case(case, tmp_path)
    assert CudaKernel(launcher).supports(matrix)
    x = tensors["inputs"].to(launcher.device, copy=True)  # the file does not align it
    assert error(CudaKernel(launcher).linear(matrix).apply(x), tensors["outputs"]) < 1e-3


def test_a_long_prompt_meets_the_exact_weights_of_mxfp4(launcher, tmp_path):
    matrix, _ = read_case(MXFP4, tmp_path)
    x = torch.eye(LONG, matrix.rows, dtype=torch.half, device=launcher.device)
    found = CudaKernel(launcher).linear(matrix).apply(x)[: matrix.rows]
    assert torch.equal(found.float().cpu(), matrix.dequantise())


def test_the_wide_kernel_gives_the_bits_of_the_narrow_one(launcher, tmp_path):
    product = PackedProduct(launcher, [read_case(NVFP4, tmp_path)[0]], Output.FLOATS)
    x = torch.randn(3, 192).half().to(launcher.device)
    assert torch.equal(as_the_only_expert(product, x), product(x))


def test_the_parts_of_a_fused_matrix_can_feed_another_format(launcher, tmp_path):
    tensors, _ = CASES[NVFP4]
    wider = {
        name: tensors[name].view(torch.uint8).repeat(4, 1) for name in ("weight", "weight_scale")
    }
    wider["weight_scale"] = wider["weight_scale"].view(torch.float8_e4m3fn)
    wider["weight"] = wider["weight"][torch.randperm(256)]
    gate, up = derived.split(read_case(NVFP4, tmp_path, **wider)[0], [128, 128])
    down = exl2_matrix([(4, 128)], 32)  # whose order of rows becomes that of their columns
    compare(launcher, lambda kernel: kernel.gated_mlp(gate, up, down, Activation.SILU), 192, 2)


@pytest.mark.parametrize(("case", "bits"), [(NVFP4, 4.5), (MXFP4, 4.25)])
def test_it_stays_as_small_as_its_file(launcher, case, bits, tmp_path):
    product = PackedProduct(launcher, [read_case(case, tmp_path)[0]], Output.HALVES)
    layout = product.description.matrices[0]
    assert layout.strip_bytes - layout.header_bytes == layout.slabs * 128 * 32 * bits / 8


def test_a_scale_beyond_the_kernels_range_is_refused(launcher, tmp_path):
    matrix, _ = read_case(MXFP4, tmp_path, weight_scale=torch.full((64, 6), 127 + 9).byte())
    with pytest.raises(LoadError, match=r"Set model\.kernel to torch"):
        CudaKernel(launcher).linear(matrix)
