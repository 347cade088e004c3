"""Real models' pages through the tiers, with real threads."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from backends.engine.scheduling.pages import PAGE_SIZE
from backends.exl2.executor import page_copier
from backends.exl2.executor.loader import load
from backends.exl2.executor.page_copier import TensorCopier
from backends.exl2.memory.plan import GIB
from common.protocol.generation import GenerationRequest
from common.protocol.loading import DraftOptions, LoadOptions, Speculation, TierOptions
from common.protocol.sampling import SamplerSettings
from tests.backends.engine.harness import Bench
from tests.backends.exl2.factories import FIXTURES

TINY = LoadOptions(FIXTURES / "tiny-chat-4.5bpw", max_seq_len=256)
GREEDY = SamplerSettings(temperature=0, ban_eos_token=True)
HOST = TierOptions(host_bytes=GIB)
CPU = torch.device("cpu")
on_each_device = pytest.mark.parametrize(
    "device", [CPU, pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu)], ids=str
)


def bench_of(options, *devices):
    runner, info, draft = load(options, devices=devices or [CPU])
    return Bench(runner, info, draft, options.speculation, movers=runner.movers)


def ask(bench, seed, length=200):
    prompt = random.Random(seed).choices(range(4, 1000), k=length)
    return bench.run(GenerationRequest(prompt, GREEDY, 3, logprobs=5))[0]


@on_each_device
@pytest.mark.parametrize("pins", [True, False], ids=["pinned", "unpinned"])
@pytest.mark.parametrize("seed", range(4))
def test_a_page_comes_back_bit_for_bit_and_no_other_changes(
    seed, pins, device, monkeypatch, warnings
):
    def empty(*sizes, pin_memory=False, **rest):
        if pin_memory and not pins:
            raise RuntimeError("CUDA error: out of memory")
        return real_empty(*sizes, pin_memory=pin_memory, **rest)

    real_empty, chance, caches = torch.empty, random.Random(seed), []
    monkeypatch.setattr(torch, "empty", empty)
    if not pins:  # even a CPU's copier then asks for pinned memory, and is refused
        buffers = page_copier._host_buffers
        asked = iter([True, False])
        monkeypatch.setattr(
            page_copier, "_host_buffers", lambda size, pinned: buffers(size, next(asked))
        )
    monkeypatch.setattr(page_copier, "BATCH_BYTES", 1 << 20)
    dtype, vector = chance.choice([(torch.half, 64), (torch.uint8, 36), (torch.uint8, 52)])
    for layers in chance.choices([1, 3], k=chance.choice([1, 2])):  # a stage for each device
        shape = 2 * layers, 20 * PAGE_SIZE, 3, vector * dtype.itemsize
        caches += torch.randint(256, shape, dtype=torch.uint8, device=device).view(dtype).unbind()

    def pages():  # as bytes, since random bits are often NaN
        pieces = [each.view(torch.uint8).view(20, -1) for each in caches]
        return torch.cat(pieces, dim=1).cpu().numpy()

    copier, expected = TensorCopier(caches), pages()
    sources, targets = chance.sample(range(20), 7), chance.sample(range(20), 7)
    copier.read(sources, data := np.empty((7, copier.page_bytes), np.uint8))
    assert np.array_equal(data, expected[sources])
    copier.write(targets, data)
    expected[targets] = data
    assert np.array_equal(pages(), expected)
    scratch = copier.scratch(7)  # as the disk reads them
    scratch[:] = expected[targets] = data[::-1]
    copier.write(targets, scratch)
    assert np.array_equal(pages(), expected)
    assert ["cannot be pinned" in each for each in warnings] == ([] if pins else [True])


@pytest.mark.gpu
def test_a_copy_waits_for_the_steps_before_it_and_reaches_the_end_of_a_vast_cache():
    size = min(torch.cuda.mem_get_info()[0] // GIB - 2, 36)  # beyond 2**32 words, if there is room
    caches = torch.zeros(size, 1 << 19, 1024, dtype=torch.half, device="cuda")
    copier, last = TensorCopier(caches.unbind()), (1 << 19) // PAGE_SIZE - 1
    for _ in range(20):
        caches += 1
    copier.fence()()
    copier.read([last], data := np.empty((1, copier.page_bytes), np.uint8))
    assert (data.view(np.half) == 20).all()
    copier.write([last - 1], np.zeros_like(data))
    assert caches[:, -3 * PAGE_SIZE :: PAGE_SIZE, 0].tolist() == [[20, 0, 20]] * size


@on_each_device
@pytest.mark.parametrize(
    ("options", "devices"),
    [
        (TINY, 1),
        (replace(TINY, cache_mode="Q4", gpu_split=(0.001, 1)), 2),
        (replace(TINY, cache_mode="Q4", tensor_parallel=True), 2),
        (replace(TINY, folder=FIXTURES / "random-gemma2", max_seq_len=768, chunk_size=256), 1),
        (replace(TINY, folder=FIXTURES / "random-mistral", max_seq_len=768, chunk_size=256), 1),
    ],
    ids=["plain", "quantised and split", "by tensor", "some layers slide", "all layers slide"],
)
def test_a_chat_that_comes_back_has_the_logprobs_of_its_first_read(
    options, devices, device, tmp_path
):
    if "mistral" in options.name:
        config = shutil.copytree(options.folder, tmp_path / "model") / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"sliding_window": 32}))
        options = replace(options, folder=config.parent)
    bench, length = (
        bench_of(replace(options, tiers=HOST), *[device] * devices),
        options.max_seq_len - 20,
    )
    assert len(bench.runner.stages) == devices
    assert len(bench.runner.movers) == 1 + (options.max_seq_len > 256)
    first, _, again = (ask(bench, seed, length) for seed in (0, 1, 0))
    assert again.finish.cached_tokens == length // PAGE_SIZE * PAGE_SIZE
    assert again.finish.restored_tokens["host"] >= length - 3 * PAGE_SIZE
    assert again.tokens == first.tokens


@on_each_device
def test_logprobs_stay_within_rounding_in_a_crowd_that_is_preempted(device):
    chance, options = random.Random(0), replace(TINY, chunk_size=256)
    chats = [chance.choices(range(4, 1000), k=chance.randint(60, 120)) for _ in range(4)]
    # With one token allowed, no near tie can send two replies different ways.
    sampler = SamplerSettings(allowed_tokens=frozenset({500}))
    requests = [GenerationRequest(chat, sampler, 18, logprobs=0) for chat in chats * 2]
    crowded = bench_of(replace(options, tiers=HOST), device)
    found = crowded.run(*requests)
    assert crowded.engine.stats().preemptions and any(it.finish.restored_tokens for it in found)
    expected = bench_of(replace(options, cache_size=2048), device).run(*requests[:4]) * 2
    gaps = [
        abs(ours.score.logprob - theirs.score.logprob)
        for results in zip(found, expected, strict=True)
        for ours, theirs in zip(*(it.tokens for it in results), strict=True)
    ]
    assert max(gaps) < (1e-3 if device == CPU else 0.1)


def test_a_draft_model_guesses_as_well_for_a_chat_that_has_come_back(monkeypatch):
    monkeypatch.setattr("backends.exl2.memory.load_plan.could_pay", lambda share: True)
    speculation = Speculation(DraftOptions(TINY.folder))
    runner, info, draft = load(replace(TINY, speculation=speculation, tiers=HOST), devices=[CPU])
    info = replace(info, draft=replace(info.draft, weight_bytes=1))
    bench = Bench(runner, info, draft, speculation, movers=runner.movers)
    prompts = [random.Random(seed).choices(range(4, 1000), k=200) for seed in (0, 1, 0)]
    *_, again = (bench.run(GenerationRequest(prompt, GREEDY, 12))[0] for prompt in prompts)
    finish = again.finish  # the model drafts for itself, so only a wrong page would make it err
    assert finish.restored_tokens and finish.accepted_guesses and not finish.rejected_guesses


def test_shifted_pages_reach_no_tier(tmp_path):
    options = replace(TINY, tiers=TierOptions(GIB, tmp_path, GIB))
    chat = random.Random(0).choices(range(4, 1000), k=230)
    cut = GenerationRequest(chat[:32] + chat[70:], GREEDY, 3, logprobs=5)
    bench = bench_of(options)
    bench.run(replace(cut, prompt=chat, context_shift=True))
    assert bench.run(replace(cut, context_shift=True))[0].finish.cached_tokens > 100
    ask(bench, 1, 250)
    (exact,) = bench.run(cut)
    assert exact.finish.restored_tokens == {"host": 32} and exact.finish.cached_tokens == 32


def test_a_model_on_the_cpu_has_no_tiers_unless_they_are_asked_for():
    assert load(TINY, devices=[CPU]).runner.movers == []


@pytest.mark.gpu
def test_a_model_on_a_gpu_has_a_host_tier():
    (mover,) = load(TINY, devices=[torch.device("cuda", 0)]).runner.movers
    assert mover.tiers.host and not mover.tiers.disk


def test_the_disk_serves_only_a_model_whose_pages_would_be_the_same(tmp_path):
    folder = shutil.copytree(FIXTURES / "tiny-chat-fp16", tmp_path / "model")
    options = replace(TINY, folder=folder, tiers=TierOptions(0, tmp_path, GIB))

    def cached(*devices, **settings):
        bench = bench_of(replace(options, **settings), *devices)
        result = ask(bench, 0, 40)
        bench.engine.flush()
        return result.finish.cached_tokens

    assert cached() == 0
    assert cached(CPU, CPU, gpu_split=(0.006, 1), max_seq_len=512, chunk_size=256) == 32
    assert cached(CPU, CPU, tensor_parallel=True) == 0
    others = {"cache_mode": "Q8", "rope_scale": 2, "rope_alpha": 2, "quantize": "int8"}
    others["fp16_sums"] = True
    assert {key: cached(**{key: value}) for key, value in others.items()} == dict.fromkeys(
        others, 0
    )
    assert cached(max_seq_len=2048) == 0  # beyond the model's own, so RoPE is stretched
    weights = next(folder.glob("*.safetensors"))
    shutil.copy2(FIXTURES / "tiny-chat-fp16" / weights.name, weights)  # the same size and mtime
    assert cached() == 0


def test_a_folder_that_cannot_be_used_costs_only_the_disk_cache(tmp_path, warnings):
    (tmp_path / "file").touch()
    options = replace(TINY, tiers=TierOptions(0, tmp_path / "file", GIB))
    assert load(options, devices=[CPU]).runner.movers == []
    assert "memory.disk_cache_dir cannot be used" in warnings[-1]
