"""The move of keys and values, against those that are stored at their new positions afresh."""

from array import array

import pytest
import torch

from backends.engine.scheduling.pages import PAGE_SIZE
from backends.engine.scheduling.step import Shift
from backends.exl2.executor.context_shift import shift_caches
from backends.exl2.executor.loader import load
from backends.exl2.kernels.batch import Batch, pack
from backends.exl2.kernels.torch_ops import TorchOps, turn
from backends.exl2.spec.cache import CacheFormat
from backends.exl2.spec.parameters import Attention, Rotation
from common.protocol.generation import GenerationRequest
from common.protocol.loading import LoadOptions
from common.protocol.sampling import SamplerSettings
from tests.backends.engine.harness import Bench, tiny_tokenizer
from tests.backends.exl2.config.test_families import save_random
from tests.backends.exl2.factories import FIXTURES, chunk_of, error, shape_of

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
HEAD_DIM, DISTANCE, PAGES = 64, 21, [3, 0, 7, 5, 1, 6, 2, 4]
FREQUENCIES = shape_of().ropes[0].frequencies
ROTATIONS = {
    "halves": Rotation(FREQUENCIES(64)),
    "interleaved, partial, with a gain": Rotation(FREQUENCIES(32), True, 1.3),
    "none": Rotation(torch.empty(0)),
}


def stored(qkv, bits, rotation, device):
    """A layer whose `PAGES` hold those tokens."""
    ops, form = TorchOps(device, torch.half), CacheFormat(HEAD_DIM, bits)
    length, dtype = form.vector(torch.half)
    caches = torch.zeros(2, len(PAGES) * PAGE_SIZE, 2, length, dtype=dtype, device=device)
    rotation = rotation._replace(frequencies=rotation.frequencies.to(device))
    layer = Attention(*caches, form, 2, rotation, 1.0)
    packed, spans = pack([chunk_of([0] * len(qkv), 0, len(qkv), PAGES)], len(qkv), spare_page=0)
    batch = Batch.unpack(torch.from_numpy(packed).to(device), len(qkv), spans)
    ops.store(qkv.to(device), layer, batch)
    return layer, batch.slots


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rotation", ROTATIONS.values(), ids=ROTATIONS)
@pytest.mark.parametrize(("bits", "bound"), [(16, 1e-3), (8, 0.012), (6, 0.05), (4, 0.18)])
def test_a_move_in_place_gives_what_a_fresh_store_does(device, rotation, bits, bound):
    qkv = torch.randn(128, 6 * HEAD_DIM, generator=torch.Generator().manual_seed(0)).half()
    layer, slots = stored(qkv, bits, rotation, torch.device(device))
    fresh, _ = stored(torch.cat([qkv[:16], qkv[16 + DISTANCE :]]), bits, rotation, slots.device)
    untouched = torch.cat([slots[:16], slots[96:]])
    before = layer.keys[untouched]

    sources, targets = array("i", PAGES[2:]), array("i", PAGES[1:6])
    shift = Shift(chunk_of([], 0, 16, PAGES), sources, targets, DISTANCE)
    shift_caches([layer], shift, at_once=24 * layer.kv_heads * layer.head_dim)
    found, expected = (it.format.decode(it.keys[slots[:96]], torch.half) for it in (layer, fresh))
    assert error(found, expected) < bound
    assert torch.equal(layer.values[slots[:96]], fresh.values[slots[:96]])
    assert torch.equal(layer.keys[untouched], before)


def test_a_move_turns_only_the_rope_key_of_a_latent():
    latents = torch.randn(len(PAGES) * PAGE_SIZE, 1, 96)
    before, rotation = latents.clone(), Rotation(FREQUENCIES(32), True)
    layer = Attention(latents, latents, CacheFormat(96), 2, rotation, 1.0, latent_rank=64)
    shift = Shift(chunk_of([], 0, 16, PAGES), array("i", [2]), array("i", [0]), 32)
    shift_caches([layer], shift, at_once=24 * layer.kv_heads * layer.head_dim)
    assert error(latents[:16], turn(before[32:48], rotation, torch.tensor([-32]))) < 1e-6


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["FP16", "Q4"])
def test_a_model_counts_on_through_shifts_of_a_full_cache(device, mode):
    options = LoadOptions(FIXTURES / "tiny-chat-4.5bpw", 256, cache_mode=mode, chunk_size=64)
    runner, info, _ = load(options, devices=[torch.device(device)])
    bench, found = Bench(runner, info), []
    for first in (100, 105, 110):
        text = "1, 2, 3, " + "".join(f"{number}, " for number in range(first, first + 45))
        ids = tiny_tokenizer().encode(text.rstrip())
        ask = GenerationRequest(ids, SamplerSettings(temperature=0), 6, context_shift=True)
        (result,) = bench.run(ask)
        assert result.text.startswith(f" {first + 45},")
        found.append(result.finish.cached_tokens / len(ids))
    assert min(found[1:]) > 0.7


def test_learned_positions_allow_no_shift(tmp_path):
    save_random(tmp_path, "GPT2LMHeadModel")
    assert load(LoadOptions(tmp_path), devices=[torch.device("cpu")]).info.most_shifts == 0
