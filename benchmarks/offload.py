"""Times a model that is too large for a card held to some GiB, with `offload: auto`, over HTTP.

usage: offload.py MODEL_DIR [GIB [CORES]]   (12 and 8 unless given)

The model is written first if it does not exist, as make_model.py's 30b-a3b. small_card.py holds
the server to those GiB.
"""

import asyncio
import os
import statistics
import sys
from pathlib import Path

import psutil
from features import SAMPLED, serving
from load import run
from make_model import SHAPES, write_model

PROMPTS, NEW = (128, 512, 4096), 64


def main(model, gib=12, cores=8):
    if not model.exists():
        write_model(model, SHAPES["30b-a3b"])
    process = psutil.Process()  # whose children inherit its cores
    process.cpu_affinity(process.cpu_affinity()[:cores])
    os.environ |= {"OMP_NUM_THREADS": str(cores), "SMALL_CARD_GIB": str(gib)}
    program = sys.executable, Path(__file__).resolve().with_name("small_card.py")
    with serving(
        model, program=program, offload="auto", max_seq_len=8192, cache_size=8192
    ) as server:
        print(*(line for line in server.log().splitlines() if "GiB" in line), sep="\n")
        measure(server.port)


def measure(port):
    def timed(streams, prompt, new):
        return asyncio.run(run(port, streams, prompt, new, **SAMPLED))

    speed = statistics.median(timed(1, 16, NEW)[1] for _ in range(3))
    print(f"One reply: {speed:.1f} tokens/s")
    print(f"Four replies: {timed(4, 4, NEW // 2)[1]:.1f} tokens/s in all")
    for tokens in PROMPTS:
        print(f"A prompt of {tokens}: {tokens / timed(1, tokens, 2)[0]:.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *map(int, sys.argv[2:]))
