"""Times a model that is too large for a card held to some GiB, with `offload: auto`, over HTTP.

The model is written first if it does not exist, as make_model.py's 30b-a3b. small_card.py holds
the server to those GiB. llama.cpp gets the same shape, with as many layers' experts on the CPU.
"""

import argparse
import asyncio
import os
import statistics
import sys
from pathlib import Path

import psutil
from features import SAMPLED, serving
from load import run
from make_gguf import write_gguf
from make_model import SHAPES, write_model
from peer import llama_bench

SHAPE, PROMPTS, NEW = SHAPES["30b-a3b"], (128, 512, 4096), 64


def ours(model, gib):
    """Tokens per second for each prompt and then for a reply, and the bytes that are offloaded."""
    if not model.exists():
        write_model(model, SHAPE)
    os.environ["SMALL_CARD_GIB"] = str(gib)
    program = sys.executable, Path(__file__).resolve().with_name("small_card.py")
    sizes = {"max_seq_len": 8192, "cache_size": 8192}
    with serving(model, program=program, offload="auto", **sizes) as server:
        print(*(line for line in server.log().splitlines() if "GiB" in line), sep="\n")

        def timed(streams, prompt, new):
            return asyncio.run(run(server.port, streams, prompt, new, **SAMPLED))

        reply = statistics.median(timed(1, 16, NEW)[1] for _ in range(3))
        print(f"Four replies: {timed(4, 4, NEW // 2)[1]:.1f} tokens a second in all", flush=True)
        prompts = [max(tokens / timed(1, tokens, 2)[0] for _ in range(2)) for tokens in PROMPTS]
        return [*prompts, reply], server.request("/v1/model")["parameters"]["offloaded_bytes"]


def peer(program, file, cores, offloaded_bytes):
    """The same speeds, with chunks as long as ours."""
    if not file.exists():
        write_gguf(file, SHAPE)
    layer_bytes = 3 * SHAPE.hidden * SHAPE.inner * SHAPE.experts * 4.5 / 8
    layers = round(offloaded_bytes / layer_bytes)
    print(f"llama.cpp has the experts of {layers} layers on the CPU.")
    options = "-ngl", 999, "--n-cpu-moe", layers, "-ub", 2048, "--load-mode", "none"
    return llama_bench(program, file, cores, PROMPTS, NEW, *options)


def main(model, gib, cores, program):
    process = psutil.Process()  # whose children inherit its cores
    process.cpu_affinity(process.cpu_affinity()[:cores])
    os.environ["OMP_NUM_THREADS"] = str(cores)
    speeds, offloaded_bytes = ours(model, gib)
    rows = {"Tortie": speeds}
    if program:
        file = model.with_name(f"{model.name}.gguf")
        rows["llama.cpp"] = peer(program, file, cores, offloaded_bytes)
    print("\n| Tokens per second |", *(f"Reading {tokens} |" for tokens in PROMPTS), "A reply |")
    print("| --- |", *["---: |"] * len(speeds))
    for name, own in rows.items():
        print(f"| {name} |", *(f"{speed:,.1f} |" for speed in own))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="its folder")
    parser.add_argument("--gib", type=float, default=12, help="default: 12")
    parser.add_argument("--cores", type=int, default=8, help="default: 8")
    parser.add_argument("--llama-bench", metavar="PROGRAM", help="one that was built with CUDA")
    given = parser.parse_args()
    main(given.model.resolve(), given.gib, given.cores, given.llama_bench)
