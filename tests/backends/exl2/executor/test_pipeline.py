"""Prompts on a layer split: the same results as on one device, with the devices side by side."""

import random
from array import array
from dataclasses import replace

import pytest
import torch

from backends.engine.scheduling.step import Chunk, ChunkStates, SchedulerOutput
from backends.engine.transfer import Download
from backends.exl2.executor import micro_batches as cutting
from backends.exl2.executor.loader import load
from backends.exl2.executor.micro_batches import LEAST_ROWS, micro_batches
from backends.exl2.memory.plan import GIB
from backends.exl2.model.decoder import Stage
from common.protocol.generation import GenerationRequest
from common.protocol.loading import LoadOptions
from common.protocol.sampling import SamplerSettings
from tests.backends.engine.harness import Bench
from tests.backends.exl2.factories import FIXTURES, chunk_of, error, step_of

GREEDY = SamplerSettings(temperature=0, ban_eos_token=True)


def whole_and_halved(name, device="cpu", **settings):
    device = torch.device(device)
    whole = load(LoadOptions(FIXTURES / name, **settings), devices=[device])
    halves = whole.info.weight_bytes / GIB / 2, 1
    split = load(LoadOptions(FIXTURES / name, gpu_split=halves, **settings), devices=[device] * 2)
    assert split.info.split == "layer"
    return whole, split


def tokens_of(*steps):
    return [
        (chunk.sequence_id, position, token, chunk.last and position + 1 == chunk.end)
        for step in steps
        for chunk in step.chunks
        for position, token in zip(range(chunk.start, chunk.end), chunk.ids, strict=True)
    ]


def test_pieces_have_a_steps_tokens_in_order_and_only_the_last_is_short():
    rng = random.Random(0)
    for _ in range(100):
        chunks = []
        for index in range(rng.randint(1, 6)):
            start, size = rng.randrange(99), rng.choice([1, 5, 511, 512, rng.randint(1, 2000)])
            ids, states = array("i", range(size)), rng.choice([None, None, ChunkStates(0, {})])
            chunks.append(Chunk(index, start, start + size, ids, array("i"), True, states=states))
        pieces = micro_batches(step := SchedulerOutput(tuple(chunks)), rng.randint(1, 4))
        assert tokens_of(*pieces) == tokens_of(step)
        assert all(len(tokens_of(piece)) >= LEAST_ROWS for piece in pieces[:-1])
        kept = [chunk for piece in pieces for chunk in piece.chunks]
        assert all(chunk in kept for chunk in chunks if chunk.states)


@pytest.mark.parametrize(
    ("device", "kernel", "rows", "bound"),
    [
        ("cpu", "torch", 16, 1e-5),
        pytest.param("cuda:0", "cuda", LEAST_ROWS, 5e-3, marks=pytest.mark.gpu),
    ],
)
def test_a_step_in_pieces_gives_the_same_logits(device, kernel, rows, bound, monkeypatch):
    monkeypatch.setattr(cutting, "LEAST_ROWS", rows)
    ids = random.Random(0).choices(range(1000), k=4 * rows)
    sizes = {"max_seq_len": 2048, "cache_size": 8192, "kernel": kernel}
    chunks = [
        chunk_of(ids, 0, end, range(100 * index, 100 * index + 100))._replace(states=None)
        for index, end in enumerate([1, rows + 3, 3 * rows - 7, 5])
    ]
    expected, found = (
        runner.logits(runner.execute(step_of(*chunks), None))
        for runner, *_ in whole_and_halved("random-qwen2", device, **sizes)
    )
    assert len(micro_batches(step_of(*chunks), 2)) == 4
    assert error(found, expected) < bound


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_launches_all_pieces_without_waiting_for_a_gpu():
    _, (runner, *_) = whole_and_halved("random-qwen2", "cuda:0", max_seq_len=2048)
    step = step_of(chunk_of([1] * 2048, 0, 2048, range(128))._replace(states=None))
    expected = runner.execute(step, None).clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = runner.execute(step, None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(found, expected)


@pytest.fixture
def clock(monkeypatch):
    """Gives each stage a timeline, on which a row takes a tick, as a GPU's stream would.

    The host takes no time, but a stage starts only once the host has launched it, and its input
    has been sent. The host waits for what it downloads.
    """

    class Clock:
        host = latest = received = 0
        spans = {}  # noqa: RUF012 - by stage, when it worked

    def forward(stage, incoming, batch, *more, real=Stage.forward):
        own = Clock.spans.setdefault(id(stage.layers), [range(0)])
        start = max(Clock.host, Clock.received, own[-1].stop)
        own.append(range(start, start + len(batch.ids)))
        Clock.latest = own[-1].stop
        return real(stage, incoming, batch, *more)

    def send(download, tensor, real=Download.__init__):
        is_filler = not tensor.is_floating_point() and not tensor.any()  # nothing was sampled
        download.sent = 0 if is_filler else Clock.latest
        real(download, tensor)

    def receive(download, device, real=Download.to):
        Clock.received = download.sent
        return real(download, device)

    def wait(download, real=Download.wait):
        Clock.host = max(Clock.host, download.sent)
        return real(download)

    monkeypatch.setattr(Stage, "forward", forward)
    for name, method in {"__init__": send, "to": receive, "wait": wait}.items():
        monkeypatch.setattr(Download, name, method)
    return Clock


@pytest.mark.parametrize(("beside_a_reply", "gain"), [(False, 16 / 9), (True, 1.55)])
def test_the_devices_read_a_prompt_at_the_same_time(beside_a_reply, gain, clock, monkeypatch):
    monkeypatch.setattr(cutting, "LEAST_ROWS", 64)
    settings = {"max_seq_len": 1024, "chunk_size": 256, "kernel": "torch"}
    _, (runner, info, _) = whole_and_halved("random-qwen2", **settings)
    bench = Bench(runner, replace(info, idle_chunk_size=256))
    if beside_a_reply:
        bench.submit(GenerationRequest([1, 2], GREEDY, 4))
        bench.engine.step()
    bench.run(GenerationRequest([*range(3, 515)], GREEDY, 1))

    first, second = clock.spans.values()
    assert all(late.start >= early.stop for early, late in zip(first, second, strict=True))
    assert sum(map(len, first + second)) / clock.host == pytest.approx(gain, abs=0.05)
