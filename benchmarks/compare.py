"""Times Tortie over HTTP beside other engines, on one card in one run, and prints the table.

The model is written first if it does not exist. A peer that cannot read its format gets a model of
the yardstick's shape at 4 bits, which is written beside it. peer.py says how each peer is timed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from peer import PEERS, STREAMS, cache_tokens, peer_of

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from tests.server import running_server  # noqa: E402

# By peer: how the name of its own model ends, and the script that writes that.
OWN_MODELS = {
    "llama.cpp": (".gguf", "make_gguf.py"),
    "exllamav3": ("-exl3", "make_model.py", "--shape", "8b-exl3-4bit"),
    "exllamav2": ("-exl2", "make_model.py"),
}


def run(script, *arguments):
    """The JSON lines that a script prints. Its own process gives the card's memory back."""
    command = [sys.executable, HERE / script, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(output, end="", flush=True)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def tortie(model, streams):
    """The lines of load.py, and what the server says of the model."""
    sizes = {"cache_size": cache_tokens(streams), "max_batch_size": max(streams)}
    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(Path(folder), model, max_seq_len=8192, **sizes) as server,
    ):
        lines = [line | {"mode": "Tortie"} for line in run("load.py", server.port, *streams)]
        return lines, server.request("/v1/model")["parameters"]


def model_for(peer, model):
    if peer == peer_of(model):
        return model
    ending, script, *options = OWN_MODELS[peer]
    if not (own := model.with_name(model.name + ending)).exists():
        run(script, own, *options)
    return own


def print_table(lines, streams):
    rates, columns = defaultdict(dict), [*streams, "Prefill"]
    for line in lines:
        if "streams" in line:
            rates[line["mode"]][line["streams"]] = line["decode_tokens_per_s"]["sampled"]
        else:
            rates[line["mode"]]["Prefill"] = line["prefill_tokens_per_s"]
    rows = [["Streams", *map(str, columns)], ["---", *["---:"] * len(columns)]]
    for engine, own in rates.items():
        rows.append([engine, *(f"{own[it]:,.0f}" if it in own else "" for it in columns)])
    for row in rows:
        print("|", " | ".join(row), "|")


def main(model, streams, peers):
    if not model.exists():
        run("make_model.py", model)
    lines, loaded = tortie(model, streams)
    for peer in peers or [peer_of(model)]:
        lines += run("peer.py", model_for(peer, model), *streams)

    print(f"\n{loaded['device']}, tokens per second over all streams\n")
    print_table(lines, streams)
    on_disk = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    in_vram = loaded["weight_bytes"]
    print(f"\nWeights: {in_vram / 1e9:.3f} GB in VRAM, {on_disk / 1e9:.3f} GB on disk")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an EXL2 or EXL3 folder")
    parser.add_argument("--streams", type=int, nargs="+", default=STREAMS, help="default: 1 8 32")
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="default: that of the format")
    given = parser.parse_args()
    main(given.model.resolve(), given.streams, given.peers)
