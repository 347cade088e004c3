"""What loads also runs: the plan, against a card with just so much memory free."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch

from backends.exl2.executor.loader import load
from backends.exl2.lora.store import NoRoom
from backends.exl2.memory import autosplit, load_plan
from backends.exl2.memory.plan import GIB, MIB
from backends.exl2.spec.lora_weights import LowRank
from benchmarks.make_model import Qwen, Shape, recipes, write_model
from common.protocol.adapters import AdapterSlot
from common.protocol.generation import GenerationRequest
from common.protocol.loading import DraftOptions, LoadOptions, Speculation
from common.protocol.sampling import SamplerSettings
from common.tokenization.tokenizer import Tokenizer
from tests.backends.engine.harness import Bench

pytestmark = pytest.mark.gpu
EVERY_STAGE = SamplerSettings(
    top_k=50000,
    top_p=0.99,
    tfs=0.99,
    typical=0.9,
    xtc_probability=1,
    skew=0.1,
    max_temp=2,
    repetition_penalty=1.1,
    dry_multiplier=1,
    ban_eos_token=True,
)


# The widths of an 8B model, which decide what a step borrows.
SHAPES = {
    "cuda with experts": Shape(layers=2, experts=8),
    "cuda with small experts": Shape(hidden=2048, inner=768, layers=6, experts=128),
    "cuda with EXL3 and adapters": Shape(layers=8, uniform="exl3"),
    "cuda with EXL3 experts": Shape(layers=2, experts=8, uniform="exl3"),
    "cuda with GPTQ": Shape(layers=8, uniform="gptq"),
    "cuda with recurrent layers": Shape(layers=8, qwen=Qwen(16, 4, 32)),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(shape):
        write_model(folder := tmp_path_factory.mktemp("wide"), shape)
        return folder

    return write


def fill_with_adapters(store):
    shape, weights = store.shape, {}
    for name, (rows, columns, _) in recipes(Shape()).items():
        factors = LowRank(torch.randn(64, rows) / 100, torch.randn(columns, 64) / 100)
        weights |= {(layer, name.partition(".")[2]): factors for layer in range(shape.layers)}
    with pytest.raises(NoRoom):
        for slot in range(store.slots):
            store.load(slot, weights)
    assert slot >= 3  # each takes 80 MiB


@pytest.fixture
def small_card(leave_free, monkeypatch):
    monkeypatch.setattr(autosplit, "headroom", lambda: 0)  # which would hide an error in the plan
    monkeypatch.setattr(load_plan, "could_pay", lambda cost: True)  # the draft is the model itself
    leave_free(5 * GIB)


@pytest.mark.parametrize(
    "setup", ["cuda", "exllamav2", "torch", "cuda with a draft", "cuda with adapters", *SHAPES]
)
def test_a_full_cache_the_longest_prompt_and_every_sampler_fit(written, setup, small_card, log):
    folder = written(SHAPES.get(setup, Shape(layers=8)))
    speculation = Speculation(DraftOptions(folder) if "draft" in setup else None, ngram=True)
    options = LoadOptions(folder, 8192, "auto", kernel=setup.split()[0], speculation=speculation)
    adapter = AdapterSlot(0, b"0") if "adapters" in setup else None
    with torch.inference_mode():
        options = replace(options, adapter_reserve=256 * MIB if adapter else 0)
        torch.cuda.empty_cache()
        runner, info, draft = load(options, devices=[torch.device("cuda:0")])
        if adapter:
            fill_with_adapters(runner.adapters)
        bench = Bench(runner, info, draft, speculation, Tokenizer(folder))
        chance = random.Random(0)

        def request(length, **fields):
            prompt = [chance.randrange(256, 300) for _ in range(length)]
            return GenerationRequest(prompt, EVERY_STAGE, 6, logprobs=20, adapter=adapter, **fields)

        guided = {"cfg_scale": 2, "negative_prompt": (5,)}
        results = bench.run(request(8186, score_prompt=True), *(request(40) for _ in range(31)))
        results += bench.run(*(request(40, **guided) for _ in range(16)))
        results += bench.run(*(request(40, logprobs_mode="processed") for _ in range(32)))
        if setup == "cuda":  # the other kernels would only take longer to show the same
            results += bench.run(*(request(info.cache_size // 30) for _ in range(32)))
    assert bench.failures == {} and not any("one by one" in line for line in log)
    assert all(len(result.tokens) == 6 for result in results)
