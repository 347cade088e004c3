"""Which head a load takes, what it plans for it, and what it says of one that does not suit."""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from backends.exl2.conversion.quantise import quantise_model
from backends.exl2.drafting.mtp import find_mtp
from backends.exl2.executor.loader import load
from backends.exl2.memory import autosplit, offload
from backends.exl2.memory.load_plan import plan_load
from backends.exl2.spec.model import ModelSpec
from common.errors import LoadError, NoRoomError
from common.protocol.generation import GenerationRequest
from common.protocol.loading import DraftOptions, LoadOptions, Speculation, TierOptions
from common.protocol.sampling import SamplerSettings
from tests.backends.exl2.cards import card, install
from tests.backends.exl2.drafting.support import TRAINED, bench_for
from tests.backends.exl2.factories import error
from tests.backends.exl2.formats.packers import edit_config
from tests.server import FIXTURES

HOST = [torch.device("cpu")]


def head_of(folder, free=(), **speculation):
    options = LoadOptions(folder, 256, speculation=Speculation(**speculation))
    return (head := plan_load(options, HOST, free).draft_head) and head.kind


def test_the_own_head_is_the_default_and_gives_way_to_any_other_choice(pairs, warnings):
    assert head_of(TRAINED) == "mtp"
    assert head_of(TRAINED, mtp=False) is head_of(TRAINED, ngram=True) is None
    experts = pairs("qwen experts").options.folder  # on a CPU, whose guesses would not pay
    assert (head_of(experts), head_of(experts, mtp=True)) == (None, "mtp")
    assert head_of(experts, mtp=True, draft=DraftOptions(TRAINED)) is None
    assert head_of(FIXTURES / "random-qwen3") is None
    assert not warnings
    assert head_of(FIXTURES / "random-qwen3", mtp=True) is None
    assert "the model's folder has no MTP head" in warnings[0]


def test_without_room_for_the_head_the_model_loads_alone_unless_the_head_was_asked_for():
    options = LoadOptions(TRAINED, 256, speculation=Speculation(mtp=False))
    free = [plan_load(options, HOST, [1 << 40]).plan.shares[0].needed]
    assert head_of(TRAINED, free) is None
    with pytest.raises(NoRoomError):
        head_of(TRAINED, free, mtp=True)


def test_nothing_is_offloaded_to_make_room_for_it(pairs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(autosplit, "headroom", lambda: 0)
    monkeypatch.setattr(offload, "measured_host_bandwidth", lambda: 1e6)
    options = LoadOptions(pairs("qwen experts").options.folder, 256, kernel="torch", offload=True)
    (whole,) = plan_load(options, gpus := install(monkeypatch, card())).plan.shares
    assert plan_load(options, gpus, [whole.needed]).draft_head
    planned = plan_load(options, gpus, [whole.needed - 1])
    assert planned.draft_head is planned.plan.offload is None


@pytest.mark.parametrize("name", ["qwen", "glm latent", "speculators", "clusters"])
def test_the_plan_counts_the_weights_and_the_cache_of_a_head(pairs, name):
    _, head, options = pairs(name)
    alone = replace(options, speculation=Speculation(mtp=False))
    with_it, without = (plan_load(each, HOST).plan.shares[0] for each in (options, alone))
    stored = sum(4 * tensor.numel() for tensor in head.tensors().values())
    assert with_it.weights - without.weights == pytest.approx(stored, rel=0.02)
    cache_bytes = load(options, devices=HOST).info.draft.cache_bytes
    assert with_it.cache - without.cache == cache_bytes * 512 // (512 + 16)


def test_a_model_loads_without_a_head_that_is_not_whole(tmp_path, warnings):
    folder = shutil.copytree(TRAINED, tmp_path / "partial")
    tensors = load_file(TRAINED / "model.safetensors")
    del tensors["mtp.layers.0.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert head_of(folder) is None
    assert "MTP head is left out" in warnings[0] and "mtp.layers.0.mlp.up_proj" in warnings[0]


@pytest.mark.parametrize("name", ["mtp", "model-mtp", "model_mtp"])
def test_a_head_in_a_file_of_its_own_is_used_unless_that_is_cut_short(name, tmp_path, warnings):
    folder = shutil.copytree(TRAINED, tmp_path / "apart")
    tensors = load_file(TRAINED / "model.safetensors")
    head = {key: tensors.pop(key) for key in [*tensors] if key.startswith("mtp.")}
    save_file(tensors, folder / "model.safetensors")
    save_file(head, path := folder / f"{name}.safetensors")
    assert head_of(folder) == "mtp"
    path.write_bytes(path.read_bytes()[:-1])
    assert head_of(folder) is None
    assert "MTP head is left out" in warnings[0] and path.name in warnings[0]


@pytest.mark.parametrize(
    ("model", "head", "changes", "complaint"),
    [
        ("glm", "eagle3", {}, "made for one with more layers"),
        ("eagle3", "eagle3", {"target_hidden_size": 64}, "a hidden size of 64"),
        ("eagle3", "eagle3", {"num_hidden_layers": 2}, "has 2 layers"),
        ("eagle3", "eagle3", {"draft_vocab_size": "many"}, "has a bad draft_vocab_size"),
        ("eagle3", "assistant", {}, "made for one with Gemma 4's cache"),
        ("assistant", "assistant", {"backbone_hidden_size": 64}, "a hidden size of 64"),
    ],
)
def test_a_head_for_another_model_is_refused(pairs, model, head, changes, complaint, tmp_path):
    folder = shutil.copytree(pairs(head).options.speculation.draft.folder, tmp_path / "head")
    edit_config(folder, **changes)
    with pytest.raises(LoadError, match=complaint):
        head_of(pairs(model).options.folder, draft=DraftOptions(folder))


@pytest.mark.parametrize(
    ("listed", "taps"), [([1, 3, 4], (2, 4, 5)), ([2, 4, 5], (2, 4, 5)), ([4, 6, 8], (4, 6, 8))]
)
def test_eagle3_numbers_a_stream_by_the_layer_before_or_after_it(pairs, listed, taps, tmp_path):
    options = pairs("eagle3").options
    folder = shutil.copytree(options.speculation.draft.folder, tmp_path / "head")
    edit_config(folder, eagle_config={"eagle_aux_hidden_state_layer_ids": listed})
    speculation = replace(options.speculation, draft=DraftOptions(folder))
    assert plan_load(replace(options, speculation=speculation), HOST).draft_head.taps == taps


def test_an_assistant_must_be_beside_the_caches_that_it_reads(pairs):
    with pytest.raises(LoadError, match="cache of the model's layer 0, which must be whole"):
        plan_load(replace(pairs("assistant").options, gpu_split=(0.001, 1)), 2 * HOST)


def test_the_disk_cache_keeps_one_head_s_pages_from_another_s(pairs, tmp_path):
    options = replace(pairs("eagle3").options, tiers=TierOptions(0, tmp_path / "disk", 1 << 24))
    copy = shutil.copytree(options.speculation.draft.folder, tmp_path / "other")
    other = replace(options, speculation=replace(options.speculation, draft=DraftOptions(copy)))

    def restored(options):
        bench = bench_for(options)
        (result,) = bench.run(GenerationRequest([*range(3, 40)], SamplerSettings(), 1))
        bench.engine.flush()
        return result.finish.cached_tokens

    assert [*map(restored, [options, options, other])] == [0, 32, 0]


def test_a_conversion_keeps_all_of_a_head_with_experts(pairs, tmp_path):
    source = pairs("glm latent").options.folder
    quantise_model(source, tmp_path / "exl2", bits=2)
    before, after = (
        find_mtp(ModelSpec.read(LoadOptions(it))) for it in (source, tmp_path / "exl2")
    )
    assert after.projection.is_quantised and after.layer.mlps[0].up.is_quantised
    assert torch.equal(after.layer.choice_bias, before.layer.choice_bias)
    for old, new in zip(before.layer.matrices, after.layer.matrices, strict=True):
        assert error(new.dequantise(), old.dequantise()) < 0.15  # as at 4 bits, and not at 2
