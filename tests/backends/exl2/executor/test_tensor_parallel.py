"""A tensor split against the whole model, on logical devices."""

import random
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from backends.exl2.executor.loader import load
from backends.exl2.kernels.cpu.compiler import host_targets
from backends.exl2.kernels.cuda.exchange import CudaExchange
from backends.exl2.lora.peft import read_stack
from backends.exl2.memory import autosplit, load_plan
from common.protocol.adapters import find_adapter
from common.protocol.generation import GenerationRequest
from common.protocol.loading import DraftOptions, LoadOptions, Speculation
from common.protocol.sampling import SamplerSettings
from tests.backends.engine.harness import Bench, tiny_tokenizer
from tests.backends.exl2.config.test_families import IDS, save_random
from tests.backends.exl2.factories import FIXTURES, chunk_of, error, step_of
from tests.backends.exl2.formats import packers
from tests.backends.exl2.kernels.test_cuda_exchange import dawdle
from tests.server import running_server

TINY = FIXTURES / "tiny-chat-4.5bpw"
# The device, its kernel, and the bound that the fixtures state for its precision.
CPU, GPU = ("cpu", "torch", 1e-3), ("cuda:0", "cuda", 5e-3)
SETUPS = [pytest.param(CPU, id="cpu"), pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)]
COUNTING = "".join(f"{number}, " for number in range(1, 30))[:-1]


def split(folder, setup=CPU, devices=2, **settings):
    device, kernel, _ = setup
    options = LoadOptions(folder, max_seq_len=512, kernel=kernel, tensor_parallel=True)
    loaded = load(replace(options, **settings), devices=[torch.device(device)] * devices)
    assert loaded.info.split == ("tensor" if devices > 1 else "none")
    return loaded


def logits_of(loaded, ids, slot=None):
    """In a long step, and then in short ones."""
    runner, info, _ = loaded
    bounds = pairwise([0, len(ids) - 4, len(ids) - 3, len(ids)])
    chunks = [chunk_of(ids, *own, range(32), slot, turn) for turn, own in enumerate(bounds)]
    logits = [runner.logits(runner.execute(step_of(chunk), None)) for chunk in chunks]
    return torch.cat(logits)[:, : info.vocab_size]


def reference_error(loaded, name, slot=None):
    reference = load_file(FIXTURES / "reference" / f"{name}.safetensors")
    return error(logits_of(loaded, reference["input_ids"].tolist(), slot), reference["logits"])


def replies(loaded, speculation=None):
    ids, greedy = tiny_tokenizer().encode(COUNTING), SamplerSettings(temperature=0)
    requests = [GenerationRequest(ids[:end], greedy, 8, logprobs=0) for end in (10, len(ids))]
    return Bench(*loaded, speculation).run(*requests)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("tiny-chat-2.7bpw", 2),
        ("tiny-chat-4.5bpw", 3),  # it has two key-value heads
        ("tiny-chat-6.5bpw", 2),
        ("tiny-chat-exl3-2.5bpw-mul1", 2),
        ("tiny-chat-exl3-4bpw-mcg", 3),
        ("random-phi3", 3),  # and this has four
        *((f"random-{family}", 2) for family in ("cohere", "gemma2", "mixtral", "qwen2", "qwen3")),
    ],
)
def test_logits_match_the_reference(name, devices, setup):
    assert reference_error(split(FIXTURES / name, setup, devices), name) < setup[2]


def test_eight_devices():
    assert reference_error(split(TINY, devices=8), TINY.name) < CPU[2]


@pytest.mark.gpu
def test_gpus_without_our_kernels_exchange_through_torch():
    assert reference_error(split(TINY, ("cuda:0", "torch", 0), devices=3), TINY.name) < GPU[2]


@pytest.mark.parametrize("setup", SETUPS)
def test_a_faster_device_takes_more(setup, monkeypatch, log):
    speeds = iter([3, 1])
    monkeypatch.setattr(autosplit, "bandwidth_of", lambda device: next(speeds))
    assert reference_error(split(FIXTURES / "random-phi3", setup), "random-phi3") < setup[2]
    assert any("75% of attention, 67% of MLPs" in line for line in log)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(
    ("packer", "config"),
    [
        (partial(packers.gptq, shuffled=True), packers.GPTQ),
        (packers.awq, {"quant_method": "awq", "bits": 4, "group_size": 64}),
    ],
    ids=["GPTQ in act-order", "AWQ"],
)
def test_grouped_formats_give_the_whole_models_logits(packer, config, setup, tmp_path):
    folder, _ = packers.write_model(FIXTURES / "tiny-chat-fp16", tmp_path / "model", packer, config)
    whole, halves = (logits_of(split(folder, setup, count), IDS[:9].tolist()) for count in (1, 2))
    assert error(halves, whole) < setup[2]


@pytest.mark.parametrize(
    "case",
    [
        "LlamaForCausalLM",  # with every bias
        "GptOssForCausalLM",
        "GPT2LMHeadModel",
        "Gemma4UnifiedForConditionalGeneration text",
        "MuseGlimmerForConditionalGeneration",
        "Qwen3NextForCausalLM",
        "Qwen3_5ForCausalLM text",
    ],
)
def test_a_family_gives_the_logits_of_transformers(case, tmp_path):
    expected = save_random(tmp_path, case)
    # The cpu kernel rounds nothing of an unquantised model.
    for kernel in ["torch", "cpu"] if host_targets() else ["torch"]:
        found = logits_of(split(tmp_path, ("cpu", kernel, 0)), IDS[:50].tolist())
        assert error(found, expected[:50]) < 1e-4


def test_a_family_that_cannot_be_split_so_is_split_by_layer(tmp_path, warnings):
    save_random(tmp_path, "Olmo3ForCausalLM")
    options = LoadOptions(tmp_path, tensor_parallel=True, gpu_split=(0.0008, 1))
    assert load(options, devices=[torch.device("cpu")] * 2).info.split == "layer"
    assert warnings == [
        "model.tensor_parallel is on, but the model is split by layer: it has norms inside a "
        "block that need all of its width."
    ]


@pytest.mark.parametrize("setup", SETUPS)
def test_adapters_are_cut_as_their_matrices_are(setup):
    loaded = split(TINY, setup, devices=3, adapter_slots=2)
    store = loaded.runner.adapters
    for slot, name in enumerate(["lora-pirate", "lora-polite"]):
        store.load(slot, read_stack((find_adapter(FIXTURES, name),), store.shape))
        assert reference_error(loaded, f"{TINY.name}+{name}", slot) < setup[2]
    assert reference_error(loaded, TINY.name) < setup[2]


@pytest.mark.parametrize("setup", SETUPS)
def test_replies_with_a_draft_model_and_a_quantised_cache(setup, monkeypatch):
    monkeypatch.setattr(load_plan, "could_pay", lambda share: True)
    speculation = Speculation(draft=DraftOptions(FIXTURES / "tiny-chat-2.7bpw"))
    loaded = split(FIXTURES / "tiny-chat-6.5bpw", setup, cache_mode="Q8", speculation=speculation)
    assert loaded.draft and loaded.info.cache_mode == "Q8"
    assert replies(loaded, speculation)[1].text.startswith(" 30, 31")


@pytest.mark.parametrize("setup", SETUPS)
def test_a_step_that_fails_on_one_device_leaves_all_usable(setup, monkeypatch):
    loaded = split(TINY, setup, max_seq_len=1024)
    too_long_for_a_graph = chunk_of([1] * 600, 0, 600, range(64))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loaded.runner.stages[1].ops, "attend", lambda *_: 1 / 0)
        loaded.runner.execute(step_of(too_long_for_a_graph), None)
    assert reference_error(loaded, TINY.name) < setup[2]


@pytest.mark.gpu
def test_delays_and_stale_rows_change_no_bit(monkeypatch):
    def late(method):
        def delayed(self, rank, *arguments, **named):
            if rank == slow_rank:
                dawdle(torch.device("cuda"))
            return method(self, rank, *arguments, **named)

        return delayed

    random.seed(0)
    ids, slow_rank = IDS[:300].tolist(), None
    expected = logits_of(loaded := split(TINY, GPU), ids), replies(loaded)
    monkeypatch.setattr(CudaExchange, "_exchange", late(CudaExchange._exchange))
    for slow_rank in range(2):  # noqa: B007 - the graphs capture its delays
        runner, *_ = loaded = split(TINY, GPU)
        runner._run_rank = partial(late(type(runner)._run_rank), runner)
        for _ in range(10):
            runner.synchronise()
            runner._exchange._board.fill_(torch.nan)
            assert torch.equal(logits_of(loaded, ids), expected[0])
            assert [it.tokens for it in replies(loaded)] == [it.tokens for it in expected[1]]


def test_a_server_splits_as_its_flags_say(tmp_path):
    with running_server(tmp_path, TINY, devices="[cpu, cpu]", tensor_parallel=True) as server:
        assert server.request("/v1/model")["parameters"]["split"] == "tensor"
        body = {"prompt": COUNTING, "temperature": 0, "max_tokens": 8}
        assert server.request("/v1/completions", body)["choices"][0]["text"].startswith(" 30, 31")
        assert "has no effect" not in server.log()
