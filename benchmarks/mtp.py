"""Times one stream with a model's MTP head and three guesses, beside the same model without it.

usage: mtp.py MODEL_DIR [SHAPE]   (make_model.py's, of qwen3.5-27b unless another Qwen is named)

The head has random weights, so its guesses are right only if a request allows one token.
"""

import asyncio
import statistics
import sys
import tempfile
from pathlib import Path

from features import ONE_TOKEN, SAMPLED, report, serving
from load import run
from make_model import SHAPES, layer, matrix, norm, recipes, shuffle
from safetensors.torch import save_file

SIZES = {"max_seq_len": 4096, "cache_size": 4096, "max_batch_size": 2}
TOKENS = 128


def add_head(model, shape, folder):
    """Fills the folder with links to the model's files, and a head as a conversion leaves it."""
    for file in model.iterdir():
        (folder / file.name).symlink_to(file)
    tensors = {
        key.replace("model.layers.3", "mtp.layers.0"): t for key, t in layer(3, shape).items()
    }
    recipe, rows = recipes(shape)["self_attn.q_proj"][2], 2 * shape.hidden
    tensors |= matrix("mtp.fc", rows, shape.hidden, recipe, shuffle(rows))
    for name, gain in {"pre_fc_norm_embedding": 1, "pre_fc_norm_hidden": 1, "norm": 36.0}.items():
        tensors |= norm(f"mtp.{name}", shape.hidden, shape, float(gain))
    save_file(tensors, folder / "mtp.safetensors")


def rate(server, **fields):
    work = (run(server.port, 1, 256, TOKENS, **SAMPLED | fields) for _ in range(3))
    return statistics.median(asyncio.run(each)[1] for each in work)


def main(model, shape="qwen3.5-27b"):
    with tempfile.TemporaryDirectory() as name:
        add_head(model, SHAPES[shape], folder := Path(name))
        with serving(folder, draft_mode="disabled", **SIZES) as server:
            report("Without the head", plain := rate(server), "tokens/s")
        with serving(folder, draft_num_tokens=3, **SIZES) as server:
            assert server.request("/v1/model")["parameters"]["draft_head"] == "mtp"
            report("Three guesses, all right", rate(server, **ONE_TOKEN), "tokens/s", plain)
            report("None right", rate(server), "tokens/s", plain)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
