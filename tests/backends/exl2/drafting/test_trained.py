"""A tiny Qwen3.5 whose MTP head has learnt to guess it. See the fixture's make.py."""

import random
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from backends.engine.speculation import head_proposer
from backends.exl2.conversion.calibrated import calibrate
from backends.exl2.conversion.quantise import quantise_model
from backends.exl2.conversion.source import read_source
from backends.exl2.formats.checkpoint import Checkpoint
from common.protocol.generation import GenerationRequest
from common.protocol.loading import LoadOptions, Speculation, TierOptions
from common.protocol.sampling import SamplerSettings
from common.tokenization.tokenizer import Tokenizer
from tests.backends.exl2.drafting import support
from tests.backends.exl2.drafting.support import TRAINED

SYMBOLS, LETTERS = range(32, 45), "abcdefghijklm"  # their ids, and their texts
GREEDY = SamplerSettings(temperature=0)
OPTIONS = LoadOptions(TRAINED, 256, speculation=Speculation(most_tokens=3, mtp=True))
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def bench_for(options, device="cpu"):
    return support.bench_for(options, device, tokenizer=Tokenizer(TRAINED))


def acceptance(folder=TRAINED, device="cpu", **settings):
    bench, rng = bench_for(replace(OPTIONS, folder=folder, **settings), device), random.Random(0)
    requests = [GenerationRequest(rng.choices(SYMBOLS, k=20), GREEDY, 12) for _ in range(12)]
    ends = [result.finish for at in (0, 4, 8) for result in bench.run(*requests[at : at + 4])]
    accepted = sum(end.accepted_guesses for end in ends)
    return accepted / (accepted + sum(end.rejected_guesses for end in ends))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_nearly_every_guess_is_right(device, quantize):
    assert acceptance(device=device, quantize=quantize) > 0.95


def test_guesses_fall_to_chance_if_the_inputs_are_swapped(tmp_path):
    folder = shutil.copytree(TRAINED, tmp_path / "swapped")
    tensors = load_file(TRAINED / "model.safetensors")
    tensors["mtp.fc.weight"] = tensors["mtp.fc.weight"].roll(64, dims=1)
    save_file(tensors, folder / "model.safetensors")
    assert acceptance(folder) < 0.15


def test_guesses_fall_to_chance_if_the_tokens_are_shifted(monkeypatch):
    def own_ids(chunk, sequence):
        return chunk.ids if min(chunk.ids) >= 0 else sequence.tokens[chunk.start : chunk.end]

    monkeypatch.setattr(head_proposer, "_next_ids", own_ids)
    assert acceptance() < 0.15


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["quick", "calibrated"])
def test_a_conversion_keeps_the_head(method, device, tmp_path):
    if method == "quick":
        quantise_model(TRAINED, folder := tmp_path / "exl2", bits=6)
    else:
        (text := tmp_path / "text.txt").write_text(
            "".join(random.Random(0).choices(LETTERS, k=200))
        )
        calibrate(read_source(TRAINED), folder := tmp_path / "exl2", 6, 6, text)
    assert "mtp.fc.q_weight" in Checkpoint(folder, {})
    assert acceptance(folder, device) > 0.9


def random_group(rng, stems):
    """A request, or its choices, which may share a prefix, go back, or have a negative prompt."""
    prompt = rng.choice(stems)[: rng.choice([16, 64, 90, 150])] + rng.choices(SYMBOLS, k=2)
    sampler = SamplerSettings(temperature=rng.choice([0, 1, 4]), allowed_tokens=frozenset(SYMBOLS))
    sampler = replace(sampler, presence_penalty=rng.choice([0, 20]))  # which the head ignores
    banned = "".join(rng.sample(LETTERS, 2))
    extras = [{}, {"banned_strings": (banned,)}, {"cfg_scale": 2, "negative_prompt": prompt[:9]}]
    request = GenerationRequest(prompt, sampler, rng.randint(1, 50), **rng.choice(extras))
    seeds = rng.sample(range(99), rng.choice([1, 1, 2]))
    return [replace(request, sampler=replace(sampler, seed=seed)) for seed in seeds]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(2))
def test_replies_are_the_same_as_without_it(seed, device):
    rng = random.Random(seed)
    stems = [rng.choices(SYMBOLS, k=150) for _ in range(3)]
    groups = [random_group(rng, stems) for _ in range(10)]
    # On a GPU, only this setting keeps the bits through a preemption, with or without guesses.
    exact = replace(OPTIONS, quantize="int8", deterministic=True) if device != "cpu" else OPTIONS
    plain = bench_for(replace(exact, cache_size=4096, speculation=Speculation(mtp=False)), device)
    tight = bench_for(replace(exact, max_batch_size=4, tiers=TierOptions(1 << 24)), device)
    if seed % 2:
        tight.runner.overlaps = lambda step: True  # as on a GPU
    for bench in plain, tight:
        for wave in groups, groups[:4]:
            for group in wave:
                bench.submit(*group)
            bench.finish()
    assert not tight.failures
    assert {at: it.ids for at, it in tight.results.items()} == {
        at: it.ids for at, it in plain.results.items()
    }
    ends = [result.finish for result in tight.results.values()]
    for count in "accepted_guesses", "rejected_guesses", "cached_tokens", "restored_tokens":
        assert any(getattr(end, count) for end in ends), count
    assert tight.engine.stats().preemptions


def test_a_head_that_fails_costs_only_its_guesses(monkeypatch, warnings):
    request = GenerationRequest([*SYMBOLS], GREEDY, 6)
    bench = bench_for(OPTIONS)
    (expected,) = bench.run(request)
    monkeypatch.setattr(bench.draft, "advance", lambda *arguments: 1 / 0)
    assert bench.run(request)[0].ids == expected.ids
    assert "The draft head failed" in warnings[-1]
