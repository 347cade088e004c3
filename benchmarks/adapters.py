"""Times streams under different LoRA adapters over HTTP, beside the same streams without.

usage: adapters.py MODEL_DIR   (make_model.py's 8B model)

There are 8 random adapters of rank 16, each on all seven matrices of every layer.
"""

import asyncio
import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from features import SAMPLED, report, serving
from load import run
from make_model import SHAPES, recipes
from safetensors.torch import save_file

ADAPTERS, RANK = 8, 16


def write_adapter(folder):
    shape, tensors = SHAPES["8b"], {}
    for layer in range(shape.layers):
        for name, (rows, columns, _) in recipes(shape).items():
            key = f"base_model.model.model.layers.{layer}.{name}"
            tensors[f"{key}.lora_A.weight"] = torch.randn(RANK, rows).div_(rows**0.5).half()
            tensors[f"{key}.lora_B.weight"] = torch.randn(columns, RANK).mul_(0.02).half()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def main(model, loras):
    variety = [{"model": f"adapter-{index}"} for index in range(ADAPTERS)]
    for fields in variety:
        write_adapter(loras / fields["model"])
    with serving(model, lora_dir=loras) as server:

        def timed(streams, prompt_tokens, new_tokens, variety):
            work = (server.port, streams, prompt_tokens, new_tokens, variety)
            return [asyncio.run(run(*work, **SAMPLED)) for _ in range(3)]

        for fields in variety:  # which loads them
            reply = server.request("/v1/completions", {"prompt": [1000], "max_tokens": 1} | fields)
            assert reply["model"] == fields["model"]
        for streams in (1, 32):
            plain, adapted = (
                statistics.median(rate for _, rate in timed(streams, 256, 256, each))
                for each in ([{}], variety)
            )
            report(f"{streams} at once, with adapters", adapted, "tokens/s", plain)
        plain, adapted = (4096 / min(timed(1, 4096, 2, each))[0] for each in ([{}], variety))
        report("Prefill with an adapter", adapted, "tokens/s", plain)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), Path(folder))
