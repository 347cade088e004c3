"""EXL3 on our kernels, against its twin. Each coding is a compilation, so few are emulated."""

import pytest
import torch
from safetensors.torch import load_file

from backends.exl2.config.architecture import Activation, Experts
from backends.exl2.formats import SlicedMatrix, read_matrix
from backends.exl2.formats.checkpoint import Checkpoint
from backends.exl2.kernels.cuda import experts as cuda_experts
from backends.exl2.kernels.cuda.description import Output
from backends.exl2.kernels.cuda.matrices import CudaKernel
from backends.exl2.kernels.cuda.rotated import TrellisProduct
from backends.exl2.kernels.matrices import HostBound
from backends.exl2.kernels.torch_matrices import TorchKernel
from backends.exl2.spec.weights import MlpWeights
from tests.backends.exl2.factories import FIXTURES, error, exl2_matrix
from tests.backends.exl2.formats.exl3_models import CODINGS, exl3_matrix
from tests.backends.exl2.kernels.test_cuda_matrices import LONG, TWIN, compare, mixture, with_router

HALF_RATE, MCG = (2.5, "mul1"), (4, "mcg")


def check_decoding(launcher, rate, codebook):
    """Q, bit for bit. The kernel leaves each slab's rows in an order of its own."""
    matrix = exl3_matrix(256, 128, rate, codebook)
    order = torch.arange(256).view(-1, 4, 2, 8).transpose(1, 2).flatten()
    inputs = torch.eye(256, dtype=torch.half, device=launcher.device)[None]
    (found,) = TrellisProduct(launcher, [matrix], Output.HALVES).decoded(inputs)
    assert torch.equal(found.cpu(), matrix.rotated(0, 128)[order])


@pytest.mark.parametrize("coding", [(1, "3inst"), HALF_RATE, MCG, (7, "mul1")], ids=str)
def test_decoding_is_exact(emulated_turing, coding):
    check_decoding(emulated_turing, *coding)


@pytest.mark.gpu
@pytest.mark.parametrize("coding", CODINGS, ids=str)
def test_every_rate_and_codebook(gpu_launcher, coding):
    check_decoding(gpu_launcher, *coding)
    matrix = exl3_matrix(2048, 256, *coding)
    for tokens in 1, 128:
        compare(gpu_launcher, lambda kernel: kernel.linear(matrix), 2048, tokens)


def test_the_converters_own_matrices_match_their_library(launcher):
    name = "tiny-chat-exl3-4bpw-mcg"
    reference = load_file(FIXTURES / "reference" / f"{name}.safetensors")
    for key in reference.keys() - {"input_ids", "logits"}:
        matrix = read_matrix(Checkpoint(FIXTURES / name, {}), key)
        x = torch.randn(2, matrix.rows).half()
        found = CudaKernel(launcher).linear(matrix).apply(x.to(launcher.device))
        assert error(found, x.float() @ reference[key].float()) < 2e-3


@pytest.mark.parametrize("tokens", [3, LONG])
def test_joined_matrices_may_differ_in_rate_and_be_padded(launcher, tokens):
    query = exl3_matrix(200, 264, *HALF_RATE, bias=True)
    key, value = exl3_matrix(200, 64, *MCG), exl3_matrix(200, 128, *MCG, bias=True)
    compare(launcher, lambda kernel: kernel.joined([query, key, value]), 200, tokens)


@pytest.mark.parametrize("tokens", [2, LONG])
@pytest.mark.parametrize("coding", [MCG, HALF_RATE], ids=["one rate", "two rates"])
def test_the_gated_mlp_matches_whole_and_in_parts(launcher, coding, tokens):
    gate, up = exl3_matrix(128, 168, *MCG, bias=True), exl3_matrix(128, 168, *coding)
    matrices = gate, up, exl3_matrix(168, 128, *MCG, bias=True), Activation.GELU_TANH
    mlp, x = CudaKernel(launcher).gated_mlp(*matrices), torch.randn(tokens, 128).half()
    expected = TWIN.gated_mlp(*matrices).apply(x.float())
    for apply in mlp.apply, mlp.parts.whole:  # the second is for adapters
        assert error(apply(x.to(launcher.device)), expected) < 2e-3


def test_the_head_gives_float32(launcher):
    matrix = exl3_matrix(128, 2176, *MCG)  # wider than a block of the rotations
    assert compare(launcher, lambda kernel: kernel.head(matrix), 128, 1).dtype == torch.float32


def test_slices_and_other_formats_can_share_an_mlp(launcher):
    def sliced(by_rows):
        sizes = [(width, 128) if by_rows else (128, width) for width in (128, 32)]
        return SlicedMatrix(tuple(exl3_matrix(*size, *MCG, bias=True) for size in sizes), by_rows)

    other = exl2_matrix([(4, 128)], 160)
    for mlp in (
        (sliced(False), sliced(False), sliced(True)),
        (other, other, exl3_matrix(160, 128, *MCG)),
    ):
        assert all(map(CudaKernel(launcher).supports, mlp))
        compare(launcher, lambda kernel, mlp=mlp: kernel.gated_mlp(*mlp, Activation.SILU), 128, 2)


def test_an_outlier_saturates_and_spoils_no_other_token(launcher):
    matrix, x = exl3_matrix(128, 128, *MCG), torch.randn(LONG, 128).half().to(launcher.device)
    matrix.input_scales.fill_(1)
    project = CudaKernel(launcher).linear(matrix).apply
    before = project(x)
    x[0] = 60000 * x[0].sign()
    assert project(x).isfinite().all() and torch.equal(project(x)[1:], before[1:])


def expert_layer(*codings):
    def mlp(coding):
        gate, up = (exl3_matrix(128, 72, *MCG, bias=biased) for biased in (True, False))
        return MlpWeights(gate, up, exl3_matrix(72, 128, *coding))

    return with_router([*map(mlp, codings)])


@pytest.mark.parametrize(("count", "tokens"), [(4, 1), (4, 70), (2, LONG)])
def test_a_mixture_of_experts_matches_in_any_batch(launcher, count, tokens, monkeypatch):
    """70 tokens take a wider kernel, and LONG runs the experts one by one."""
    monkeypatch.setattr(cuda_experts, "_MOST_BATCHED_WORK", 0)
    layer, experts = expert_layer(*[MCG] * count), Experts(count, 2, 72, True)
    ours = mixture(launcher, layer, experts)
    x = (torch.randint(-1, 2, (tokens, 128)) * (torch.rand(tokens, 128) < 0.1)).half()
    found = ours.apply(x.to(launcher.device))
    assert not isinstance(ours, HostBound)
    assert error(found, mixture(None, layer, experts).apply(x.float())) < 3e-3
    if tokens < LONG:
        assert torch.equal(ours.apply(x[-1:].to(launcher.device)), found[-1:])


def test_experts_of_different_rates_run_one_by_one(launcher):
    layer, experts = expert_layer(MCG, HALF_RATE), Experts(2, 2, 72, True)
    ours, x = mixture(launcher, layer, experts), torch.randint(-1, 2, (2, 128)).half()
    assert isinstance(ours, HostBound)
    expected = mixture(None, layer, experts).apply(x.float())
    assert error(ours.apply(x.to(launcher.device)), expected) < 3e-3


def test_the_planned_size_covers_what_is_kept(launcher):
    matrix = exl3_matrix(1000, 1000, *HALF_RATE)
    assert matrix.nbytes + 2 * 1024 <= CudaKernel(launcher).size(matrix) < 1.02 * matrix.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 100, 256, 300])
def test_matrices_of_an_8b_model_match(gpu_launcher, tokens):
    qkv = [exl3_matrix(4096, columns) for columns in (4096, 1024, 1024)]
    mlp = exl3_matrix(4096, 14336), exl3_matrix(4096, 14336), exl3_matrix(14336, 4096)
    x = torch.randn(tokens, 4096, device="cuda").half()
    for build in lambda it: it.joined(qkv), lambda it: it.gated_mlp(*mlp, Activation.SILU):
        ours, twin = build(CudaKernel(gpu_launcher)), build(TorchKernel(x.device, torch.float))
        assert error(found := ours.apply(x), twin.apply(x.float())) < 2e-3
        assert tokens > 256 or torch.equal(ours.apply(x[-1:]), found[-1:])
