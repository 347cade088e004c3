"""Times models of other shapes and formats over HTTP, beside the card's memory limit.

usage: shapes.py FOLDER SHAPE...   (make_model.py's shapes; each is written there if it is missing)

A mixture of experts is also run in this process, to count the experts that its steps read.
"""

import asyncio
import random
import statistics
import sys
from pathlib import Path

import torch
from features import SAMPLED, serving
from load import run
from make_model import SHAPES, write_model

from backends.bench.bandwidth import measure_bandwidths
from backends.exl2.executor.loader import load
from backends.exl2.kernels.cuda.experts import ExpertBatch
from common.protocol.generation import GenerationRequest
from common.protocol.loading import LoadOptions
from common.protocol.sampling import SamplerSettings
from common.tokenization.tokenizer import Tokenizer
from tests.backends.engine.harness import Bench

STREAMS, TOKENS, PROMPT = (1, 8), 256, 4096


def speed(port, streams):
    work = (run(port, streams, TOKENS, TOKENS, **SAMPLED) for _ in range(3))
    return statistics.median(asyncio.run(each)[1] for each in work)


def prompt_speed(port):
    """By the time to the first token: the best of three."""
    return PROMPT / min(asyncio.run(run(port, 1, PROMPT, 2, temperature=0))[0] for _ in range(3))


@torch.inference_mode()
def experts_read(model, shape):
    """By streams: how many of a layer's experts a step reads on average, on the timed work."""
    tally, mix = torch.zeros(2, device="cuda"), ExpertBatch.__call__  # experts, and mixtures run

    def counted(self, x, logits, bias):
        chosen = logits[:, : shape.experts].topk(shape.per_token).indices.flatten()
        tally[0] += logits.new_zeros(shape.experts).scatter_(0, chosen, 1).sum()
        tally[1] += 1
        return mix(self, x, logits, bias)

    ExpertBatch.__call__ = counted
    bench = Bench(*load(LoadOptions(model, max_seq_len=8192)), tokenizer=Tokenizer(model))
    sampler, found = SamplerSettings(**SAMPLED, ban_eos_token=True), {}
    for streams in STREAMS:
        prompts = [random.choices(range(256, 128000), k=TOKENS) for _ in range(streams)]
        groups = [bench.submit(GenerationRequest(prompt, sampler, TOKENS)) for prompt in prompts]
        while not all(bench.results[group, 0].tokens for group in groups):
            bench.engine.step()
        tally.zero_()
        bench.finish()
        found[streams] = float(tally[0] / tally[1])
    return found


def main(folder, names):
    (bandwidth,) = measure_bandwidths(LoadOptions(folder)).values()
    print(f"Memory: {bandwidth / 1e12:.2f} TB/s\n")
    print("| Shape | Streams | Weights read | Limit | Tokens per second | Share | Prompt |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for name in names:
        model, shape = folder / name, SHAPES[name]
        if not model.exists():
            write_model(model, shape)
        with serving(model, max_seq_len=8192, cache_size=8192) as server:
            speeds = {streams: speed(server.port, streams) for streams in STREAMS}
            prompt = prompt_speed(server.port)
            loaded = server.request("/v1/model")["parameters"]
        read = experts_read(model, shape) if shape.experts else {}
        for streams, rate in speeds.items():
            weights, note = loaded["weight_bytes"], ""
            if read:
                weights -= loaded["expert_bytes"] * (1 - read[streams] / shape.experts)
                note = f" ({read[streams]:.1f} experts)"
            cache = streams * 1.5 * TOKENS * loaded["cache_bytes"] / loaded["cache_size"]
            if loaded["states"]:  # each stream reads one and writes one
                cache += 2 * streams * loaded["state_bytes"] / loaded["states"]
            limit = streams * bandwidth / (weights + cache)
            figures = f"{limit:,.0f} | {rate:,.1f} | {rate / limit:.1%} | {prompt:,.0f}"
            print(f"| {name} | {streams} | {weights / 1e9:.2f} GB{note} | {figures} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
