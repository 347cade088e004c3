"""The logits of each kind of head, as the engine runs it, against those of references.py."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from backends.engine.speculation.draft_sampler import DraftSampler
from backends.exl2.executor.head_runner import HeadRunner
from common.protocol.generation import GenerationRequest
from common.protocol.loading import TierOptions
from common.protocol.sampling import SamplerSettings
from tests.backends.exl2.config.test_families import IDS
from tests.backends.exl2.drafting.support import HEADS, bench_for
from tests.backends.exl2.factories import error

DEVICES = [pytest.param("cpu", 1e-4), pytest.param("cuda:0", 1e-2, marks=pytest.mark.gpu)]
# So hot that the shared random numbers mostly decide, and some guesses of a random head are right.
HOT = SamplerSettings(temperature=5, seed=0, allowed_tokens=frozenset(range(50, 60, 2)))


class Round(NamedTuple):
    tokens: list
    drafts: list
    logits: torch.Tensor


@pytest.fixture
def rounds(monkeypatch):
    """Each run of guesses that an engine makes."""
    found, steps, decode, logits = [], [], DraftSampler.decode, HeadRunner.logits

    def noting_logits(self, hidden):
        steps.append([*(result := logits(self, hidden))[:, :300].cpu().clone()])
        return result

    def noting_decode(self, counts, hidden):
        steps.clear()
        for request, own in (drafts := decode(self, counts, hidden)).items():
            rows = torch.stack([step.pop(0) for step in steps[: len(own)]])
            found.append(Round([*request.main.tokens], own, rows))
        return drafts

    monkeypatch.setattr(HeadRunner, "logits", noting_logits)
    monkeypatch.setattr(DraftSampler, "decode", noting_decode)
    return found


def request(start, end, tokens=24):
    return GenerationRequest(IDS[start:end].tolist(), HOT, tokens)


def check(pair, rounds, bound):
    errors = []
    for tokens, drafts, logits in rounds:
        expected = pair.head.guesses(pair.model, tokens, drafts)
        both = expected.isfinite() & logits.isfinite()
        errors.append(error(logits[both], expected[both]))
        if not torch.equal(expected.isfinite(), logits.isfinite()):
            errors[-1] = 1
    # In FP16, a token whose router is undecided may meet another expert or cluster.
    assert sorted(errors)[-1 if bound < 1e-3 else len(errors) // 2] < bound, errors


@pytest.mark.parametrize(("device", "bound"), DEVICES)
@pytest.mark.parametrize("name", HEADS)
def test_guesses_match_the_reference(pairs, rounds, name, device, bound):
    """A short reply runs while a prompt is read in chunks, beyond any window."""
    bench = bench_for(pairs(name).options, device)
    results = bench.run(request(0, 20), request(30, 320))
    assert any(it.finish.accepted_guesses for it in results)
    assert any(it.finish.rejected_guesses for it in results)
    assert max(len(each.drafts) for each in rounds) == 3
    check(pairs(name), [*rounds[:2], *rounds[-3:]], bound)


@pytest.mark.parametrize(("device", "bound"), DEVICES)
@pytest.mark.parametrize("name", ["qwen", "eagle3"])
def test_its_cache_comes_back_from_host_memory(pairs, rounds, name, device, bound):
    tiers = TierOptions(host_bytes=1 << 24)
    bench = bench_for(replace(pairs(name).options, max_seq_len=256, tiers=tiers), device)
    for start in 0, 1, 2:
        bench.run(request(start, start + 200, tokens=1))
    (result,) = bench.run(request(0, 200, tokens=8))
    assert result.finish.restored_tokens == {"host": 192}
    check(pairs(name), rounds[:3], bound)


@pytest.mark.parametrize("tensor_parallel", [False, True])
@pytest.mark.parametrize("name", ["glm", "eagle3"])
def test_it_follows_a_model_over_two_devices(pairs, rounds, name, tensor_parallel):
    split = {"tensor_parallel": True} if tensor_parallel else {"gpu_split": (0.003, 1)}
    bench = bench_for(replace(pairs(name).options, **split), "cpu", "cpu")
    assert all(stage.layers for stage in bench.runner.stages) and bench.runner.stages[1:]
    bench.run(request(0, 40, tokens=8))
    check(pairs(name), rounds[:2], 1e-4)
