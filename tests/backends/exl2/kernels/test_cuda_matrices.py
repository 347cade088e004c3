import random
from dataclasses import fields, replace
from types import SimpleNamespace

import pytest
import torch

from backends.exl2.config.architecture import Activation, Experts
from backends.exl2.formats import DenseMatrix
from backends.exl2.formats.exl2 import WIDTHS
from backends.exl2.formats.grouped import Levels
from backends.exl2.kernels.choice import Kernels
from backends.exl2.kernels.cuda import experts as cuda_experts
from backends.exl2.kernels.cuda.description import Output
from backends.exl2.kernels.cuda.matrices import CudaKernel
from backends.exl2.kernels.cuda.product import PackedProduct
from backends.exl2.kernels.cuda.sums import MOST_PACKED_TOKENS
from backends.exl2.kernels.matrices import HostBound
from backends.exl2.kernels.torch_matrices import TorchKernel
from backends.exl2.layers.moe import build_moe
from backends.exl2.spec.layers import MoeSpec
from backends.exl2.spec.weights import LayerWeights, MlpWeights
from tests.backends.exl2.factories import RandomGrouped, error, exl2_matrix

TWIN = TorchKernel(torch.device("cpu"), torch.float32)
LONG = MOST_PACKED_TOKENS + 3
ALL_WIDTHS = [(bits, 128) for bits in WIDTHS]
# Widths change inside slabs, and the rows are no multiple of a slab.
RAGGED = [(8, 32), (6, 64), (5, 64), (5, 64), (4, 128), (3, 32), (2, 64), (2, 32)]


def compare(launcher, build, rows, tokens):
    x = torch.randn(tokens, rows).half()
    found = build(CudaKernel(launcher)).in_plain_order()(x.to(launcher.device))
    assert error(found, build(TWIN).in_plain_order()(x.float())) < 2e-3
    return found


@pytest.mark.parametrize("tokens", [1, 8, 9, 23, 32, 41, LONG])
@pytest.mark.parametrize("groups", [ALL_WIDTHS, RAGGED], ids=["all widths", "ragged"])
def test_a_product_matches_its_twin(launcher, groups, tokens):
    matrix = exl2_matrix(groups, 96, bias=True)
    compare(launcher, lambda kernel: kernel.linear(matrix), matrix.rows, tokens)


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_widths_and_group_sizes_matches(launcher, seed):
    chance = random.Random(seed)
    widths = sorted(chance.choices(WIDTHS, k=chance.randint(4, 12)), reverse=True)
    groups = [(bits, chance.choice([32, 64, 128])) for bits in widths]
    matrix = exl2_matrix(groups, 32 * chance.randint(1, 18))
    for tokens in (chance.randint(1, 8), LONG):
        compare(launcher, lambda kernel: kernel.linear(matrix), matrix.rows, tokens)


@pytest.mark.parametrize("size", [0.01, 300])
def test_small_scales_keep_their_precision_beside_large_ones(launcher, size):
    matrix = exl2_matrix([(4, 128), (4, 128)], 64)
    matrix.scale_max.mul_(torch.tensor([size, size / 100]))
    x = torch.randn(LONG, 256).half() * (matrix.places >= 128) / size**0.5
    project = CudaKernel(launcher).linear(matrix).in_plain_order()
    expected = x.float() @ matrix.dequantise()
    assert error(project(x[:2].to(launcher.device)), expected[:2]) < 2e-3


@pytest.mark.parametrize("tokens", [3, LONG])
@pytest.mark.parametrize("shared", [True, False], ids=["one row order", "three row orders"])
def test_joined_matrices_of_different_widths_match(launcher, shared, tokens):
    query = exl2_matrix([(5, 32), (4, 128), (4, 96)], 352, bias=True)
    like = query if shared else None
    key = exl2_matrix([(3, 128), (2, 128)], 96, like)
    value = exl2_matrix([(8, 64), (6, 64), (6, 128)], 64, like, bias=True)
    compare(launcher, lambda kernel: kernel.joined([query, key, value]), 256, tokens)


@pytest.mark.parametrize("tokens", [1, 19, LONG])
@pytest.mark.parametrize("shared", [True, False], ids=["one row order", "two row orders"])
def test_the_gated_mlp_matches(launcher, shared, tokens):
    gate = exl2_matrix([(5, 32), (4, 128), (4, 96)], 160, bias=True)
    up = exl2_matrix([(6, 128), (3, 128)], 160, gate if shared else None, bias=True)
    down = exl2_matrix([(8, 32), (4, 128)], 64)
    compare(launcher, lambda kernel: kernel.gated_mlp(gate, up, down, Activation.SILU), 256, tokens)


@pytest.mark.parametrize("tokens", [2, LONG])
@pytest.mark.parametrize("activation", [Activation.GELU_TANH, Activation.GELU])
def test_the_other_activations_match(launcher, activation, tokens):
    matrix = exl2_matrix([(4, 128)], 128, bias=True)
    compare(launcher, lambda kernel: kernel.gated_mlp(*[matrix] * 3, activation), 128, tokens)


@pytest.mark.parametrize("tokens", [2, LONG])
def test_the_head_gives_float32(launcher, tokens):
    matrix = exl2_matrix([(8, 128), (6, 128)], 64)
    assert compare(launcher, lambda k: k.head(matrix), 256, tokens).dtype == torch.float32


@pytest.mark.parametrize(
    ("kind", "rows", "group", "act_order"),
    [
        (4, 384, 128, False),
        (4, 384, 128, True),
        (4, 224, 32, True),  # the last slab reaches back
        (4, 320, 64, False),
        (2, 256, 64, False),
        (3, 256, 256, False),
        (8, 160, 160, False),
        (Levels.FP8, 256, 128, False),
        (Levels.TABLE, 256, 64, False),
    ],
    ids=repr,
)
def test_the_other_formats_match(launcher, kind, rows, group, act_order):
    matrix = RandomGrouped(kind, rows, 96, group, act_order=act_order, bias=True)
    for tokens in (3, LONG):
        compare(launcher, lambda kernel: kernel.linear(matrix), rows, tokens)


@pytest.mark.parametrize("act_order", [False, True])
def test_the_other_formats_are_fused_only_where_they_agree(launcher, act_order):
    gate = RandomGrouped(4, 128, 256, 128)
    up, other = RandomGrouped(4, 128, 256, 128, gate), RandomGrouped(3, 128, 32, 128, gate)
    down = RandomGrouped(4, 256, 64, 128, act_order=act_order)
    compare(launcher, lambda kernel: kernel.gated_mlp(gate, up, down, Activation.SILU), 128, 2)
    compare(launcher, lambda kernel: kernel.joined([gate, up, other]), 128, 2)


def test_groups_that_split_a_unit_are_left_to_another_kernel(launcher):
    assert not CudaKernel(launcher).supports(RandomGrouped(4, 128, 32, 16))


def mixture(launcher, layer, experts):
    kernels = Kernels(SimpleNamespace(device="cpu"), TWIN, TWIN)
    if launcher:
        kernels = Kernels(launcher, CudaKernel(launcher), TorchKernel(launcher.device, torch.half))
    return build_moe(MoeSpec(Activation.SILU, experts), layer, kernels)


def expert_layer(count):
    def mlp(bits):
        gate = exl2_matrix([(bits, 128)], 128)
        return MlpWeights(gate, exl2_matrix([(4, 128)], 128, gate), exl2_matrix([(bits, 128)], 128))

    return with_router([mlp(WIDTHS[index % 6]) for index in range(count)])


def with_router(mlps):
    # Whole numbers, so that FP16 and float32 choose the same experts. The bias breaks ties.
    weights, bias = torch.randint(-1, 2, (len(mlps), 128)).half(), torch.randperm(len(mlps)) / 64
    absent = dict.fromkeys(own.name for own in fields(LayerWeights))
    return LayerWeights(**absent | {"router": DenseMatrix(weights, bias), "mlps": mlps})


@pytest.mark.parametrize(
    ("count", "per_token", "renormalised", "tokens"),
    [(4, 2, True, 1), (4, 2, False, 9), (4, 2, True, 70), (35, 3, False, 5), (2, 2, True, LONG)],
)
def test_a_mixture_of_experts_matches(
    launcher, count, per_token, renormalised, tokens, monkeypatch
):
    monkeypatch.setattr(cuda_experts, "_MOST_BATCHED_WORK", 0)  # so LONG runs them one by one
    layer, experts = expert_layer(count), Experts(count, per_token, 128, renormalised)
    ours = mixture(launcher, layer, experts)
    x = (torch.randint(-1, 2, (tokens, 128)) * (torch.rand(tokens, 128) < 0.1)).half()
    found = ours.apply(x.to(launcher.device))
    assert not isinstance(ours, HostBound)
    assert error(found, mixture(None, layer, experts).apply(x.float())) < 3e-3
    if tokens < LONG:
        assert torch.equal(ours.apply(x[-1:].to(launcher.device)), found[-1:])


@pytest.mark.parametrize("renormalised", [True, False])
def test_a_sigmoid_router_with_a_shared_expert_matches(launcher, renormalised):
    layer, experts = expert_layer(35), Experts(35, 3, 128, renormalised, sigmoid=True, scale=2.5)
    layer = replace(layer, choice_bias=torch.randn(35) / 4, shared_mlp=layer.mlps[0])
    x = (torch.randint(-1, 2, (5, 128)) * (torch.rand(5, 128) < 0.1)).half()
    found = mixture(launcher, layer, experts).apply(x.to(launcher.device))
    assert error(found, mixture(None, layer, experts).apply(x.float())) < 3e-3


@pytest.mark.parametrize(("inner", "tokens"), [(128, 11), (256, 3), (128, LONG)])
def test_a_gated_shared_expert_joins_the_batch_only_if_it_is_as_wide(
    launcher, inner, tokens, monkeypatch
):
    monkeypatch.setattr(cuda_experts, "_MOST_BATCHED_WORK", 0)  # so LONG runs them one by one
    up, gate = exl2_matrix([(4, 128)], inner), DenseMatrix(torch.randn(1, 128).half())
    shared, count = MlpWeights(up, up, exl2_matrix([(4, inner)], 128)), 2 if tokens == LONG else 32
    layer = replace(expert_layer(count), shared_mlp=shared, shared_gate=gate)
    assert CudaKernel(launcher).joins(layer.mlps[0], shared) == (inner == 128)
    x = (torch.randint(-1, 2, (tokens, 128)) * (torch.rand(tokens, 128) < 0.1)).half()
    found = mixture(launcher, layer, experts := Experts(count, 2, 128, True)).apply(
        x.to(launcher.device)
    )
    assert error(found, mixture(None, layer, experts).apply(x.float())) < 3e-3


@pytest.mark.parametrize("sigmoid", [True, False])
def test_a_router_chooses_only_in_the_best_groups(launcher, sigmoid):
    experts = Experts(35, 3, 128, False, sigmoid, groups=7, groups_per_token=2)
    layer = replace(expert_layer(35), choice_bias=torch.randn(35) / 4 if sigmoid else None)
    x = (torch.randint(-1, 2, (9, 128)) * (torch.rand(9, 128) < 0.05)).half()
    found = mixture(launcher, layer, experts).apply(x.to(launcher.device))
    assert error(found, mixture(None, layer, experts).apply(x.float())) < 3e-3
    assert error(found, mixture(None, layer, replace(experts, groups=1)).apply(x.float())) > 0.03


@pytest.mark.parametrize(("rows", "columns", "tokens"), [(128, 4, 1), (1056, 35, 41)])
def test_a_router_matches_and_gives_the_same_bits_in_any_batch(launcher, rows, columns, tokens):
    matrix = DenseMatrix(torch.randn(columns, rows).half(), torch.randn(columns))
    route, x = CudaKernel(launcher).router(matrix).apply, torch.randn(tokens, rows).half()
    found = route(x.to(launcher.device))
    assert error(found, TWIN.head(matrix).apply(x.float())) < 1e-5
    assert torch.equal(route(x[-1:].to(launcher.device)), found[-1:])


@pytest.mark.gpu
def test_many_small_experts_stay_in_one_batch_for_a_long_prompt(gpu_launcher):
    layer, experts = expert_layer(64), Experts(64, 8, 128, True)
    ours, tokens = mixture(gpu_launcher, layer, experts), 8200  # over 65,535 choices
    x = (torch.randint(-1, 2, (tokens, 128)) * (torch.rand(tokens, 128) < 0.1)).half()
    found = ours.apply(x.cuda())
    assert error(found, mixture(None, layer, experts).apply(x.float())) < 3e-3
    assert torch.equal(ours.apply(x[-1:].cuda()), found[-1:])


def test_a_token_of_nan_harms_no_other_in_a_mixture(launcher):
    ours = mixture(launcher, expert_layer(4), Experts(4, 2, 128, True))
    x = torch.randn(3, 128).half().to(launcher.device)
    before = ours.apply(x)
    x[0] = torch.nan
    assert torch.equal(ours.apply(x)[1:], before[1:])


def test_a_token_gets_the_same_bits_in_any_short_batch(launcher):
    project = CudaKernel(launcher).linear(exl2_matrix(ALL_WIDTHS, 64)).apply
    x = torch.randn(MOST_PACKED_TOKENS, 768).half().to(launcher.device)
    alone = project(x[:1])
    for tokens in (2, 16, 17, 32, MOST_PACKED_TOKENS):
        assert torch.equal(project(x[:tokens].flip(0))[-1:], alone)


def as_the_only_expert(product, x):
    """In blocks of 64 tokens, which takes a wider kernel than `multiply` whatever the shape."""
    spans = [(0, first, min(first + 64, len(x))) for first in range(0, len(x), 64)]
    table = torch.frombuffer(bytearray(product.description), dtype=torch.uint8).to(x.device)
    return product.by_experts(x, table, torch.tensor(spans).int().to(x.device), token_tiles=8)


@pytest.mark.parametrize("slabs", [1, 3, 9])
def test_the_wide_kernel_gives_the_bits_of_the_narrow_one(launcher, slabs):
    """With a spare warp, and with matrices whose widths change at different slabs."""
    gate = exl2_matrix([(5, 32), *[(4, 128)] * (slabs - 1), (3, 96)], 96, bias=True)
    up = exl2_matrix([(6, 128)] * slabs, 96, gate)
    x = torch.randn(67, gate.rows).half().to(launcher.device)
    for matrices, output in ([gate], Output.FLOATS), ([gate, up], Output.GATED):
        product = PackedProduct(launcher, matrices, output)
        assert torch.equal(as_the_only_expert(product, x)[-8:], product(x[-8:]))


@pytest.mark.parametrize("kind", [3, 4, Levels.FP8, Levels.TABLE], ids=repr)
def test_the_wide_kernel_reads_the_other_formats(launcher, kind):
    product = PackedProduct(launcher, [RandomGrouped(kind, 320, 32, 64)], Output.HALVES)
    x = torch.randn(3, 320).half().to(launcher.device)
    assert torch.equal(as_the_only_expert(product, x), product(x))


@pytest.mark.parametrize("tokens", [70, 128])
def test_a_long_narrow_matrix_gives_the_same_bits_in_a_large_batch(launcher, tokens):
    matrix = exl2_matrix([(5, 128)] * 3 + [(4, 128)] * 14 + [(4, 32)], 32, bias=True)
    project = CudaKernel(launcher).linear(matrix).apply
    x = torch.randn(tokens, matrix.rows).half().to(launcher.device)
    assert torch.equal(project(x)[-3:], project(x[-3:]))


def test_expected_matrices_share_one_allocation(launcher):
    matrices, kernel = [exl2_matrix([(bits, 128)], 32) for bits in (3, 4, 5)], CudaKernel(launcher)
    kernel.expect(matrices[:2])
    products = [kernel.linear(matrix) for matrix in matrices]
    first, second, third = (p.apply._parts[0].memory.untyped_storage().data_ptr() for p in products)
    assert first == second != third
    x = torch.randn(2, 128).half()
    for product, matrix in zip(products, matrices, strict=True):
        found = product.in_plain_order()(x.to(launcher.device))
        assert error(found, x.float() @ matrix.dequantise()) < 2e-3


def test_the_planned_size_covers_what_is_kept(launcher):
    matrix = exl2_matrix([(4, 128)] * 8, 256)
    assert matrix.nbytes < CudaKernel(launcher).size(matrix) < 1.04 * matrix.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 100, 256, 300, 600])
def test_matrices_of_an_8b_model_match(gpu_launcher, tokens):
    wide = [(5, 128)] * 3 + [(4, 128)] * 29
    gate = exl2_matrix(wide, 14336)
    up = exl2_matrix(wide, 14336, gate)
    down = exl2_matrix([(8, 32)] * 23 + [(5, 128)] * 12 + [(4, 128)] * 94 + [(4, 32)], 4096)
    x = torch.randn(tokens, 4096, device="cuda").half()
    found, expected = (
        kernel.gated_mlp(gate, up, down, Activation.SILU).in_plain_order()(x)
        for kernel in (CudaKernel(gpu_launcher), TorchKernel(x.device, x.dtype))
    )
    assert error(found, expected) < 2e-3
