import random
from array import array
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from backends.engine.sampling.draw import NO_TOKEN, DrawSettings, draw_table
from backends.engine.sampling.row import Row
from backends.engine.sampling.scores import Scores
from backends.engine.sampling.shaping import Shaper
from backends.engine.scheduling.pages import PAGE_SIZE
from backends.engine.scheduling.step import GroupPages
from backends.exl2.kernels.batch import Batch, BatchLayout, pack
from backends.exl2.kernels.batch_images import BatchImages, TwoWay
from backends.exl2.kernels.cuda.ops import CudaOps
from backends.exl2.kernels.lora_site import LoraSite
from backends.exl2.kernels.tiles import most_tiles, tile
from backends.exl2.kernels.torch_ops import TorchOps
from backends.exl2.spec.cache import CacheFormat
from backends.exl2.spec.lora_weights import LowRank
from backends.exl2.spec.parameters import Attention, Norm, Rotation, Update
from common.protocol.sampling import SamplerSettings
from tests.backends.exl2.factories import chunk_of, error, scattered_batch, shape_of

CPU = torch.device("cpu")
TWIN = TorchOps(CPU, torch.float32)
# heads, key-value heads and head size: Llama 3, Qwen2, Llama 2, a group beyond eight, odd sizes
HEADS = [(8, 2, 128), (7, 1, 64), (2, 2, 64), (12, 1, 80), (2, 1, 256), (4, 2, 100)]


def moved(tensor, device):
    return None if tensor is None else tensor.to(device, copy=True)


def places_for(width, wanted=True):
    return torch.randperm(width, dtype=torch.int32) if wanted else None


@pytest.mark.parametrize("pinned", [True, False])
def test_embed_reads_given_and_sampled_ids(launcher, pinned):
    ops, table = CudaOps(launcher, shape_of(), pin_embedding=pinned), torch.randn(50, 264).half()
    ids, sampled = torch.tensor([7, -2, 49, -1, -3]).int(), torch.tensor([3, 11, NO_TOKEN]).int()
    expected = table[[7, 11, 49, 3, 0]].float()
    assert torch.equal(TWIN.embed(table, ids, sampled), expected)
    kept = ops.embedding_table(table)
    found = ops.embed(kept, ids.to(ops.device), sampled.to(ops.device))
    assert torch.equal(found.cpu(), expected)


def norm_of(*shape, centred=False, bias=False):
    return Norm(torch.randn(shape), 1e-5, torch.randn(shape) if bias else None, centred)


def rotation_of(dims, device, **settings):
    return Rotation(shape_of().ropes[0].frequencies(dims).to(device), **settings)


@pytest.mark.parametrize("width", [576, 5120])
@pytest.mark.parametrize("kind", ["first", "plain", "with a post-norm", "LayerNorm"])
def test_add_norm_matches(launcher, width, kind):
    ops, centred = CudaOps(launcher, shape_of()), kind == "LayerNorm"
    residual, values = torch.randn(3, width) * 300 + 100, torch.randn(3, width).half()
    values[1, 5] = torch.inf
    norm, places = norm_of(width, centred=centred, bias=centred), places_for(width, kind != "first")
    post_norm = norm_of(width) if kind == "with a post-norm" else None

    def run(ops):
        device, own = ops.device, moved(residual, ops.device)
        update = Update(values.to(device), post_norm and post_norm.to(device), 70.0)
        out = ops.add_norm(
            own, None if kind == "first" else update, norm.to(device), moved(places, device)
        )
        return out, own

    (found, total), (expected, expected_total) = run(ops), run(TWIN)
    assert error(found, expected) < 1e-3
    assert error(total, expected_total) < 1e-6


def test_gathered_columns_and_their_gates_match(launcher):
    x, attended = 8 * torch.randn(3, 2000).half(), torch.randn(3, 1032).half()
    ops, columns = CudaOps(launcher, shape_of()), torch.randperm(2000, dtype=torch.int32)[:1032]
    found, *ours = (moved(each, ops.device) for each in (attended, x, columns))
    assert torch.equal(ops.gather(*ours).cpu(), TWIN.gather(x, columns))
    ops.gate(found, *ours)
    TWIN.gate(expected := attended.float(), x.float(), columns)
    assert error(found, expected) < 1e-3


def attend(ops, heads, ranges, window, permuted=True, change=lambda it: it, images=None):
    """Stores and attends for the chunks. Slots that no token has filled hold NaN."""
    torch.manual_seed(1)
    query_heads, kv_heads, head_dim = heads
    batch, pages = scattered_batch(ranges, ops.device)
    batch = batch.with_images(images(ops.device)) if images else batch
    caches = torch.full((2, pages * PAGE_SIZE, kv_heads, head_dim), torch.nan)
    for span, (start, _) in zip(batch.spans, ranges, strict=True):
        earlier = batch.listed_slots[span.page_start * PAGE_SIZE :][:start].cpu()
        caches[:, earlier] = torch.randn(2, start, kv_heads, head_dim).half().float()
    caches = caches.to(ops.device, ops.dtype)
    rotation = rotation_of(head_dim, ops.device)
    attention = change(
        Attention(*caches, CacheFormat(head_dim), query_heads, rotation, head_dim**-0.5, window)
    )
    qkv = (2 * torch.randn(len(batch.ids), (query_heads + 2 * kv_heads) * head_dim)).half()
    places = moved(places_for(query_heads * head_dim, permuted), ops.device)
    queries = ops.store(qkv.to(ops.device, ops.dtype), attention, batch)
    return ops.attend(queries, attention, batch, places), caches.nan_to_num(9)


def compare_attention(launcher, heads, *case):
    shape = shape_of(heads=heads[0], kv_heads=heads[1], head_dim=heads[2])
    found, cache = attend(CudaOps(launcher, shape), heads, *case)
    expected, expected_cache = attend(TWIN, heads, *case)
    assert error(cache, expected_cache) < 1e-3
    assert max(error(*rows) for rows in zip(found, expected, strict=True)) < 4e-3


@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize("window", [None, 45])
def test_attention_matches_for_a_mixed_step(launcher, heads, window):
    ranges = [(0, 1), (16, 17), (600, 601), (30, 33), (0, 17), (75, 150)]
    compare_attention(launcher, heads, ranges, window, window is None)


@pytest.mark.parametrize(("window", "cap"), [(None, None), (200, 5.0)])
def test_attention_matches_over_many_runs_of_keys(launcher, window, cap):
    def capped(attention):
        return replace(attention, cap=cap)

    compare_attention(launcher, HEADS[0], [(490, 530)], window, False, capped)


def by_position(ops, attention, queries, chunks, places=None, padding=0, most_prefills=None):
    """The results of one step, for chunks of the text that has these `queries`."""
    rows = sum(chunk.size for chunk in chunks)
    packed, spans = pack(chunks, rows + padding, spare_page=0)
    packed = torch.from_numpy(packed).to(ops.device)
    batch = Batch.unpack(packed, rows + padding, spans, most_prefills=most_prefills)
    results = ops.attend(queries[batch.positions], attention, batch, places)
    assert results.isfinite().all()
    return dict(zip(batch.positions[:rows].tolist(), results[:rows].tolist(), strict=True))


@pytest.mark.parametrize(("heads", "window"), [(HEADS[0], None), (HEADS[1], 45)], ids=str)
def test_a_tokens_attention_has_the_same_bits_in_any_step(launcher, heads, window):
    query_heads, kv_heads, head_dim = heads
    ops = CudaOps(launcher, shape_of(heads=query_heads, kv_heads=kv_heads, head_dim=head_dim))
    caches = torch.randn(2, 10 * PAGE_SIZE, kv_heads, head_dim).to(ops.device, ops.dtype)
    rotation = rotation_of(head_dim, ops.device)
    attention = Attention(*caches, CacheFormat(head_dim), query_heads, rotation, 0.1, window)
    queries = torch.randn(160, query_heads, head_dim).to(ops.device, ops.dtype)
    places = moved(places_for(query_heads * head_dim, True), ops.device)

    def attend(*ranges, padding=0, most_prefills=None):
        """The results by position, for a prompt of 140 tokens and its reply."""
        chunks = [chunk_of([0] * 160, *own, range(10)) for own in ranges]
        chunks = [chunk._replace(in_prompt=chunk.start < 140) for chunk in chunks]
        return by_position(ops, attention, queries, chunks, places, padding, most_prefills)

    apart = attend((100, 140)) | attend((140, 156), most_prefills=0)
    replies = [(start, start + 1) for start in range(140, 156)]
    together = attend(*replies, (139, 140), (100, 130), (130, 139), padding=5, most_prefills=16)
    assert all(together[position] == own for position, own in apart.items())


def test_attention_matches_with_mrope_and_two_way_images(launcher):
    ranges, heads = [(40, 41), (30, 35), (20, 70)], HEADS[0]
    positions = torch.randint(500, (56, heads[2] // 2), dtype=torch.int32)
    two_way = TwoWay(1, slice(1, 4), 33), TwoWay(2, slice(8, 38), 52), TwoWay(2, slice(50, 56), 70)

    def images(device):
        return BatchImages(two_way=two_way, rope_positions=positions.to(device))

    compare_attention(launcher, heads, ranges, 20, True, lambda it: it, images)


@pytest.mark.parametrize("as_in_a_graph", [False, True])
def test_a_window_cache_is_read_only_where_the_scheduler_holds_pages(launcher, as_in_a_graph):
    ops = CudaOps(launcher, shape_of(heads=2, kv_heads=1, head_dim=128))
    memory = torch.randn(2, 71 * PAGE_SIZE, 1, 128).to(ops.device, ops.dtype)
    chunks = [
        chunk_of([0] * 702, 700, 702, range(44)),
        chunk_of([0] * 420, 400, 420, range(44, 71)),
    ]
    qkv = torch.randn(24, 4 * 128).to(ops.device, ops.dtype)

    def attend(caches, chunks, group):
        rows, layout = 24 if as_in_a_graph else 22, BatchLayout(() if group is None else (1,))
        packed, spans = pack(chunks, rows, 0, layout)
        spans, most = ((), 16) if as_in_a_graph else (spans, None)
        batch = Batch.unpack(torch.from_numpy(packed).to(ops.device), rows, spans, layout, most)
        attention = Attention(*caches, CacheFormat(128), 2, rotation_of(128, ops.device), 1, 45)
        batch = batch.in_group(group)
        return ops.attend(ops.store(qkv[:rows].clone(), attention, batch), attention, batch, None)

    # Only the pages from a multiple of 128 tokens on are listed, and all others hold NaN.
    held, grouped = torch.full_like(memory, torch.nan), []
    for chunk, first in zip(chunks, (640 // PAGE_SIZE, 256 // PAGE_SIZE), strict=True):
        slots = slice(chunk.pages[first] * PAGE_SIZE, (chunk.pages[-1] + 1) * PAGE_SIZE)
        held[:, slots] = memory[:, slots]
        elsewhere = array("i", [2]) * len(chunk.pages)
        own = GroupPages(first, chunk.pages[first:])
        grouped.append(chunk._replace(pages=elsewhere, groups=(own,)))
    assert torch.equal(attend(held, grouped, 0)[:22], attend(memory, chunks, None)[:22])
    assert held[:, :PAGE_SIZE].isnan().all()  # the main pool's spare page


@pytest.mark.parametrize("rows", [[1], [1, 3, 1, 20, 2], [100, 40]], ids=str)
def test_adapters_match(launcher, rows):
    widths, inputs = [600, 40, 96], 328
    ranks = {0: [8, None, 40], 2: [16, 16, 16], 3: [None, 70, None]}
    weights = {
        slot: [
            rank and LowRank(torch.randn(rank, inputs) / 18, torch.randn(width, rank) / 4)
            for rank, width in zip(own, widths, strict=True)
        ]
        for slot, own in ranks.items()
    }
    slots = [2, 0, None, 2, 3][: len(rows)]
    chunks = [chunk_of([0] * n, 0, n, [], slot) for n, slot in zip(rows, slots, strict=True)]
    tiles = torch.from_numpy(tile(chunks, most_tiles(sum(rows), 4)))
    x, y = torch.randn(sum(rows), inputs).half(), torch.randn(sum(rows), sum(widths)).half()

    def run(ops):
        site = LoraSite(["q_proj", "k_proj", "v_proj"], 4, ops.device, ops.dtype)
        for slot, factors in weights.items():
            site.fill(slot, factors)
        own = y.to(ops.device, ops.dtype, copy=True)
        ops.adapt(x.to(ops.device, ops.dtype), own.split(widths, 1), site, tiles.to(ops.device))
        return own

    found, expected = run(CudaOps(launcher, shape_of())), run(TWIN)
    assert error(expected, y) > 0.3
    assert max(error(*pair) for pair in zip(found, expected, strict=True)) < 2e-3


@pytest.mark.parametrize(
    ("bits", "heads"), [(8, HEADS[1]), (6, HEADS[0]), (4, HEADS[0]), (4, HEADS[1])]
)
def test_a_quantised_cache_is_written_and_read_as_its_twin_does(launcher, bits, heads):
    query_heads, kv_heads, head_dim = heads
    ops = CudaOps(launcher, shape_of(heads=query_heads, kv_heads=kv_heads, head_dim=head_dim))
    form, ranges = CacheFormat(head_dim, bits), [(0, 1), (600, 602), (70, 100)]
    qkv = torch.randn(33, (query_heads + 2 * kv_heads) * head_dim).half()
    qkv[5] = 0  # so that a scale is zero
    places = places_for(query_heads * head_dim, bits != 8)

    def stored(ops):
        torch.manual_seed(1)
        batch, pages = scattered_batch(ranges, ops.device)
        caches = form.encode(torch.randn(2, pages * PAGE_SIZE, kv_heads, head_dim)).to(ops.device)
        layer = Attention(*caches, form, query_heads, rotation_of(head_dim, ops.device), 0.1)
        return (
            ops.store(qkv.to(ops.device, ops.dtype, copy=True), layer, batch),
            layer,
            batch,
            caches,
        )

    *ours, caches = stored(ops)
    *twins, twin_caches = stored(TWIN)
    assert error(ours[0], twins[0]) < 1e-3
    # A value that lies between two codes may round either way.
    assert (caches.cpu() != twin_caches).sum() < 20
    twin_caches.copy_(caches)
    found, expected = ops.attend(*ours, moved(places, ops.device)), TWIN.attend(*twins, places)
    assert max(error(*rows) for rows in zip(found, expected, strict=True)) < 4e-3


VARIANTS = {
    "no RoPE, clamped": lambda device: {"rotation": Rotation(torch.empty(0)), "limit": 1.5},
    "partial RoPE with a gain": lambda device: {"rotation": rotation_of(96, device, gain=1.2)},
    "interleaved, LayerNorm": lambda device: {
        "rotation": rotation_of(64, device, interleaved=True),
        "norm": norm_of(10, 128, centred=True).to(device),
    },
    "RMS norm, capped": lambda device: {
        "norm": norm_of(10, 128).to(device),
        "cap": 2,
        "scale": 0.3,
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_familys_variant_of_attention_matches(launcher, variant):
    def change(attention):
        return replace(attention, **VARIANTS[variant](attention.keys.device))

    compare_attention(launcher, HEADS[0], [(40, 42), (10, 30)], None, True, change)


@pytest.mark.parametrize(("head_dim", "turned", "interleaved"), [(80, 20, False), (24, 10, True)])
def test_rope_may_turn_any_even_part_of_a_head(launcher, head_dim, turned, interleaved):
    positions = torch.randint(500, (22, turned // 2), dtype=torch.int32)

    def change(attention):
        rotation = rotation_of(turned, attention.keys.device, interleaved=interleaved, gain=1.2)
        return replace(attention, rotation=rotation, limit=3.0)

    def images(device):
        return BatchImages(rope_positions=positions.to(device))

    ranges = [(40, 42), (10, 30)]
    compare_attention(launcher, (3, 1, head_dim), ranges, None, True, change, images)


def test_attention_matches_beyond_the_most_splits(launcher):
    compare_attention(launcher, (7, 1, 64), [(9000, 9001)], None)


def test_a_row_gets_the_same_attention_in_any_batch(launcher):
    ops = CudaOps(launcher, shape_of(heads=7, kv_heads=1, head_dim=64))
    batch, pages = scattered_batch([(790, 800)], ops.device)
    batch = replace(batch, prefills=None)  # as in a graph of replies
    caches = torch.randn(2, pages * PAGE_SIZE, 1, 64).to(ops.device, ops.dtype)
    attention = Attention(*caches, CacheFormat(64), 7, Rotation(torch.empty(0)), 0.125)
    queries = torch.randn(10, 7, 64).to(ops.device, ops.dtype)
    together = ops.attend(queries, attention, batch, None)
    assert torch.equal(ops.attend(queries[:1], attention, batch, None), together[:1])


@pytest.mark.gpu
def test_attention_matches_at_full_size(gpu_launcher):
    decoding = [(length, length + 1) for length in range(5, 3000, 19)]
    compare_attention(gpu_launcher, (32, 8, 128), [*decoding, (1000, 2500)], None)
    compare_attention(gpu_launcher, (32, 8, 128), [(30000, 30001)], None)


@pytest.mark.parametrize("vocabulary", [1000, 20011])
def test_the_draw_picks_the_tokens_that_its_twin_picks(launcher, vocabulary):
    chance, ops = random.Random(vocabulary), CudaOps(launcher, shape_of())
    settings = [
        DrawSettings(
            chance.choice([0, 0.3, 1, 2.5]),
            chance.choice([0.7, 1]),
            chance.choice([1, 0.95, 0.5, 0.01]),
            chance.choice([0, 0, 0.05, 1]),
            chance.getrandbits(32),
        )
        for _ in range(48)
    ]
    padded = torch.randn(48, vocabulary + 24) * 3
    padded[::2] = padded[::2].round()  # ties
    padded[::3, ::5] = -torch.inf
    padded[:, vocabulary:] = 100
    padded[0, 5], padded[1, 7], padded[2] = torch.nan, torch.inf, -torch.inf
    expected = TWIN.sampling.draw(padded[:, :vocabulary], draw_table(settings, CPU))
    found = ops.sampling.draw(
        padded.to(ops.device)[:, :vocabulary], draw_table(settings, ops.device)
    )
    assert found.tolist() == expected.tolist()
    assert [token == NO_TOKEN for token in found.tolist()] == [True] * 3 + [False] * 45


@pytest.mark.parametrize(("vocabulary", "listed"), [(50, 20), (300, 300), (40011, 20)])
def test_scores_match(launcher, vocabulary, listed):
    ops, logits = CudaOps(launcher, shape_of()), torch.randn(3, vocabulary + 5) * 4
    logits[1, ::1024] += 30  # all of the likeliest in one thread's share
    logits[2, 7:] = -torch.inf
    chosen = torch.tensor([3, 0, 9], dtype=torch.int32)

    def scores(ops):
        table = ops.sampling.score(
            logits.to(ops.device)[:, :vocabulary], chosen.to(ops.device), listed
        )
        return Scores(table, [listed] * 3).wait()

    for ours, twins in zip(scores(ops), scores(TWIN), strict=True):
        assert ours.logprob == pytest.approx(twins.logprob, abs=2e-5)
        assert [*dict(ours.top)] == [*dict(twins.top)]
        assert dict(ours.top) == pytest.approx(dict(twins.top), abs=2e-5)


def test_shaping_matches_on_a_large_vocabulary(launcher):
    ops, size = CudaOps(launcher, shape_of()), 40011
    classes = SimpleNamespace(xtc_exempt=(torch.rand(size) < 0.3).numpy())
    settings = [
        SamplerSettings(top_p=0.95, min_p=0.01, max_temp=1.5, min_temp=0.5, xtc_probability=1),
        SamplerSettings(temperature=3, top_p=0.7, xtc_probability=1, xtc_threshold=0.0005),
        SamplerSettings(temperature=0.5, temperature_last=True, top_a=0.01, smoothing_factor=0.05),
    ]
    rows, logits = [Row(each, None) for each in settings], torch.randn(3, size) * 4
    found, expected = (
        Shaper(each.sampling, classes).logprobs(logits.to(each.device), rows).exp().cpu()
        for each in (ops, TWIN)
    )
    assert (found - expected).abs().sum(1).max() < 1e-4


def test_mask_matches(launcher):
    ops, logits = CudaOps(launcher, shape_of()), torch.randn(4, 1120)
    table = torch.randint(-(2**31), 2**31, (2, 36), dtype=torch.int32)
    table[:, -1] = torch.tensor([3, 1])
    found = moved(logits, ops.device)
    ops.sampling.mask(found[:, :1100], table.to(ops.device))
    TWIN.sampling.mask(logits[:, :1100], table)
    assert logits.isinf().any()
    assert torch.equal(found.cpu(), logits)
