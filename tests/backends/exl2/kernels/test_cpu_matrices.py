"""The `cpu` matrix kernel against its twin, in each set of instructions that this CPU has."""

from functools import cache, partial

import llvmlite.binding as llvm
import pytest
import torch

from backends.exl2.config.architecture import Activation
from backends.exl2.formats import DenseMatrix
from backends.exl2.formats.grouped import Levels
from backends.exl2.kernels.cpu.compiler import Compiler, host_compiler, host_targets
from backends.exl2.kernels.cpu.layout import HostCoding, Kind
from backends.exl2.kernels.cpu.matrices import CpuKernel
from backends.exl2.kernels.cpu.multiply import TILE_ROWS, multiply
from backends.exl2.kernels.cpu.targets import TARGETS
from backends.exl2.kernels.matrices import gated
from backends.exl2.kernels.torch_matrices import TorchKernel
from tests.backends.exl2.factories import RandomGrouped, error, exl2_matrix
from tests.backends.exl2.formats.exl3_models import exl3_matrix
from tests.backends.exl2.formats.made import CASES, read_case

pytestmark = pytest.mark.skipif(not host_targets(), reason="needs a CPU with AVX2 or NEON")

TWIN = TorchKernel(torch.device("cpu"), torch.float32)
EVERY_WIDTH = [(8, 32), (6, 64), (5, 128), (4, 128), (4, 32), (3, 96), (2, 64)]
ROUNDING = 5e-4  # of the scales to FP16
TABLE_ROUNDING = 0.012  # of a table's levels to bytes
# Those whose code differs between the sets of instructions.
BY_TARGET = {
    "exl2": lambda: exl2_matrix(EVERY_WIDTH, 96, bias=True),
    "act-order": lambda: RandomGrouped(8, 200, 40, 64, act_order=True, bias=True),
    "table": lambda: RandomGrouped(Levels.TABLE, 128, 33, 64),
    "exl3": lambda: exl3_matrix(200, 264, 2.5, "mul1", bias=True),
}
ABSENT = [target for target in TARGETS if target not in host_targets()]
compiler_for = cache(Compiler)


@pytest.fixture
def kernel():
    torch.manual_seed(0)
    return CpuKernel(host_compiler())


def extremes(tokens, width):
    """Inputs whose bytes are extremes, which would saturate a sum of 16 bits."""
    x = torch.randint(2, (tokens, width)) * 2.0 - 1
    x[:, 1::2] *= 1 - 128 / (127 * 256)
    return torch.cat([x, torch.ones(1, width)])


@pytest.mark.parametrize("name", BY_TARGET)
@pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.name)
def test_each_set_of_instructions_gives_the_same_bits(kernel, target, name):
    matrix = BY_TARGET[name]()
    ours, twin = CpuKernel(compiler_for(target)).linear(matrix).apply, TWIN.linear(matrix).apply
    for x in extremes(2, matrix.rows), torch.randn(3, matrix.rows):
        assert error(ours(x), twin(x)) < (TABLE_ROUNDING if name == "table" else ROUNDING)
        assert torch.equal(ours(x), kernel.linear(matrix).apply(x))


@pytest.mark.parametrize("target", ABSENT, ids=lambda target: target.name)
def test_the_other_sets_compile(target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = f"{'aarch64' if 'neon' in target.features else 'x86_64'}-unknown-linux-gnu"
    coding = HostCoding(Kind.TABLE, 16, tuple(range(-120, 128, 16)))
    assert Compiler(target, triple=triple).compile(multiply, target, coding, (4,))[:4] == b"\x7fELF"


def test_every_format_gives_the_product_of_its_makers_library(kernel, tmp_path):
    for index, case in enumerate(CASES):
        (folder := tmp_path / str(index)).mkdir()
        matrix, tensors = read_case(case, folder)
        x = tensors["inputs"].float()
        bound = TABLE_ROUNDING if getattr(matrix, "levels", None) == Levels.TABLE else ROUNDING
        assert error(kernel.linear(matrix).apply(x), TWIN.linear(matrix).apply(x)) < bound, case
        assert kernel.size(matrix) < 1.1 * matrix.nbytes + 8 * (matrix.rows + matrix.columns) + 512


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_unquantised_weights_meet_unrounded_inputs(kernel, dtype):
    matrix, x = DenseMatrix(torch.randn(37, 70).to(dtype), torch.randn(37)), torch.randn(2, 70)
    assert error(kernel.head(matrix).apply(x), TWIN.head(matrix).apply(x)) < 1e-6


def test_joined_matrices_may_differ_in_order_rate_and_coding(kernel):
    trellises = [exl3_matrix(128, 64, rate, "3inst") for rate in (1, 8)]
    exl2 = [exl2_matrix([(bits, 128)], 32 * bits) for bits in (2, 5)]
    x = torch.randn(2, 128)
    for matrices in trellises, exl2, [exl2[0], exl3_matrix(128, 128, 4, "mcg")]:
        assert error(kernel.joined(matrices).apply(x), TWIN.joined(matrices).apply(x)) < ROUNDING


def test_a_token_gets_the_same_bits_in_any_batch_and_on_any_threads(kernel, request):
    gate, up, down = (exl2_matrix([(4, size)], 224 - size) for size in (96, 96, 128))
    ours, twin = (each.gated_mlp(gate, up, down, Activation.SILU).apply for each in (kernel, TWIN))
    x = torch.randn(TILE_ROWS + 5, 96)
    alone = torch.cat([ours(row) for row in x.split(1)])
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    assert torch.equal(ours(x), alone)
    assert error(alone, twin(x)) < 2 * ROUNDING


@pytest.mark.parametrize("activation", Activation, ids=lambda it: it.name)
def test_an_mlp_applies_its_activation_as_torch_does(kernel, activation):
    gate, up = (DenseMatrix(torch.eye(40).roll(shift, 0).half()) for shift in (0, 1))
    mlp = kernel.gated_mlp(gate, up, DenseMatrix(torch.eye(40).half()), activation)
    x = torch.randn(5, 40) * torch.tensor([[0.01], [1], [5], [200], [torch.nan]])
    expected = gated(x.clone(), x.roll(1, 1), activation)
    for found in mlp.apply(x), mlp.parts.whole(x):
        torch.testing.assert_close(found, expected, equal_nan=True)


def test_zeros_stay_zeros_and_a_fault_is_not_rounded_away(kernel):
    x = torch.zeros(3, 64)
    x[1, 40], x[2, 3] = torch.nan, torch.inf
    y = kernel.linear(exl2_matrix([(4, 64)], 32)).apply(x)
    assert not y[0].any() and y[1:].isnan().all()
