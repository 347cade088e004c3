"""Gated DeltaNet's kernels against their twin, and the twin against the rule as it is written."""

from dataclasses import replace

import pytest
import torch

from backends.engine.scheduling.step import ChunkStates
from backends.exl2.config.architecture import Activation, DeltaShape
from backends.exl2.kernels.batch import Batch, BatchLayout, pack
from backends.exl2.kernels.cuda.ops import CudaOps
from backends.exl2.kernels.cuda.sums import Sums
from backends.exl2.kernels.torch_ops import TorchOps
from backends.exl2.spec.parameters import Norm, Recurrence
from tests.backends.exl2.factories import chunk_of, error, shape_of
from tests.backends.exl2.kernels.conftest import LAUNCHERS

SMALL = DeltaShape(key_heads=2, value_heads=6, key_dim=32, value_dim=32, taps=4)
# A reply, one with draft tokens, a first chunk that is shorter than the convolution, and a prompt
# with a checkpoint. The first and the last go on from one state.
CHUNKS = [
    (32, 33, ChunkStates(7, {33: 2})),
    (50, 53, ChunkStates(0, {51: 8, 52: 1, 53: 5})),
    (0, 2, ChunkStates(None, {2: 4})),
    (32, 51, ChunkStates(7, {48: 3, 51: 6})),
]


def batch_of(chunks, device, padding=0, prompts=0):
    """The last chunks are of so many `prompts`, however short."""
    chunks = [
        chunk_of([0] * e, s, e, range(99))._replace(states=own, in_prompt=at >= -prompts)
        for at, (s, e, own) in enumerate(chunks, -len(chunks))
    ]
    rows = sum(chunk.size for chunk in chunks) + padding
    packed, spans = pack(chunks, rows, 0, layout := BatchLayout(recurrent=True))
    spans, most = ((), prompts) if padding else (spans, None)
    return Batch.unpack(torch.from_numpy(packed).to(device), rows, spans, layout, most)


def random_step(shape, device, chunks=CHUNKS, padding=0, prompts=0):
    """The arguments of `recur`. With `padding`, it has no spans, as in a graph."""
    batch, heads = batch_of(chunks, device, padding, prompts), shape.value_heads

    def random(*size):
        return torch.randn(size).to(device)

    states = random(10, sum(shape.state_parts))
    states[[1, 2, 3, 4, 5, 6, 8, 9]] = torch.nan  # nobody has written these
    weights = random(shape.taps, shape.channels), Activation.SILU, random(heads).mul(2).exp()
    layer = Recurrence(shape, states, *weights, random(heads), Norm(random(shape.value_dim), 1e-3))
    rows = len(batch.ids)
    return random(rows, shape.channels + shape.width).half(), random(rows, 2 * heads), layer, batch


@pytest.fixture
def ordered(launcher, monkeypatch):
    monkeypatch.setattr(launcher, "sums", Sums.ORDERED)


@pytest.mark.parametrize(
    ("shape", "padding"),
    [(SMALL, 0), (SMALL, 3), (DeltaShape(1, 1, 128, 128, 4), 0)],
    ids=["launched", "in a graph", "published heads"],
)
@pytest.mark.parametrize("launcher", LAUNCHERS[1:], indirect=True)
def test_the_kernels_match_their_twin(launcher, ordered, shape, padding):
    check(launcher, shape, CHUNKS, padding)


@pytest.mark.parametrize(("shape", "padding"), [(SMALL, 11), (DeltaShape(1, 1, 128, 128, 4), 0)])
@pytest.mark.parametrize("launcher", LAUNCHERS[1:], indirect=True)
def test_prompts_match_a_page_at_a_time(launcher, shape, padding):
    """The first that counts as a prompt has targets within a page, and so goes token by token."""
    chunks = [*CHUNKS[:3], (13, 163, ChunkStates(7, {48: 3, 163: 6}))]
    check(launcher, shape, chunks, padding, prompts=3)


@pytest.mark.parametrize("launcher", LAUNCHERS[1:], indirect=True)
@pytest.mark.parametrize(("sums", "first", "second"), [(Sums.ORDERED, 7, 8), (Sums.FP32, 16, 32)])
def test_a_token_gets_the_same_bits_where_chunks_may_be_cut(
    launcher, sums, first, second, monkeypatch
):
    monkeypatch.setattr(launcher, "sums", sums)
    whole = [(0, 40, ChunkStates(None, {40: 1}))]
    inputs, gates, layer, batch = random_step(SMALL, device := launcher.device, whole)
    ops, apart = CudaOps(launcher, shape_of()), []
    together = ops.recur(inputs, gates, layer, batch, None)
    for start, end, source, target in (
        (0, first, None, 2),
        (first, second, 2, 3),
        (second, 40, 3, 4),
    ):
        step = batch_of([(start, end, ChunkStates(source, {end: target}))], device, prompts=1)
        apart.append(ops.recur(inputs[start:end], gates[start:end], layer, step, None))
    assert torch.equal(together, torch.cat(apart))
    assert torch.equal(layer.states[1], layer.states[4])


@pytest.mark.parametrize("launcher", LAUNCHERS[1:], indirect=True)
def test_replies_get_the_same_bits_beside_a_prompt(launcher):
    inputs, gates, layer, mixed = random_step(SMALL, launcher.device, prompts=1)
    ops, replies = CudaOps(launcher, shape_of()), batch_of(CHUNKS[:3], launcher.device, padding=2)
    alone = ops.recur(inputs[:8], gates[:8], layer, replies, None)
    assert torch.equal(ops.recur(inputs, gates, layer, mixed, None)[:6], alone[:6])


@pytest.mark.gpu
@pytest.mark.parametrize("sums", [Sums.ORDERED, Sums.FP32])
def test_a_whole_chunk_in_the_largest_published_shape(gpu_launcher, sums, monkeypatch):
    monkeypatch.setattr(gpu_launcher, "sums", sums)
    chunks = [*CHUNKS[:3], (32, 1500, ChunkStates(7, {1408: 3, 1500: 6}))]
    check(gpu_launcher, DeltaShape(16, 64, 128, 128, 4), chunks, 0, prompts=int(sums == Sums.FP32))


def check(launcher, shape, chunks, padding, prompts=0):
    """Pages of prompts are multiplied in FP16, and other tokens in float32."""
    device = launcher.device
    inputs, gates, layer, batch = random_step(shape, device, chunks, padding, prompts)
    places = torch.randperm(shape.width, dtype=torch.int32).to(device) if padding else None
    twin = replace(layer, states=layer.states.clone())
    expected = TorchOps(device, torch.half).recur(inputs, gates, twin, batch, places)
    found = CudaOps(launcher, shape_of()).recur(inputs, gates, layer, batch, places)
    assert error(found, expected) < 1e-3
    assert error(layer.states[:9], twin.states[:9]) < (1e-3 if prompts else 1e-5)
    assert error(layer.states[[2, 8, 1, 5]], twin.states[[2, 8, 1, 5]]) < 1e-5
    assert layer.states[9].isnan().all()


def test_the_twin_gives_the_same_in_one_chunk_as_token_by_token():
    whole = [(0, 150, ChunkStates(None, {150: 1}))]
    inputs, gates, layer, batch = random_step(SMALL, "cpu", whole)
    gates[::7] *= 30  # decays to nothing, between slow ones
    ops, apart = TorchOps(torch.device("cpu"), torch.float32), []
    together = ops.recur(inputs, gates, layer, batch, None)
    for at in range(150):
        states = ChunkStates(2 + at % 2 if at else None, {at + 1: 3 - at % 2})
        step = batch_of([(at, at + 1, states)], "cpu")
        apart.append(ops.recur(inputs[at, None], gates[at, None], layer, step, None))
    assert error(together, torch.cat(apart)) < 1e-5
    assert error(layer.states[1], layer.states[2]) < 1e-5
