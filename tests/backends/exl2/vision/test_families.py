"""Each family with images, against Transformers."""

import random
from types import SimpleNamespace

import pytest
import torch

from backends.engine.scheduling.images import readable_end
from backends.engine.scheduling.pages import pages_for
from backends.engine.scheduling.sequence import Sequence
from backends.exl2.kernels.cuda.sums import SUMS_LOCK
from backends.exl2.memory.load_plan import plan_load
from backends.exl2.vision import tower
from common.protocol.loading import LoadOptions
from tests.backends.exl2.factories import chunk_of, error, step_of
from tests.backends.exl2.vision.support import STORY, Built, Seer, assert_as_transformers
from tests.vision_models import MODELS, build_vision_model, noise

PICTURES = [noise(57, 35, 1), noise(90, 140, 2)]
SETUPS = [
    pytest.param((["cpu"], 1e-3), id="cpu"),
    pytest.param((["cuda:0"], 5e-3), id="gpu", marks=pytest.mark.gpu),
]


def logits_in_chunks(seer, request, size):
    """The logits of every token, from chunks of about that size."""
    runner, ids, sequence = seer.runner, request.prompt, Sequence(request.prompt, 512)
    sequence.images, encoder, logits = request.images, runner.vision.encoder, []
    images, pages = [placed.image for placed in request.images], range(pages_for(len(ids)))[::-1]
    while not all(image.digest in encoder for image in images):
        encoder.start(images)
        encoder.wait()
        assert encoder.collect(images) is None
    while (start := sequence.computed) < len(ids):
        sequence.computed = end = readable_end(sequence, min(start + size, len(ids)), encoder)
        chunk = chunk_of(ids, start, end, pages, turn=len(logits))._replace(images=request.images)
        logits.append(runner.logits(runner.execute(step_of(chunk), None)))
    return torch.cat(logits)[:, : seer.info.vocab_size]


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", MODELS)
def test_logits_with_images_match_transformers(built, name, setup):
    (devices, bound), model = setup, built(name)
    seer = Seer(model.folder, devices, window_cache_size=2048)
    request = seer.request("Look: ", PICTURES[0], " and then ", PICTURES[1], STORY)
    expected = model.logits(request.prompt, PICTURES)
    assert error(logits_in_chunks(seer, request, 29), expected) < bound
    assert error(model.logits(request.prompt, [PICTURES[0], noise(90, 140, 3)]), expected) > 0.05


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", MODELS)
def test_batched_replies_about_images_match_transformers(built, name, setup):
    (devices, bound), model = setup, built(name)
    seer = Seer(model.folder, devices, chunk_size=256, window_cache_size=512)
    first, second = PICTURES
    prompts = [(first, STORY), (STORY,), (STORY * 11, second, first, "What are these?")]
    requests = [seer.request(*parts) for parts in prompts]
    for parts, request, result in zip(prompts, requests, seer.run(*requests), strict=True):
        pictures = [part for part in parts if not isinstance(part, str)]
        assert_as_transformers(model, request, result, pictures, 10 * bound)


@pytest.mark.parametrize("name", ["smolvlm", "pixtral", "mistral3", "qwen2", "gemma4"])
def test_pictures_of_any_size_are_scaled_as_transformers_scales_them(built, name):
    model, rng = built(name), random.Random(0)
    layout = Seer(model.folder).info.vision
    for _ in range(60):
        picture = noise(*(round(2 ** rng.uniform(2.5, 8)) for _ in range(2)))
        if name == "pixtral" and max(picture.size) > 40 * min(picture.size):
            continue  # Transformers makes its short side nothing
        views, inputs = layout.prepare(picture).views, model.processor(images=[[picture]])
        if name == "qwen2":
            assert [
                [1, v.height // 4, v.width // 4] for v in views
            ] == inputs.image_grid_thw.tolist()
        elif name == "gemma4":
            corner = inputs.image_position_ids[0].max(0) + 1
            assert [[v.width // 4, v.height // 4] for v in views] == [corner.tolist()]
        else:
            expected = inputs.pixel_values[0] if name == "smolvlm" else inputs.pixel_values
            assert [(3, view.height, view.width) for view in views] == [e.shape for e in expected]


@pytest.mark.parametrize("name", MODELS)
def test_a_tower_in_fp16_keeps_the_bound_of_a_gpu(built, name, monkeypatch):
    monkeypatch.setattr(tower, "tower_dtype", lambda device: torch.half)
    seer = Seer((model := built(name)).folder, window_cache_size=2048)
    request = seer.request("Look: ", PICTURES[0], STORY)
    expected = model.logits(request.prompt, PICTURES[:1])
    assert error(logits_in_chunks(seer, request, 29), expected) < 5e-3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_tower_that_overflows_fp16_turns_to_bf16(tmp_path, device, monkeypatch, log):
    monkeypatch.setattr(tower, "tower_dtype", lambda device: torch.half)
    model = Built(tmp_path, *build_vision_model("qwen2.5", tmp_path))
    mlp = model.model.model.visual.blocks[0].mlp
    for matrix in mlp.gate_proj, mlp.up_proj:
        matrix.weight.data *= 512
    model.model.save_pretrained(tmp_path)
    seer = Seer(tmp_path, [device])
    request = seer.request("Look: ", PICTURES[0], STORY)
    expected = model.logits(request.prompt, PICTURES[:1])
    assert error(logits_in_chunks(seer, request, 29), expected) < 0.03
    assert sum("now runs in BF16" in line for line in log) == 1


def test_a_tower_keeps_fp16_sums_off_and_lets_steps_have_them_between_blocks(built, monkeypatch):
    def note(*unused):
        held.append(SUMS_LOCK.locked())

    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=note))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    held, cpu = [], torch.device("cpu")
    spec = plan_load(LoadOptions(built("qwen2.5").folder), [cpu]).tower
    made = tower.Tower(spec, cpu)
    tower._pace(made._model, cpu)
    for block in made._model.visual.blocks:
        block.mlp.register_forward_hook(note)
    made.encode(spec.layout.prepare(PICTURES[0]))
    assert held == [True, False] * 2 and not SUMS_LOCK.locked()
