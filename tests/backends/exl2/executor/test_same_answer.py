"""A request's logprobs among other traffic, to the bit."""

import random
from array import array

from backends.engine.scheduling.step import Chunk
from backends.exl2.executor.micro_batches import invariant_parts
from tests.backends.exl2.factories import step_of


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
