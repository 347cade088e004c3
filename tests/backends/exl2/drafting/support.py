"""Small models with their draft heads, and engines that run them."""

import json
from dataclasses import replace
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from backends.exl2.executor.loader import load
from common.protocol.loading import DraftOptions, LoadOptions, Speculation
from tests.backends.engine.harness import Bench
from tests.backends.exl2.config import test_families as families
from tests.backends.exl2.drafting.references import Assistant, Eagle3, Mtp, randomised
from tests.server import FIXTURES

TRAINED = FIXTURES / "trained-mtp"
_LLAMA = families.text(num_hidden_layers=8)
_LATENT = families.LATENT | {"intermediate_size": 192}  # which converts
_GEMMA = families.GEMMA_4_DENSE | families.KEYS_AS_VALUES
_GEMMA_E = families.GEMMA_4 | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 300}
_GEMMA_E |= {"num_hidden_layers": 4, "layer_types": 2 * _GEMMA["layer_types"]}
# By name: the model's architecture, its config if that is not the family's usual, and its head.
HEADS = {
    "qwen": ("Qwen3_5ForConditionalGeneration", None, lambda model: randomised(Mtp(model), 1)),
    "qwen experts": ("Qwen3_5MoeForCausalLM text", None, lambda model: randomised(Mtp(model), 1)),
    "glm": ("Glm4MoeForCausalLM", None, lambda model: randomised(Mtp(model))),
    "glm latent": ("Glm4MoeLiteForCausalLM", _LATENT, lambda model: randomised(Mtp(model))),
    "eagle3": ("LlamaForCausalLM", _LLAMA, lambda model: randomised(Eagle3(model, False))),
    "speculators": ("Qwen3ForCausalLM", _LLAMA, lambda model: randomised(Eagle3(model, True))),
    "assistant": ("Gemma4ForCausalLM", _GEMMA, lambda model: randomised(Assistant(model, False))),
    "clusters": (
        "Gemma4ForCausalLM",
        _GEMMA_E | {"num_kv_shared_layers": 2},
        lambda model: randomised(Assistant(model, True)),
    ),
}


class Pair(NamedTuple):
    """A model and its head: as Transformers has them, and as a load names them."""

    model: torch.nn.Module
    head: torch.nn.Module
    options: LoadOptions


def save_pair(root, name, patch):
    case, config, make_head = HEADS[name]
    if config:
        patch.setitem(families.CASES, case, config)
    families.save_random(folder := root / "model", case)
    kind = getattr(transformers, case.split()[0])
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    head = make_head(model)
    tensors = {key: tensor.clone().contiguous() for key, tensor in head.tensors().items()}
    speculation = Speculation(most_tokens=3, mtp=True)  # which also lets so large a head load
    if isinstance(head, Mtp):
        save_file(load_file(path := folder / "model.safetensors") | tensors, path)
    else:
        (own := root / "head").mkdir()
        (own / "config.json").write_text(json.dumps(head.config()))
        save_file(tensors, own / "model.safetensors")
        speculation = replace(speculation, draft=DraftOptions(own))
    return Pair(model, head, LoadOptions(folder, 512, chunk_size=256, speculation=speculation))


def bench_for(options, *devices, tokenizer=None):
    """An engine that takes the model to be so large that guesses pay."""
    runner, info, head = load(options, devices=[*map(torch.device, devices or ["cpu"])])
    info = replace(info, weight_bytes=100 * info.weight_bytes)
    return Bench(runner, info, head, options.speculation, tokenizer, runner.movers)
