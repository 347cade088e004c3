"""A request's logprobs among other traffic, to the bit."""

import random
from array import array

import pytest

from backends.engine.scheduling.step import Chunk
from backends.exl2.executor.loader import load
from backends.exl2.executor.micro_batches import invariant_parts
from common.protocol.generation import GenerationRequest
from common.protocol.loading import LoadOptions
from common.protocol.sampling import SamplerSettings
from tests.backends.engine.harness import Bench
from tests.backends.exl2.factories import FIXTURES, step_of

SEEDED = SamplerSettings(seed=1, ban_eos_token=True)


def rows_of(step):
    return sum(chunk.size for chunk in step.chunks)


def test_no_chunk_that_gives_a_token_shares_a_long_step():
    rng = random.Random(0)
    for _ in range(200):
        sizes = rng.choices([1, 1, 1, 7, 16, 40, 64, 200], k=rng.randint(1, 12))
        sampled, none = rng.randint(0, len(sizes)), array("i")
        step = step_of(*(Chunk(i, 0, n, none, none, i < sampled) for i, n in enumerate(sizes)))
        parts = invariant_parts(step, 64)
        assert tuple(chunk for part in parts for chunk in part.chunks) == step.chunks
        for part in parts:
            if any(chunk.last and chunk.size <= 64 for chunk in part.chunks):
                assert rows_of(part) <= 64
        assert len(parts) == 1 or rows_of(step) > 64
        assert sum(not part.chunks[-1].last for part in parts) <= 1
        assert invariant_parts(step, 0) == [step]


def bench_of(**settings):
    sizes = {"max_seq_len": 2048, "cache_size": 16384, "chunk_size": 1024}
    return Bench(*load(LoadOptions(FIXTURES / "tiny-chat-4.5bpw", **sizes, **settings)))


def request_of(prompt, tokens=24):
    return GenerationRequest(prompt, SEEDED, tokens, logprobs=0)


def among_others(bench, request, rng):
    """Its tokens, while a new prompt comes at every step."""
    group = None
    while not (group and bench.results[group, 0].finish):
        bench.submit(request_of(rng.choices(range(3, 99), k=rng.randint(1, 900)), 4))
        group = group or bench.submit(request)
        bench.engine.step()
    bench.finish()
    return bench.results[group, 0].tokens


@pytest.mark.gpu
def test_a_cached_prompt_gets_the_same_reply_among_long_prompts():
    bench, rng = bench_of(), random.Random(0)
    (alone,) = bench.run(request := request_of(rng.choices(range(3, 99), k=700)))
    assert among_others(bench, request, rng) == alone.tokens


@pytest.mark.gpu
def test_a_deterministic_chat_goes_on_alike_whatever_is_cached_or_served():
    bench, rng = bench_of(deterministic=True), random.Random(0)
    prompt = rng.choices(range(3, 99), k=700)
    (first,) = bench.run(request_of(prompt, 40))
    turn = request_of([*prompt, *first.ids, *rng.choices(range(3, 99), k=600)])
    (cold,) = bench_of(deterministic=True).run(turn)
    assert among_others(bench, turn, rng) == cold.tokens
