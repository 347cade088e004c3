"""Times Llama 3.2 1B's shape on the CPU over HTTP, beside llama.cpp, and prints the table.

usage: cpu.py FOLDER [LLAMA_BENCH]   (the models are written there; llama.cpp's needs `gguf`)

Each side reads 256 tokens and writes 64, on every core, and the better of two runs counts.
"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

import psutil
from load import run
from make_gguf import write_gguf
from make_model import SHAPES, write_model
from peer import llama_bench

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.server import running_server

NAME, PROMPT, NEW = "llama3.2-1b", 256, 64
CORES = psutil.cpu_count(logical=False)


def peer(program, model):
    """Its tokens per second, for the prompt and for the reply."""
    if not model.exists():
        write_gguf(model, SHAPES[NAME])
    return llama_bench(program, model, CORES, [PROMPT], NEW)


def ours(model):
    """The same with a streamed reply, and the worker's GiB."""
    if not model.exists():
        write_model(model, SHAPES[NAME])
    os.environ |= {"CUDA_VISIBLE_DEVICES": "-1", "OMP_NUM_THREADS": str(CORES)}
    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(Path(folder), model, max_seq_len=1024) as server,
    ):

        def timed(prompt, new):
            return [asyncio.run(run(server.port, 1, prompt, new, temperature=0)) for _ in range(2)]

        prompt = PROMPT / min(seconds for seconds, _ in timed(PROMPT, 2))
        reply = max(rate for _, rate in timed(1, NEW))
        return [prompt, reply], server.workers()[0].memory_info().rss / 2**30


def main(folder, program=None):
    speeds, gib = ours(folder / NAME)
    print(f"{CORES} cores. The worker takes {gib:.2f} GiB.\n")
    print("| Tokens per second | Tortie | llama.cpp | Ratio |\n| --- | ---: | ---: | ---: |")
    theirs = peer(program, folder / f"{NAME}.gguf") if program else [None, None]
    for name, speed, other in zip(("Prompt", "Reply"), speeds, theirs, strict=True):
        beside = f"{other:.1f} | {speed / other:.2f}" if other else "|"
        print(f"| {name} | {speed:.1f} | {beside} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
