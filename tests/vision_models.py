"""Small random vision models, which Transformers builds and saves, with tiny-chat's tokenizer."""

import copy
import json
import re
import shutil

import numpy as np
import PIL.Image
import tokenizers
import torch
import transformers

from tests.server import FIXTURES

_TEXT = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 1056,
    "max_position_embeddings": 1024,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_PIXTRAL = {
    "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
    "vision_config": _SIGLIP | {"model_type": "pixtral", "image_size": 96},
    "vision_feature_layer": -1,
}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 128}
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_QWEN_PROCESSOR = "Qwen2VL", {"patch_size": 4, "min_pixels": 256, "max_pixels": 6400}
_PIXTRAL_TOKENS = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
_GEMMA_4_TOWER = _SIGLIP | {"num_key_value_heads": 2, "head_dim": 16}
_GEMMA_4_TOKENS = ["<|image|>", "<|image>", "<image|>"]
_GEMMA_4_PROCESSOR = "Gemma4", {"patch_size": 4, "max_soft_tokens": 70}
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]


def _mrope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    return _TEXT | {"rope_parameters": rope | more}


# An architecture, its config, its tokens (the features' first), and its image processor.
MODELS = {
    "smolvlm": (
        "Idefics3",
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _SIGLIP | {"image_size": 16},
        },
        ["<image>", "<fake_token_around_image>", "<global-img>", *_TILE_TOKENS],
        ("Idefics3", {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}),
    ),
    "pixtral": (
        "Llava",
        _PIXTRAL | {"vision_feature_select_strategy": "full"},
        _PIXTRAL_TOKENS,
        ("Pixtral", {"size": {"longest_edge": 40}, "patch_size": 4}),
    ),
    "mistral3": (
        "Mistral3",
        _PIXTRAL,
        _PIXTRAL_TOKENS,
        ("Pixtral", {"size": {"longest_edge": 80}, "patch_size": 8}),
    ),
    "qwen2": (
        "Qwen2VL",
        {
            "text_config": _mrope(4, 6, 6),
            "vision_config": _QWEN_TOWER | {"embed_dim": 32, "hidden_size": 128},
        },
        _QWEN_TOKENS,
        _QWEN_PROCESSOR,
    ),
    "qwen2.5": (
        "Qwen2_5_VL",
        {
            "text_config": _mrope(4, 6, 6),
            "vision_config": _QWEN_TOWER | {"window_size": 24, "fullatt_block_indexes": [1]},
        },
        _QWEN_TOKENS,
        _QWEN_PROCESSOR,
    ),
    "qwen3": (
        "Qwen3VL",
        {
            "text_config": _mrope(8, 4, 4),
            "vision_config": _QWEN_TOWER
            | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
        },
        _QWEN_TOKENS,
        _QWEN_PROCESSOR,
    ),
    "qwen3.5": (
        "Qwen3_5",
        {
            "text_config": _mrope(3, 3, 2, partial_rotary_factor=0.25)
            | {"head_dim": 64, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
            | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
            | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
            "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16},
        },
        _QWEN_TOKENS,
        _QWEN_PROCESSOR,
    ),
    "gemma3": (
        "Gemma3",
        {
            "text_config": _TEXT
            | {"sliding_window": 24, "query_pre_attn_scalar": 32}
            | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
            "vision_config": _SIGLIP | {"image_size": 48, "vision_use_head": False},
            "mm_tokens_per_image": 36,
        },
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        ("Gemma3", {"size": {"height": 48, "width": 48}}),
    ),
    "gemma4": (
        "Gemma4",
        {
            "text_config": _TEXT
            | {"sliding_window": 24, "global_head_dim": 64, "hidden_size_per_layer_input": 0}
            | {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
            | {"use_bidirectional_attention": "vision"},
            "vision_config": _GEMMA_4_TOWER | {"standardize": True},
        },
        _GEMMA_4_TOKENS,
        _GEMMA_4_PROCESSOR,
    ),
    "gemma4-e": (
        "Gemma4",
        {
            "text_config": _TEXT
            | {"sliding_window": 24, "global_head_dim": 64, "hidden_size_per_layer_input": 32}
            | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
            | {"num_kv_shared_layers": 1, "vocab_size_per_layer_input": 1056, "pad_token_id": 0},
            "vision_config": _GEMMA_4_TOWER | {"use_clipped_linears": True},
        },
        _GEMMA_4_TOKENS,
        _GEMMA_4_PROCESSOR,
    ),
}
_MARKERS = {
    "<|image_pad|>": "<|vision_start|><|image_pad|><|vision_end|>",
    "<image_soft_token>": "<start_of_image>",
}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def build_vision_model(name, folder):
    """Saves one of MODELS in the folder. Gives Transformers' model and its image processor."""
    architecture, config, tokens, (processor_name, settings) = copy.deepcopy(MODELS[name])
    source = FIXTURES / "tiny-chat-fp16"
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)

    torch.manual_seed(0)
    kind = getattr(transformers, f"{architecture}ForConditionalGeneration")
    config = kind.config_class(**config, attn_implementation="eager")
    config.image_token_id = tokenizer.token_to_id(tokens[0])
    model = kind(config).eval()
    for key, weight in model.named_parameters():
        is_norm = re.search(r"(norm|ln)\w*\.weight", key) is not None
        weight.data.normal_(is_norm, 0.1)
        # As in the text families' tests, no scale may magnify rounding: nothing else brings
        # Gemma 4's scores down, Qwen3.5's norms add 1, and its convolutions' results are normed.
        if architecture == "Gemma4" and "k_norm" in key:
            weight.data *= 0.15
        if architecture == "Qwen3_5" and re.search(r"([qk]_|layer)norm", key):
            weight.data -= 1
        if "conv1d" in key:
            weight.data *= 5
        weight.data = weight.data.bfloat16().float()
    for key, buffer in model.named_buffers():
        if ".std_" in key:
            buffer.copy_(buffer.normal_(key.endswith("scale"), 0.5).bfloat16())
        elif key.endswith(("_min", "_max")):
            buffer.fill_(1 if key.endswith("_max") else -1)
    model.save_pretrained(folder)
    processor = getattr(transformers, f"{processor_name}ImageProcessorPil")(**settings)
    processor.save_pretrained(folder)

    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(source / "generation_config.json", folder)
    template = _TEMPLATE.replace("MARKER", _MARKERS.get(tokens[0], tokens[0]))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return model, processor


def noise(width, height, seed=0):
    """A picture of random pixels."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return PIL.Image.fromarray(pixels)
