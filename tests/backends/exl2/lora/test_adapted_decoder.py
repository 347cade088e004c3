"""Adapters on the device: each row of a batch under its own, on every kernel."""

import pytest
import torch
from safetensors.torch import load_file

from backends.exl2.executor.loader import load
from backends.exl2.lora.peft import read_stack
from backends.exl2.lora.store import AdapterStore, NoRoom
from backends.exl2.spec.lora_weights import LowRank
from common.errors import LoadError
from common.protocol.adapters import find_adapter
from common.protocol.loading import LoadOptions
from tests.backends.exl2.factories import FIXTURES, chunk_of, error, step_of
from tests.backends.exl2.model.test_decoder import PACKED, SETUPS

BASE = "tiny-chat-4.5bpw"


def runner_on(device, kernel, name=BASE):
    options = LoadOptions(FIXTURES / name, max_seq_len=1024, kernel=kernel, adapter_slots=3)
    return load(options, devices=[torch.device(device)]).runner


@pytest.mark.parametrize("setup", [*SETUPS, PACKED])
def test_one_batch_gives_each_adapter_its_reference_logits(setup):
    runner = runner_on(*setup[:2])
    # The second must replace the first whole, though it changes fewer matrices.
    for slot, name in (2, "lora-polite"), (2, "lora-pirate"), (0, "lora-polite"):
        stack = (find_adapter(FIXTURES, name),)
        runner.adapters.load(slot, read_stack(stack, runner.adapters.shape))
    names = {2: f"{BASE}+lora-pirate", None: BASE, 0: f"{BASE}+lora-polite"}
    slots = [*names] * 2
    references = [load_file(FIXTURES / "reference" / f"{names[s]}.safetensors") for s in slots]
    # On a GPU the first step is too long for a graph, and the others are not.
    for start, end in [(0, 45), (45, 46), (46, 55)]:
        chunks = [
            chunk_of(reference["input_ids"].tolist(), start, end, range(4 * i, 4 * i + 4), slot)
            for i, (slot, reference) in enumerate(zip(slots, references, strict=True))
        ]
        logits = runner.logits(runner.execute(step_of(*chunks), None))[:, :1000].chunk(len(slots))
        for found, reference in zip(logits, references, strict=True):
            assert error(found, reference["logits"][start:end]) < setup[2]


def test_an_adapter_that_cannot_be_held_is_refused_and_leaves_the_slot_empty():
    runner = runner_on("cpu", "torch", "random-mixtral")
    hidden = runner.adapters.shape.hidden

    def factors(rank):
        return LowRank(torch.ones(rank, hidden), torch.ones(hidden, rank))

    def logits(slot):
        return runner.execute(step_of(chunk_of([1, 2, 3], 0, 3, [0], slot)), None)

    runner.adapters.load(0, {(0, "o_proj"): factors(4)})
    assert not torch.equal(logits(0), logits(None))
    with pytest.raises(LoadError, match="ranks add up to 513 in o_proj"):
        runner.adapters.load(0, {(0, "o_proj"): factors(513)})
    with pytest.raises(LoadError, match="changes up_proj, which layer 1 lacks"):
        runner.adapters.load(0, {(1, "up_proj"): factors(4)})
    assert torch.equal(logits(0), logits(None))

    runner.take_adapters(runner.adapters.shape, 2, [3 * 16 * hidden * 4])
    runner.adapters.load(0, {(0, "o_proj"): factors(16)})
    with pytest.raises(NoRoom, match="lora_reserve"):
        runner.adapters.load(1, {(0, "o_proj"): factors(16)})
    runner.adapters.drop(0)
    runner.adapters.load(1, {(0, "o_proj"): factors(16)})


def test_running_out_of_memory_for_the_first_graphs_refuses_only_that_adapter():
    runner, captures = runner_on("cpu", "torch"), []

    def capture(store):
        captures.append(store)
        if len(captures) == 1:
            raise torch.OutOfMemoryError

    store = AdapterStore(runner.stages, runner.adapters.shape, 1, [0], capture)
    with pytest.raises(NoRoom, match="no memory left"):
        store.load(0, {})
    store.load(0, {})
    assert len(captures) == 2
