"""Single matrices, against the libraries that made them."""

import random

import pytest
import torch

from backends.exl2.formats import DenseMatrix, derived, grouped
from backends.exl2.formats.bitstream import pack, unpack
from backends.exl2.formats.grouped import Levels
from backends.exl2.formats.on_load import quantised
from backends.exl2.kernels.cuda.matrices import CudaKernel
from backends.exl2.kernels.exllamav2 import Exllamav2Kernel, fits_gptq, gptq_tensors
from backends.exl2.kernels.torch_matrices import TorchKernel
from common.errors import LoadError
from tests.backends.exl2.factories import error
from tests.backends.exl2.formats import packers
from tests.backends.exl2.formats.made import CASES, read_case

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
DEVICES = [pytest.param(CPU, id="cpu"), pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)]
BOUNDS = {"int8": 0.01, "fp8": 0.03, "nf4": 0.1, "fp4": 0.13}  # of the error, on normal weights
FOR_EXLLAMAV2 = [
    "auto-gptq/4-bit-symmetric-short-last-group",
    "auto-gptq/4-bit-act-order",
    "auto-gptq/4-bit-one-group",
    "auto-gptq/marlin",
    "auto-gptq/marlin-one-group",
    "auto-round/gptq",
    "autoawq/gemm",
    "autoawq/marlin",
    "compressed-tensors/w4a16-act-order",
    "compressed-tensors/w4a16",
    "compressed-tensors/w4a16-asymmetric",
    "gptqmodel/4-bit-gptq",
    "gptqmodel/4-bit-gptq_v2",
]


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(grouped, "WEIGHTS_AT_ONCE", 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_weights_are_those_of_the_makers_library(case, device, tmp_path):
    matrix, tensors = read_case(case, tmp_path)
    moved = matrix.to(device)
    weights = moved.dequantise()
    assert error(tensors["inputs"].double() @ weights.double().cpu(), tensors["outputs"]) < 1e-6
    pieces = [moved.dequantise(start, start + 32) for start in range(0, matrix.columns, 32)]
    assert torch.equal(torch.cat(pieces, dim=1), weights)

    codes, scales, zeros = moved.unpack(0, 32)
    assert (codes.dtype, scales.dtype) == (torch.uint8, torch.float32)
    assert zeros.dtype == torch.int16 if matrix.levels == Levels.INTEGERS else zeros is None
    assert moved.nbytes == matrix.nbytes < 2 * matrix.rows * matrix.columns


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_cuda_graph_can_hold_the_torch_kernel(case, tmp_path):
    matrix, tensors = read_case(case, tmp_path)
    multiply, x = TorchKernel(GPU, torch.half).linear(matrix).apply, tensors["inputs"].to(GPU)
    multiply(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = multiply(x)
    graph.replay()
    assert error(y, tensors["outputs"]) < 2e-3


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_the_cuda_kernel_multiplies_as_the_makers_library_does(case, gpu_launcher, tmp_path):
    (matrix, tensors), kernel = read_case(case, tmp_path), CudaKernel(gpu_launcher)
    assert kernel.supports(matrix) != case.endswith(("groups-of-16", "blocks-across-columns"))
    if kernel.supports(matrix):
        found = kernel.linear(matrix).in_plain_order()(tensors["inputs"].to(gpu_launcher.device))
        assert error(found, tensors["outputs"]) < 2e-3


@pytest.mark.parametrize("bits", range(2, 9))
def test_a_bit_stream_is_numpys(bits):
    torch.manual_seed(bits)
    for count in 1, 31, 32, 100:
        values = torch.randint(2**bits, (count, 5), dtype=torch.uint8)
        assert torch.equal(words := pack(values, bits), packers.words(values.T, bits).T)
        assert torch.equal(unpack(words, bits)[:count], values)


@pytest.mark.parametrize("case", CASES)
def test_a_fused_matrix_splits_as_its_weights_would(case, tmp_path):
    columns, draw = CASES[case][0]["outputs"].shape[1], random.Random(case)
    whole, _ = read_case(case, tmp_path, bias=torch.randn(columns))
    dense = DenseMatrix(whole.dequantise().T, whole.bias)
    for groups in 1, 2, 4:
        first, second = sorted(draw.sample(range(groups, columns, groups), 2))
        widths = [first, second - first, columns - second]
        parts = derived.split(whole, widths, groups)
        for part, expected in zip(parts, dense.split(widths, groups), strict=True):
            moved = part.to(CPU)
            assert torch.equal(moved.dequantise(), expected.dequantise())
            assert torch.equal(moved.bias, expected.bias)
            assert moved.nbytes == part.nbytes


@pytest.mark.parametrize("order", [None, torch.zeros(192, dtype=torch.int32)], ids=["no", "blank"])
def test_gptq_without_an_order_of_rows_has_the_stated_groups(order, tmp_path):
    case = "auto-gptq/4-bit-symmetric-short-last-group"
    matrix, _ = read_case(case, tmp_path, g_idx=order)
    assert matrix.row_groups.bincount().tolist() == [128, 64]
    assert matrix.row_groups is read_case(case, tmp_path)[0].row_groups


def test_a_bias_of_zeros_is_dropped(tmp_path):
    assert read_case("autoawq/gemm", tmp_path, bias=torch.zeros(64))[0].bias is None


def test_the_unpacked_zero_points_of_older_compressed_tensors(tmp_path):
    case = "compressed-tensors/w4a16-asymmetric"
    matrix, _ = read_case(case, tmp_path)
    signed = (matrix.unpack(0, 64).zeros.T - 8).char()
    older, _ = read_case(case, tmp_path, weight_zero_point=signed)
    assert torch.equal(older.dequantise(), matrix.dequantise())


@pytest.mark.parametrize("case", CASES)
def test_a_tensor_cut_short_is_refused_or_cannot_mislead_a_kernel(case, tmp_path):
    """Some cuts leave a matrix that agrees with itself, such as one with fewer groups."""
    refused = 0
    for name, tensor in CASES[case][0].items():
        for dimension in range(tensor.dim() * (name not in ("inputs", "outputs", "source"))):
            cut = tensor.narrow(dimension, 0, tensor.shape[dimension] - 1)
            try:
                matrix, _ = read_case(case, tmp_path, **{name: cut})
            except LoadError:
                refused += 1
            else:
                assert matrix.dequantise().shape == (matrix.rows, matrix.columns)
    assert refused or ("fp8" in case and "blocks" in case)  # any grid of blocks agrees with itself


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gptqmodel/4-bit-gptq", {"g_idx": torch.full([192], 6)}, "one of its groups"),
        ("gptqmodel/4-bit-gptq", {"qzeros": torch.zeros(6, 10).int()}, "2, 3, 4 or 8 bits"),
        ("gptqmodel/4-bit-gptq", {"qweight": torch.zeros(48, 64).short()}, "32-bit words"),
        ("bitsandbytes/int8", {"weight_format": torch.tensor(2)}, "set model.quantize to int8"),
        ("bitsandbytes/int8", {"SCB": None}, "no weights for m.weight_scale"),
        ("nvidia-modelopt/nvfp4", {"weight_scale_2": torch.zeros(())}, "one positive number"),
        ("nvidia-modelopt/nvfp4", {"weight_scale_2": None}, "no weights for m.weight_global_scale"),
        ("compressed-tensors/mxfp4", {"weight_scale": torch.ones(64, 6)}, "neither NVFP4 nor"),
        ("transformers/fp8-blocks", {"weight_scale_inv": torch.ones(2, 3).byte()}, "floating"),
        ("transformers/fp8-blocks", {"weight": torch.ones(4, 4).to(torch.float8_e5m2)}, "e5m2"),
    ],
)
def test_what_would_be_misread_is_refused(case, changes, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        read_case(case, tmp_path, **changes)


@pytest.mark.parametrize("kind", ["int8", "nf4", "fp4"])
def test_quantising_on_load_rounds_as_bitsandbytes_does(kind, tmp_path):
    theirs, tensors = read_case(f"bitsandbytes/{kind}", tmp_path)
    source = tensors["source"].T
    ours, theirs = quantised(DenseMatrix(source.T), kind).to(CPU).dequantise(), theirs.dequantise()
    # Its int8 works in FP16, and so rounds some near ties the wrong way.
    assert ((ours - theirs).abs() > 1e-5).float().mean() <= (0.02 if kind == "int8" else 0)
    assert ((ours - source).abs() < (theirs - source).abs() + 1e-5).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "bound"), BOUNDS.items())
def test_quantising_on_load_takes_any_shape_and_a_column_of_zeros(kind, bound, device):
    weight = torch.randn(75, 201, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[3] = 0
    matrix = quantised(DenseMatrix(weight), kind)
    moved = matrix.to(device)
    assert error(moved.dequantise(), weight.T) < bound
    assert not moved.dequantise()[:, 3].any()
    assert moved.nbytes == matrix.nbytes < weight.nbytes * (0.6 if matrix.bits == 8 else 0.4)


@pytest.mark.parametrize("case", CASES)
def test_exllamav2_is_given_what_its_formula_turns_into_the_weights(case, tmp_path):
    matrix, _ = read_case(case, tmp_path)
    assert fits_gptq(matrix) == (case in FOR_EXLLAMAV2)
    if case in FOR_EXLLAMAV2:
        given, size = gptq_tensors(matrix), 1
        while size * len(given["scales"]) < matrix.rows:
            size *= 2
        groups = given.get("g_idx", torch.arange(matrix.rows) // size)
        zeros = unpack(given["qzeros"].T, 4).T.float() + 1
        weights = (unpack(given["qweight"], 4) - zeros[groups]) * given["scales"][groups]
        assert torch.equal(weights, matrix.dequantise())


@pytest.mark.gpu
@pytest.mark.parametrize("case", FOR_EXLLAMAV2)
def test_exllamav2_multiplies_4_bit_integers(case, tmp_path):
    bias = torch.randn(CASES[case][0]["outputs"].shape[1]).half()
    matrix, _ = read_case(case, tmp_path, bias=bias)
    kernel = Exllamav2Kernel(GPU, False, matrix.rows * matrix.columns)
    multiply = kernel.linear(matrix).in_plain_order()
    for tokens in 1, 7, 100:  # the last goes by way of a decoded copy
        x = torch.randn(tokens, matrix.rows).half()
        assert error(multiply(x.to(GPU)), x.float() @ matrix.dequantise() + bias) < 5e-3
