"""Attention over a latent cache, against its twin."""

import pytest
import torch

from backends.engine.scheduling.pages import PAGE_SIZE
from backends.exl2.config.architecture import LatentShape
from backends.exl2.kernels.cuda.attention_tiles import AttentionTiles
from backends.exl2.kernels.cuda.launcher import Card
from backends.exl2.kernels.cuda.ops import CudaOps
from backends.exl2.spec.cache import CacheFormat
from backends.exl2.spec.parameters import Attention
from tests.backends.exl2.factories import error, scattered_batch, shape_of
from tests.backends.exl2.kernels.conftest import LAUNCHERS
from tests.backends.exl2.kernels.test_cuda_ops import TWIN, rotation_of

TURNED = 64


def latent_shape(heads, rank):
    latent = LatentShape(rank, None, 128, 128)
    return shape_of(heads=heads, kv_heads=1, head_dim=TURNED + rank, latent=latent)


def compare(launcher, heads, rank, bits, ranges):
    form, rows = CacheFormat(TURNED + rank, bits), sum(end - start for start, end in ranges)
    given = torch.randn(rows, (heads + 1) * form.head_dim).half()

    def stored(ops):
        torch.manual_seed(1)
        batch, pages = scattered_batch(ranges, ops.device)
        earlier = torch.randn(pages * PAGE_SIZE, 1, form.head_dim).half().to(ops.dtype)
        cache = form.encode(earlier).to(ops.device)
        rotation = rotation_of(TURNED, ops.device, interleaved=bits == 16)
        layer = Attention(cache, cache, form, heads, rotation, 0.1, latent_rank=rank)
        return ops.store(given.to(ops.device, ops.dtype, copy=True), layer, batch), layer, batch

    ops = CudaOps(launcher, latent_shape(heads, rank))
    ours, twins = stored(ops), stored(TWIN)
    assert error(*(form.decode(own[1].keys, torch.float32) for own in (ours, twins))) < 2e-3
    twins[1].keys.copy_(ours[1].keys)  # a value between two codes may round either way
    found, expected = ops.attend(*ours, None), TWIN.attend(*twins, None)
    assert max(error(*rows) for rows in zip(found, expected, strict=True)) < 4e-3


@pytest.mark.parametrize("launcher", LAUNCHERS[1:], indirect=True)
@pytest.mark.parametrize(("heads", "rank", "bits"), [(10, 512, 16), (3, 256, 4)])
def test_it_matches_for_replies_and_a_prompt(launcher, heads, rank, bits):
    compare(launcher, heads, rank, bits, [(0, 1), (270, 271), (55, 73), (1022, 1026)])


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "rank", "bits"), [(20, 512, 8), (32, 256, 16), (128, 512, 16)])
def test_it_matches_in_the_published_shapes(gpu_launcher, heads, rank, bits):
    replies = [(length, length + 1) for length in range(5, 3000, 370)]
    compare(gpu_launcher, heads, rank, bits, [*replies, (500, 600)])


def test_a_consumer_card_has_room_for_the_kernel_for_prompts():
    assert AttentionTiles.of(latent_shape(20, 512), Card(86, 82, 6 << 20, 99 << 10)).chunk
