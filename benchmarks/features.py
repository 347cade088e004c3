"""Times samplers, long contexts, cache modes, speculation and the start, over HTTP.

Each figure is printed beside the plain one from the same run.

usage: features.py MODEL_DIR   (make_model.py's; a two-layer draft is written beside it)
"""

import asyncio
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil
from load import complete, run

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from tests.server import running_server  # noqa: E402

SAMPLED = {"temperature": 0.8, "top_p": 0.9}
ONE_TOKEN = {"allowed_tokens": [1000]}  # so that every guess is right
# Noise over so few tokens that there are matches to look up, with nothing to be learnt from them.
FEW_TOKENS = [*range(1000, 1024)]
UNGUESSABLE = {
    "allowed_tokens": FEW_TOKENS,
    "prompt": random.choices(FEW_TOKENS, k=256),
    "temperature": 10,
    "top_p": 1,
}
ADVANCED = HERE.parent / "tests" / "endpoints" / "requests" / "sillytavern-text-advanced.json"


@contextmanager
def serving(model, **settings):
    settings = {"max_seq_len": 32768, "cache_size": 65536} | settings
    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(Path(folder), model, **settings) as server,
    ):
        asyncio.run(run(server.port, 1, 256, 64, **SAMPLED))
        yield server


def rate(server, prompt_tokens=256, repeats=3, **fields):
    """One stream's tokens per second: the median of the repeats."""
    work = (run(server.port, 1, prompt_tokens, 256, **SAMPLED | fields) for _ in range(repeats))
    return statistics.median(asyncio.run(each)[1] for each in work)


def acceptance(server, **fields):
    body = {"prompt": [1000], "max_tokens": 256, "ignore_eos": True} | SAMPLED | fields
    counts = server.request("/v1/completions", body)["usage"]["completion_tokens_details"]
    accepted, rejected = (counts[f"{fate}_prediction_tokens"] for fate in ("accepted", "rejected"))
    return accepted / (accepted + rejected)


def report(name, value, unit, plain=None):
    share = f", {value / plain:.2f} of {plain:,.0f}" if plain else ""
    print(f"{name}: {value:,.1f} {unit}{share}", flush=True)


def advanced_fields():
    body = json.loads(ADVANCED.read_text())["body"]
    ours = ("prompt", "max_tokens", "ignore_eos", "ban_eos_token", "seed")
    return {name: value for name, value in body.items() if name not in ours}


async def longest_pause(port):
    """Of eight streams, in seconds, while a prompt of 16,000 tokens is read in."""
    logs = [[] for _ in range(8)]
    streams = asyncio.gather(*(complete(port, 256, 600, log, **SAMPLED) for log in logs))
    while not all(logs):
        await asyncio.sleep(0.01)
    start = time.perf_counter()
    await complete(port, 16000, 2, [], **SAMPLED)
    end = time.perf_counter()
    await streams
    assert all(log[-1][0] > end for log in logs), "the streams ended too soon to tell"
    return max(b - a for log in logs for (a, _), (b, _) in pairwise(log) if b > start and a < end)


async def chat_turn(port):
    """Seconds to the first token, with 4,000 tokens cached and 50 new."""
    history = [random.randrange(256, 128000) for _ in range(4000)]
    await complete(port, 0, 2, [], prompt=history)
    turns = ([*history, *(random.randrange(256, 128000) for _ in range(50))] for _ in range(5))
    return statistics.median([(await run(port, 1, 0, 2, prompt=turn))[0] for turn in turns])


def peak_memory(action):
    """The most that child processes hold together during `action`, leaving out mapped weights."""
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(action)
        while not running.done():
            with suppress(psutil.Error):
                children = psutil.Process().children(recursive=True)
                maps = [entry for child in children for entry in child.memory_maps()]
                peak = max(peak, sum(m.rss for m in maps if not m.path.endswith(".safetensors")))
        running.result()
    return peak


def start(model):
    def serve_once():
        with serving(model):
            pass

    bare = "import time, torch; x = torch.eye(64).cuda().half(); x @ x; time.sleep(1)"
    torch_alone = peak_memory(lambda: subprocess.run([sys.executable, "-c", bare], check=True))
    report("Host memory beyond torch's own", (peak_memory(serve_once) - torch_alone) / 1e6, "MB")


def main(model):
    draft = model.with_name(model.name + "-draft")
    if not draft.exists():
        command = [sys.executable, HERE / "make_model.py", draft, "--layers", "2", "--seed", "1"]
        subprocess.run(command, check=True)
    start(model)  # which also warms the caches of files and kernels

    began = time.perf_counter()
    with serving(model) as server:
        report("Start to first reply", time.perf_counter() - began, "s")
        report("One stream", plain := rate(server), "tokens/s")
        report(
            "SillyTavern's advanced request", rate(server, **advanced_fields()), "tokens/s", plain
        )
        report("At 30,000 tokens", rate(server, 30000, 1), "tokens/s", plain)
        report("At 32,000 tokens, FP16", long := rate(server, 32000, 1), "tokens/s")
        report("Pause for a long prompt", 1000 * asyncio.run(longest_pause(server.port)), "ms")
        report("Chat turn", 1000 * asyncio.run(chat_turn(server.port)), "ms")
        lookup = {"speculative_ngram": True}
        report("Lookup, all right", rate(server, **lookup, **ONE_TOKEN), "tokens/s", plain)
        unguessed = rate(server, **UNGUESSABLE)
        name = f"Lookup, {acceptance(server, **lookup, **UNGUESSABLE):.0%} right"
        report(name, rate(server, **lookup, **UNGUESSABLE), "tokens/s", unguessed)
        full = server.request("/v1/model")["parameters"]["cache_bytes"]

    with serving(model, draft_model_dir=draft.parent, draft_model_name=draft.name) as server:
        report("Draft, all right", rate(server, **ONE_TOKEN), "tokens/s", plain)
        report(f"Draft, {acceptance(server):.0%} right", rate(server), "tokens/s", plain)

    for mode in ("Q8", "Q6", "Q4"):
        with serving(model, cache_mode=mode) as server:
            share = server.request("/v1/model")["parameters"]["cache_bytes"] / full
            name = f"At 32,000 tokens, {mode} ({share:.1%} of the memory)"
            report(name, rate(server, 32000, 1), "tokens/s", long)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
