import random

import pytest
import torch

from backends.engine.scheduling.pages import PAGE_SIZE
from common.protocol.generation import GenerationRequest, Owner
from common.protocol.loading import Speculation
from common.protocol.sampling import SamplerSettings
from tests.backends.engine.harness import (
    Bench,
    ScriptedRunner,
    fingerprint_of,
    scripted_logits,
    tiny_tokenizer,
)

GREEDY = SamplerSettings(temperature=0, ban_eos_token=True)
either_way = pytest.mark.parametrize("overlapping", [True, False], ids=["ahead", "in step"])


def request(prompt, max_tokens=8, sampler=GREEDY, **fields):
    return GenerationRequest(list(prompt), sampler, max_tokens, **fields)


def logits_after(tokens):
    logits = scripted_logits(fingerprint_of(tokens))
    return logits.index_fill(0, torch.tensor([*tiny_tokenizer().eos_ids]), -torch.inf)


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens[len(prompt) :]


def random_request(chance, shared):
    def prompt():
        own = [chance.randrange(4, 990) for _ in range(chance.randint(1, 20))]
        return shared[: chance.choice([0, 16, 31, 32, 40])] + own

    sampler = SamplerSettings(
        temperature=chance.choice([0, 1]),
        seed=chance.randrange(99),
        repetition_penalty=chance.choice([1, 1.3]),
        mirostat=chance.random() < 0.2,
        allowed_tokens=frozenset(chance.choice([(), range(300, 304)])),
        logit_bias={1: 7},  # EOS, so that some end unforeseen
    )
    return request(
        prompt(),
        chance.choice([None, 1, 5, 40, 70]),
        sampler,
        logprobs=chance.choice([None, 2]),
        stop_strings=chance.choice([(), ("on",)]),
        banned_strings=chance.choice([(), ("E", "a t")]),
        token_healing=chance.random() < 0.2,
        cfg_scale=chance.choice([1, 1, 1, 1.5]),
        negative_prompt=tuple(prompt()),
    )


@either_way
@pytest.mark.parametrize("seed", range(9))
def test_crowding_caching_cancelling_and_guessing_change_no_reply(seed, overlapping):
    chance = random.Random(seed)
    shared = [chance.randrange(4, 990) for _ in range(40)]
    requests = [random_request(chance, shared) for _ in range(10)]
    runner = ScriptedRunner(overlapping)
    runner.invariant_rows = 32 if seed >= 4 else 0
    crowded = Bench.scripted(
        runner=runner,
        deterministic=seed % 2 == 1,
        draft=ScriptedRunner(overlapping, noise=0.1) if seed % 3 == 1 else None,
        speculation=Speculation(ngram=seed % 3 == 2, ngram_match_min=1),
        max_seq_len=80,
        cache_size=(cache_size := chance.choice([80, 128])),
        chunk_size=chance.choice([8, 24, 64]),
        max_batch_size=chance.choice([1, 4, 8]),
    )
    groups = []
    for each in requests:
        groups.append(crowded.submit(each))
        doomed = crowded.submit(random_request(chance, shared))
        for _ in range(chance.randrange(6)):
            crowded.engine.step()
        crowded.engine.cancel(doomed)
    crowded.finish()

    for group, each in zip(groups, requests, strict=True):
        (alone,) = Bench.scripted(False, max_seq_len=80, cache_size=cache_size).run(each)
        found = crowded.results[group, 0]
        assert found.tokens == alone.tokens
        assert found.finish.reason == alone.finish.reason
        assert found.finish.completion_tokens == alone.finish.completion_tokens


@either_way
def test_a_full_pool_preempts_and_fails_nobody(overlapping):
    bench = Bench.scripted(overlapping, max_seq_len=64, cache_size=96)
    prompts = [[5 + index] * 10 for index in range(5)]
    results = bench.run(*(request(prompt, 50) for prompt in prompts))
    assert [result.ids for result in results] == [continuation(prompt, 50) for prompt in prompts]
    assert bench.engine.stats().preemptions > 0


def test_a_long_prompt_is_read_in_chunks_beside_a_running_request():
    bench = Bench.scripted(chunk_size=64)
    bench.submit(request([7], 20))
    bench.engine.step()
    bench.submit(request(range(10, 160), 1))
    bench.finish()
    assert bench.runner.steps[1:5] == [[1, 63], [1, 63], [1, 18], [1, 6]]


def test_a_prompt_that_keeps_nobody_waiting_is_read_in_larger_chunks():
    bench = Bench.scripted(chunk_size=32, idle_chunk_size=64)
    bench.submit(request(range(10, 110), 20))
    for _ in range(3):
        bench.engine.step()
    bench.run(request(range(110, 210), 1))
    assert bench.runner.steps[:4] == [[64], [32], [4], [1, 31]]


def test_choices_read_their_prompt_once():
    bench = Bench.scripted()
    group = bench.submit(*[request(range(10, 110), 1)] * 3)
    bench.finish()
    assert bench.runner.steps == [[96], [4, 4, 4]]
    assert [bench.results[group, n].finish.cached_tokens for n in range(3)] == [0, 96, 96]


def test_a_reply_is_cached_for_the_next_turn():
    bench, prompt = Bench.scripted(), list(range(10, 30))
    (first,) = bench.run(request(prompt, 30))
    (second,) = bench.run(request([*prompt, *first.ids, 9]))
    assert second.finish.cached_tokens == 3 * PAGE_SIZE
    assert second.ids == continuation([*prompt, *first.ids, 9], 8)


def test_the_least_recently_used_text_is_evicted_from_its_end():
    bench = Bench.scripted(max_seq_len=64, cache_size=6 * PAGE_SIZE)
    old, recent, new = ([token] * 33 for token in (5, 6, 7))
    for prompt in (recent, old, recent, new):
        bench.run(request(prompt, 1))
    assert bench.run(request(recent, 1))[0].finish.cached_tokens == 32
    assert bench.run(request(old, 1))[0].finish.cached_tokens == 16


@either_way
def test_a_request_that_fails_in_prefill_fails_alone(overlapping):
    bench = Bench.scripted(overlapping, poison=999)
    running = bench.submit(request([7], 20))
    bench.engine.step()
    shared = list(range(10, 50))
    bad = bench.submit(request([*shared, 999, *shared]), request([8]))
    beside = bench.submit(request(shared))
    bench.finish()
    assert bench.failures == {bad: "Generation failed: poisoned"}
    assert bench.results[running, 0].ids == continuation([7], 20)
    assert bench.results[beside, 0].ids == continuation(shared, 8)


@either_way
def test_a_request_with_every_token_banned_fails_alone(overlapping):
    bench = Bench.scripted(overlapping)
    nothing = SamplerSettings(allowed_tokens=frozenset({1}), ban_eos_token=True)
    _, good = bench.run(request([5], sampler=nothing), request([6]))
    assert "No token is left" in bench.failures[1]
    assert good.ids == continuation([6], 8)


def test_a_prompt_is_scored_whole_even_when_it_is_cached():
    bench, prompt = Bench.scripted(chunk_size=48), list(range(10, 210))
    bench.run(request(prompt))
    (scored,) = bench.run(request(prompt, 0, logprobs=1, score_prompt=True))
    assert scored.tokens == [] and scored.finish.reason == "length"
    for at, score in enumerate(scored.prompt_scores, 1):
        expected = scripted_logits(fingerprint_of(prompt[:at])).log_softmax(0)
        assert score.logprob == pytest.approx(float(expected[prompt[at]]), abs=1e-5)
        assert score.top[0][0] == int(expected.argmax())
    assert len(scored.prompt_scores) == 199


@either_way
def test_a_full_context_keeps_bos_and_the_newest_tokens(overlapping):
    prompt = [tiny_tokenizer().bos_id, *range(10, 49)]
    bench = Bench.scripted(overlapping, max_seq_len=64, cache_size=64)
    (result,) = bench.run(request(prompt, 40, generate_window=20))
    before = continuation(prompt, 24)
    kept = [prompt[0], *(prompt + before)[-44:]]
    assert result.ids == before + continuation(kept, 16)
    assert (result.finish.completion_tokens, result.finish.dropped_tokens) == (40, 0)


@either_way
def test_a_full_context_loses_old_turns_and_then_what_follows_the_kept_start(overlapping):
    prompt, turns = [*range(10, 70)], (range(10, 14), range(14, 20), range(20, 25))
    bench = Bench.scripted(overlapping, max_seq_len=64, cache_size=64)
    (result,) = bench.run(request(prompt, 25, generate_window=1, old_turns=turns, n_keep=10))
    tokens, expected = prompt, []
    for new, dropped in (4, 10), (10, 5), (5, 8), (6, 0):
        expected += (reply := continuation(tokens, new))
        tokens = tokens[:10] + (tokens + reply)[10 + dropped :]
    assert result.ids == expected


@pytest.mark.parametrize(("max_tokens", "rolling"), [(None, True), (500, False)])
def test_without_rolling_a_full_context_ends_the_reply(max_tokens, rolling):
    bench = Bench.scripted(max_seq_len=64, rolling_context=rolling)
    (result,) = bench.run(request([5] * 40, max_tokens))
    assert (len(result.ids), result.finish.reason) == (24, "length")


def test_an_overlong_prompt_is_cut_as_a_full_context_is():
    prompt = [tiny_tokenizer().bos_id, *range(10, 109)]
    (result,) = Bench.scripted(max_seq_len=64).run(request(prompt, 7, generate_window=1))
    assert result.ids == continuation([prompt[0], *prompt[-56:]], 7)  # the reserve is 64 // 8
    assert result.finish.dropped_tokens == 43


@either_way
@pytest.mark.parametrize("batch_size", [1, 2])
def test_guidance_follows_its_formula(overlapping, batch_size):
    prompt, negative, reply = [5] * 3, [6] * 70, []
    for _ in range(20):
        towards, against = (
            scripted_logits(fingerprint_of(start + reply)).log_softmax(0)
            for start in (prompt, negative)
        )
        reply.append(
            int((2.5 * towards - 1.5 * against).index_fill(0, torch.tensor([1, 3]), -99).argmax())
        )
    bench = Bench.scripted(overlapping, chunk_size=32, max_batch_size=batch_size)
    guided = request(prompt, 20, cfg_scale=2.5, negative_prompt=tuple(negative))
    found, plain = bench.run(guided, request(prompt, 20))
    assert (found.ids, plain.ids) == (reply, continuation(prompt, 20))


@either_way
@pytest.mark.parametrize(
    ("negative", "cache_size", "length"),
    [([6] * 50, 160, 21), ([5] * 50, 160, 47), ([5] * 50, 240, 68), ([5] * 50, 256, 100)],
    ids=["unlike", "sharing three pages", "until the context rolls", "room for two contexts"],
)
def test_guidance_ends_where_its_contexts_outgrow_the_cache(
    overlapping, negative, cache_size, length
):
    guided = request([5] * 60, 100, cfg_scale=2.5, negative_prompt=tuple(negative))
    bench = Bench.scripted(overlapping, max_seq_len=128, cache_size=cache_size, max_batch_size=1)
    (result,) = bench.run(guided)
    assert (len(result.ids), result.finish.reason) == (length, "length")
    assert bench.engine.stats().preemptions == 0


def test_priority_orders_an_owners_requests_and_salt_parts_their_caches():
    bench, ada, bob = Bench.scripted(max_batch_size=1), Owner("ada", b"a"), Owner("bob", b"b")
    asked = [(ada, 0), (ada, -1), (bob, 9), (Owner("eve", b"a"), 0)]
    results = bench.run(*(request([5] * 40, 1, owner=who, priority=rank) for who, rank in asked))
    assert [group for group, _ in bench.results] == [2, 3, 4, 1]
    assert [result.finish.cached_tokens for result in results] == [32, 0, 0, 32]


def test_min_tokens_holds_back_every_stop_id():
    eager = SamplerSettings(temperature=0, logit_bias={1: 90, 3: 80, 77: 70})
    (result,) = Bench.scripted().run(
        request([5], 20, eager, min_tokens=6, stop_ids=frozenset({77}))
    )
    assert (len(result.ids), result.finish.reason) == (6, "eos")
    assert 77 not in result.ids


@either_way
def test_a_banned_string_rewinds_to_where_it_began(overlapping):
    prompt = list(range(10, 22))  # so that the string straddles two pages
    (free,) = Bench.scripted().run(request(prompt, 12))
    banned = "".join(token.text for token in free.tokens[3:6])
    assert "\ufffd" not in banned
    bench = Bench.scripted(overlapping)
    (result,) = bench.run(request(prompt, 12, banned_strings=(banned.swapcase(),)))
    second_best = int(logits_after(prompt + free.ids[:3]).topk(2).indices[1])
    start = [*free.ids[:3], second_best]
    assert result.ids == start + continuation(prompt + start, 8)
    assert result.finish.completion_tokens == 12


def test_healing_resamples_the_last_token_and_repeats_none_of_it():
    tokenizer = tiny_tokenizer()
    *prompt, last = tokenizer.encode("The capital t")
    candidates = [i for i in range(1000) if tokenizer.token_bytes(i).startswith(b" t")]
    healed = max(candidates, key=logits_after(prompt).__getitem__)
    assert tokenizer.token_bytes(last) == b" t" and healed != last
    (result,) = Bench.scripted().run(request([*prompt, last], 3, token_healing=True))
    assert result.ids == [healed, *continuation([*prompt, healed], 3)]
    assert result.tokens[0].data == tokenizer.token_bytes(healed)[2:]
    assert result.finish.completion_tokens == 3


def test_mirostat_steers_the_surprise_to_its_target():
    sampler = SamplerSettings(mirostat=True, mirostat_tau=2, ban_eos_token=True, seed=0)
    prompt = [5]
    (result,) = Bench.scripted().run(
        request(prompt, 200, sampler, logprobs=0, logprobs_mode="processed")
    )
    mu, surprises = 4, []
    for token in result.tokens:
        p = logits_after(prompt).softmax(0)
        p = p * (p >= min(2**-mu, p.max()))
        surprises.append(-float((p[token.id] / p.sum()).log2()))
        assert token.score.logprob == pytest.approx(-surprises[-1] * 0.693147, abs=1e-3)
        mu += 0.3 * (2 - surprises[-1])
        prompt = [*prompt, token.id]
    assert sum(surprises) / 200 == pytest.approx(2, abs=0.1)


def test_healing_keeps_to_the_allowed_tokens():
    only = SamplerSettings(allowed_tokens=frozenset({50}))
    prompt = tiny_tokenizer().encode("The capital t")
    (result,) = Bench.scripted().run(request(prompt, 2, only, token_healing=True))
    assert result.ids == [50, 50]


def test_a_reply_that_rewinds_does_not_wait_for_a_long_prompt():
    (free,) = Bench.scripted().run(request(range(10, 22), 12))
    banned = "".join(token.text for token in free.tokens[3:6])
    bench = Bench.scripted(chunk_size=16)
    rewinding = bench.submit(request(range(10, 22), 8, banned_strings=(banned,)))
    long = bench.submit(request(range(10, 260), 1))
    while not bench.results[rewinding, 0].finish:
        bench.engine.step()
    assert not bench.results[long, 0].finish


def test_a_guided_reply_survives_a_failed_step():
    guided = request([5] * 3, 12, cfg_scale=2.5, negative_prompt=(6, 7))
    bench = Bench.scripted(poison=999)
    group, logits = bench.submit(guided), bench.runner.logits
    bench.engine.step()

    def fail_once(hidden):
        bench.runner.logits = logits
        raise MemoryError

    bench.runner.logits = fail_once
    bench.engine.step()
    bench.run(request([999]))
    assert bench.results[group, 0].ids == Bench.scripted().run(guided)[0].ids
