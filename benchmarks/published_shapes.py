"""Checks the kernels' logits against torch's, on 20 published shapes at two layers each.

usage: published_shapes.py all|NAME...

The weights are random EXL2, written to a temporary folder. The largest shape takes 10 GB there.
With TORTIE_IMITATE_CARD set, the kernels are that older card's. It fails if a token's logits are
off by 0.5% of their size, or if a model does not get the `cuda` kernels and graphs on a GPU.
"""

import gc
import json
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from loguru import logger
from make_model import HEAD, Shape, dense, matrices, matrix, shuffle, write_config
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from backends.engine.scheduling.pages import pages_for
from backends.exl2.executor.loader import load
from common.protocol.loading import LoadOptions
from tests.backends.exl2.factories import chunk_of, error, step_of

LAYERS, BOUND = 2, 5e-3
PROMPT, REPLY = (600, 100, 20), (1, 1, 5)  # tokens in each step: for cuBLAS, and for graphs


class Published(NamedTuple):
    family: str
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    window: int | None = None
    experts: int = 0


# Some are written as Llamas, since only their sizes matter.
MODELS = {
    "smollm2-135m": Published("Llama", 576, 1536, 9, 3, 64, 49152),
    "qwen2.5-0.5b": Published("Qwen2", 896, 4864, 14, 2, 64, 151936),
    "llama3.2-1b": Published("Llama", 2048, 8192, 32, 8, 64, 128256),
    "danube-1.8b": Published("Mistral", 2560, 6912, 32, 8, 80, 32000, window=4096),
    "llama3.2-3b": Published("Llama", 3072, 8192, 24, 8, 128, 128256),
    "open-llama-3b": Published("Llama", 3200, 8640, 32, 32, 100, 32000),
    "phi3-mini": Published("Llama", 3072, 8192, 32, 32, 96, 32064),
    "qwen2.5-7b": Published("Qwen2", 3584, 18944, 28, 4, 128, 152064),
    "gemma2-9b": Published("Gemma2", 3584, 14336, 16, 8, 256, 256000),
    "nemo-12b": Published("Mistral", 5120, 14336, 32, 8, 128, 131072),
    "llama2-13b": Published("Llama", 5120, 13824, 40, 40, 128, 32001),
    "mistral-small-24b": Published("Mistral", 5120, 32768, 32, 8, 128, 131072),
    "gemma3-27b": Published("Gemma3", 5376, 21504, 32, 16, 128, 262208, window=1024),
    "qwen3-30b-a3b": Published("Qwen3Moe", 2048, 768, 32, 4, 128, 151936, experts=128),
    "glm4-32b": Published("Llama", 6144, 23040, 48, 2, 128, 151552),
    "yi-34b": Published("Llama", 7168, 20480, 56, 8, 128, 64000),
    "qwen2.5-72b": Published("Qwen2", 8192, 29568, 64, 8, 128, 152064),
    "command-r-plus": Published("Llama", 12288, 33792, 96, 8, 128, 256000),
    "mistral-large": Published("Mistral", 12288, 28672, 96, 8, 128, 32768),
    "llama3-405b": Published("Llama", 16384, 53248, 128, 8, 128, 128256),
}


def layer(key, model, shape):
    tensors = matrices(key, shape, "self_attn")
    for mlp in [f"mlp.experts.{index}" for index in range(model.experts)] or ["mlp"]:
        tensors |= matrices(f"{key}.{mlp}", shape, "mlp", ["gate_proj", "up_proj", "down_proj"])
    if model.experts:
        router = dense(model.experts, model.hidden, model.hidden**-0.5)
        tensors[f"{key}.mlp.gate.weight"] = router - router.mean(1, keepdim=True)
    if model.family == "Qwen2":
        queries, keys = shape.attention
        for part, columns in ("q", queries), ("k", keys), ("v", keys):
            tensors[f"{key}.self_attn.{part}_proj.bias"] = dense(1, columns, 0.1)[0]
    is_gemma = model.family.startswith("Gemma")
    blocks = ["input", "post_attention"] + ["pre_feedforward", "post_feedforward"] * is_gemma
    norms = {f"{block}_layernorm": model.hidden for block in blocks}
    if model.family in ("Qwen3Moe", "Gemma3"):
        norms |= {f"self_attn.{side}_norm": model.head_dim for side in "qk"}
    gain = 0.0 if is_gemma else 1.0  # Gemma adds 1
    return tensors | {f"{key}.{n}.weight": torch.full((s,), gain).half() for n, s in norms.items()}


def write(folder, model):
    torch.manual_seed(0)
    columns = model.heads * model.head_dim, model.kv_heads * model.head_dim
    sizes = {"vocab": model.vocab, "attention": columns, "head_dim": model.head_dim}
    shape = Shape(model.hidden, model.inner, LAYERS, **sizes)
    # Gemma scales its embedding up, which would drown what the layers add.
    deviation = model.hidden**-0.5 if model.family.startswith("Gemma") else 1
    tensors = {"model.embed_tokens.weight": dense(model.vocab, model.hidden, deviation)}
    tensors["model.norm.weight"] = torch.ones(model.hidden).half()
    padded = -(-model.vocab // 32) * 32
    tensors |= matrix("lm_head", model.hidden, padded, HEAD, shuffle(model.hidden))
    for index in range(LAYERS):
        tensors |= layer(f"model.layers.{index}", model, shape)
    save_file(tensors, folder / "output.safetensors")

    write_config(folder, shape)
    config = json.loads((folder / "config.json").read_text())
    del config["model_type"], config["hidden_act"]
    config["architectures"] = [f"{model.family}ForCausalLM"]
    if model.window:
        config["sliding_window"] = model.window
    if model.experts:
        config |= {"num_experts": model.experts, "num_experts_per_tok": 8}
        config |= {"moe_intermediate_size": model.inner, "norm_topk_prob": True}
    (folder / "config.json").write_text(json.dumps(config))


@torch.inference_mode()
def logits_of(folder, kernel, ids):
    """Each token's logits, and whether the `cuda` kernels made them with graphs."""
    sizes = {"max_seq_len": 1024, "max_batch_size": 8}
    runner, info, _ = load(LoadOptions(folder, kernel=kernel, **sizes))
    pages, logits = range(pages_for(len(ids)))[::-1], []
    for start, end in pairwise(torch.tensor([0, *PROMPT, *REPLY]).cumsum(0).tolist()):
        chunk = chunk_of(ids, start, end, pages)._replace(in_prompt=start < sum(PROMPT))
        logits.append(runner.logits(runner.execute(step_of(chunk), None))[:, : info.vocab_size])
    is_fast = info.kernel == "cuda" and all(stage.capturable for stage in runner.stages)
    return torch.cat(logits), is_fast


def check(name):
    """Prints the model's row, and returns whether it passes."""
    model = MODELS[name]
    with tempfile.TemporaryDirectory() as scratch:
        write(folder := Path(scratch), model)
        ids = torch.randint(model.vocab, (sum(PROMPT + REPLY),)).tolist()
        found, is_fast = logits_of(folder, "auto", ids)
        expected, _ = logits_of(folder, "torch", ids)
    errors = torch.tensor([error(*rows) for rows in zip(found, expected, strict=True)])
    # A token whose router is undecided may meet another expert.
    worst = errors.quantile(0.9 if model.experts else 1)
    passes = bool(worst < BOUND) and (is_fast or not torch.cuda.is_available())
    cells = name, f"{worst:.4f}", "yes" if is_fast else "no", "passes" if passes else "FAILS"
    print("|", " | ".join(cells), "|", flush=True)
    return passes


def main(names):
    if unknown := sorted({*names} - {"all", *MODELS}):
        sys.exit(f"There is no shape {unknown[0]!r}. There are: {', '.join(MODELS)}.")
    logger.remove()
    logger.add(sys.stderr, level="WARNING")
    print("| Shape | Largest error | Graphs | Result |\n| --- | ---: | --- | --- |")
    results = []
    for name in MODELS if "all" in names else names:
        results.append(check(name))
        gc.collect()
        torch.cuda.empty_cache()  # so that the next plan finds the memory free
    sys.exit(not all(results))


if __name__ == "__main__":
    main(sys.argv[1:])
