"""Images beside the engine's other features, on the small vision models."""

import threading
from dataclasses import replace

import pytest
import torch

from backends.exl2.memory import autosplit, plan
from backends.exl2.spec.lora_weights import LowRank
from common.grammar.constraints import json_grammar
from common.protocol.adapters import AdapterSlot
from common.protocol.generation import Owner
from common.protocol.loading import DraftOptions, Speculation, TierOptions
from tests.backends.exl2.vision.support import STORY, Seer, assert_as_transformers
from tests.server import FIXTURES
from tests.vision_models import noise

PICTURE, OTHER = noise(80, 80, 1), noise(64, 80, 2)


def with_one_pixel_changed(picture):
    changed, (red, green, blue) = picture.copy(), picture.getpixel((79, 79))
    changed.putpixel((79, 79), (red ^ 1, green, blue))
    return changed


@pytest.mark.parametrize("name", ["smolvlm", "qwen3", "qwen3.5", "gemma3"])
def test_a_follow_up_runs_no_tower_and_reads_only_what_is_new(built, name):
    seer = Seer(built(name).folder)
    seer.run(first := seer.request(STORY, PICTURE, STORY))
    seer.runner.vision.encoder._features.clear()
    (result,) = seer.run(second := seer.request(STORY, PICTURE, STORY, "And why?"))
    assert len(seer.encoded) == 1
    assert result.finish.cached_tokens > len(first.prompt) - 18
    assert_as_transformers(built(name), second, result, [PICTURE])


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_one_pixel_parts_two_images_but_not_the_text_before_them(built, tier, tmp_path):
    tiers = TierOptions(1 << 24) if tier == "host" else TierOptions(0, tmp_path, 1 << 24)
    seer = Seer(built("qwen2").folder, max_seq_len=256, cache_size=256, tiers=tiers)
    request = seer.request(STORY * 2, PICTURE, STORY)
    changed = seer.request(STORY * 2, with_one_pixel_changed(PICTURE), STORY)
    assert changed.prompt == request.prompt
    span = request.images[0].span
    seer.run(request)
    seer.engine.flush()
    assert seer.run(changed)[0].finish.cached_tokens == span.start // 16 * 16 > 0

    seer.runner.vision.encoder._features.clear()
    (restored,) = seer.run(request)
    assert restored.finish.restored_tokens[tier] and restored.finish.cached_tokens > span.stop
    assert len(seer.encoded) == 2


def test_choices_share_one_encoding_and_one_reading_but_keys_do_not(built):
    seer = Seer(built("pixtral").folder)
    request = seer.request(PICTURE, STORY)
    group = seer.submit(request, request, request)
    seer.finish()
    cached = [seer.results[group, choice].finish.cached_tokens for choice in range(3)]
    assert len(seer.encoded) == 1 and min(cached[1:]) >= request.images[0].span.stop
    (stranger,) = seer.run(replace(request, owner=Owner("other", b"salt")))
    assert len(seer.encoded) == 2 and stranger.finish.cached_tokens == 0


def test_streams_go_on_while_an_image_is_encoded_and_its_failure_ends_only_its_request(built):
    seer, go_on = Seer(built("smolvlm").folder), threading.Event()

    def fail(image):
        go_on.wait()
        raise MemoryError("out of memory")

    seer.runner.vision.encoder._encode = fail
    seeing = seer.submit(seer.request(STORY, PICTURE, STORY))
    talking = seer.submit(seer.request("Hello"))
    for _ in range(20):
        seer.engine.step()
    assert seer.results[talking, 0].finish and seer.engine.stats().preemptions == 0
    go_on.set()
    seer.finish()
    assert seer.failures == {seeing: "Generation failed: out of memory"}


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3.5", "gemma3"])
def test_preempted_replies_are_unchanged(built, name):
    seer = Seer(built(name).folder, max_seq_len=256, cache_size=256)
    seer.runner.vision.encoder._capacity = 0
    story = STORY * 2 if name == "gemma3" else "So"
    requests = [seer.request(picture, story, max_tokens=45) for picture in (PICTURE, OTHER)]
    results = seer.run(*requests)
    assert seer.engine.stats().preemptions
    for request, result, picture in zip(requests, results, (PICTURE, OTHER), strict=True):
        assert_as_transformers(built(name), request, result, [picture])


def test_a_two_way_image_is_not_split_by_a_chunks_end_or_a_small_window_cache(built):
    model = built("gemma3")
    seer = Seer(model.folder, max_seq_len=1024, chunk_size=256, window_cache_size=1)
    requests = [seer.request(f"{n}" + "a " * n, PICTURE, OTHER, "Why?") for n in (230, 200, 480)]
    assert 256 in requests[0].images[0].span and seer.info.window_cache_size
    for request, result in zip(requests, seer.run(*requests), strict=True):
        assert_as_transformers(model, request, result, [PICTURE, OTHER])


@pytest.mark.parametrize("draft", [False, True], ids=["n-grams", "draft model"])
def test_speculation_changes_nothing(built, draft, monkeypatch):
    monkeypatch.setattr("backends.exl2.memory.load_plan.could_pay", lambda share: True)
    monkeypatch.setattr("backends.engine.speculation.planner.choose_depth", lambda *_: 3)
    options = DraftOptions(FIXTURES / "tiny-chat-4.5bpw") if draft else None
    seer = Seer(built("qwen3").folder, speculation=Speculation(options, True, 1))
    (result,) = seer.run(request := seer.request(STORY, PICTURE, STORY, max_tokens=24))
    assert result.finish.accepted_guesses + result.finish.rejected_guesses
    assert_as_transformers(built("qwen3"), request, result, [PICTURE])


def test_a_prompt_is_scored_through_its_images(built):
    seer = Seer(built("mistral3").folder)
    (result,) = seer.run(request := seer.request(STORY, PICTURE, STORY, score_prompt=True))
    logprobs = built("mistral3").logits(request.prompt, [PICTURE])[:-1].log_softmax(-1)
    expected = logprobs[range(len(logprobs)), request.prompt[1:]].tolist()
    assert [score.logprob for score in result.prompt_scores] == pytest.approx(expected, abs=1e-3)


def test_an_adapter_and_a_grammar_apply_to_a_reply_about_an_image(built):
    model, seer = built("qwen2"), Seer(built("qwen2").folder)
    factors = LowRank(torch.randn(4, 128) / 8, torch.randn(128, 4))
    seer.runner.adapters.load(0, {(0, "o_proj"): factors})
    request = seer.request(PICTURE, STORY, adapter=AdapterSlot(0, b"digest"))
    weight = model.model.model.language_model.layers[0].self_attn.o_proj.weight
    original, weight.data = weight.data, weight.data + factors.expand @ factors.shrink
    try:
        assert_as_transformers(model, request, *seer.run(request), [PICTURE])
    finally:
        weight.data = original
    grammar = json_grammar({"enum": ["cat", "dog"]}, "response_format", True)
    (result,) = seer.run(replace(request, grammar=grammar, max_tokens=20))
    assert result.text.strip() in ('"cat"', '"dog"')


def test_a_roll_drops_an_image_whole_and_moves_the_next(built):
    seer = Seer(built("qwen2").folder, max_seq_len=256)
    request = seer.request("So", PICTURE, STORY, OTHER, STORY, max_tokens=40, generate_window=32)
    (result,) = seer.run(request)
    rolled_after = 256 - len(request.prompt)
    assert 0 < rolled_after < 40
    kept = request.prompt[:1] + request.prompt[request.images[0].whole.stop :]
    result.tokens, earlier = result.tokens[rolled_after:], result.ids[:rolled_after]
    rest = replace(request, prompt=kept + earlier, max_tokens=40 - rolled_after)
    assert_as_transformers(built("qwen2"), rest, result, [OTHER])


def test_a_context_shift_never_takes_one_image_for_another(built):
    seer = Seer(built("pixtral").folder)
    start, cut = "A tale of two pictures. " * 3, "This part of it is soon forgotten. " * 3
    seer.run(seer.request(start, cut, STORY, PICTURE, STORY, context_shift=True))
    request = seer.request(start, STORY, noise(80, 80, 3), STORY, context_shift=True)
    assert_as_transformers(built("pixtral"), request, *seer.run(request), [noise(80, 80, 3)])


@pytest.mark.parametrize("split", ["layer", "tensor"])
def test_deepstack_reaches_layers_on_another_device(built, split, monkeypatch):
    def place(devices, sizes, headroom=False):
        parts = (range(1), False), (range(1, 3), True)
        return [plan.Share.of(devices[0], *part, sizes) for part in parts]

    monkeypatch.setattr(autosplit, "place", place)
    settings = {"gpu_split": (9, 9), "tensor_parallel": split == "tensor"}
    seer = Seer(built("qwen3").folder, ("cpu", "cpu"), **settings)
    assert seer.info.split == split
    request = seer.request(PICTURE, STORY)
    assert_as_transformers(built("qwen3"), request, *seer.run(request), [PICTURE])
