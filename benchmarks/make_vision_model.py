"""Writes Qwen2.5-VL-7B's shape with random weights: EXL2 at 4.3 bits, and a BF16 tower."""

import json

import torch
import transformers
from make_model import DEVICE, Shape, dense, write_tokenizer, write_weights
from safetensors.torch import save_file

SHAPE = Shape(3584, 18944, 28, vocab=152064, attention=(3584, 512))
TOWER = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": SHAPE.hidden}
MARKER = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '" + "".join(MARKER) + "' }}"
    "{% endfor %}{% endfor %}"
)


def write_vision_model(out, shape=SHAPE, **tower):
    torch.manual_seed(0)
    out.mkdir(parents=True)
    write_weights(out, shape)
    ids = write_vision_tokenizer(out, shape.vocab)
    text = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.inner,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "rope_parameters": {"rope_theta": 1e6, "mrope_section": [16, 24, 24]},
        "bos_token_id": ids["<s>"],
        "eos_token_id": ids["</s>"],
    }
    config = transformers.Qwen2_5_VLConfig(
        architectures=["Qwen2_5_VLForConditionalGeneration"],
        text_config=text,
        vision_config=TOWER | tower,
        image_token_id=ids["<|image_pad|>"],
    )
    config.save_pretrained(out)
    transformers.Qwen2VLImageProcessorPil(max_pixels=12845056).save_pretrained(out)
    save_file(biases(shape) | tower_weights(config), out / "unquantised.safetensors")


def write_vision_tokenizer(out, vocab):
    """make_model.py's, with the image's tokens in place of some spare ones. Returns their ids."""
    write_tokenizer(out, vocab)
    text = (out / "tokenizer.json").read_text("utf-8")
    for index, token in enumerate(MARKER):
        text = text.replace(f"<reserved_{index}>", token)
    (out / "tokenizer.json").write_text(text, "utf-8")
    (out / "chat_template.jinja").write_text(TEMPLATE, "utf-8")
    return {token["content"]: token["id"] for token in json.loads(text)["added_tokens"]}


def biases(shape):
    queries, keys = shape.attention
    return {
        f"model.layers.{index}.self_attn.{name}_proj.bias": dense(1, columns, 0.01)[0]
        for index in range(shape.layers)
        for name, columns in (("q", queries), ("k", keys), ("v", keys))
    }


def tower_weights(config):
    modeling = transformers.models.qwen2_5_vl.modeling_qwen2_5_vl
    with torch.device(DEVICE):
        tower = modeling.Qwen2_5_VisionTransformerPretrainedModel(config.vision_config)
    return {name: t.bfloat16().cpu() for name, t in tower.state_dict(prefix="visual.").items()}
