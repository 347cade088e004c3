import math
from array import array
from collections import Counter
from dataclasses import replace

import pytest
import torch

from backends.engine.speculation.depth import Candidate, Costs, choose_depth
from backends.engine.speculation.draft_proposer import check_tokenizers
from backends.engine.speculation.ngram_proposer import look_up
from backends.exl2.executor.loader import load
from backends.exl2.memory import load_plan
from common.errors import LoadError
from common.protocol.generation import GenerationRequest
from common.protocol.loading import DraftOptions, LoadOptions, ModelInfo, Speculation
from common.protocol.sampling import SamplerSettings
from common.tokenization.tokenizer import Tokenizer
from tests.backends.engine.harness import Bench, ScriptedRunner, tiny_tokenizer
from tests.backends.engine.test_core import continuation, logits_after, request
from tests.server import FIXTURES


@pytest.mark.parametrize(
    ("tokens", "shortest", "guesses"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], 2, [3, 4, 5]),
        ([1, 2, 3, 4, 5, 6, 7, 2], 2, []),
        ([1, 2, 3, 4, 5, 6, 7, 2], 1, [3, 4, 5]),
        ([9, 1, 2, 3, 4, 5, 1, 2, 7, 9, 1, 2], 2, [3, 4, 5]),  # the longest match
        ([1, 2, 3, 1, 2, 7, 8, 1, 2], 2, [7, 8, 1]),  # the latest of those
        ([4, 5, 4, 5], 2, [4, 5, 4]),
        ([4], 1, []),
    ],
)
def test_lookup_continues_an_earlier_match(tokens, shortest, guesses):
    assert look_up(array("i", tokens), shortest, 3) == guesses


def test_fewer_tokens_are_guessed_as_they_pay_less():
    def depth(rate=0.8, replies=1, context=100, guess=0.0):
        candidates = [Candidate(rate, context)] * replies
        return choose_depth(candidates, replies, replies * context, Costs(guess, 3e-5), 7)

    assert depth() == 7
    assert 7 > depth(guess=0.18) > depth(rate=0.5, guess=0.18) > depth(rate=0.3, guess=0.18) == 0
    assert 7 > depth(replies=8) > depth(replies=16) > depth(rate=0.3, replies=16) == 0
    assert depth(context=100_000) < 7


def test_fewer_still_where_the_cpu_multiplies_and_fewest_for_its_experts():
    def depth(**fields):
        info = replace(ModelInfo("", 256, 256, 256, 1, 100, "", "cuda", 1 << 30), **fields)
        return choose_depth([Candidate(0.7, 100)], 1, 100, Costs.of(info, 0), 7)

    assert depth() > depth(kernel="cpu") == depth(offloaded_bytes=1 << 30)
    assert depth(kernel="cpu") > depth(offloaded_bytes=1 << 30, expert_share=0.1)


def test_a_draft_that_is_always_right_gives_many_tokens_a_step_to_each_reply():
    bench, prompts = Bench.scripted(draft=ScriptedRunner(True)), ([5], [6] * 40)
    for result, prompt in zip(bench.run(*(request(p, 200) for p in prompts)), prompts, strict=True):
        assert result.ids == continuation(prompt, 200)
        assert result.finish.accepted_guesses > 160 and result.finish.rejected_guesses == 0
    assert len(bench.runner.steps) < 40


def test_a_draft_that_is_always_wrong_is_seldom_asked():
    bench = Bench.scripted(draft=ScriptedRunner(True, noise=99))
    (result,) = bench.run(request([5], 250))
    assert result.ids == continuation([5], 250)
    assert 2 < sum(step != [1] for step in bench.runner.steps) < 15  # it still tries now and then


def test_a_draft_too_large_to_pay_is_not_loaded_and_the_log_says_so(log):
    draft = DraftOptions(FIXTURES / "tiny-chat-fp16")
    options = LoadOptions(FIXTURES / "tiny-chat-4.5bpw", speculation=Speculation(draft))
    counts = []
    loaded = load(options, lambda *count: counts.append(count), [torch.device("cpu")])
    assert loaded.draft is loaded.info.draft is None
    assert counts[:2] == [(1, 1), (1, 5)]
    assert "too large to save time, so it is not loaded" in log[0]


def test_a_draft_that_fails_costs_only_its_guesses():
    (result,) = Bench.scripted(draft=ScriptedRunner(True, poison=77)).run(request([77], 30))
    assert result.ids == continuation([77], 30)


def test_the_draft_does_not_read_a_cached_prompt_again():
    bench, prompt = Bench.scripted(draft=ScriptedRunner(True)), list(range(10, 110))
    bench.run(request(prompt, 20))
    bench.draft.steps.clear()
    (result,) = bench.run(request([*prompt, 7], 20))
    assert max(map(sum, bench.draft.steps)) <= 16
    assert result.finish.accepted_guesses > 0 == result.finish.rejected_guesses


@pytest.mark.parametrize("guesser", ["draft", "lookup"])
def test_guessed_tokens_have_the_models_distribution(guesser):
    """Each token's rank under the model is counted, and set against the ranks' probabilities."""
    allowed = [300, 301, 302]
    draft = ScriptedRunner(True, noise=0.5) if guesser == "draft" else None
    bench = Bench.scripted(draft=draft, speculation=Speculation(ngram=True), max_batch_size=1)
    bias = {300: 6.0}  # makes the text repetitive enough to look up
    settings = [
        SamplerSettings(
            temperature=3, allowed_tokens=frozenset(allowed), logit_bias=bias, seed=seed
        )
        for seed in range(30)
    ]
    results = bench.run(*(request([5], 60, sampler) for sampler in settings))
    seen, expected = Counter(), Counter()
    for result in results:
        for at, token in enumerate(result.ids):
            logits = logits_after([5, *result.ids[:at]])[allowed] + torch.tensor([6.0, 0, 0])
            p, order = (logits / 3).softmax(0).sort(descending=True)
            seen[order.tolist().index(token - 300)] += 1
            expected.update(dict(enumerate(p.tolist())))
    assert sum(result.finish.accepted_guesses for result in results) > 400
    assert sum(result.finish.rejected_guesses for result in results) > 100
    for rank, count in expected.items():
        assert abs(seen[rank] - count) < 3.5 * math.sqrt(count)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("model", "guesser"),
    [("4.5bpw", "2.7bpw"), ("4.5bpw", None), ("exl3-4bpw-mcg", "exl3-2.5bpw-mul1")],
    ids=["draft", "lookup", "EXL3"],
)
def test_real_models_give_the_same_seeded_replies_with_guesses(model, guesser, device, monkeypatch):
    monkeypatch.setattr(load_plan, "could_pay", lambda cost: True)

    def replies(speculation):
        options = LoadOptions(FIXTURES / f"tiny-chat-{model}", speculation=speculation)
        runner, info, drafter = load(options, devices=[torch.device(device)])
        if drafter:  # the fixtures are all of one size, and so large a draft would never be asked
            info = replace(info, draft=replace(info.draft, weight_bytes=0))
        bench = Bench(runner, info, drafter, speculation)
        sampler = SamplerSettings(seed=3, repetition_penalty=1.02, ban_eos_token=True)
        chat = "<|im_start|>user\nTell me a story.<|im_end|>\n<|im_start|>assistant\n"
        prompts = map(tiny_tokenizer().encode, (chat, "1, 2, 3,"))
        return bench.run(*(GenerationRequest(prompt, sampler, 120) for prompt in prompts))

    draft = DraftOptions(FIXTURES / f"tiny-chat-{guesser}", "Q8") if guesser else None
    plain, guessed = replies(Speculation()), replies(Speculation(draft, ngram=True))
    assert [result.ids for result in guessed] == [result.ids for result in plain]
    assert sum(result.finish.accepted_guesses for result in guessed) > (100 if draft else 5)


def test_a_draft_with_another_tokenizer_is_refused():
    check_tokenizers(tiny_tokenizer(), Tokenizer(FIXTURES / "random-qwen2"), "same")
    with pytest.raises(LoadError, match="other cannot draft for this model"):
        check_tokenizers(tiny_tokenizer(), Tokenizer(FIXTURES / "random-mistral"), "other")
