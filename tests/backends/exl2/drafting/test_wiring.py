"""The logits of each kind of head, as the engine runs it, against those of references.py."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import save_file

from backends.engine.speculation import planner
from backends.engine.speculation.draft_sampler import DraftSampler
from backends.exl2.executor import model_runner
from backends.exl2.executor.head_runner import HeadRunner
from backends.exl2.executor.micro_batches import invariant_parts
from backends.exl2.spec.model import ModelSpec
from common.protocol.generation import GenerationRequest
from common.protocol.loading import Speculation, TierOptions
from common.protocol.sampling import SamplerSettings
from tests.backends.exl2.config.test_families import IDS
from tests.backends.exl2.drafting.references import Mtp, randomised
from tests.backends.exl2.drafting.support import HEADS, bench_for
from tests.backends.exl2.factories import error
from tests.backends.exl2.vision.support import STORY, Built, Seer
from tests.vision_models import build_vision_model, noise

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


def test_steps_may_overlap_and_be_cut_as_on_a_gpu(pairs, rounds, monkeypatch):
    monkeypatch.setattr(model_runner, "invariant_parts", lambda step, _: invariant_parts(step, 16))
    bench = bench_for(pairs("qwen").options)
    monkeypatch.setattr(bench.runner, "overlaps", lambda step: True)
    bench.run(request(0, 14, tokens=8), request(20, 34, tokens=8))
    assert len({each.tokens[0] for each in rounds[:2]}) == 2
    check(pairs("qwen"), rounds[:4], 1e-4)


@pytest.mark.parametrize("tensor_parallel", [False, True])
@pytest.mark.parametrize("name", ["glm", "eagle3"])
def test_it_follows_a_model_over_two_devices(pairs, rounds, name, tensor_parallel):
    split = {"tensor_parallel": True} if tensor_parallel else {"gpu_split": (0.003, 1)}
    bench = bench_for(replace(pairs(name).options, **split), "cpu", "cpu")
    assert all(stage.layers for stage in bench.runner.stages) and bench.runner.stages[1:]
    bench.run(request(0, 40, tokens=8))
    check(pairs(name), rounds[:2], 1e-4)


@pytest.mark.parametrize(("device", "bound"), DEVICES)
def test_mtp_reads_an_image_as_its_model_does(rounds, device, bound, tmp_path, monkeypatch):
    built = Built(tmp_path, *build_vision_model("qwen3.5", tmp_path))
    head, seen = randomised(Mtp(built.model), 1), {}
    save_file(head.tensors(), tmp_path / "mtp.safetensors")
    monkeypatch.setattr(planner, "choose_depth", lambda *arguments: 1)
    seer, picture = Seer(tmp_path, [device], speculation=Speculation(mtp=True)), noise(80, 64, 1)
    seer.run(asked := seer.request(STORY, picture, "Why?"))

    def note(module, arguments, inputs, result):
        seen.update(inputs, states=result.last_hidden_state)

    built.model.get_decoder().register_forward_hook(note, with_kwargs=True)
    built.logits(rounds[0].tokens, [picture])
    first = asked.images[0].span.start
    seen["inputs_embeds"][0, first] = built.model.get_input_embeddings().weight[asked.prompt[first]]
    inputs = seen["inputs_embeds"][:, 1:], seen["states"][:, :-1]
    hidden, _ = head(*inputs, position_ids=seen["position_ids"][..., :-1])
    assert error(rounds[0].logits, built.model.lm_head(hidden[:, -1])[:, :300]) < bound


def test_its_cache_moves_with_a_context_shift(pairs, monkeypatch):
    bench, shifts = bench_for(pairs("glm").options), []
    move, values = (
        bench.runner.shift,
        bench.draft.stages[0].attention[0].values.unflatten(0, (-1, 16)),
    )
    monkeypatch.setattr(bench.runner, "shift", lambda it: shifts.append(it) or move(it))
    bench.run(replace(request(0, 200, tokens=1), context_shift=True))
    before, prompt = values.clone(), [*IDS[:20].tolist(), *IDS[52:210].tolist()]
    bench.run(GenerationRequest(prompt, HOT, 1, context_shift=True))
    (shift,) = shifts
    assert not bench.failures
    assert shift.distance == 32 and before[shift.sources[0]].any()
    assert torch.equal(values[[*shift.targets]], before[[*shift.sources[: len(shift.targets)]]])


def test_taps_do_not_widen_what_a_shift_moves_at_once(pairs, monkeypatch):
    options, sizes = pairs("eagle3").options, []
    bench = bench_for(options)
    monkeypatch.setattr(model_runner, "shift_caches", lambda layers, it, size: sizes.append(size))
    bench.run(replace(request(0, 200, tokens=1), context_shift=True))
    prompt = [*IDS[:20].tolist(), *IDS[52:210].tolist()]
    bench.run(GenerationRequest(prompt, HOT, 1, context_shift=True))
    assert set(sizes) == {options.chunk_size * ModelSpec.read(options).shape.hidden}
