"""Sliding-window layers that hold only their window, against the same with a whole cache."""

from dataclasses import replace

import pytest
import torch

from backends.engine.scheduling.groups import cache_groups
from backends.engine.scheduling.kv_cache import KVCacheManager
from backends.engine.scheduling.pages import PAGE_SIZE, PagePool
from backends.engine.scheduling.scheduler import Scheduler
from backends.engine.scheduling.sequence import Append, Sequence
from backends.exl2.executor.loader import load
from common.protocol.generation import GenerationRequest
from common.protocol.loading import LoadOptions
from common.protocol.sampling import SamplerSettings
from tests.backends.engine.harness import Bench
from tests.backends.exl2.factories import FIXTURES, error
from tests.backends.exl2.model.test_decoder import SETUPS

IDS = torch.randint(4, 1000, (900,), generator=torch.Generator().manual_seed(0)).tolist()
GEMMA = LoadOptions(FIXTURES / "random-gemma2", max_seq_len=1024, chunk_size=256)


def logits_of(options, device):
    """The logits of every token. The last 20 take a step each."""
    runner, info, _ = load(options, devices=[torch.device(device)])
    cache = KVCacheManager(PagePool(info.cache_size // PAGE_SIZE), cache_groups(info))
    scheduler, logits = Scheduler(cache, info.chunk_size, 1), []
    scheduler.add(sequence := Sequence(IDS[:-20], limit=len(IDS)))
    while sequence.computed < len(IDS):
        if sequence.computed == sequence.length:
            scheduler.update(sequence, Append(IDS[sequence.length]))
        step = replace(scheduler.schedule(), caches_only=False)
        logits.append(runner.logits(runner.execute(step, None)))
        scheduler.launched(step)
    return torch.cat(logits), info


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("mode", ["FP16", "Q6"])
def test_logits_are_those_of_a_whole_cache(setup, mode):
    device, kernel, bound = setup
    options = replace(GEMMA, kernel=kernel, cache_mode=mode)
    found, info = logits_of(options, device)
    expected, whole = logits_of(replace(options, window_cache_size=1024), device)
    assert (info.window_cache_size, whole.window_cache_size) == (512, 0)
    assert info.cache_bytes / whole.cache_bytes == (1040 + 528) / 2080
    # exllamav2 sums with atomics, so it never gives the same bits twice.
    assert error(found, expected) <= (bound if kernel == "exllamav2" else 0)


def test_a_chat_is_answered_from_the_cache_as_it_is_when_read_whole():
    def replies(options):
        bench = Bench(*load(options, devices=[torch.device("cpu")]))
        sampler = SamplerSettings(temperature=0, ban_eos_token=True)
        prompts = IDS[:800], IDS[:860], IDS[:860], IDS[:805] + IDS[:30]
        results = [bench.run(GenerationRequest(prompt, sampler, 8))[0] for prompt in prompts]
        return [(result.ids, result.finish.cached_tokens) for result in results]

    found = replies(GEMMA)
    assert [cached for _, cached in found] == [0, 800, 848, 800]
    assert found == replies(replace(GEMMA, window_cache_size=1024))
